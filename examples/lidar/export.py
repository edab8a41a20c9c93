"""Writes a trained network as an ONNX file, which onnxruntime runs without Pumice."""

from pathlib import Path

import torch

from lidar.cloud import FEATURES
from lidar.unet import UNet
from pumice import replacing


def write_onnx(model: UNet, path: Path) -> None:
    """The file takes `xyz` and `features` of any number of points, and gives their `scores`."""
    program = torch.onnx.export(
        model,
        (torch.zeros(100, 3), torch.zeros(100, FEATURES)),
        input_names=["xyz", "features"],
        output_names=["scores"],
        dynamic_shapes=({0: "points"}, {0: torch.export.Dim.DYNAMIC}),
        verbose=False,
    )
    assert program is not None
    with replacing(path) as file:
        file.write(program.model_proto.SerializeToString())
