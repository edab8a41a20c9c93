import enum
from collections.abc import Sequence
from typing import Any

from torch import Tensor

def version() -> str: ...
def thread_count() -> int: ...
def cpu_backend() -> str: ...
def cpu_backends() -> list[str]: ...
def set_cpu_backend(name: str, /) -> None: ...
def cuda_status() -> str: ...
def set_simt_order(name: str, /) -> None: ...  # Only in builds with the executor.
def advise_huge_pages(tensor: Tensor, /) -> None: ...

# batch_size, spatial_shape, indices, keys, order
SparseSites = tuple[int, Sequence[int], Tensor, Tensor, Tensor | None]
# kernel, stride, padding, dilation
SparseWindow = Sequence[Sequence[int]]

def sparse_index(
    indices: Tensor, sites: SparseSites, allow_duplicates: bool, /
) -> tuple[bool, int]: ...
def sparse_spread(
    sites: SparseSites, window: SparseWindow, transposed: bool, output_shape: Sequence[int], /
) -> Tensor: ...
def sparse_decode(sites: SparseSites, /) -> None: ...
def sparse_link(
    coarse: SparseSites,
    fine: SparseSites,
    window: SparseWindow,
    submanifold: bool,
    neighbours: Tensor,
    /,
) -> None: ...
def sparse_reverse(neighbours: Tensor, order: Tensor | None, reversed: Tensor, /) -> None: ...
def sparse_sort_by_mask(
    neighbours: Tensor, order: Tensor | None, sorted: Tensor, sorted_order: Tensor | None, /
) -> None: ...
def sparse_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    output: Tensor,
    tables: list[Tensor],
    orders: list[Tensor | None],
    mirrored: bool,
    implicit: bool,
    /,
) -> None: ...
def sparse_conv_weight_gradient(
    input: Tensor,
    grad_output: Tensor,
    grad_weight: Tensor,
    tables: list[Tensor],
    orders: list[Tensor | None],
    mirrored: bool,
    implicit: bool,
    /,
) -> None: ...
def sparse_conv_bias_gradient(grad_output: Tensor, grad_bias: Tensor, /) -> None: ...

class Rule(enum.Enum):
    sgd = 0
    adam = 1
    rmsprop = 2
    adagrad = 3
    lion = 4
    ademamix = 5
    assign = 6

class Trust(enum.Enum):
    none = 0
    lamb = 1
    lars = 2
    clip = 3

class Codec(enum.IntEnum):
    float32 = 0
    tapered_signed = 1
    tapered_unsigned = 2
    dynamic_signed = 3
    dynamic_unsigned = 4
    dynamic_positive = 5

class TableTask(enum.Enum):
    decode = 0
    encode = 1
    measure_and_encode = 2

# Its fields are those of src/optim/options.h.
class StepOptions: ...

class PreparedStep:
    def workspace_bytes(self) -> int: ...
    def run(self, workspace: Tensor, /) -> None: ...

class PreparedGradients:
    def workspace_bytes(self) -> int: ...
    def sum_squares(self, sums: Tensor, workspace: Tensor, /) -> None: ...
    def scale(self, factor: Tensor, workspace: Tensor, /) -> None: ...

def check_step_options(op: str, options: StepOptions, /) -> None: ...
def prepare_step(
    op: str,
    options: StepOptions,
    entries: list[Any],
    lr: Tensor | None,
    loss_scale: Tensor | None,
    skip: Tensor | None,
    clip_factors: Tensor | None,
    /,
) -> PreparedStep: ...
def prepare_gradients(op: str, tensors: list[Tensor], writable: bool, /) -> PreparedGradients: ...
def run_table_task(
    op: str,
    task: TableTask,
    values: Tensor,
    codes: Tensor,
    scales: Tensor,
    table: Tensor,
    block_size: int,
    /,
) -> None: ...
def tapered_levels(is_signed: bool, /) -> list[float]: ...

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
def norm_forward(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    output: Tensor,
    sum: Tensor | None,
    statistics: Tensor | None,
    width: int,
    eps: float,
    centered: bool,
    round_each_step: bool,
    /,
) -> None: ...
def norm_backward(
    grad_output: Tensor,
    grad_sum: Tensor | None,
    saved: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    grad_input: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
    width: int,
    centered: bool,
    from_output: bool,
    weight_floor: float,
    /,
) -> None: ...
