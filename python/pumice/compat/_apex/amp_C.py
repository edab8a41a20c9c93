"""Of apex's extension module of that name, the norm and the scaling of a list of tensors.

Each function sets `noop_flag` to 1 if an input is not finite, and does its work all the same.
The kernels choose their own chunks, so `chunk_size` is not read.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pumice._engine import clipping
from pumice._memory import FLOATING
from pumice._torch import outside_compiler
from pumice._tracing import refuse_tracing
from pumice.compat._apex._lists import scale_in_place

__all__ = ["multi_tensor_l2norm", "multi_tensor_scale"]

_Lists = Sequence[Sequence[Tensor]]


@outside_compiler
@torch.no_grad()
def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, per_tensor: bool | None = None
) -> tuple[Tensor, Tensor]:
    """The joint norm, of shape [1], and each tensor's norm if `per_tensor`. Both are float32."""
    op = "multi_tensor_l2norm"
    _check(op, noop_flag, tensor_lists, 1)
    norms = _flagged_norms(op, noop_flag, tensor_lists[0])
    total = torch.linalg.vector_norm(norms, dim=0, keepdim=True)
    return total.float(), (norms if per_tensor else norms[:0]).float()


@outside_compiler
@torch.no_grad()
def multi_tensor_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, scale: float | Tensor
) -> None:
    """Writes the first list, times `scale`, to the second, which may be the same tensors."""
    op = "multi_tensor_scale"
    _check(op, noop_flag, tensor_lists, 2)
    device = tensor_lists[0][0].device
    if isinstance(scale, Tensor):
        factor = scale.reshape(()).to(device, torch.float32)
    else:
        factor = torch.full((), scale, dtype=torch.float32, device=device)
    only_copies = not isinstance(scale, Tensor) and scale == 1
    _flagged_norms(op, noop_flag, tensor_lists[0])

    sources, targets, unscaled = [], [], []
    for source, target in zip(*tensor_lists, strict=True):
        values = source if source.shape == target.shape else source.reshape(target.shape)
        if only_copies or target.dtype in (source.dtype, torch.float32):
            unscaled.append(target)
        else:
            # Narrowing first would round twice, and could overflow.
            values = values.float() * factor
        if values is not target:
            sources.append(values)
            targets.append(target)
    if targets:
        torch._foreach_copy_(targets, sources)
    if not only_copies:
        scale_in_place(op, unscaled, factor)


def _flagged_norms(op: str, noop_flag: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    norms = clipping.norms(op, list(tensors), 2)
    noop_flag.masked_fill_(clipping.overflowed(norms.sum()).to(noop_flag.device), 1)
    return norms


def _check(op: str, noop_flag: Tensor, tensor_lists: _Lists, count: int) -> None:
    refuse_tracing(op)
    lengths = [len(each) for each in tensor_lists]
    if len(lengths) != count or not lengths[0] or lengths[0] != lengths[-1]:
        raise ValueError(
            f"{op}: expected len(tensor_lists) to be {count}, with equally long lists, none empty, "
            f"got lengths {lengths}"
        )
    if not isinstance(noop_flag, Tensor) or noop_flag.numel() != 1:
        raise ValueError(f"{op}: expected noop_flag to be a tensor of one element, got {noop_flag}")
    device = tensor_lists[0][0].device
    for index, row in enumerate(zip(*tensor_lists, strict=True)):
        for each in row:
            if each.dtype not in FLOATING or each.device != device:
                raise ValueError(
                    f"{op}: expected tensor {index} to be float32, bfloat16 or float16 on "
                    f"{device}, got {each.dtype} on {each.device}"
                )
        if row[0].numel() != row[-1].numel():
            raise ValueError(
                f"{op}: expected output {index} to have {row[0].numel()} elements, as its input "
                f"has, got {row[-1].numel()}"
            )
