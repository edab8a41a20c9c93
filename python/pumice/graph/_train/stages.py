"""Decides which pipeline stage runs each operation."""

import itertools
from collections.abc import Collection, Mapping, Sequence

from pumice.graph._train.plan import Op

# A count, the tensors after which to cut, or the stage in which to compute each of some tensors.
Stages = int | Sequence[str] | Mapping[str, int]


def pinned_tensors(stages: Stages) -> tuple[int, dict[str, int]]:
    """The number of stages, and the stage of each tensor that `stages` names."""
    if isinstance(stages, int):
        if stages < 1:
            raise ValueError(f"expected stages to be at least 1, got {stages}")
        return stages, {}
    if isinstance(stages, Mapping):
        numbers = set(stages.values())
        if not numbers or numbers != set(range(len(numbers))):
            raise ValueError(
                f"expected stages to be numbered from 0 without a gap, got {sorted(numbers)}"
            )
        return len(numbers), dict(stages)
    cuts = [stages] if isinstance(stages, str) else list(stages)
    if len(set(cuts)) < len(cuts):
        raise ValueError(f"expected each stage to end at a tensor of its own, got {cuts}")
    return len(cuts) + 1, {name: index for index, name in enumerate(cuts)}


def balanced(
    ops: Sequence[Op], count: int, feeds: Collection[str], sizes: Mapping[str, int]
) -> dict[str, int]:
    """Pins that cut `ops`, in their order, into runs with about as many weight elements each."""
    fed = set(feeds)
    # What is computed from weights alone counts as a weight of the operation that uses it.
    carried = dict(sizes)
    costs: list[tuple[Op, int]] = []
    for op in ops:
        cost = sum(carried.get(name, 0) for name in op.inputs)
        if fed.isdisjoint(op.inputs):
            carried.update(dict.fromkeys(op.outputs, cost))
        else:
            fed.update(op.outputs)
            costs.append((op, cost + 1))
    if len(costs) < count:
        raise ValueError(f"cannot make {count} stages of {len(costs)} operations")

    total = sum(cost for _, cost in costs)
    pins: dict[str, int] = {}
    stage = -1
    ends = itertools.accumulate(cost for _, cost in costs)
    for index, ((op, cost), end) in enumerate(zip(costs, ends, strict=True)):
        wanted = (2 * end - cost) * count // (2 * total) if index else 0
        # No stage is skipped, and each later one is left an operation.
        stage = max(min(wanted, stage + 1), count - len(costs) + index)
        pins[op.outputs[0]] = stage
    return pins


def by_stage(ops: Sequence[Op], count: int, pins: Mapping[str, int]) -> list[list[Op]]:
    """Each stage's operations. One without a pin runs in the first stage that needs its result."""
    needed_in: dict[str, int] = {}
    stages: list[list[Op]] = [[] for _ in range(count)]
    for op in reversed(ops):
        latest = min((needed_in.get(name, count - 1) for name in op.outputs), default=count - 1)
        stage = min((pins[name] for name in op.outputs if name in pins), default=latest)
        if stage > latest:
            raise ValueError(
                f"{op.outputs[0]!r} is to be computed in stage {stage}, but stage {latest} needs it"
            )
        stages[stage].append(op)
        for name in op.inputs:
            needed_in[name] = min(stage, needed_in.get(name, stage))
    return [each[::-1] for each in stages]


def crossings(stages: Sequence[Sequence[Op]], sources: Collection[str]) -> list[tuple[str, ...]]:
    """What each stage hands to the next. A tensor that skips a stage passes through it."""
    last_use = {name: s for s, ops in enumerate(stages) for op in ops for name in op.inputs}
    made: dict[str, None] = {}
    handed = []
    for stage, ops in enumerate(stages):
        made |= {name: None for op in ops for name in op.outputs if name not in sources}
        handed.append(tuple(name for name in made if last_use.get(name, 0) > stage))
    return handed
