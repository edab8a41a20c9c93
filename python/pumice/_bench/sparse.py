"""A sparse network of 21 layers on a lidar scan, from raw indices: every call builds its maps."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from pumice._bench import _sparse_network as networks
from pumice._bench._case import Case, Contender, Settings, Trial, require_close
from pumice._bench._scan import Scan, load_scan, street_scan

_Builder = Callable[[Sequence[Tensor]], tuple[networks.Network, list[Tensor]]]


def cases(settings: Settings) -> Iterator[Case]:
    if settings.device != "cpu":
        return
    given = None if settings.scan is None else load_scan(settings.scan)
    scan = cache(lambda: given or street_scan(settings.small))
    for name, work in [
        ("forward", _Workload(scan, backward=False)),
        ("forward and backward", _Workload(scan, backward=True)),
        ("ten times the voxels, forward", _Workload(scan, backward=False, copies=10)),
    ]:
        yield Case(f"network, fp32, {name}", 0, work.contenders, work.flops)


@dataclass(frozen=True)
class _Workload:
    scan: Callable[[], Scan]
    backward: bool
    copies: int = 1

    def flops(self) -> int:
        """Two for each product with a neighbour that exists. The features need no gradient."""
        counts, inputs = [], networks.INPUTS
        for layer, pairs in zip(networks.LAYERS, networks.find_pairs(self._one()), strict=True):
            if layer.kind != "pool":
                counts.append(2 * inputs * layer.outputs * sum(len(rows) for rows, _ in pairs.taps))
            inputs = layer.outputs
        return self.copies * (3 * sum(counts) - counts[0] if self.backward else sum(counts))

    def contenders(self) -> list[Contender]:
        weights = networks.draw_weights()
        one = self._one()
        features = torch.randn(len(one.indices), networks.INPUTS)
        reference = self._results(*networks.with_torch(weights), features, one)
        trial = partial(
            self._trial,
            weights,
            features.repeat(self.copies, 1),
            one.repeated(self.copies),
            reference,
        )
        ours = Contender("pumice", partial(trial, networks.with_pumice))
        if self.copies > 1:
            return [ours]
        return [
            ours,
            Contender(
                "spconv", partial(trial, networks.with_spconv, races=True), requires="spconv"
            ),
            Contender(
                "torch gather, matmul, scatter",
                partial(trial, networks.with_torch),
                slow=True,
            ),
        ]

    def _one(self) -> Scan:
        return self.scan().widened() if self.copies > 1 else self.scan()

    def _results(
        self, network: networks.Network, parameters: list[Tensor], features: Tensor, scan: Scan
    ) -> list[Tensor]:
        """The output's indices and features, then any gradients of half its squared norm."""
        with torch.set_grad_enabled(self.backward):
            output, indices = network(features, scan)
        grads = torch.autograd.grad(output, parameters, output.detach()) if self.backward else ()
        return [indices, output.detach(), *grads]

    def _trial(
        self,
        weights: list[Tensor],
        features: Tensor,
        scan: Scan,
        reference: list[Tensor],
        build: _Builder,
        races: bool = False,
    ) -> Trial:
        """A contender that `races` is right on one thread only, and is checked so."""
        run = partial(self._results, *build(weights), features, scan)

        def check() -> None:
            threads = torch.get_num_threads()
            torch.set_num_threads(1 if races else threads)
            try:
                indices, output, *grads = run()
            finally:
                torch.set_num_threads(threads)
            cells, expected, *expected_grads = reference
            # The output's cells are eight times the size of the input's.
            cells = Scan(cells, (0, 0, self._one().shape[2] // 8)).repeated(self.copies).indices
            keys, order = networks.keys_of(indices, scan.shape).sort()
            expected_keys, expected_order = networks.keys_of(cells, scan.shape).sort()
            if not torch.equal(keys, expected_keys):
                raise ValueError("wrong result: the output has other cells")
            require_close(output[order], expected.repeat(self.copies, 1)[expected_order], 1e-5)
            # Rounding can change which row wins a max pool, and so where its gradient goes.
            for grad, expected_grad in zip(grads, expected_grads, strict=True):
                require_close(grad, expected_grad, 1e-2)

        return Trial(run, check)
