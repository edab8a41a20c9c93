"""Makes each row of a result from a list of an operand's rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pumice import _C
from pumice._C import Reduction
from pumice._op import Saved, define
from pumice._tracing import refuse_tracing
from pumice.sparse import _formulas
from pumice.sparse._sites import outside_graph


class RowLists(NamedTuple):
    """Either an int32 table [lists, slots] with -1 in its gaps, or runs of a vector.

    Attributes:
        members: The table or the vector.
        spans: For a vector, int32 [lists, 2]: where each run starts, and its length.
    """

    members: Tensor
    spans: Tensor | None = None

    @property
    def count_of_lists(self) -> int:
        return len(self.members if self.spans is None else self.spans)


def group(op: str, group_of_row: Tensor, groups: int) -> RowLists:
    """The rows of each group, from an int32 vector that has -1 for a row in none."""
    members = group_of_row.new_empty(len(group_of_row))
    spans = group_of_row.new_empty((groups, 2))
    refuse_tracing("pumice.sparse")
    _C.group_rows(op, group_of_row, members, spans)
    return RowLists(members, spans)


def gather(op: str, rows: Tensor, lists: RowLists, slots: int, filler: Tensor) -> Tensor:
    """[lists, slots, channels], without a gradient. `filler` is one row, or one for each list."""
    output = rows.new_empty((lists.count_of_lists, slots, rows.shape[1]))
    refuse_tracing("pumice.sparse")
    _C.gather_rows(op, plain(rows), *lists, filler, output)
    return output


def reduce(
    op: str, rows: Tensor, lists: RowLists, reduction: Reduction, record: Tensor | None = None
) -> Tensor:
    """[lists, channels], without a gradient."""
    output = rows.new_empty((lists.count_of_lists, rows.shape[1]))
    refuse_tracing("pumice.sparse")
    _C.pool_rows(op, reduction, plain(rows), *lists, output, record)
    return output


def new_record(rows: Tensor, lists: int, reduction: str) -> Tensor | None:
    """Where `reduce` notes what the gradient needs: a mean's counts, or the rows of a maximum."""
    if reduction not in ("mean", "max"):
        return None
    return rows.new_empty((lists, rows.shape[1] if reduction == "max" else 1), dtype=torch.int32)


def reduce_backward(
    op: str, grad_output: Tensor, reverse: Tensor, reduction: Reduction, *saved: Tensor | None
) -> Tensor:
    """`saved` is the record, and for `max_or_zero` the input and the output."""
    grad = grad_output.new_empty((len(reverse), grad_output.shape[1]))
    record, input, output = (None if each is None else plain(each) for each in saved)
    refuse_tracing("pumice.sparse")
    _C.pool_rows_backward(op, reduction, plain(grad_output), reverse, record, input, output, grad)
    return grad


@outside_graph
def pool(
    op: str, rows: Tensor, lists: RowLists, reverse: Callable[[], Tensor], reduction: Reduction
) -> Tensor:
    """`reverse` is called only for a gradient, and gives the table of each row's lists."""
    goes_back = rows.requires_grad and torch.is_grad_enabled()
    output: Tensor = _Pool.apply(
        plain(rows), op, lists, reverse() if goes_back else None, reduction
    )
    return output


def plain(tensor: Tensor) -> Tensor:
    """As the kernels read it."""
    return tensor.resolve_neg().contiguous()


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        op: str,
        lists: RowLists,
        reverse: Tensor | None,
        reduction: Reduction,
    ) -> Tensor:
        record = None if reverse is None else new_record(rows, lists.count_of_lists, reduction.name)
        output = reduce(op, rows, lists, reduction, record)
        compared = (rows, output) if reduction == Reduction.max_or_zero else (None, None)
        ctx.save_for_backward(record, *compared)
        # A cached table may date from inference mode, and could then not be saved.
        ctx.op, ctx.reverse, ctx.reduction = op, reverse, reduction
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grad = reduce_backward(ctx.op, grad_output, ctx.reverse, ctx.reduction, *ctx.saved_tensors)
        if torch.is_grad_enabled():
            grad = _LastDerivative.apply(grad, grad_output, ctx.op)
        return grad, None, None, None, None


class _LastDerivative(torch.autograd.Function):
    """With torch's `once_differentiable`, `autograd.grad` would drop the term unnoticed."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, grad_output: Tensor, op: str) -> Tensor:
        ctx.op = op
        return grad.detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError(f"{ctx.op}: second derivatives are not supported")


def refuse_second_derivative(*_: Any) -> tuple[Tensor]:
    raise RuntimeError("sparse pooling: second derivatives are not supported")


def _groups_forward(
    rows: Tensor,
    group_of_row: Tensor,
    groups: int,
    reduction: str,
    op: str,
    *,
    run: bool = True,
) -> tuple[Tensor, Tensor | None]:
    record = new_record(rows, groups, reduction)
    if not run:
        return rows.new_empty((groups, rows.shape[1])), record
    return reduce(op, rows, group(op, group_of_row, groups), Reduction[reduction], record), record


def _groups_save(needs: Any, outputs: Any, *arguments: Any) -> Saved:
    return (arguments[1], outputs[1]), arguments[3:]


def _groups_backward(
    grad: Tensor,
    group_of_row: Tensor,
    record: Tensor | None,
    reduction: str,
    op: str,
    *,
    run: bool = True,
) -> tuple[Tensor]:
    if not run:
        return (grad.new_empty((group_of_row.shape[0], grad.shape[1])),)
    reverse = group_of_row[:, None]
    return (reduce_backward(op, grad, reverse, Reduction[reduction], record, None, None),)


# For a graph: reduces the rows of each group, given an int32 vector that has -1 for a row in none.
pool_groups = define(
    "sparse_pool_groups",
    _groups_forward,
    _groups_save,
    _groups_backward,
    lambda *arguments: _formulas.pool_groups(*arguments[:4]),
    backward_formula=refuse_second_derivative,
    capturable=False,
)
