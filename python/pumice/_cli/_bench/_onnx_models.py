"""The networks of the graph family, and their export to ONNX."""

import importlib
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

PACKAGES = ("onnx", "onnxscript", "timm", "transformers")


@dataclass(frozen=True)
class Task:
    """A torch model with one batch. The labels have one entry for each row of its logits."""

    model: nn.Module
    inputs: dict[str, Tensor]
    labels: Tensor

    def loss(self, logits: Tensor) -> Tensor:
        return functional.cross_entropy(logits.flatten(0, -2), self.labels.to(logits.device))


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits


def resnet18(batch: int, side: int, pretrained: bool = False) -> Task:
    model = importlib.import_module("timm").create_model("resnet18.a1_in1k", pretrained=pretrained)
    images = torch.randn(batch, 3, side, side)
    return Task(model.eval(), {"images": images}, torch.randint(1000, (batch,)))


def text_task(model: Any, batch: int, length: int) -> Task:
    """A transformers classifier or language model, on random tokens. The last row is padded."""
    tokens = torch.randint(model.config.vocab_size, (batch, length))
    mask = torch.ones_like(tokens)
    mask[-1, length * 3 // 4 :] = 0
    labels = tokens.roll(-1, 1).flatten() if model.can_generate() else torch.arange(batch) % 2
    return Task(_Logits(model).eval(), {"input_ids": tokens, "attention_mask": mask}, labels)


def export(task: Task, path: Path, optimize: bool = True) -> None:
    """Exports with dynamic batch and sequence sizes. `optimize` folds BatchNorm into Conv."""
    sizes = [
        {0: "batch"} if each.is_floating_point() else {0: "batch", 1: "sequence"}
        for each in task.inputs.values()
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            task.model,
            tuple(task.inputs.values()),
            path,
            input_names=list(task.inputs),
            output_names=["logits"],
            dynamic_shapes=sizes,
            optimize=optimize,
            verbose=False,
        )
