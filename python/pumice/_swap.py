"""Changes what one module does by giving it a subclass of its class, and nothing else.

The module stays the same object, with the same attributes, parameters and hooks. The subclass has
the original's name and Python module, since other libraries find layers by those as well as by
type. Its methods take everything from `self`, so a copy of the module uses the copy's weights.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Forward = Callable[..., Any]


@dataclass(frozen=True)
class Change:
    """One thing that a subclass does differently. It is a value: pickles hold it."""

    def members(self, original: Any, forward: Forward) -> dict[str, Any]:
        """The subclass's methods. `forward` is the original's, after the earlier changes."""
        raise NotImplementedError


def swap(module: torch.nn.Module, *changes: Change) -> None:
    """Adds `changes` to those that `module` has."""
    if added := tuple(each for each in changes if each not in changes_of(module)):
        module.__class__ = _subclass(original_class(module), (*changes_of(module), *added))


def changes_of(module: object) -> tuple[Change, ...]:
    changes: tuple[Change, ...] = vars(type(module)).get("_pumice_changes", ())
    return changes


def original_class(module: object) -> Any:
    return type(module).__base__ if changes_of(module) else type(module)


def blank(original: type, *changes: Change) -> object:
    """Pickles of changed modules name this function."""
    return object.__new__(_subclass(original, changes))


@functools.cache
def _subclass(original: Any, changes: tuple[Change, ...]) -> Any:
    def reduce(self: torch.nn.Module, protocol: int) -> Any:
        if not changes_of(self):  # another library has derived a class from this one
            return original.__reduce_ex__(self, protocol)
        return blank, (original, *changes), self.__getstate__()

    members: dict[str, Any] = {}
    for change in changes:
        members |= change.members(original, members.get("forward", original.forward))
    if "forward" in members:
        # Trainer and `generate` choose a model's inputs by its signature.
        functools.update_wrapper(members["forward"], original.forward)
    members |= {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"__reduce_ex__": reduce, "_pumice_changes": changes}
    return type(original)(original.__name__, (original,), members)
