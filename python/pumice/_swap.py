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
        original = original_class(module)
        module.__class__ = _subclass(original, original.forward, (*changes_of(module), *added))


def changes_of(module: object) -> tuple[Change, ...]:
    changes: tuple[Change, ...] = vars(type(module)).get("_pumice_changes", ())
    return changes


def original_class(module: object) -> Any:
    return type(module).__base__ if changes_of(module) else type(module)


def runs_changed_forward(module: Any) -> bool:
    """Whether the `forward` of `module`'s class does what its changes say."""
    kind = type(module)
    return kind.forward is getattr(kind, "_pumice_forward", None) and module._pumice_is_valid()


def blank(original: Any, *changes: Change) -> object:
    """Pickles of changed modules name this function."""
    return object.__new__(_subclass(original, original.forward, changes) if changes else original)


@functools.cache
def _subclass(original: Any, known: Forward, changes: tuple[Change, ...]) -> Any:
    """`known` is the forward for which the changes were chosen."""

    def is_valid(self: torch.nn.Module) -> bool:
        # Libraries patch classes. A parametrized weight may differ each time that it is read.
        return original.forward is known and "parametrizations" not in self._modules

    def forward(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return (changed if is_valid(self) else original.forward)(self, *args, **kwargs)

    def reduce(self: torch.nn.Module, protocol: int) -> Any:
        if not changes_of(self):  # another library has derived a class from this one
            return original.__reduce_ex__(self, protocol)
        return blank, (original, *(changes if is_valid(self) else ())), self.__getstate__()

    members: dict[str, Any] = {}
    for change in changes:
        members |= change.members(original, members.get("forward", known))
    changed = members.get("forward", known)
    if changed is not known:
        # torch.compile caches by code object, and gives up on one that has many uses.
        forward.__code__ = forward.__code__.replace()
        # Trainer and `generate` choose a model's inputs by its signature.
        members["forward"] = members["_pumice_forward"] = functools.update_wrapper(forward, known)
    members |= {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"__reduce_ex__": reduce, "_pumice_changes": changes, "_pumice_is_valid": is_valid}
    return type(original)(original.__name__, (original,), members)
