"""Operators that draw random numbers.

Inside `streams`, each node has a generator of its own, seeded from a key and the node's name. So
nothing has to be saved, and neither other threads nor the division into stages change a draw.
"""

import contextlib
import math
import threading
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

from pumice.graph._ir import Node
from pumice.graph._ops.registry import Kernel, Op, number, operator

_thread = threading.local()


@contextlib.contextmanager
def streams(key: tuple[int, ...], *, every_node: bool) -> Iterator[None]:
    """Unless `every_node`, those without a `seed` attribute draw from torch's own generator."""
    outer = getattr(_thread, "streams", None)
    _thread.streams = key, every_node, Counter[str]()
    try:
        yield
    finally:
        _thread.streams = outer


def next_seed(node: Node) -> int | None:
    """For the node's next draw; None if it is to use torch's generator."""
    key, every_node, draws = getattr(_thread, "streams", None) or ((), False, None)
    own, name = node.attributes.get("seed"), node.outputs[0]
    if own is None and not every_node:
        return None
    if draws is not None:
        # A node in a loop draws many times.
        key += (draws[name],) if draws[name] else ()
        draws[name] += 1
    if own is not None and not key:
        return hash(own) % 2**32
    return zlib.crc32(repr((key, name if own is None else own)).encode())


def _generator(seed: int | None, device: torch.device) -> torch.Generator | None:
    return (
        None if seed is None or device.type == "meta" else torch.Generator(device).manual_seed(seed)
    )


def dropped(x: Tensor, ratio: float, seed: int | None) -> tuple[Tensor, Tensor]:
    """The result, and the factor that each element got."""
    factors = torch.empty_like(x, memory_format=torch.contiguous_format)
    factors.bernoulli_(1 - ratio, generator=_generator(seed, x.device)).div_(1 - ratio or 1)
    return x * factors, factors


@operator("Dropout", host=(1, 2), folds=False)
def dropout(op: Op) -> Kernel:
    """The module's mode decides, unless `training_mode` is computed or fed: lowering drops a
    constant one."""

    def run(x: Tensor, ratio: Any = None, training: Any = None) -> tuple[Tensor, Tensor | None]:
        ratio = op.get("ratio", 0.5) if ratio is None else number(ratio)
        active = op.target.training if training is None else number(training)
        mask_type = torch.bool if op.opset >= 10 else x.dtype
        if not active or ratio == 0:
            return x, torch.ones_like(x, dtype=mask_type) if op.has_output(1) else None
        seed = next_seed(op.node)
        if op.get("seed") is not None:
            # NumPy's stream is the one that ONNX's reference draws from.
            draws = np.random.RandomState(seed).uniform(0, 1, math.prod(x.shape))
            mask = torch.from_numpy(draws >= ratio).view(x.shape).to(x.device, non_blocking=True)
            return x * mask / (1 - ratio or 1), mask.to(mask_type)
        if seed is None and not op.has_output(1):
            return functional.dropout(x, ratio), None
        output, factors = dropped(x, ratio, seed)
        return output, factors.bool().to(mask_type) if op.has_output(1) else None

    return run


@operator(
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    fixed=None,
    folds=False,
)
def random(op: Op) -> Kernel:
    device, stated = op.target.device, op.dtype(op.get("dtype", TensorProto.FLOAT))

    def run(like: Tensor | None = None) -> Tensor:
        dtype = stated if like is None or op.get("dtype") else like.dtype
        sizes = op["shape"] if like is None else like.shape
        op.require_size(sizes, dtype)
        output = torch.empty(sizes, dtype=dtype, device=device)
        generator = _generator(next_seed(op.node), device)
        if "Normal" in op.node.op_type:
            return output.normal_(op.get("mean", 0.0), op.get("scale", 1.0), generator=generator)
        return output.uniform_(op.get("low", 0.0), op.get("high", 1.0), generator=generator)

    return run
