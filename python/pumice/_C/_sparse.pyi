from collections.abc import Sequence

from torch import Tensor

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
def sparse_index_and_spread(
    indices: Tensor,
    sites: SparseSites,
    allow_duplicates: bool,
    window: SparseWindow,
    transposed: bool,
    output_shape: Sequence[int],
    /,
) -> tuple[bool, int, Tensor]: ...
def sparse_assert_same(indices: Tensor, sites: SparseSites, /) -> None: ...
def count_of_device_reads() -> int: ...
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
