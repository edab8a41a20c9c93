"""A session's plan: lists of operations on named values.

`Program.run` is the only way in which a session computes, and `Program.describe` reads the same
list, so a dump cannot differ from what runs.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

GRADIENT = "Gradient___"
# A weight's gradient, summed over a step's micro-batches.
ACCUMULATED = "Accum___"

Values = dict[str, Any]
# A value's element type and shape, as far as they are known.
Signature = tuple[torch.dtype | None, Sequence[int | str | None] | None]

_ONNX_TYPE_NAMES = {torch.float32: "FLOAT", torch.float64: "DOUBLE"}


@dataclass(frozen=True)
class Together:
    """A kernel that serves a whole run of neighbouring operations in one call.

    It takes each operation's inputs, and returns each one's single output.
    """

    kernel: Callable[[Sequence["Op"], list[list[Any]]], Sequence[Any]]


@dataclass(frozen=True)
class Op:
    """`run` takes the inputs' values and returns the outputs'. Attributes may be read late."""

    type: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    run: Callable[..., Sequence[Any]] | Together
    attributes: Mapping[str, Any] | Callable[[], Mapping[str, Any]] = field(default_factory=dict)


def single(
    kind: str, inputs: Iterable[str], output: str, run: Callable[..., Any], **attributes: Any
) -> Op:
    """An operation with one output, after which it is named."""
    return Op(kind, output, tuple(inputs), (output,), lambda *given: (run(*given),), attributes)


class Program:
    """Operations in the order of their execution. Only values in `keep` outlive their last use."""

    def __init__(self, ops: Iterable[Op], keep: Collection[str], **attributes: Any) -> None:
        self._attributes = attributes
        self._calls: list[tuple[tuple[Op, ...], list[str]]] = []
        for shared, group in itertools.groupby(ops, _shared_kernel):
            run = tuple(group)
            self._calls += [(run, [])] if shared else [((op,), []) for op in run]
        needed = set(keep)
        for call, released in reversed(self._calls):
            touched = {name for op in call for name in (*op.inputs, *op.outputs)}
            released += touched - needed
            needed |= touched

    @property
    def ops(self) -> list[Op]:
        return [op for call, _ in self._calls for op in call]

    def run(self, values: Values, seen: dict[str, Signature] | None = None) -> None:
        """Adds the results to `values`, and their types and shapes to `seen`."""
        for call, released in self._calls:
            _execute(call, values)
            if seen is not None:
                for name in (name for op in call for name in (*op.inputs, *op.outputs)):
                    if isinstance(values[name], Tensor):
                        seen[name] = (values[name].dtype, tuple(values[name].shape))
            for name in released:
                del values[name]

    def describe(self, signature_of: Callable[[str], Signature]) -> Iterator[dict[str, Any]]:
        for op in self.ops:
            own = op.attributes() if callable(op.attributes) else op.attributes
            yield {
                "type": op.type,
                "name": op.name,
                "inputs": [
                    {"name": name, **_described(signature_of(name)), "index": str(index)}
                    for index, name in enumerate(op.inputs)
                ],
                "outputs": [{"name": n, "index": str(index)} for index, n in enumerate(op.outputs)],
                "attributes": {k: _text(v) for k, v in {**own, **self._attributes}.items()},
            }


def _shared_kernel(op: Op) -> Together | None:
    return op.run if isinstance(op.run, Together) else None


def _execute(call: Sequence[Op], values: Values) -> None:
    first = call[0]
    if isinstance(first.run, Together):
        results = first.run.kernel(call, [[values[name] for name in op.inputs] for op in call])
        values.update(zip((op.outputs[0] for op in call), results, strict=True))
        return
    inputs = [values[name] for name in first.inputs]
    try:
        results = first.run(*inputs)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError) as error:
        shapes = ", ".join(str(list(each.shape)) for each in inputs if isinstance(each, Tensor))
        raise ValueError(
            f"{first.type} {first.name!r} cannot take inputs of shapes {shapes}: {error}"
        ) from error
    values.update(zip(first.outputs, results, strict=True))


def _described(signature: Signature) -> dict[str, str]:
    dtype, shape = signature
    name = "?" if dtype is None else _ONNX_TYPE_NAMES.get(dtype, str(dtype).removeprefix("torch."))
    return {"shape": _text(shape), "type": name.upper()}


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{' '.join(map(_text, value))}]"
    if isinstance(value, Tensor):
        return f"tensor of shape {_text(tuple(value.shape))}"
    return "?" if value is None else str(value)
