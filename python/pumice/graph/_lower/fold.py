"""Evaluates the nodes that depend only on constants."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from pumice.graph._ir import ModelError, Node
from pumice.graph._ops import Target, build, definition
from pumice.graph._ops.arithmetic import BROADCASTING
from pumice.graph._tensors import DEFAULT_LIMIT, TooLarge, require_size

# A larger constant is computed at each step instead of being kept.
_LARGEST_BYTES = 2**26
# Bounds the memory and the time of all folding, by the bytes read and written.
_BUDGET_BYTES = 2**30
# Shapes are folded even past the budget, so that the sizes of the later constants are known.
_SHAPE_BYTES = 256


def fold(nodes: Iterable[Node], constants: Mapping[str, Tensor], limit: int) -> dict[str, Tensor]:
    """Returns the given constants and those that follow from them."""
    known = dict(constants)
    budget, unfolded = _BUDGET_BYTES, 0
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        for node in nodes:
            if definition(node).folds and all(name in known for name in node.inputs if name):
                inputs = [known[name] if name else None for name in node.inputs]
                room = min(max(budget, _SHAPE_BYTES), _LARGEST_BYTES)
                try:
                    outputs, size = _evaluate(node, inputs, limit, room)
                except ModelError:
                    raise
                except (IndexError, RuntimeError, TypeError, ValueError) as error:
                    raise ModelError(f"a constant cannot be computed: {error}") from error
                unfolded += size
                _require_total(node, unfolded, max(limit, DEFAULT_LIMIT))
                if outputs:
                    known |= outputs
                    moved = (*inputs, *outputs.values())
                    budget -= sum(each.nbytes for each in moved if each is not None)
    return known


def _require_total(node: Node, size: int, limit: int) -> None:
    if size > limit:
        raise ModelError(
            f"with {node}, the constants that each step would make are over the limit of "
            f"{limit:,} bytes for all of them (max_tensor_bytes)"
        )


def _evaluate(
    node: Node, inputs: list[Tensor | None], limit: int, room: int
) -> tuple[dict[str, Tensor], int]:
    """The outputs; or if they may need more than `room` bytes, none, and their size if known."""
    target = Target(torch.device("cpu"), limit=min(limit, room))
    if _most_elements(node, inputs, limit) * 8 > room:
        return {}, 0
    try:
        result = build(node, target)(*inputs)
    except TooLarge as error:
        if error.size > limit:
            # The same check again, which now names the user's limit.
            build(node, replace(target, limit=limit))(*inputs)
        return {}, error.size
    results = result if len(node.outputs) > 1 else (result,)
    return {name: each for name, each in zip(node.outputs, results, strict=True) if name}, 0


def _most_elements(node: Node, inputs: list[Tensor | None], limit: int) -> int:
    """A bound on the output, apart from the growth that the kernel itself checks."""
    data = [
        each
        for slot, each in enumerate(inputs)
        if each is not None and slot not in definition(node).host
    ]
    if node.is_a(*BROADCASTING) and not node.attributes.get("broadcast"):
        rank = max(each.ndim for each in data)
        shapes = [(1,) * (rank - each.ndim) + each.shape for each in data]
        shape = [max(sizes) for sizes in zip(*shapes, strict=True)]
        require_size(f"the output of {node}", shape, data[-1].dtype, limit)
        return math.prod(shape)
    sizes = [math.prod(max(size, 1) for size in each.shape) for each in data]
    return sum(sizes) if node.is_a("Concat") else math.prod(sizes)
