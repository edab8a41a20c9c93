"""Convolutions in one to three dimensions."""

import torch
from torch import Tensor

from pumice.graph._ops.layout import pad_with
from pumice.graph._ops.registry import Kernel, Op, operator
from pumice.graph._ops.window import Window

_CONVOLUTIONS: dict[int, Kernel] = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}
_TRANSPOSED: dict[int, Kernel] = {
    1: torch.conv_transpose1d,
    2: torch.conv_transpose2d,
    3: torch.conv_transpose3d,
}


@operator("Conv", weights=(1, 2), folds=False)
def conv(op: Op) -> Kernel:
    window, groups = Window(op), op.get("group", 1)

    def run(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rank = x.ndim - 2
        before, after = window.pads(x.shape[2:], weight.shape[2:])
        if before != after:
            x, before = pad_with(x, before, after), [0] * rank
        output: Tensor = _CONVOLUTIONS[rank](
            x, weight, bias, window.strides(rank), before, window.dilations(rank), groups
        )
        return output

    return run


@operator("ConvTranspose", weights=(1, 2), folds=False)
def conv_transpose(op: Op) -> Kernel:
    window, groups = Window(op), op.get("group", 1)

    def run(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rank, sizes = x.ndim - 2, x.shape[2:]
        strides, dilations = window.strides(rank), window.dilations(rank)
        extra = op.get("output_padding") or [0] * rank
        before, after = window.stated_pads(rank)
        if window.is_same or op.get("output_shape"):
            spans = window.spans(weight.shape[2:])
            wanted = op.get("output_shape") or [sizes[i] * strides[i] for i in range(rank)]
            totals = [
                (sizes[i] - 1) * strides[i] + spans[i] + extra[i] - wanted[i - rank]
                for i in range(rank)
            ]
            # An output larger than the full one grows at its end.
            before = [max(each, 0) for each in window.share(totals)[0]]
            after = [totals[i] - before[i] for i in range(rank)]
        function = _TRANSPOSED[rank]
        if before == after and all(extra[i] < strides[i] for i in range(rank)):
            output: Tensor = function(x, weight, bias, strides, before, extra, groups, dilations)
            return output
        output = function(x, weight, None, strides, 0, 0, groups, dilations)
        output = pad_with(
            output, [-each for each in before], [extra[i] - after[i] for i in range(rank)]
        )
        return output if bias is None else output.add(bias.view(-1, *[1] * rank).to(output.dtype))

    return run
