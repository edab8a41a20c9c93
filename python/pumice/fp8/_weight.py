"""Turns an ordinary parameter into a scaled one."""

from typing import Any

import torch
from torch import Tensor

from pumice._torch import is_replaceable
from pumice.fp8._kernels import Format
from pumice.fp8._quantize import quantize

# The attribute of a parameter whose optimizer steps scaled weights and reads scaled gradients.
TAKEN = "_pumice_fp8_taken"


def scaled_parameter(values: Tensor, format: Format, requires_grad: bool = True) -> Any:
    weight = quantize(values, format)
    weight._store.keeps_writes = True
    return torch.nn.Parameter(weight, requires_grad)


def can_scale(weight: Tensor) -> bool:
    """Not while DDP, a graph or a gradient hook holds it, nor as a part of a flat buffer."""
    return (
        type(weight) is torch.nn.Parameter
        and (weight.is_cpu or weight.is_cuda)
        and weight.is_contiguous()
        and weight.untyped_storage().nbytes() == weight.nbytes
        and is_replaceable(weight)
    )


@torch.inference_mode(False)
def scale_in_place(weight: Any, format: Format) -> None:
    """The parameter stays the same object.

    A conversion leaves earlier state dicts as they were, as `half()` does. Building an optimizer
    does not cut them off.
    """
    scaled, memory = scaled_parameter(weight, format, weight.requires_grad), weight.data
    if weight.grad_dtype != weight.dtype:
        scaled.grad_dtype = weight.grad_dtype
    scaled.grad = weight.grad
    vars(scaled).update(vars(weight))
    torch.utils.swap_tensors(weight, scaled)
    del scaled  # It is the old tensor now, and would count as an alias.
    if TAKEN in vars(weight):
        weight._store.plain = memory
        weight._store.note_encoded()
