"""The large network of spconv's own test, built three ways from one list of weights.

Weights are [outputs, *kernel, inputs]. Each builder returns the network and its parameters. A
network that is to `keep_maps` builds them in its first call, and must always get the same scan.
"""

import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from pumice._cli._bench._scan import Scan
from pumice.sparse import SparseTensor, functional
from pumice.sparse._internal import Algorithm, NeighbourMap, Window, strided_map, submanifold_map


class Layer(NamedTuple):
    """All but submanifold layers have stride 2. A pool gives max(0, inputs), as spconv's does."""

    kind: Literal["submanifold", "down", "pool", "up"]
    outputs: int
    kernel: int = 3
    padding: int = 0


def _level(*channels: int) -> list[Layer]:
    return [Layer("submanifold", each, padding=1) for each in channels]


INPUTS = 3
LAYERS = [
    *_level(32, 32, 64, 64), Layer("down", 64, 3, 1),
    *_level(96, 96), Layer("down", 96, 2),
    *_level(128, 128), Layer("pool", 128, 2),
    *_level(160, 160), Layer("pool", 160, 2),
    *_level(192, 192), Layer("pool", 192, 2),
    *_level(224, 224), Layer("up", 128, 2), Layer("up", 64, 2),
]  # fmt: skip

TORCH = "torch gather, matmul, scatter"

# From features and their cells to the output's features and indices.
Network = Callable[[Tensor, Scan], tuple[Tensor, Tensor]]


def draw_weights() -> list[Tensor]:
    """Scaled for some ten neighbours, so that values keep their size from layer to layer."""
    inputs = [INPUTS, *(layer.outputs for layer in LAYERS)]
    return [
        torch.randn(layer.outputs, *[layer.kernel] * 3, width) / (10 * width) ** 0.5
        for layer, width in zip(LAYERS, inputs, strict=False)
        if layer.kind != "pool"
    ]


def with_pumice(
    weights: Sequence[Tensor], keep_maps: bool = False, algorithm: Algorithm | None = None
) -> tuple[Network, list[Tensor]]:
    parameters = [each.clone().requires_grad_() for each in weights]
    kept: list[SparseTensor] = []

    def network(features: Tensor, scan: Scan) -> tuple[Tensor, Tensor]:
        x = kept[0].with_features(features) if kept else SparseTensor(features, *scan)
        if keep_maps:
            kept[:] = [x]
        remaining, finer = iter(parameters), []
        for kind, _, kernel, padding in LAYERS:
            if kind == "pool":
                finer.append(x.with_features(x.features.new_empty(len(x.features), 0)))
                x = functional.max_pool(x, kernel)
                x = x.with_features(x.features.relu())
                continue
            weight = next(remaining).movedim(-1, 1)
            if kind == "submanifold":
                x = functional.submanifold_conv(x, weight, algorithm=algorithm)
            elif kind == "down":
                x = functional.conv(x, weight, None, 2, padding, algorithm=algorithm)
            else:
                x = functional.inverse_conv(
                    x, finer.pop(), weight.transpose(0, 1), None, 2, algorithm=algorithm
                )
        return x.features, x.indices

    return network, parameters


def find_maps(scan: Scan, layers: Sequence[Layer] = LAYERS) -> list[NeighbourMap]:
    """Those that Pumice's layers use. Their routes are made on first use."""
    sites = SparseTensor(
        scan.indices.new_empty((len(scan.indices), 0), dtype=torch.float32), *scan
    )._sites()
    found: list[NeighbourMap] = []
    downwards: list[NeighbourMap] = []
    for kind, _, kernel, padding in layers:
        if kind == "submanifold":
            found.append(submanifold_map(sites, Window.of(kind, 3, kernel, 1, 0, 1)))
        elif kind == "up":
            found.append(downwards.pop().inverted())
        else:
            found.append(strided_map(sites, Window.of(kind, 3, kernel, 2, padding, 1)))
            downwards.append(found[-1])
        sites = found[-1].output
    return found


def import_spconv(on_cpu: bool) -> tuple[Any, Any]:
    """The real `spconv.pytorch`, and the `algo` to give its layers."""
    spconv: Any = importlib.import_module("spconv.pytorch")
    if not on_cpu:
        return spconv, None  # its own choice
    # The CPU build's backward pass asks torch for a CUDA stream, which it then does not use.
    spconv.ops.get_current_stream = lambda: 0
    return spconv, spconv.ConvAlgo.Native


@contextmanager
def one_thread_if(races: bool) -> Iterator[None]:
    """spconv's CPU build is right on one thread only, and is checked so."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if races else threads)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def with_spconv(weights: Sequence[Tensor]) -> tuple[Network, list[Tensor]]:
    spconv, algo = import_spconv(weights[0].is_cpu)
    modules, inputs, level = [], INPUTS, 0
    for kind, outputs, kernel, padding in LAYERS:
        level += {"submanifold": 0, "up": -1}.get(kind, 1)
        key = {"submanifold": f"at {level}", "up": f"to {level + 1}"}.get(kind, f"to {level}")
        options = {"indice_key": key, "algo": algo}
        if kind == "pool":
            modules.append(spconv.SparseMaxPool3d(kernel, 2, **options))
        elif kind == "down":
            modules.append(
                spconv.SparseConv3d(inputs, outputs, kernel, 2, padding, bias=False, **options)
            )
        else:
            module = spconv.SubMConv3d if kind == "submanifold" else spconv.SparseInverseConv3d
            modules.append(module(inputs, outputs, kernel, bias=False, **options))
        inputs = outputs
    model = spconv.SparseSequential(*modules).to(weights[0])
    for parameter, weight in zip(model.parameters(), weights, strict=True):
        parameter.detach().copy_(weight)

    def network(features: Tensor, scan: Scan) -> tuple[Tensor, Tensor]:
        y = model(spconv.SparseConvTensor(features, scan.indices, scan.shape, scan.batch_size))
        return y.features, y.indices

    return network, list(model.parameters())


class Pairs(NamedTuple):
    """For each tap, the input rows and the output rows that it joins."""

    taps: list[tuple[Tensor, Tensor]]
    output: Scan


def with_torch(weights: Sequence[Tensor], keep_maps: bool = False) -> tuple[Network, list[Tensor]]:
    """Gather, matmul and scatter in plain torch. It shares no code with Pumice's layers."""
    parameters = [each.clone().requires_grad_() for each in weights]
    kept: list[Pairs] = []

    def network(x: Tensor, scan: Scan) -> tuple[Tensor, Tensor]:
        pairs = kept or find_pairs(scan)
        if keep_maps:
            kept[:] = pairs
        remaining = iter(parameters)
        for layer, own in zip(LAYERS, pairs, strict=True):
            if layer.kind == "pool":
                x = _pool_pairs(x, own)
            else:
                x = convolve_pairs(x, next(remaining), own)
        return x, pairs[-1].output.indices

    return network, parameters


def convolve_pairs(x: Tensor, weight: Tensor, pairs: Pairs) -> Tensor:
    y = x.new_zeros(len(pairs.output.indices), len(weight))
    for (sources, targets), tap in zip(pairs.taps, weight.flatten(1, 3).unbind(1), strict=True):
        y.index_add_(0, targets, x.index_select(0, sources) @ tap.T)
    return y


def _pool_pairs(x: Tensor, pairs: Pairs) -> Tensor:
    y = x.new_zeros(len(pairs.output.indices), x.shape[1])
    sources, targets = map(torch.cat, zip(*pairs.taps, strict=True))
    return y.scatter_reduce(0, targets[:, None].expand(-1, x.shape[1]), x[sources], "amax")


def find_pairs(scan: Scan, layers: Sequence[Layer] = LAYERS) -> list[Pairs]:
    found: list[Pairs] = []
    finer: list[Pairs] = []
    for previous, layer in zip([None, *layers], layers, strict=False):
        if layer.kind == "up":
            taps, scan = finer.pop()
            found.append(Pairs([(targets, sources) for sources, targets in taps], scan))
        elif layer.kind == "submanifold" and previous is not None and previous.kind == layer.kind:
            found.append(found[-1])
        else:
            stride = 1 if layer.kind == "submanifold" else 2
            found.append(pairs_of(scan, [layer.kernel] * 3, [stride] * 3, [layer.padding] * 3))
            if layer.kind != "submanifold":
                finer.append(Pairs(found[-1].taps, scan))
            scan = found[-1].output
    return found


def keys_of(indices: Tensor, shape: Sequence[int]) -> Tensor:
    batch, z, y, x = indices.long().unbind(1)
    return ((batch * shape[0] + z) * shape[1] + y) * shape[2] + x


def in_order_of_cells(features: Tensor, indices: Tensor, expected: Scan) -> Tensor:
    """The rows in the order of `expected`, which must have the same cells."""
    keys, order = keys_of(indices, expected.shape).sort()
    expected_keys, expected_order = keys_of(expected.indices, expected.shape).sort()
    if not torch.equal(keys, expected_keys):
        raise ValueError("wrong result: the output has other cells")
    return features[order[expected_order.argsort()]]


def pairs_of(
    scan: Scan, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int]
) -> Pairs:
    """A layer without a stride is a submanifold one."""
    axes = zip(scan.shape, kernel, stride, padding, strict=True)
    shape = tuple((n + 2 * p - k) // s + 1 for n, k, s, p in axes)
    reached = []
    device = scan.indices.device
    bounds, steps, margins = torch.tensor([shape, stride, padding], device=device)
    for tap in torch.tensor([*itertools.product(*map(range, kernel))], device=device):
        scaled = scan.indices[:, 1:] + margins - tap
        inside = (scaled >= 0) & (scaled % steps == 0) & (scaled // steps < bounds)
        (rows,) = inside.all(1).nonzero().T
        cells = torch.cat([scan.indices[rows, :1], scaled[rows] // steps], 1)
        reached.append((rows, keys_of(cells, shape)))
    output = scan
    if max(stride) > 1:
        keys = torch.cat([keys for _, keys in reached]).unique()
        cells = torch.stack(torch.unravel_index(keys, (scan.batch_size, *shape)), 1)
        output = Scan(cells, shape, scan.batch_size)
    known, order = keys_of(output.indices, shape).sort()
    taps = []
    for rows, keys in reached:
        places = torch.searchsorted(known, keys).clamp(max=max(len(known) - 1, 0))
        (hit,) = (known[places] == keys).nonzero().T
        taps.append((rows[hit], order[places[hit]]))
    return Pairs(taps, output)
