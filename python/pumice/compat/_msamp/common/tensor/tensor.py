"""A ScalingTensor is a `pumice.fp8.ScaledTensor`, which gains MS-AMP's attributes here."""

from typing import Any

import torch
from torch import Tensor

from pumice.compat._msamp.common.dtype.dtypes import FORMATS, QTYPES, Dtypes, QType
from pumice.compat._msamp.common.tensor.meta import ScalingMeta
from pumice.fp8 import ScaledTensor


class Unscaled(Tensor):
    """A ScalingTensor of float32 or bfloat16, whose scale is always 1."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @property
    def value(self) -> Tensor:
        return self.as_subclass(Tensor)

    @property
    def qtype(self) -> QType:
        return Dtypes.dtype_to_qtype[self.dtype]

    @property
    def meta(self) -> ScalingMeta:
        amax = self.abs().max().float().view(1) if self.numel() else None
        return ScalingMeta(self.qtype, amax=amax).to(self.device)

    def has_inf_or_nan(self) -> bool:
        return not bool(self.isfinite().all())


class _AnyScaled(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, ScaledTensor | Unscaled)


class ScalingTensor(metaclass=_AnyScaled):
    """`value * meta.scale_inv`. It shares the memory of both."""

    def __new__(cls, value: Tensor, meta: ScalingMeta) -> Any:
        dtype = Dtypes.get_dtype_from_qtype(meta.qtype)
        if value.dtype != dtype:
            raise TypeError(
                f"ScalingTensor: expected the value of a {meta.qtype.name} tensor to be {dtype}, "
                f"got {value.dtype}"
            )
        meta.to(value.device)
        if meta.qtype not in FORMATS:
            unit = bool(meta.scale_inv == 1)
            return (value if unit else value * meta.scale_inv).detach().as_subclass(Unscaled)
        result = ScaledTensor(
            value.detach().contiguous(), meta.scale_inv.view(()), meta.amax[0], FORMATS[meta.qtype]
        )
        # Casts trust amax, and a meta that was made by hand has none.
        if not bool(result.amax) and result.numel():
            result.amax.copy_(result.float().abs().max())
        return result


def _meta(tensor: ScaledTensor) -> ScalingMeta:
    qtype = QTYPES[tensor.format]
    return ScalingMeta(qtype, tensor.scale.reciprocal(), tensor.scale, tensor.amax.view(-1))


def _has_inf_or_nan(tensor: ScaledTensor) -> bool:
    """The amax also tells of other ranks, but after an optimizer's step only of finite weights."""
    return not bool(tensor.amax.isfinite().all() & tensor.isfinite().all())


def _fp8_transpose(tensor: ScaledTensor) -> Tensor:
    if tensor.format == "float16":
        raise TypeError("fp8_transpose: expected an FP8 tensor, got a kFloat16 one")
    return tensor.t().contiguous()


_ATTRIBUTES: dict[str, Any] = {
    "value": property(lambda tensor: tensor.payload),
    "qtype": property(lambda tensor: QTYPES[tensor.format]),
    "meta": property(_meta),
    "has_inf_or_nan": _has_inf_or_nan,
    "fp8_transpose": _fp8_transpose,
}
for _name, _attribute in _ATTRIBUTES.items():
    setattr(ScaledTensor, _name, _attribute)
