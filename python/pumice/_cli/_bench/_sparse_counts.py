"""Counts the multiplications that the convolution's CUDA kernels issue, without running them.

The sizes are those of `src/sparse/conv/*_cuda.cu`; a test holds the counts against the kernels'
own. `present` is bool [taps, columns]: whether a column has a neighbour at a tap.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pumice._cli._bench import _sparse_network as networks
from pumice._cli._bench._scan import Scan
from pumice.sparse._internal import NeighbourMap

_PIECE_BYTES = 16
_STEP_PIECES = 4
_PANEL = 32
_TILE_PANELS = 4
_MASK_BITS = 32
_PAIR_SPAN = 512
_GRADIENT_SPAN_A_WARP = 512


def _mask(present: Tensor) -> Tensor:
    mask = torch.zeros_like(present[0], dtype=torch.int64)
    for bit, line in enumerate(present):
        mask.add_(line, alpha=1 << bit)
    return mask


def _gray(present: Tensor) -> Tensor:
    rank = _mask(present)
    for shift in 1, 2, 4, 8, 16:
        rank ^= rank >> shift
    return rank


def _rare_first(present: Tensor) -> Tensor:
    return present[present.sum(1).argsort(descending=True, stable=True)]


# Each gives the columns' sort keys, for a kernel of at most 32 taps. The last is the one in use.
ORDERS: dict[str, Callable[[Tensor], Tensor]] = {
    "unsorted": lambda present: present.new_zeros(present.shape[1], dtype=torch.int8),
    "by mask": _mask,
    "by Gray code": _gray,
    "by mask, rare taps first": lambda present: _mask(_rare_first(present)),
    "by Gray code, rare taps first": lambda present: _gray(_rare_first(present)),
}


@dataclass
class Method:
    """An algorithm. The implicit GEMM has an `order`, and sorts each of `parts` runs of taps."""

    order: str | None = None
    parts: int = 1
    _tables: dict[Tensor, list[Tensor]] = field(default_factory=dict)

    def tables(self, map: NeighbourMap) -> list[Tensor]:
        table = map.route("pair_lists").tables[0]
        if table not in self._tables:
            key = ORDERS[self.order or "unsorted"]
            parts = (table >= 0).chunk(self.parts)
            self._tables[table] = [part[:, key(part).argsort(stable=True)] for part in parts]
        return self._tables[table]

    def product(self, map: NeighbourMap, inputs: int, outputs: int, dtype: torch.dtype) -> int:
        """For the output; or, with the map inverted, for the input's gradient."""
        pieces = _ceil(inputs * dtype.itemsize, _PIECE_BYTES)
        row_steps = 0
        for present in self.tables(map):
            if self.order is None:
                rows = _rounded(_in_runs(present, _PAIR_SPAN), _PANEL)
                row_steps += int(rows.sum()) * _ceil(pieces, _STEP_PIECES)
                continue
            tile = _TILE_PANELS * _PANEL
            rows = _rounded(_in_runs(torch.ones_like(present[:1]), tile), _PANEL)
            taps = _in_runs((_in_runs(present, tile) > 0).T, _MASK_BITS).T
            row_steps += int((rows * _rounded(taps * pieces, _STEP_PIECES)).sum()) // _STEP_PIECES
        return row_steps * _depth(dtype) * _ceil(outputs, _PANEL) * _PANEL

    def weight_gradient(
        self, map: NeighbourMap, inputs: int, outputs: int, dtype: torch.dtype
    ) -> int:
        left, right = _ceil(outputs, _PANEL), _ceil(inputs, _PANEL)
        span = _GRADIENT_SPAN_A_WARP * _ceil(_tile_panels(left), 2) * _tile_panels(right)
        pairs = (_rounded(_in_runs(each, span), _depth(dtype)) for each in self.tables(map))
        return sum(int(each.sum()) for each in pairs) * left * right * _PANEL**2

    def sums_bytes(self, map: NeighbourMap, outputs: int) -> int:
        """The float32 sums that `product` writes and reads back between launches."""
        rows = len(map.output)
        if self.order is None:
            return 8 * outputs * (rows + int(self.tables(map)[0].count_nonzero()))
        return 8 * outputs * rows * (self.parts - 1)


def network_counts(scan: Scan) -> dict[str, dict[str, float]]:
    """Issued over needed in each pass of a training step, and the gigabytes of sums moved."""
    layers, inputs = [], networks.INPUTS
    for layer, map in zip(networks.LAYERS, networks.find_maps(scan), strict=True):
        if layer.kind != "pool":
            layers.append((map, inputs, layer.outputs))
        inputs = layer.outputs
    # The features need no gradient.
    backwards = [(map.inverted(), outputs, inputs) for map, inputs, outputs in layers[1:]]
    needed = [int((map.sources() >= 0).sum()) * inputs * outputs for map, inputs, outputs in layers]
    totals = [sum(needed), sum(needed[1:]), sum(needed)]

    methods: dict[str, tuple[str | None, int]] = {"pair_lists": (None, 1)}
    methods |= {f"implicit_gemm, {order}": (order, 1) for order in ORDERS}
    methods |= {f"split_implicit_gemm, {order}": (order, 2) for order in ORDERS}
    table = {}
    for name, arguments in methods.items():
        method = Method(*arguments)
        issued = [
            sum(method.product(*layer, torch.float16) for layer in layers),
            sum(method.product(*layer, torch.float16) for layer in backwards),
            sum(method.weight_gradient(*layer, torch.float16) for layer in layers),
        ]
        moved = sum(method.sums_bytes(map, outputs) for map, _, outputs in layers + backwards)
        table[name] = {
            "output": issued[0] / totals[0],
            "input gradient": issued[1] / totals[1],
            "weight gradient": issued[2] / totals[2],
            "whole step": sum(issued) / sum(totals),
            "GB of sums": moved / 1e9,
        }
    return table


def _ceil(value: int, divisor: int) -> int:
    return -(-value // divisor)


def _rounded(values: Tensor, multiple: int) -> Tensor:
    return values + -values % multiple


def _in_runs(present: Tensor, length: int) -> Tensor:
    """How many are true in each run of columns."""
    padded = torch.nn.functional.pad(present, (0, -present.shape[1] % length))
    return torch.unflatten(padded, 1, (-1, length)).sum(2, dtype=torch.int32)


def _depth(dtype: torch.dtype) -> int:
    return _STEP_PIECES * _PIECE_BYTES // dtype.itemsize


def _tile_panels(panels: int) -> int:
    return _ceil(panels, _ceil(panels, _TILE_PANELS))
