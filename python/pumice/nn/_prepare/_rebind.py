"""Copies a function so that some of the global names that it uses mean something else.

The copy runs the library's own code, whatever its version does around the calls that we replace,
and the library's module is not touched, so other models are not either.
"""

import functools
import inspect
import logging
from types import CellType, FunctionType
from typing import Any

import torch

from pumice._swap import Forward


class Shadow:
    """`target`, except for the given attributes."""

    def __init__(self, target: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


def globals_used(function: Forward) -> dict[str, Any]:
    """The globals that `function` may read, looking through its decorators."""
    inner = inspect.unwrap(function)
    if not isinstance(inner, FunctionType):
        return {}
    scope = inner.__globals__
    return {name: scope[name] for name in inner.__code__.co_names if name in scope}


def plain_function(function: Any) -> Any:
    """If the `kernels` package is installed, transformers wraps some functions in modules."""
    forward = type(function).forward if isinstance(function, torch.nn.Module) else None
    if forward is not None and forward.__module__.startswith("kernels."):
        return inspect.getclosurevars(forward).nonlocals.get("func", function)
    return function


def dependencies(function: Forward) -> tuple[tuple[str, Any], ...]:
    """`globals_used`, and those of the helpers that `function` has in its own module."""
    used, scope = globals_used(function), getattr(inspect.unwrap(function), "__globals__", None)
    for each in list(map(plain_function, used.values())):
        if isinstance(each, FunctionType) and each.__globals__ is scope:
            used |= {name: scope[name] for name in each.__code__.co_names if name in scope}
    # torch 2.10's compiler cannot compare loggers, and they change no result.
    return tuple(each for each in used.items() if not isinstance(each[1], logging.Logger))


def rebind(function: Forward, replacements: dict[str, Any]) -> Forward | None:
    """None if a decorator hides the function."""
    copy = _copy(function, replacements)
    if copy is None:
        return None
    scope, seen = inspect.unwrap(function).__globals__, dependencies(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        for name, value in seen:
            if scope[name] is not value:  # it has been patched since, and the copy would miss that
                return function(*args, **kwargs)
        return copy(*args, **kwargs)

    return call


def _copy(function: Any, replacements: dict[str, Any]) -> Forward | None:
    if not isinstance(function, FunctionType):
        return None
    scope, closure = function.__globals__, function.__closure__
    if (wrapped := getattr(function, "__wrapped__", None)) is None:
        # With a name, torch.compile would look the globals up in the module of that name.
        scope = {name: value for name, value in scope.items() if name != "__name__"} | replacements
    else:
        inner, cells = _copy(wrapped, replacements), closure or ()
        if inner is None or not any(_holds(cell, wrapped) for cell in cells):
            return None
        closure = tuple(CellType(inner) if _holds(cell, wrapped) else cell for cell in cells)
    # torch.compile caches by code object, so the copy gets its own.
    code = function.__code__.replace()
    copy = FunctionType(code, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(copy, name, getattr(function, name))
    return copy


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # the cell is empty
        return False
