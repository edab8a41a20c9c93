"""Runs a container's modules in order, and fuses BatchNorm with its neighbours."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from pumice.sparse._batch_norm import can_fuse, normalize, recompute_for
from pumice.sparse._carrier import Carrier
from pumice.sparse._fold import Fold, may_fold
from pumice.sparse._plain import Role


class Step(NamedTuple):
    module: nn.Module
    role: Role | None
    takes_features: bool


def run_steps(
    steps: Sequence[Step],
    input: Any,
    call: Callable[[Step, Any], Any],
    with_features: Any,
) -> Any:
    """Calls each step that is not fused. What passes between two plain modules is seen by no other
    code, so it may be skipped, or dropped and computed again."""
    index = 0
    while index < len(steps):
        step = steps[index]
        is_sparse = isinstance(input, Carrier)
        features = input.features if is_sparse else input
        if step.role == "convolution":
            input, index = _convolve(steps, index, input)
        elif _is_at(steps, index, "batch_norm", is_sparse) and can_fuse(features, step.module):
            relu = _is_at(steps, index + 1, "relu", is_sparse)
            index += 2 if relu else 1
            features = normalize(features, step.module, None, relu)
            input = with_features(input, features) if is_sparse else features
            if _is_at(steps, index, "convolution", False):
                input, index = _convolve(steps, index, input)
                recompute_for(input.features, features, relu)
        else:
            input, index = call(step, input), index + 1
    return input


def _convolve(steps: Sequence[Step], index: int, input: Any) -> tuple[Any, int]:
    """The result, and the first step that it does not include."""
    layer = steps[index].module
    index += 1
    if not (_is_at(steps, index, "batch_norm", True) and may_fold(steps[index].module)):
        return layer(input), index
    fold = Fold(steps[index].module, _is_at(steps, index + 1, "relu", True))
    output = fold.offer_to(layer, input)
    return output, index + 1 + fold.relu if fold.taken else index


def _is_at(steps: Sequence[Step], index: int, role: Role, takes_features: bool) -> bool:
    if index >= len(steps):
        return False
    return steps[index].role == role and steps[index].takes_features == takes_features
