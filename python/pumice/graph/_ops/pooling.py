"""Pools in one to three dimensions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pumice.graph._ops.layout import pad_with
from pumice.graph._ops.registry import Kernel, Op, operator, plain
from pumice.graph._ops.window import Window

_MAX: dict[int, Kernel] = {n: getattr(functional, f"max_pool{n}d") for n in (1, 2, 3)}
_AVERAGE: dict[int, Kernel] = {n: getattr(functional, f"avg_pool{n}d") for n in (1, 2, 3)}


def _spatial(x: Tensor) -> list[int]:
    return list(range(2, x.ndim))


plain("GlobalAveragePool", lambda x: x.mean(_spatial(x), keepdim=True))
plain("GlobalMaxPool", lambda x: x.amax(_spatial(x), keepdim=True))


@operator("GlobalLpPool")
def global_lp_pool(op: Op) -> Kernel:
    p = op.get("p", 2)
    return lambda x: torch.linalg.vector_norm(x, p, _spatial(x), keepdim=True)


class _Pool(Window):
    def __init__(self, op: Op) -> None:
        super().__init__(op)
        self.kernel: list[int] = op["kernel_shape"]
        self.rank = len(self.kernel)
        self.steps, self.gaps = self.strides(self.rank), self.dilations(self.rank)
        self._ceil = bool(op.get("ceil_mode", 0)) and self.auto_pad in ("NOTSET", "")

    def margins(self, sizes: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
        """The padding before, the padding after, and the latter with ceil_mode's overhang."""
        before, after = self.pads(sizes, self.kernel)
        reach = list(after)
        if self._ceil:
            for i, span in enumerate(self.spans(self.kernel)):
                last_start = -((span - sizes[i] - before[i] - after[i]) // self.steps[i])
                last_start *= self.steps[i]
                # A window must not start in the padding after the input.
                if last_start >= sizes[i] + before[i]:
                    last_start -= self.steps[i]
                reach[i] = last_start + span - sizes[i] - before[i]
        return before, after, reach

    def torch_can_pad(self, before: list[int], reach: list[int]) -> bool:
        fits = all(0 <= pad <= size // 2 for pad, size in zip(before, self.kernel, strict=True))
        return fits and before == reach

    def windows(self, padded: Tensor) -> Tensor:
        """A view with each window's elements in further dimensions."""
        for i, span in enumerate(self.spans(self.kernel)):
            padded = padded.unfold(2 + i, span, self.steps[i])[..., :: self.gaps[i]]
        return padded

    def sums(self, padded: Tensor) -> Tensor:
        return self.windows(padded).sum(list(range(-self.rank, 0)))


@operator("MaxPool", folds=False)
def max_pool(op: Op) -> Kernel:
    pool, column_major = _Pool(op), op.choice("storage_order", 0, 1)
    function, with_indices = _MAX[pool.rank], op.has_output(1)

    def run(x: Tensor) -> tuple[Tensor, Tensor | None]:
        before, _, reach = pool.margins(x.shape[2:])
        if x.is_floating_point() and not with_indices and pool.torch_can_pad(before, reach):
            return function(x, pool.kernel, pool.steps, before, pool.gaps), None
        padded = pad_with(x if x.is_floating_point() else x.float(), before, reach, -math.inf)
        output, found = function(padded, pool.kernel, pool.steps, 0, pool.gaps, return_indices=True)
        if not with_indices:
            return output.to(x.dtype), None
        numbers = torch.arange(x.numel(), device=x.device).view(x.shape)
        if column_major:
            flipped = numbers.view(x.shape[:2] + x.shape[2:][::-1])
            numbers = flipped.permute(0, 1, *reversed(_spatial(x)))
        numbers = pad_with(numbers, before, reach).flatten(2)
        return output.to(x.dtype), numbers.gather(2, found.flatten(2)).view(found.shape)

    return run


@operator("AveragePool", folds=False)
def average_pool(op: Op) -> Kernel:
    pool, count_pads = _Pool(op), bool(op.get("count_include_pad", 0))

    def run(x: Tensor) -> Tensor:
        before, after, reach = pool.margins(x.shape[2:])
        # torch's pool in three dimensions refuses an input smaller than its kernel.
        is_plain = max(pool.gaps) == 1 and after == reach and (pool.rank < 3 or not any(before))
        if is_plain and pool.torch_can_pad(before, reach):
            mean: Tensor = _AVERAGE[pool.rank](
                x, pool.kernel, pool.steps, before, False, count_pads
            )
            return mean
        if count_pads and max(pool.gaps) > 1:
            # With dilations, ONNX's tests count ceil_mode's overhang as padding too.
            after = reach
        counted = pad_with(x.new_ones(1, 1, *x.shape[2:]), before, after, count_pads)
        overhang = [end - pad for end, pad in zip(reach, after, strict=True)]
        counts = pool.sums(pad_with(counted, [0] * pool.rank, overhang))
        return pool.sums(pad_with(x, before, reach)) / counts

    return run


@operator("LpPool", folds=False)
def lp_pool(op: Op) -> Kernel:
    pool, p = _Pool(op), op.get("p", 2)

    def run(x: Tensor) -> Tensor:
        before, _, reach = pool.margins(x.shape[2:])
        windows = pool.windows(pad_with(x, before, reach))
        norms: Tensor = torch.linalg.vector_norm(windows, p, list(range(-pool.rank, 0)))
        return norms

    return run
