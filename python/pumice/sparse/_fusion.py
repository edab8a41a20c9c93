"""Runs a container's modules in order, and fuses BatchNorm with its neighbours."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from pumice.sparse._batch_norm import can_fuse, normalize, normalize_own, recompute_for
from pumice.sparse._carrier import Carrier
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
    code, so it may be overwritten, or dropped and computed again."""
    index = 0
    previous = None
    while index < len(steps):
        step = steps[index]
        index += 1
        is_sparse = isinstance(input, Carrier)
        features = input.features if is_sparse else input
        fits = step.role == "batch_norm" and is_sparse == step.takes_features
        if not (fits and can_fuse(features, step.module)):
            input, previous = call(step, input), step.role
            continue
        relu = _is_at(steps, index, "relu") and steps[index].takes_features == is_sparse
        index += 1 if relu else 0
        if previous == "convolution":
            features = normalize_own(features, step.module, relu)
        else:
            features = normalize(features, step.module, None, relu)
        input, previous = with_features(input, features) if is_sparse else features, None
        if _is_at(steps, index, "convolution"):
            input, previous = call(steps[index], input), "convolution"
            index += 1
            recompute_for(input.features, features, relu)
    return input


def _is_at(steps: Sequence[Step], index: int, role: Role) -> bool:
    return index < len(steps) and steps[index].role == role
