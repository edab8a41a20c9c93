"""The geometry that convolutions and pools share."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

PerAxis = int | Sequence[int]


class Window(NamedTuple):
    """Along each axis, tap t joins coarse cell c to fine cell c * stride - padding + t * dilation.

    A strided layer goes from fine to coarse, and a transposed one from coarse to fine.
    """

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @staticmethod
    def of(
        op: str,
        dimensions: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
    ) -> "Window":
        return Window(
            per_axis(op, "kernel_size", kernel_size, dimensions, least=1),
            per_axis(op, "stride", stride, dimensions, least=1),
            per_axis(op, "padding", padding, dimensions, least=0),
            per_axis(op, "dilation", dilation, dimensions, least=1),
        )

    @staticmethod
    def from_flat(sizes: Sequence[int]) -> "Window":
        axes = len(sizes) // 4
        return Window(*(tuple(sizes[at : at + axes]) for at in range(0, len(sizes), axes)))

    def flat(self) -> list[int]:
        """As an operator takes it."""
        return [*self.kernel, *self.stride, *self.padding, *self.dilation]

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    def centred(self, op: str) -> "Window":
        """The window of a submanifold layer with this kernel and dilation."""
        if any(size % 2 == 0 for size in self.kernel):
            raise ValueError(f"{op}: expected kernel_size to be odd, got {list(self.kernel)}")
        padding = tuple(k // 2 * d for k, d in zip(self.kernel, self.dilation, strict=True))
        return Window(self.kernel, (1,) * len(padding), padding, self.dilation)

    def coarse_shape(self, fine: Sequence[int]) -> tuple[int, ...]:
        return tuple(
            (n + 2 * p - d * (k - 1) - 1) // s + 1
            for n, k, s, p, d in zip(fine, *self, strict=True)
        )

    def fine_shape(self, coarse: Sequence[int]) -> tuple[int, ...]:
        return tuple(
            (n - 1) * s - 2 * p + d * (k - 1) + 1
            for n, k, s, p, d in zip(coarse, *self, strict=True)
        )


def per_axis(op: str, name: str, value: Any, dimensions: int, least: int) -> tuple[int, ...]:
    try:
        is_sequence = isinstance(value, (tuple, list, Sequence)) or getattr(value, "ndim", 0) > 0
        values = tuple(map(operator.index, value if is_sequence else [value] * dimensions))
    except TypeError:
        values = ()
    if len(values) != dimensions or (values and not least <= min(values) <= max(values) < 2**31):
        raise ValueError(
            f"{op}: expected {name} to be one integer or {dimensions}, "
            f"from {least} to 2**31 - 1, got {value!r}"
        )
    return values
