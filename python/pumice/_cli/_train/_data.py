"""Reads examples from an .npz file, and checks all of them against the model."""

import math
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pumice import graph
from pumice.graph._internal import IGNORED, as_tensor, consumers, converted

Arrays = dict[str, Tensor]

# The name under which the targets reach the loss, if the data has none for them.
LABELS = "labels"
_TARGET_NAMES = (LABELS, "label", "targets", "target", "y")
_KEEP_VALUES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Cast", "Transpose")


@dataclass(frozen=True)
class Examples:
    """Rows of arrays, so that a held-out share needs no copy."""

    arrays: Arrays
    rows: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, places: Tensor | slice) -> Arrays:
        return {name: array[self.rows[places]] for name, array in self.arrays.items()}

    def split(self, count: int, seed: int) -> tuple["Examples", "Examples"]:
        """The rest, and `count` examples drawn at random."""
        rows = self.rows[_shuffled(len(self), seed, 0)]
        return Examples(self.arrays, rows[count:]), Examples(self.arrays, rows[:count])

    def batches(self, size: int, seed: int, first_step: int) -> Iterator[Arrays]:
        """Without end. An epoch's last batch is filled up from its start."""
        epoch, step = divmod(first_step, math.ceil(len(self) / size))
        while True:
            order = _shuffled(len(self), seed, epoch + 1)
            for start in range(step * size, len(self), size):
                yield self.take(order[torch.arange(start, start + size) % len(self)])
            epoch, step = epoch + 1, 0


def _shuffled(count: int, seed: int, draw: int) -> Tensor:
    # NumPy keeps this generator's stream fixed, so a run resumes alike after an upgrade.
    return torch.from_numpy(np.random.RandomState([seed % 2**32, draw]).permutation(count))


def read(path: Path) -> Arrays:
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(f"{path} is damaged or is no .npz file; write one with numpy.savez")
        file.seek(0)
        try:
            with np.load(file, allow_pickle=False) as archive:
                arrays = {name: archive[name] for name in archive.files}
        except Exception as error:  # the type depends on where the damage is
            reason = "it holds Python objects" if "pickle" in str(error).lower() else error
            raise ValueError(f"cannot read {path} as arrays of numbers: {reason}") from None
    return {name: as_tensor(name, array) for name, array in arrays.items()}


def target_name(arrays: Arrays, model: graph.Model, loss: str, chosen: str | None) -> str:
    if chosen is not None:
        if chosen not in arrays:
            raise ValueError(f"--target {chosen!r} is not among the arrays {list(arrays)}")
        # Under a name that the data lacks, the labels are derived, and leave the padding out.
        are_tokens = loss == "causal_lm" and chosen == _tokens_name(list(model.inputs))
        return f"{chosen} without padding" if are_tokens else chosen
    others = [name for name in arrays if name not in model.inputs]
    if usual := [name for name in _TARGET_NAMES if name in others]:
        return usual[0]
    if loss == "causal_lm":
        return LABELS
    if len(others) != 1 or len(arrays) == 1:
        raise ValueError(f"name the array of targets with --target; the arrays are {list(arrays)}")
    return others[0]


def examples(
    path: Path,
    arrays: Arrays,
    model: graph.Model,
    feeds: Sequence[str],
    loss: graph.Loss | str,
    say: Callable[[str], None],
) -> Examples:
    """An array for each of `feeds` and for the loss's target, in the model's types."""
    arrays = dict(arrays)
    targets = [] if isinstance(loss, str) else [str(loss.target)]
    language = isinstance(loss, graph.Loss) and loss.function == "causal_lm"
    derivable = ("attention_mask", "position_ids") if language else ()
    missing = [name for name in feeds if name not in arrays and name not in derivable]
    spare = [name for name in arrays if name not in (*model.inputs, *targets, *derivable)]
    if len(missing) == len(spare) == 1:
        say(f"{path}: the array {spare[0]!r} serves as the input {missing[0]!r}")
        arrays[missing.pop()] = arrays.pop(spare.pop())
    if missing:
        raise ValueError(f"{path} lacks the input {missing[0]!r}; it has {list(arrays)}")
    if language:
        _complete_for_language(arrays, feeds, targets[0])
    if absent := [name for name in targets if name not in arrays]:
        raise ValueError(f"{path} lacks the targets {absent[0]!r}; it has {list(arrays)}")
    if spare:
        say(f"{path}: not used: {', '.join(spare)}")

    used = {name: arrays[name] for name in targets}
    used |= {name: converted(name, arrays[name], model.inputs[name].dtype) for name in feeds}
    counts = {name: len(array) if array.dim() else 0 for name, array in used.items()}
    if len(set(counts.values())) != 1 or not all(counts.values()):
        raise ValueError(f"{path}: expected as many examples in each array, got {counts}")
    for name, array in used.items():
        if array.is_floating_point() and not array.isfinite().all():
            row = int((~array.isfinite()).nonzero()[0, 0])
            raise ValueError(f"{path}: example {row} of {name!r} is not finite in {array.dtype}")
        if name in feeds and not array.is_floating_point():
            _check_indices(path, model, name, array)
    return Examples(used, torch.arange(max(counts.values())))


def _tokens_name(inputs: Sequence[str]) -> str:
    others = [name for name in inputs if name not in ("attention_mask", "position_ids")]
    return "input_ids" if "input_ids" in others else others[0]


def _complete_for_language(arrays: Arrays, feeds: Sequence[str], target: str) -> None:
    """Tokens are their own labels, but for padding. A mask and positions follow from them."""
    tokens = arrays[_tokens_name(feeds)]
    mask = arrays.setdefault("attention_mask", torch.ones(tokens.shape, dtype=torch.bool))
    if tokens.dim() != 2 or mask.shape != tokens.shape:
        raise ValueError(
            "causal_lm: expected the tokens and any attention_mask to have one shape, "
            f"[examples, length], got {list(tokens.shape)} and {list(mask.shape)}"
        )
    if "position_ids" in feeds:
        arrays.setdefault("position_ids", (mask.long().cumsum(1) - 1).clamp(min=0))
    # Padding neither predicts nor is predicted.
    scored = mask.bool() & mask.bool().roll(1, 1)
    arrays.setdefault(target, tokens.long().masked_fill(~scored, IGNORED))


def _check_indices(path: Path, model: graph.Model, name: str, array: Tensor) -> None:
    """An id beyond its embedding would otherwise end the run only when its batch comes."""
    readers = consumers(model._graph.nodes)
    weights: Mapping[str, Tensor] = model.weights
    pending = [name]
    while pending:
        for node, slot in readers[pending.pop()]:
            if node.is_a(*_KEEP_VALUES) and slot == 0:
                pending.append(node.outputs[0])
            elif node.is_a("Gather") and slot == 1 and node.inputs[0] in weights:
                size = weights[node.inputs[0]].shape[node.attributes.get("axis", 0)]
                outside = (array.long() >= size) | (array.long() < -size)
                if outside.any():
                    place = outside.nonzero()[0].tolist()
                    raise ValueError(
                        f"{path}: {name!r} holds {array[tuple(place)].item()} at {place}, but "
                        f"{node.inputs[0]!r} has only {size} entries"
                    )
