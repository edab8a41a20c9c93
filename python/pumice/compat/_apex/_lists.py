"""The scaling of many tensors at once."""

from collections.abc import Iterable

import torch
from torch import Tensor

from pumice import _C
from pumice._engine import clipping
from pumice._engine.formats import gradient_operand


def scale_in_place(op: str, tensors: Iterable[Tensor], factor: Tensor) -> None:
    """Each product is float32, and is rounded once. `factor` is read on the device."""
    plain: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        if type(tensor) is Tensor or gradient_operand(tensor) is tensor:
            plain.setdefault(tensor.device, []).append(tensor)
        else:
            tensor.mul_(factor.to(tensor.device))
    for device, each in plain.items():
        work = _C.prepare_gradients(op, each, True)
        work.scale(factor.to(device, torch.float32), clipping.workspace(work, device))
        torch.autograd.graph.increment_version(each)
