"""spconv's tensor. Its users change its parts freely, so each layer checks them on entry."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pumice.compat._spconv.core import ConvAlgo
from pumice.compat._spconv.pytorch._pairs import pair_lists
from pumice.compat._spconv.tools import CUDAKernelTimer
from pumice.sparse._internal import (
    AnySites,
    Carrier,
    NeighbourMap,
    RecordedSites,
    Sites,
    Spread,
    current,
    differ,
    from_dense,
    is_recording,
    outside_graph,
    per_axis,
    teach_deepspeed,
    to_dense,
)

__all__ = ["ConvAlgo", "IndiceData", "SparseConvTensor", "expand_nd", "scatter_nd"]

_NO_GRID = torch.empty(0, dtype=torch.float32, device="cpu")
_warned_of_duplicates = False


def expand_nd(ndim: int, val: Any) -> list[int]:
    return list(per_axis("expand_nd", "val", val, ndim, least=0))


def scatter_nd(indices: Tensor, updates: Tensor, shape: Sequence[int]) -> Tensor:
    """Zeros, but for `updates` at the places that the last axis of `indices` names."""
    result = updates.new_zeros(tuple(shape))
    result[indices.long().unbind(-1)] = updates
    return result


class IndiceData:
    """What an `indice_key` names: a layer's geometry, its pairs, and the cells on either side.

    spconv's forms of the pairs are made when they are first read. No layer computes from them.
    """

    voxel_num = None

    def __init__(self, map: NeighbourMap, is_subm: bool, algo: ConvAlgo | None) -> None:
        self._map = map
        self.is_subm = is_subm
        self.algo = algo
        self.spatial_shape = list(map.input.spatial_shape)
        self.out_spatial_shape = list(map.output.spatial_shape)
        self.ksize, self.stride, self.padding, self.dilation = (list(each) for each in map.window)

    @property
    def indices(self) -> Tensor:
        return current(self._map.input).copy_of_indices()

    @property
    def out_indices(self) -> Tensor:
        return current(self._map.output).copy_of_indices()

    @property
    def indice_pairs(self) -> Tensor:
        """[2, taps, input rows]: each tap's input rows and its output rows, padded with -1."""
        return self._lists[0]

    @property
    def indice_pair_num(self) -> Tensor:
        return self._lists[1]

    @property
    def pair_fwd(self) -> Tensor:
        """[taps, output rows]: the input row, or -1."""
        return self._tables[0]

    @property
    def pair_bwd(self) -> Tensor:
        """[taps, input rows]: the output row, or -1."""
        return self._tables[1]

    # Outside inference mode, so that they count their versions, which `.data` starts from 0.
    @cached_property
    def _lists(self) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False):
            return pair_lists(self._map, self.is_subm)

    @cached_property
    def _tables(self) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False):
            return self._map.sources().clone().data, self._map.targets().clone().data

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_lists", "_tables")}

    def _check_unedited(self, op: str) -> None:
        """In spconv, the layers that reuse a key would compute from the edited pairs."""
        made = vars(self)
        if any(each._version for each in made.get("_lists", ()) + made.get("_tables", ())):
            raise ValueError(
                f"{op}: the pairs of its indice_key were changed in place, which Pumice's layers "
                "cannot follow; change a clone of them"
            )


@dataclass
class _Checked:
    """The sites last found for a tensor. Its shallow copies share this, and so their maps."""

    sites: AnySites | None = None


class SparseConvTensor(Carrier):
    # No layer reads these. Code such as TRELLIS's copies them from one tensor to the next.
    thrust_allocator: Any = None
    int8_scale: Any = None
    _timer = CUDAKernelTimer(False)

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Sequence[int],
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Any, IndiceData] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: ConvAlgo | None = None,
    ) -> None:
        if benchmark or enable_timer:
            warnings.warn(
                "SparseConvTensor: Pumice records no timings; use torch.profiler", stacklevel=2
            )
        self._features = features
        self.indices = indices
        self.spatial_shape = [_size(size) for size in spatial_shape]
        # mmdetection3d passes `coors[-1, 0] + 1`, which each layer would have to wait for.
        self.batch_size = _size(batch_size) if isinstance(batch_size, Tensor) else batch_size
        self.grid: Tensor | None = _NO_GRID if grid is None else grid
        self.voxel_num = voxel_num
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.benchmark = benchmark
        self.benchmark_record: dict[str, Any] = {}
        self.force_algo = force_algo
        self._checked = _Checked()

    @classmethod
    def from_dense(cls, x: Tensor) -> "SparseConvTensor":
        """From [batch, *cells, channels]."""
        return cls._on(*from_dense(x, channels_first=False))

    @classmethod
    def _on(cls, sites: AnySites, features: Tensor) -> "SparseConvTensor":
        tensor = cls(features, sites.copy_of_indices(), sites.spatial_shape, sites.batch_size)
        tensor._checked.sites = sites
        return tensor

    @property
    def features(self) -> Tensor:
        return self._features

    @features.setter
    def features(self, value: Tensor) -> None:
        raise ValueError(
            "SparseConvTensor: features cannot be assigned; write x = x.replace_feature(features)"
        )

    @property
    def spatial_size(self) -> int:
        return math.prod(self.spatial_shape)

    @property
    def is_quantized(self) -> bool:
        return self._features.dtype == torch.qint8

    def q_scale(self) -> float:
        if not self.is_quantized:
            raise ValueError(f"q_scale: expected qint8 features, got {self._features.dtype}")
        return self._features.q_scale()

    def dequantize(self) -> "SparseConvTensor":
        return self.replace_feature(self._features.dequantize())

    def shadow_copy(self) -> "SparseConvTensor":
        return self.replace_feature(self._features)

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        """The row count may differ, until the next layer."""
        tensor = object.__new__(SparseConvTensor)
        tensor.__dict__.update(self.__dict__)
        tensor._features = feature
        tensor.spatial_shape = [_size(size) for size in self.spatial_shape]
        return tensor

    def select_by_index(self, valid_indices: Tensor) -> "SparseConvTensor":
        tensor = self.replace_feature(self._features[valid_indices])
        tensor.indices, tensor.indice_dict = self.indices[valid_indices], {}
        return tensor

    def find_indice_pair(self, key: Any) -> IndiceData | None:
        return None if key is None else self.indice_dict.get(key)

    def dense(self, channels_first: bool = True) -> Tensor:
        return to_dense(self._features, self._sites(), channels_first)

    def minus(self) -> "SparseConvTensor":
        return self.replace_feature(-self._features)

    def __add__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        """Row by row: the indices are not compared."""
        if isinstance(other, SparseConvTensor):
            return self.replace_feature(self._features + other._features)
        if isinstance(other, Tensor):
            return self.replace_feature(self._features + other)
        return NotImplemented

    __radd__ = __add__

    def __dir__(self) -> list[str]:
        """OpenPCDet and mmdetection3d call this in each block. `object`'s would break a graph."""
        return [*dir(type(self)), *self.__dict__]

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self._features.shape}]"

    def _take_indices(self, indices: Tensor) -> None:
        self.indices = indices

    def _start_from(self, indices: Tensor, spatial_shape: Sequence[int], batch_size: int) -> None:
        SparseConvTensor.__init__(self, self._features, indices, spatial_shape, batch_size)

    def _sites(
        self, key: Any = None, spread_of: Callable[[Sequence[int]], Spread | None] | None = None
    ) -> AnySites:
        """Checks the tensor as it now is. Sites, and their maps, are reused only if still true.

        `spread_of` a spatial shape is what the calling layer will need of new sites.
        """
        entry = self.find_indice_pair(key)
        keyed = None if entry is None else entry._map.output
        sites: AnySites
        if is_recording():
            likely = keyed if self._checked.sites is None else self._checked.sites
            sites = RecordedSites.index(
                self.indices, self.spatial_shape, self.batch_size, True, likely
            )
        else:
            sites = self._eager_sites(keyed, spread_of)
        features = self._features
        if (
            not isinstance(features, Tensor)
            or features.ndim != 2
            or differ(features.shape[0], sites.rows)
        ):
            received = (
                list(features.shape) if torch.is_tensor(features) else type(features).__name__
            )
            raise ValueError(
                f"SparseConvTensor: expected features to be of shape [{sites.rows}, channels], "
                f"a row for each row of indices, got {received}"
            )
        return sites

    @outside_graph
    def _eager_sites(self, keyed: AnySites | None, spread_of: Any) -> Sites:
        teach_deepspeed()
        grid = (self.indices, self.spatial_shape, self.batch_size)
        for known in self._checked.sites, keyed:
            sites = known.real(self.indices) if isinstance(known, RecordedSites) else known
            if sites is not None and sites.matches(*grid):
                break
        else:
            spread = spread_of and spread_of(self.spatial_shape)
            sites = Sites.index(*grid, allow_duplicates=True, spread=spread)
            _warn_of_duplicates(sites)
        if self._checked.sites is None:
            self._checked.sites = sites
        elif self._checked.sites is not sites:
            self._checked = _Checked(sites)
        return sites

    def _after(self, map: NeighbourMap, key: Any, entry: IndiceData | None) -> "SparseConvTensor":
        """A layer's output, but for its features."""
        output = self.shadow_copy()
        output.indice_dict = dict(self.indice_dict)
        if key is not None and entry is not None:
            output.indice_dict[key] = entry
        if map.output is map.input:
            output.indices = map.output.hand_on(self.indices)
        else:
            output.indices = map.output.copy_of_indices()
            output.spatial_shape = list(map.output.spatial_shape)
        if map.output is not self._checked.sites:
            output._checked = _Checked(map.output)
        return output


def _size(size: Any) -> int:
    """`int` would fix a symbolic size at its example's value."""
    if type(size) is int:
        return size
    size = size.item() if isinstance(size, Tensor) else size
    return size if isinstance(size, torch.SymInt) else int(size)  # type: ignore[return-value]


def _warn_of_duplicates(sites: Sites) -> None:
    global _warned_of_duplicates
    if sites.duplicates and not _warned_of_duplicates:
        warnings.warn(
            f"SparseConvTensor: {sites.duplicates} rows lie in the cell of an earlier row. The "
            "first row stands for each cell; a later one keeps its place and gets the same output. "
            "This warning is given once.",
            stacklevel=2,
        )
        _warned_of_duplicates = True
