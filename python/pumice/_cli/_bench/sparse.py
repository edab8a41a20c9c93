"""Sparse networks on a lidar scan: one of 21 layers here, a detector's backbone, and a U-Net.

Every call builds its maps, unless a case says that they are kept.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import get_args

import torch
from torch import Tensor

from pumice._cli._bench import _sparse_backbone, _sparse_unet
from pumice._cli._bench import _sparse_network as networks
from pumice._cli._bench._case import Case, Contender, Count, Settings, Trial, require_close
from pumice._cli._bench._scan import Scan, load_scan, street_scan
from pumice._cli._bench._sparse_counts import network_counts
from pumice.sparse._internal import Algorithm, NeighbourMap, convolve

_Builder = Callable[[Sequence[Tensor]], tuple[networks.Network, list[Tensor]]]
# For the output and for the gradients. Rounding can change which row wins a max pool, and so where
# its gradient goes. That would hide a lost tap in fp16, so `_check_layers` adds to it.
_TOLERANCES = {torch.float32: (1e-5, 1e-2), torch.float16: (1e-2, 2e-1)}
_ONE_HALF_ROUNDING = 2**-11
# As in any fp16 training, the loss is scaled: here so that the largest gradient has this size.
_LARGEST_HALF_GRADIENT = 1024


def cases(settings: Settings) -> Iterator[Case | Count]:
    given = None if settings.scan is None else load_scan(settings.scan)
    scan = cache(lambda: (given or street_scan(settings.small)).to(settings.device))
    yield _Workload(scan, backward=False).case("fp32, forward")
    yield _Workload(scan, backward=True).case("fp32, forward and backward")
    if settings.device == "cuda":
        yield from card_cases(scan)
    else:
        yield _Workload(scan, backward=False, copies=10).case("fp32, ten times the voxels, forward")
    yield from _sparse_backbone.cases(scan)
    yield _sparse_unet.case(scan)
    yield Count(
        "multiplications that the fp16 CUDA kernels issue for each one needed",
        lambda: network_counts(scan()),
    )


def card_cases(scan: Callable[[], Scan]) -> Iterator[Case]:
    """The fp16 training step, which is the forward and backward passes; then its two parts."""
    step = partial(_Workload, scan, backward=True, dtype=torch.float16)
    yield step().case("fp16, training step")
    yield Case("network, maps alone", 0, lambda: _map_contenders(scan()))
    yield step(keep_maps=True).case("fp16, matmuls and pools alone, on kept maps")
    for algorithm in get_args(Algorithm):
        yield step(keep_maps=True, algorithm=algorithm).case(f"fp16, kept maps, {algorithm}")


def _map_contenders(scan: Scan) -> list[Contender]:
    """Everything that the fp16 training step builds from the indices."""
    pairs = networks.find_pairs(scan)

    def build() -> list[NeighbourMap]:
        maps = networks.find_maps(scan)
        for layer, map in zip(networks.LAYERS, maps, strict=True):
            for side in map, map.inverted():
                side.route("pair_lists" if layer.kind == "pool" else "implicit_gemm")
        return maps

    def check() -> None:
        for map, (taps, cells) in zip(build(), pairs, strict=True):
            expected = scan.indices.new_full((len(taps), len(cells.indices)), -1)
            for line, (sources, targets) in zip(expected, taps, strict=True):
                line[targets] = sources.int()
            if not torch.equal(map.sources(), expected):
                raise ValueError("wrong result: a map has other pairs than torch finds")

    return [
        Contender("pumice", lambda: Trial(build, check)),
        # The two are each other's only reference.
        Contender(
            networks.TORCH, lambda: Trial(partial(networks.find_pairs, scan), check), slow=True
        ),
    ]


def _check_layers(scan: Scan, weights: list[Tensor], algorithm: Algorithm | None) -> None:
    """Each fp16 convolution alone, whose output and gradients are then rounded just once."""
    layers = zip(networks.LAYERS, networks.find_maps(scan), networks.find_pairs(scan), strict=True)
    convolutions = [(map, pairs) for layer, map, pairs in layers if layer.kind != "pool"]
    for (map, pairs), weight in zip(convolutions, weights, strict=True):
        features = weight.new_empty(len(map.input), weight.shape[-1]).normal_()
        grad = weight.new_empty(len(map.output), len(weight)).normal_()
        results = []
        for dtype, function in [
            (torch.float16, partial(convolve, bias=None, map=map, algorithm=algorithm)),
            (torch.float32, partial(networks.convolve_pairs, pairs=pairs)),
        ]:
            leaves = [each.to(dtype).detach().requires_grad_() for each in (features, weight)]
            output = function(*leaves)
            results.append([output, *torch.autograd.grad(output, leaves, grad.to(dtype))])
        for actual, expected in zip(*results, strict=True):
            require_close(actual, expected, _ONE_HALF_ROUNDING)


@dataclass(frozen=True)
class _Workload:
    scan: Callable[[], Scan]
    backward: bool
    copies: int = 1
    dtype: torch.dtype = torch.float32
    keep_maps: bool = False
    algorithm: Algorithm | None = None

    def case(self, name: str) -> Case:
        return Case(f"network, {name}", 0, self.contenders, self.flops, self.dtype)

    def flops(self) -> int:
        """Two for each product with a neighbour that exists. The features need no gradient."""
        counts, inputs = [], networks.INPUTS
        for layer, pairs in zip(networks.LAYERS, networks.find_pairs(self._one()), strict=True):
            if layer.kind != "pool":
                counts.append(2 * inputs * layer.outputs * sum(len(rows) for rows, _ in pairs.taps))
            inputs = layer.outputs
        return self.copies * (3 * sum(counts) - counts[0] if self.backward else sum(counts))

    def contenders(self) -> list[Contender]:
        one = self._one()
        device = one.indices.device
        weights = [each.to(device, self.dtype) for each in networks.draw_weights()]
        features = torch.randn(len(one.indices), networks.INPUTS).to(device, self.dtype)
        exact = networks.with_torch([each.float() for each in weights])
        reference = self._results(*exact, features.float(), one)
        scale = None
        if self.dtype == torch.float16:
            scale = _LARGEST_HALF_GRADIENT / max(float(each.abs().max()) for each in reference[1:])
            reference[2:] = [scale * grad for grad in reference[2:]]
        trial = partial(
            self._trial,
            weights,
            scale,
            features.repeat(self.copies, 1),
            one.repeated(self.copies),
            reference,
        )
        with_pumice = partial(
            networks.with_pumice, keep_maps=self.keep_maps, algorithm=self.algorithm
        )
        ours = Contender("pumice", partial(trial, with_pumice, layer_by_layer=scale is not None))
        if self.algorithm is not None:
            return [ours]
        with_torch = partial(networks.with_torch, keep_maps=self.keep_maps)
        baseline = Contender(networks.TORCH, partial(trial, with_torch), slow=True)
        if self.keep_maps:
            return [ours, baseline]  # spconv reuses only the maps of submanifold layers.
        with_spconv = partial(trial, networks.with_spconv, races=device.type == "cpu")
        spconv = Contender("spconv", with_spconv, requires="spconv", slow=self.copies > 1)
        return [ours, spconv] if self.copies > 1 else [ours, spconv, baseline]

    def _one(self) -> Scan:
        return self.scan().widened() if self.copies > 1 else self.scan()

    def _results(
        self,
        network: networks.Network,
        parameters: list[Tensor],
        features: Tensor,
        scan: Scan,
        loss_scale: float | None = None,
    ) -> list[Tensor]:
        """The output's indices and features, then any gradients of half its squared norm."""
        with torch.set_grad_enabled(self.backward):
            output, indices = network(features, scan)
        grad = output.detach() if loss_scale is None else output.detach() * loss_scale
        grads = torch.autograd.grad(output, parameters, grad) if self.backward else ()
        return [indices, output.detach(), *grads]

    def _trial(
        self,
        weights: list[Tensor],
        loss_scale: float | None,
        features: Tensor,
        scan: Scan,
        reference: list[Tensor],
        build: _Builder,
        races: bool = False,
        layer_by_layer: bool = False,
    ) -> Trial:
        run = partial(self._results, *build(weights), features, scan, loss_scale)

        def check() -> None:
            with networks.one_thread_if(races):
                indices, output, *grads = run()
            cells, expected, *expected_grads = reference
            # The output's cells are eight times the size of the input's.
            cells = Scan(cells, (0, 0, self._one().shape[2] // 8)).repeated(self.copies).indices
            output = networks.in_order_of_cells(output, indices, Scan(cells, scan.shape))
            for_output, for_grads = _TOLERANCES[self.dtype]
            require_close(output, expected.repeat(self.copies, 1), for_output)
            for grad, expected_grad in zip(grads, expected_grads, strict=True):
                require_close(grad, expected_grad, for_grads)
            if layer_by_layer:
                _check_layers(scan, weights, self.algorithm)

        return Trial(run, check)
