import enum
from collections.abc import Sequence

from torch import Tensor

class Reduction(enum.Enum):
    sum = 0
    mean = 1
    max = 2
    max_or_zero = 3

def voxelize(
    op: str,
    points: Tensor,
    batch: Tensor | None,
    origin: Sequence[float],
    size: Sequence[float],
    grid: Sequence[int],
    in_order_of_appearance: bool,
    voxel_of_point: Tensor,
    members: Tensor,
    spans: Tensor,
    indices: Tensor,
    /,
) -> int: ...
def group_rows(op: str, group_of_row: Tensor, members: Tensor, spans: Tensor, /) -> None: ...
def pool_rows(
    op: str,
    reduction: Reduction,
    input: Tensor,
    members: Tensor,
    spans: Tensor | None,
    output: Tensor,
    record: Tensor | None,
    /,
) -> None: ...
def pool_rows_backward(
    op: str,
    reduction: Reduction,
    grad_output: Tensor,
    members: Tensor,
    record: Tensor | None,
    input: Tensor | None,
    output: Tensor | None,
    grad_input: Tensor,
    /,
) -> None: ...
def gather_rows(
    op: str, input: Tensor, members: Tensor, spans: Tensor | None, filler: Tensor, output: Tensor, /
) -> None: ...
def scatter_to_dense(op: str, features: Tensor, indices: Tensor, dense: Tensor, /) -> None: ...
def gather_from_dense(op: str, dense: Tensor, indices: Tensor, features: Tensor, /) -> None: ...
def find_active_cells(op: str, dense: Tensor, active: Tensor, /) -> None: ...
