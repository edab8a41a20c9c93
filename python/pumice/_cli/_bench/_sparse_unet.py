"""The convolutions of the LiDAR example's U-Net, each with its gradients, on kept maps.

They are narrow, and the deep levels have few rows. Each layer has inputs of its own.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from pumice._cli._bench import _sparse_network as networks
from pumice._cli._bench._case import Case, Contender, Trial, require_close
from pumice._cli._bench._scan import Scan
from pumice._cli._bench._sparse_network import Layer
from pumice.sparse._internal import convolve

# As in a training step of the example, with its defaults.
_INPUTS = 10
_WIDTHS = (16, 32, 48, 64, 96)
_PATCHES = 3
_VOXELS_A_PATCH = 5000

_Convolution = Callable[[Tensor, Tensor], Tensor]


def _block(inputs: int, outputs: int) -> tuple[int, Layer]:
    return inputs, Layer("submanifold", outputs, padding=1)


def _level(fine: int, coarse: int, *rest: int) -> list[tuple[int, Layer]]:
    return [
        (fine, Layer("down", coarse, 2)),
        _block(coarse, coarse),
        *(_level(coarse, *rest) if rest else [_block(coarse, coarse)]),
        (coarse, Layer("up", fine, 2)),
        _block(2 * fine, fine),
    ]


_LAYER_INPUTS, _LAYERS = zip(
    _block(_INPUTS, _WIDTHS[0]), _block(_WIDTHS[0], _WIDTHS[0]), *_level(*_WIDTHS), strict=True
)


def case(scan: Callable[[], Scan]) -> Case:
    patches = cache(lambda: _patches(scan()))
    pairs = cache(lambda: networks.find_pairs(patches(), _LAYERS))

    def flops() -> int:
        counts: list[int] = [
            2 * inputs * layer.outputs * sum(len(rows) for rows, _ in own.taps)
            for inputs, layer, own in zip(_LAYER_INPUTS, _LAYERS, pairs(), strict=True)
        ]
        return 3 * sum(counts) - counts[0]

    name = "U-Net's convolutions, fp32, forward and backward"
    return Case(name, 0, lambda: _contenders(patches(), pairs()), flops)


def _patches(scan: Scan) -> Scan:
    """The voxels nearest to a few places, sorted, with the example's axes x, y and z."""
    cells = scan.indices[scan.indices[:, 0] == scan.indices[0, 0], 1:].flip(1).unique(dim=0)
    patches = []
    for entry in range(_PATCHES):
        centre = cells[(entry + 1) * len(cells) // (_PATCHES + 1)]
        distances = (cells - centre)[:, :2].abs().amax(1)
        own = cells[distances.argsort(stable=True)[:_VOXELS_A_PATCH].sort().values]
        patches.append(torch.nn.functional.pad(own - own.amin(0), (1, 0), value=entry))
    indices = torch.cat(patches)
    multiple = 2 ** (len(_WIDTHS) - 1)
    shape = (indices[:, 1:].amax(0) // multiple + 1) * multiple
    return Scan(indices, tuple(shape.tolist()), _PATCHES)


def _contenders(scan: Scan, pairs: Sequence[networks.Pairs]) -> list[Contender]:
    maps = networks.find_maps(scan, _LAYERS)
    draw = partial(torch.randn, device=scan.indices.device)
    operands = [
        (
            draw(len(map.input), inputs, requires_grad=map is not maps[0]),
            draw(layer.outputs, inputs, *[layer.kernel] * 3).movedim(1, -1).requires_grad_(),
            draw(len(map.output), layer.outputs),
        )
        for inputs, layer, map in zip(_LAYER_INPUTS, _LAYERS, maps, strict=True)
    ]
    leaves = [each for layer in operands for each in layer if each.requires_grad]

    def run(convolutions: Sequence[_Convolution]) -> list[Tensor]:
        outputs = [each(x, w) for each, (x, w, _) in zip(convolutions, operands, strict=True)]
        return [*outputs, *torch.autograd.grad(outputs, leaves, [grad for *_, grad in operands])]

    ours = partial(run, [partial(convolve, bias=None, map=map) for map in maps])
    plain = partial(run, [partial(networks.convolve_pairs, pairs=own) for own in pairs])

    def check() -> None:
        """The two are each other's only reference."""
        for actual, expected in zip(ours(), plain(), strict=True):
            require_close(actual, expected, 1e-5)

    return [
        Contender("pumice", lambda: Trial(ours, check)),
        Contender(networks.TORCH, lambda: Trial(plain, check), slow=True),
    ]
