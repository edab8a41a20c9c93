"""Checks of a checkpoint's coded moments."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pumice import _C
from pumice._engine import formats
from pumice._engine.formats import State, StoredMoment
from pumice._engine.rules import Moment
from pumice.optim.checkpoint.blocks import BLOCK_SIZE
from pumice.optim.checkpoint.common import VERSION_KEY, check_magnitudes, check_tensor


def check_outline(where: str, stored: StoredMoment, shape: Sequence[int], saved: State) -> None:
    for key, (size, dtype) in stored.outline(shape).items():
        check_tensor(where, key, saved.get(key), tuple(size), dtype)
    if stored.moment.name in saved:
        # set_state_dict lays a full checkpoint over the optimizer's own, so one of them is stale.
        raise ValueError(
            f"{where} has both {stored.moment.name} and {stored.values_key}; to load state of "
            "other state_bits, pass it to load_state_dict directly"
        )


def check_values(
    where: str, stored: StoredMoment, codes: Tensor, scales: Tensor, has_parity: bool
) -> None:
    check_magnitudes(where, stored.scales_key, scales)
    if has_parity and not stored.are_intact(scales):
        raise ValueError(
            f"{where}: {stored.scales_key} is damaged, or was written in shards that its group's "
            f"{VERSION_KEY} does not describe; are the parameters in the same groups and order?"
        )
    if dtype := formats.FLOAT_CODES.get(stored.format):
        levels = codes.view(dtype).half()
        check_magnitudes(where, stored.values_key, levels.abs() if stored.moment.signed else levels)


def check_mean(
    where: str, options: _C.StepOptions, mean: Moment, state: State, weight: Tensor
) -> None:
    """For scales without parity, in which a flipped exponent bit would make an enormous step.

    With beta1 <= beta2, no gradients make a mean larger than sqrt(divisor / (1 - beta2)).
    """
    if not mean.divisor or options.beta1 > options.beta2:
        return

    def largest_of_each_block(moment: Moment) -> Tensor:
        values = formats.values_of(where, moment, state, weight).flatten()
        padded = torch.nn.functional.pad(values, (0, -len(values) % BLOCK_SIZE))
        return padded.view(-1, BLOCK_SIZE).abs_().amax(dim=1)

    # The margins are for rounding, for betas that change, and for squares that underflow.
    root = largest_of_each_block(mean.divisor).sqrt() + max(options.eps, 1e-15)
    if (largest_of_each_block(mean) > 8 / math.sqrt(1 - options.beta2) * root).any():
        raise ValueError(
            f"{where} is damaged: {mean.name} is far too large for its {mean.divisor.name}"
        )
