"""Resampling."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pumice.graph._ops.registry import Kernel, Op, Unsupported, operator

_COORDINATES = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("align_corners", "asymmetric", "tf_crop_and_resize"),
)
_ROUNDING: dict[str, Kernel] = {
    "round_prefer_floor": lambda x: (x - 0.5).ceil(),
    "round_prefer_ceil": lambda x: (x + 0.5).floor(),
    "floor": torch.floor,
    "ceil": torch.ceil,
}
_TORCH_MODES = {
    ("linear", 1): "linear",
    ("linear", 2): "bilinear",
    ("linear", 3): "trilinear",
    ("cubic", 2): "bicubic",
}


@dataclass(frozen=True)
class _Axis:
    """`exact` is the output's size before rounding; `start` and `end` are the region's bounds."""

    index: int
    size: int
    output: int
    exact: float
    start: float = 0.0
    end: float = 1.0


class _Resizer:
    def __init__(self, op: Op) -> None:
        self.op = op
        self.mode = op.choice("mode", "nearest", "linear", "cubic")
        self.coordinates = op.choice("coordinate_transformation_mode", *_COORDINATES)
        self.rounding = op.choice("nearest_mode", *_ROUNDING)
        self.policy = op.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
        self.is_old = op.opset < 11 or op.node.op_type == "Upsample"
        if self.is_old:
            self.coordinates, self.rounding = "asymmetric", "floor"
        self.cubic = op.get("cubic_coeff_a", -0.75)

    def axes(
        self, shape: torch.Size, region: list[float], scales: list[float], sizes: list[int]
    ) -> list[_Axis]:
        indices = [axis % len(shape) for axis in self.op.get("axes", range(len(shape)))]
        old = [shape[axis] for axis in indices]
        exact: list[float] = list(sizes)
        if not sizes:
            exact = [size * scale for size, scale in zip(old, scales, strict=True)]
            sizes = [int(np.float32(each)) for each in exact]
        elif self.policy != "stretch":
            ratios = [new / size for new, size in zip(sizes, old, strict=True)]
            scale = min(ratios) if self.policy == "not_larger" else max(ratios)
            exact = [size * scale for size in old]
            sizes = [int(each + 0.5) for each in exact]
        if not region or self.coordinates != "tf_crop_and_resize":
            region = [0.0] * len(old) + [1.0] * len(old)
        bounds = region[: len(old)], region[len(old) :]
        axes = [_Axis(*each) for each in zip(indices, old, sizes, exact, *bounds, strict=True)]
        return [a for a in axes if a != _Axis(a.index, a.size, a.size, a.size)]

    def sources(self, axis: _Axis) -> Tensor:
        """Where each output element lies in the input."""
        x = torch.arange(axis.output, dtype=torch.float64, device="cpu")
        last = axis.size - 1
        if self.coordinates == "asymmetric":
            return x * axis.size / axis.exact
        if self.coordinates == "align_corners":
            return x * last / (axis.output - 1) if axis.output > 1 else x
        if self.coordinates == "tf_crop_and_resize":
            fraction = x / (axis.output - 1) if axis.output > 1 else x + 0.5
            return (axis.start + fraction * (axis.end - axis.start)) * last
        if self.coordinates == "pytorch_half_pixel" and axis.output == 1:
            return x
        centers = (x + 0.5) * axis.size / axis.exact
        if self.coordinates == "half_pixel_symmetric":
            centers += axis.size / 2 * (1 - axis.output / axis.exact)
        return centers if self.coordinates == "tf_half_pixel_for_nn" else centers - 0.5

    def taps(self, axis: _Axis, sources: Tensor) -> tuple[Tensor, Tensor]:
        """The indices and the weights that make each output element, both [output, taps]."""
        stretch = max(axis.size / axis.exact, 1) if self.op.get("antialias") else 1
        reach = math.ceil((1 if self.mode == "linear" else 2) * stretch)
        indices = sources.floor().unsqueeze(1) + torch.arange(1 - reach, reach + 1, device="cpu")
        d, a = (indices - sources.unsqueeze(1)).abs() / stretch, self.cubic
        if self.mode == "linear":
            weights = (1 - d).clamp(min=0)
        else:
            far = (((d - 5) * d + 8) * d - 4) * a * (d < 2)
            weights = torch.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, far)
        if self.op.get("exclude_outside"):
            weights = weights * ((indices >= 0) & (indices < axis.size))
        total = weights.sum(1, keepdim=True)
        return indices.clamp(0, axis.size - 1).long(), weights / total.masked_fill(total == 0, 1)

    def along(self, x: Tensor, axis: _Axis) -> Tensor:
        def sent(table: Tensor, dtype: torch.dtype) -> Tensor:
            return table.to(x.device, dtype, non_blocking=True)

        sources, column = self.sources(axis), (-1, *[1] * (x.ndim - 1 - axis.index))
        if self.mode == "nearest":
            rounding = "ceil" if self.is_old and axis.exact < axis.size else self.rounding
            nearest = _ROUNDING[rounding](sources).clamp(0, axis.size - 1)
            output = x.index_select(axis.index, sent(nearest, torch.int64))
        else:
            indices, weights = self.taps(axis, sources)
            indices, weights = sent(indices.T, torch.int64), sent(weights.T, x.dtype)
            output = x.index_select(axis.index, indices[0]) * weights[0].view(column)
            for index, weight in zip(indices[1:], weights[1:], strict=True):
                output = output.addcmul(x.index_select(axis.index, index), weight.view(column))
        if self.coordinates != "tf_crop_and_resize":
            return output
        outside = sent((sources < 0) | (sources > axis.size - 1), torch.bool).view(column)
        return output.masked_fill(outside, self.op.get("extrapolation_value", 0.0))

    def in_torch(self, x: Tensor, axes: list[_Axis], shape: list[int]) -> Tensor | None:
        """The result of torch's own kernel, where that computes the same."""
        if not x.is_floating_point() or not 3 <= x.ndim <= 5 or not x.numel():
            return None
        if any(a.index < 2 or a.exact != a.output or a.output < 2 for a in axes):
            return None
        output: Tensor | None = None
        if (self.mode, self.coordinates, self.rounding) == ("nearest", "asymmetric", "floor"):
            if all(a.output % a.size == 0 for a in axes):
                output = functional.interpolate(x, shape[2:])
        elif self.coordinates in ("half_pixel", "pytorch_half_pixel", "align_corners"):
            mode = _TORCH_MODES.get((self.mode, x.ndim - 2))
            is_plain = not self.op.get("antialias") and not self.op.get("exclude_outside")
            if mode and is_plain and self.cubic == -0.75:
                aligned = self.coordinates == "align_corners"
                output = functional.interpolate(x, shape[2:], mode=mode, align_corners=aligned)
        return output


@operator("Resize", "Upsample", host=(1, 2, 3), former=("scales",), folds=False)
def resize(op: Op) -> Kernel:
    resizer = _Resizer(op)
    if op.opset < 7:
        raise Unsupported("the definition of opset 1")

    def run(x: Tensor, *settings: list[float] | None) -> Tensor:
        padded = (None, *settings, None) if resizer.is_old else (*settings, None, None)
        region, scales, sizes = (list(each or ()) for each in padded[:3])
        axes = resizer.axes(x.shape, region, scales, [int(size) for size in sizes])
        shape = list(x.shape)
        for axis in axes:
            shape[axis.index] = axis.output
        op.require_size(shape, x.dtype)
        output = resizer.in_torch(x, axes, shape)
        if output is None:
            is_exact = resizer.mode == "nearest" or x.is_floating_point()
            output = x if is_exact else x.double()
            for axis in axes:
                output = resizer.along(output, axis)
            if not is_exact:
                bounds = torch.iinfo(x.dtype)
                output = output.round().clamp(bounds.min, bounds.max).to(x.dtype)
        return output

    return run


@operator("GridSample", folds=False)
def grid_sample(op: Op) -> Kernel:
    mode = op.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic")
    mode = f"bi{mode}" if mode in ("linear", "cubic") else mode
    padding = op.choice("padding_mode", "zeros", "border", "reflection")
    aligned = bool(op.get("align_corners", 0))
    return lambda x, grid: functional.grid_sample(x, grid.to(x.dtype), mode, padding, aligned)
