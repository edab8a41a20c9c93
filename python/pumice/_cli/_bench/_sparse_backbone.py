"""The backbone of the SECOND detector, written once for spconv and for Pumice's adapter."""

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pumice._cli._bench import _sparse_network as networks
from pumice._cli._bench._case import Case, Contender, Trial, require_close
from pumice._cli._bench._scan import Scan


class _Layer(NamedTuple):
    """One without a stride is a submanifold layer. BatchNorm and ReLU follow each."""

    outputs: int
    stride: tuple[int, ...] = (1, 1, 1)
    padding: tuple[int, ...] = (1, 1, 1)
    kernel: tuple[int, ...] = (3, 3, 3)


_INPUTS = 4
_LAYERS = [
    _Layer(16), _Layer(16),
    _Layer(32, (2, 2, 2)), _Layer(32), _Layer(32),
    _Layer(64, (2, 2, 2)), _Layer(64), _Layer(64),
    _Layer(64, (2, 2, 2), (0, 1, 1)), _Layer(64), _Layer(64),
    _Layer(128, (2, 1, 1), (0, 0, 0), (3, 1, 1)),
]  # fmt: skip
_WIDTHS = [_INPUTS, *(layer.outputs for layer in _LAYERS)]
# For the output and for the gradients, which jump wherever rounding changes a ReLU's side.
_FLOAT32_TOLERANCES = 1e-4, 2e-2
_AUTOCAST_TOLERANCES = 1e-1, 5e-1


def cases(scan: Callable[[], Scan]) -> Iterator[Case]:
    pairs = cache(lambda: _find_pairs(scan()))
    for name, training, autocast in [
        ("fp32, training step", True, False),
        ("bf16 autocast, training step", True, True),
        ("fp32, inference", False, False),
    ]:
        workload = _Workload(scan, pairs, training, autocast)
        yield Case(f"backbone, {name}", 0, workload.contenders, workload.flops)


def _find_pairs(scan: Scan) -> list[networks.Pairs]:
    found = []
    pairs_of = cache(networks.pairs_of)
    for _, stride, padding, kernel in _LAYERS:
        found.append(pairs_of(scan, kernel, stride, padding))
        scan = found[-1].output
    return found


def _backbone(spconv: Any, algo: Any = None) -> nn.Module:
    blocks, level = [], 0
    for inputs, (outputs, stride, padding, kernel) in zip(_WIDTHS, _LAYERS, strict=False):
        strided = max(stride) > 1
        level += strided
        convolution = (spconv.SparseConv3d if strided else spconv.SubMConv3d)(
            inputs, outputs, kernel, stride, padding, bias=False, algo=algo,
            indice_key=f"{'to' if strided else 'at'} {level}",
        )  # fmt: skip
        norm = nn.BatchNorm1d(outputs, eps=1e-3, momentum=0.01)
        blocks.append(spconv.SparseSequential(convolution, norm, nn.ReLU()))
    model: nn.Module = spconv.SparseSequential(*blocks)
    return model


def _adapter() -> Any:
    return importlib.import_module("pumice.compat._spconv.pytorch")


def _drawn_backbone() -> nn.Module:
    """Weights keep values' size with some ten neighbours, and no BatchNorm is the identity."""
    model = _backbone(_adapter())
    for convolution, norm, _ in (block.children() for block in model.children()):
        weight = convolution.get_parameter("weight")
        nn.init.normal_(weight, std=(5 * weight.shape[-1]) ** -0.5)
        for name, tensor in norm.state_dict().items():
            if tensor.is_floating_point():
                tensor.uniform_(-0.2, 0.2).add_(name in ("weight", "running_var"))
    return model


class _PlainConvolution(torch.autograd.Function):
    """Autograd alone would keep every gathered row, which is gigabytes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, pairs: networks.Pairs) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.taps = pairs.taps
        return networks.convolve_pairs(x, weight, pairs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        for_x, for_taps = torch.zeros_like(x), []
        for (sources, targets), tap in zip(ctx.taps, weight.flatten(1, 3).unbind(1), strict=True):
            rows = grad.index_select(0, targets)
            for_x.index_add_(0, sources, rows @ tap)
            for_taps.append(rows.T @ x.index_select(0, sources))
        return for_x, torch.stack(for_taps, 1).view_as(weight), None


@dataclass(frozen=True)
class _Workload:
    scan: Callable[[], Scan]
    pairs: Callable[[], list[networks.Pairs]]
    training: bool
    autocast: bool

    def flops(self) -> int:
        counts = [
            2 * inputs * outputs * sum(len(rows) for rows, _ in pairs.taps)
            for inputs, outputs, pairs in zip(_WIDTHS, _WIDTHS[1:], self.pairs(), strict=False)
        ]
        return 3 * sum(counts) - counts[0] if self.training else sum(counts)

    def contenders(self) -> list[Contender]:
        device = self.scan().indices.device
        features = torch.randn(len(self.scan().indices), _INPUTS).to(device)
        model = _drawn_backbone().to(device).train(self.training)
        state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        trial = partial(self._trial, features, state, self._reference(model, features))
        ours = Contender("pumice", lambda: trial(_adapter(), autocast=self.autocast))
        if self.autocast:
            return [ours, Contender("pumice in float32", lambda: trial(_adapter()))]
        on_cpu = device.type == "cpu"
        peer = partial(trial, races=on_cpu)
        return [ours, Contender("spconv", lambda: peer(*networks.import_spconv(on_cpu)), "spconv")]

    def _results(self, model: nn.Module, output: Tensor) -> list[Tensor]:
        """The output, then any gradients of half its squared norm."""
        parameters = list(model.parameters())
        grads = torch.autograd.grad(output, parameters, output.detach()) if self.training else ()
        return [output.detach(), *grads]

    def _reference(self, model: nn.Module, x: Tensor) -> list[Tensor]:
        with torch.set_grad_enabled(self.training):
            for block, pairs in zip(model.children(), self.pairs(), strict=True):
                convolution, norm, _ = block.children()
                weight = convolution.get_parameter("weight")
                x = norm(_PlainConvolution.apply(x, weight, pairs)).relu()
        return self._results(model, x)

    def _trial(
        self,
        features: Tensor,
        state: dict[str, Tensor],
        reference: list[Tensor],
        spconv: Any,
        algo: Any = None,
        autocast: bool = False,
        races: bool = False,
    ) -> Trial:
        model = _backbone(spconv, algo).to(features.device).train(self.training)
        model.load_state_dict(state)
        indices, shape, batch_size = self.scan()

        def run() -> list[Tensor]:
            casting = torch.autocast(features.device.type, torch.bfloat16, enabled=autocast)
            with torch.set_grad_enabled(self.training), casting:
                y = model(spconv.SparseConvTensor(features, indices, shape, batch_size))
            return [y.indices, *self._results(model, y.features)]

        def check() -> None:
            with networks.one_thread_if(races):
                cells, output, *grads = run()
            for_output, for_grads = _AUTOCAST_TOLERANCES if autocast else _FLOAT32_TOLERANCES
            output = networks.in_order_of_cells(output, cells, self.pairs()[-1].output)
            require_close(output, reference[0], for_output)
            both = [grads, reference[1:]]
            if autocast:  # Rounding alone puts some of them off by half.
                both = [[torch.cat([grad.flatten() for grad in each])] for each in both]
            for grad, expected in zip(*both, strict=True):
                require_close(grad, expected, for_grads)

        return Trial(run, check)
