"""A layer's scaled weight and gradient, and how the weight is sharded by FSDP2.

A shard has a scale of its own, so an optimizer needs no collective. For the all-gather the ranks
agree on the largest amax and send E4M3, which gives every rank the operand that one process has.
"""

from typing import Any

import torch
from torch import Tensor

from pumice.fp8 import _dispatch, _kernels
from pumice.fp8._kernels import STORAGE, Format
from pumice.fp8._quantize import quantize
from pumice.fp8._store import Store
from pumice.fp8._tensor import ScaledTensor

aten = torch.ops.aten
_ALLOCATIONS = (aten.new_zeros.default, aten.empty_like.default)


class ScaledGradient(ScaledTensor, kind="gradient"):
    """Its clones are ordinary: optimizers such as SGD start their state from one."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is aten.clone.default:
            return _dispatch.on_decoded(func, *args, **(kwargs or {}))
        return _dispatch.run(func, args, kwargs or {})


class GatheredWeight(ScaledTensor, kind="gathered"):
    """FSDP's whole weight, for one pass. Its gradient is ordinary, to be reduced unrounded."""


class ScaledWeight(ScaledTensor, kind="weight"):
    """Stays scaled through the allocations by which FSDP pads and `to_empty` places a weight."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _ALLOCATIONS:
            like = args[0]
            shape = args[1] if len(args) > 1 else like.shape
            if len(shape) == like.dim() and kwargs.get("dtype") is None:
                return like._zeros(shape, kwargs.get("device") or like.device)
        return _dispatch.run(func, args, kwargs)

    def _zeros(self, shape: Any, device: torch.device) -> "ScaledWeight":
        payload = torch.zeros(shape, dtype=STORAGE[self.format], device=device)
        scale = torch.ones((), dtype=torch.float32, device=device)
        store = Store(payload, scale, torch.zeros_like(scale), self.format, used=0)
        return self._wrap(store, self.dtype)

    def fsdp_pre_all_gather(
        self,
        mesh: Any,
        outer_size: torch.Size,
        outer_stride: tuple[int, ...],
        module: torch.nn.Module,
        mp_policy: object,
    ) -> tuple[tuple[Tensor], tuple[Tensor, Tensor, Format]]:
        if self.shape[1:] != outer_size[1:]:
            raise NotImplementedError("FSDP can shard a scaled weight only along dimension 0")
        # Scales by row are taken from the stored weight, so that must travel as it is.
        recipe = getattr(module, "recipe", None)
        format: Format = self.format if recipe is None or recipe.scaling == "row" else "e4m3"
        amax = self.amax.clone()
        if mesh.size() > 1:
            # As integers amaxes are ordered, NaN included.
            maximum = torch.distributed.ReduceOp.MAX
            torch.distributed.all_reduce(amax.view(torch.int32), maximum, mesh.get_group())
        rows = len(self)
        padded_rows = rows if rows == outer_size[0] else -(-outer_size[0] // mesh.size())
        payload = amax.new_empty((padded_rows, *outer_size[1:]), dtype=STORAGE[format])
        payload[rows:] = 0
        scale, _ = _kernels.cast_into(
            self._encoded(), format, known_amax=amax, payload=payload[:rows]
        )
        return (payload,), (scale, amax, format)

    def fsdp_post_all_gather(
        self,
        all_gather_outputs: tuple[Tensor, ...],
        metadata: tuple[Tensor, Tensor, Format],
        param_dtype: torch.dtype,
        *,
        out: ScaledTensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]] | None:
        scale, amax, format = metadata
        if scale.is_cuda:
            # They were made on FSDP's own stream.
            for part in (scale, amax):
                part.record_stream(torch.cuda.current_stream(part.device))
        if out is not None:
            out.scale.copy_(scale)
            out.amax.copy_(amax)
            return None
        (payload,) = all_gather_outputs
        return GatheredWeight(payload, scale, amax, format, param_dtype), (payload,)


def scaled_parameter(values: Tensor, format: Format, requires_grad: bool = True) -> Any:
    weight = ScaledWeight._wrap(quantize(values, format)._store, values.dtype)
    return torch.nn.Parameter(weight, requires_grad)
