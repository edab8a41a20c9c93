"""Rotary position embedding: a function such as transformers' `apply_rotary_pos_emb`."""

import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, Literal

import torch
from torch import Tensor

from pumice._op import autocast_dtype
from pumice.nn import functional
from pumice.nn._prepare._conditions import has_kernels
from pumice.nn._prepare._rebind import globals_used, plain_function
from pumice.nn._probe import Recorder, agree, draw, probing
from pumice.nn._probe_code import depends_only_on_arguments

# Anything else, such as a clamp or a look at a value, might not show in a probe.
_OPERATIONS = frozenset(
    {
        *("shape", "size", "dtype", "to", "type_as", "float", "contiguous", "__getitem__"),
        *("unsqueeze", "view", "reshape", "flatten", "chunk", "split", "repeat_interleave"),
        *("cat", "stack", "neg", "add", "sub", "mul"),
    }
)


@dataclass(frozen=True)
class _Rotation:
    interleaved: bool
    # There is an angle for each feature, or for each pair, or the first half is one for each pair.
    angles: Literal["features", "pairs", "half"]
    partial: bool = False  # features beyond the angles pass
    keeps_dtype: bool = False  # even if the angles have a wider one

    def apply(
        self, tensors: tuple[Tensor, ...], cos: Tensor, sin: Tensor, dim: int
    ) -> list[Tensor]:
        angles = [each.unsqueeze(dim) for each in (cos, sin)]
        if self.angles == "half":
            angles = [each[..., : each.shape[-1] // 2] for each in angles]
        if self.angles != "features" and self.interleaved:
            angles = [each.repeat_interleave(2, -1) for each in angles]
        elif self.angles != "features":
            angles = [torch.cat([each, each], -1) for each in angles]
        return [functional.rope(each, *angles, interleaved=self.interleaved) for each in tensors]

    def fits(self, x: Any, cos: Any, sin: Any, dim: int) -> bool:
        if not has_kernels(x, cos, sin) or cos is None or sin is None:
            return False
        width = cos.shape[-1] * (2 if self.angles == "pairs" else 1)
        return bool(
            (x.dim(), cos.dim(), cos.shape, cos.dtype) == (4, 3, sin.shape, sin.dtype)
            and cos.shape[0] in (1, x.shape[0])
            and cos.shape[1] == x.shape[3 - dim]
            and width % 2 == 0
            and (width <= x.shape[3] if self.partial else width == x.shape[3])
            # Under autocast, attention would round a wider result to x's dtype anyway.
            and (self.keeps_dtype or autocast_dtype(cos) == x.dtype or cos.dtype == x.dtype)
        )


def takes_angles(function: object) -> bool:
    plain = plain_function(function)
    return isinstance(plain, FunctionType) and "cos" in inspect.signature(plain).parameters


def fused_rotation(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """A replacement for `function(*tensors, cos, sin, unsqueeze_dim=1)`, if it is a rotation."""
    plain = plain_function(function)
    if not depends_only_on_arguments(plain):
        return None
    return _fused_rotation(function, *filter(callable, globals_used(plain).values()))


@functools.cache
def _fused_rotation(function: Callable[..., Any], *helpers: Any) -> Callable[..., Any] | None:
    """`helpers` are only part of the cache's key, since a library's functions may be patched."""
    parameters = list(inspect.signature(plain_function(function)).parameters)
    count = parameters.index("cos")
    dims = (1, 2) if "unsqueeze_dim" in parameters else (1,)
    with probing():
        rotation = _recognize(function, count, dims)
    if rotation is None:
        return None

    def rotate(*args: Any, **kwargs: Any) -> Any:
        dim = kwargs.get("unsqueeze_dim", 1)
        if (
            len(args) != count + 2
            or len(kwargs) != int("unsqueeze_dim" in kwargs)
            or dim not in dims
        ):
            return function(*args, **kwargs)
        tensors, (cos, sin) = args[:count], args[count:]
        if not all(rotation.fits(each, cos, sin, dim) for each in tensors):
            return function(*args, **kwargs)
        rotated = rotation.apply(tensors, cos, sin, dim)
        return rotated[0] if count == 1 else tuple(rotated)

    return rotate


def _recognize(function: Callable[..., Any], count: int, dims: tuple[int, ...]) -> _Rotation | None:
    def run(tensors: list[Tensor], cos: Tensor, sin: Tensor, dim: int) -> list[Tensor]:
        with Recorder() as recorder:
            result = function(*tensors, cos, sin, **({} if dim == 1 else {"unsqueeze_dim": dim}))
        if not _OPERATIONS.issuperset(call.name for call in recorder.calls):
            raise NotImplementedError
        return [result] if count == 1 else list(result)

    def matches(rotation: _Rotation, passing: int) -> bool:
        try:
            for dim, (batch, length, width) in itertools.product(dims, [(2, 5, 8), (1, 1, 12)]):
                shape = (2, length, width + passing)
                tensors = [draw(*shape[:dim], 3 - i, *shape[dim:]) for i in range(count)]
                angles = width // 2 if rotation.angles == "pairs" else width
                cos, sin = draw(2, batch, length, angles).detach()
                expected = rotation.apply(tuple(tensors), cos, sin, dim)
                if not agree(run(tensors, cos, sin, dim), expected, tensors):
                    return False
        except Exception:
            return False  # it takes other shapes, or does more than a rotation
        return True

    forms = itertools.product((False, True), ("features", "pairs", "half"))
    candidates = (_Rotation(*form) for form in forms if count in (1, 2))  # type: ignore[arg-type]
    rotation = next((each for each in candidates if matches(each, passing=0)), None)
    if rotation is None:
        return None
    cos, sin = draw(2, 1, 2, 2 if rotation.angles == "pairs" else 4)
    try:
        dtype = run([draw(1, 1, 2, 4).bfloat16()] * count, cos, sin, 1)[0].dtype
    except Exception:
        return None
    return replace(rotation, partial=matches(rotation, 6), keeps_dtype=dtype == torch.bfloat16)
