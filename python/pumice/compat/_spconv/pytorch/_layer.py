"""What convolutions and pools share: their geometry, and the rules of `indice_key`."""

from collections.abc import Sequence
from typing import Any

import torch

from pumice.compat._spconv.core import ConvAlgo
from pumice.compat._spconv.pytorch.core import IndiceData, SparseConvTensor
from pumice.compat._spconv.pytorch.modules import SparseModule
from pumice.sparse._internal import (
    VOXEL_COUNT,
    AnySites,
    NeighbourMap,
    Spread,
    Window,
    differ,
    shapes_differ,
    strided_map,
    submanifold_map,
)


class WindowLayer(SparseModule):
    def __init__(
        self,
        window: Window,
        indice_key: Any,
        subm: bool,
        algo: ConvAlgo | None,
        record_voxel_count: bool,
        name: str | None,
    ) -> None:
        super().__init__(name=name)
        if algo is not None and not isinstance(algo, ConvAlgo):
            raise ValueError(f"{self._op}: expected algo to be a ConvAlgo or None, got {algo!r}")
        self.ndim = len(window.kernel)
        self.kernel_size, self.stride, self.padding, self.dilation = (list(each) for each in window)
        self.indice_key = indice_key
        self.subm = subm
        self.algo = algo
        self.record_voxel_count = record_voxel_count
        if record_voxel_count and not subm:
            self.register_buffer(VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))
            self.register_load_state_dict_pre_hook(_supply_voxel_count)

    def get_max_num_voxels(self) -> torch.Tensor | None:
        return self._buffers.get(VOXEL_COUNT)

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "indice_key", "algo")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    @property
    def _op(self) -> str:
        return type(self).__name__

    def _check(self, input: SparseConvTensor) -> AnySites:
        if not isinstance(input, SparseConvTensor):
            raise ValueError(
                f"{self._op}: expected input to be a SparseConvTensor, got {type(input).__name__}"
            )
        if len(input.spatial_shape) != self.ndim:
            raise ValueError(
                f"{self._op}: expected input to have {self.ndim} spatial axes, "
                f"got spatial_shape {input.spatial_shape}"
            )
        return input._sites(self.indice_key, self._spread_of)

    def _window(self) -> Window:
        return Window.of(
            self._op, self.ndim, self.kernel_size, self.stride, self.padding, self.dilation
        )

    def _spread_of(self, shape: Sequence[int]) -> Spread | None:
        """None if the layer makes no new cells."""
        if self.subm:
            return None
        window = self._window()
        return Spread.of(window, False, window.coarse_shape(shape))

    def _new_map(self, sites: AnySites) -> NeighbourMap:
        return (submanifold_map if self.subm else strided_map)(sites, self._window())

    def _plan(self, input: SparseConvTensor) -> tuple[NeighbourMap, SparseConvTensor]:
        """The layer's map, and its output but for the features."""
        sites = self._check(input)
        # A key decides only what is refused. Maps belong to the sites, so none can be stale.
        if (known := input.find_indice_pair(self.indice_key)) is not None:
            if not (self.subm and known.is_subm):
                raise ValueError(
                    f"{self._op}: indice_key {self.indice_key!r} is taken, and only submanifold "
                    "layers may share a key"
                )
            known._check_unedited(self._op)
            self._expect("kernel_size", self.kernel_size, known.ksize)
            self._expect("dilation", self.dilation, known.dilation)
            self._expect("spatial_shape", list(sites.spatial_shape), known.spatial_shape)
            self._expect("the row count", sites.rows, known._map.input.rows)
        map = self._new_map(sites)
        if (greatest := self.get_max_num_voxels()) is not None:
            greatest.clamp_(min=map.output.rows)
        return map, input._after(map, self.indice_key, IndiceData(map, self.subm, self.algo))

    def _expect(self, name: str, value: Any, expected: Any) -> None:
        if (shapes_differ if isinstance(value, list) else differ)(value, expected):
            raise ValueError(
                f"{self._op}: expected {name} to be {expected}, as for the layer that made "
                f"indice_key {self.indice_key!r}, got {value}"
            )


def _supply_voxel_count(layer: WindowLayer, state: dict[str, Any], prefix: str, *_: Any) -> None:
    state.setdefault(prefix + VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))
