"""The constructors' signatures.

0.50 removed `percentile_clipping` and `block_wise`, which moved up the arguments after them.
"""

import functools
import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

Init = TypeVar("Init", bound=Callable[..., None])

_REMOVED = ("percentile_clipping", "block_wise")


def in_either_order(init: Init) -> Init:
    """For a constructor whose signature has the earlier order."""
    parameters = inspect.signature(init).parameters.values()
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    shared = positional.index(_REMOVED[0])
    old = positional[shared:]
    new = [name for name in old if name not in _REMOVED]

    @functools.wraps(init)
    def wrapper(*args: Any, **kwargs: Any) -> None:
        if not (rest := args[shared:]):
            return init(*args, **kwargs)
        orders = [order for order in (old, new) if _fits(order, rest, kwargs)]
        if len(orders) != 1:
            raise TypeError(
                f"{type(args[0]).__name__}: the arguments after min_8bit_size, {rest}, fit "
                f"{'both' if orders else 'neither'} of bitsandbytes' orders, {old} before 0.50 "
                f"and {new} since; pass them by keyword"
            )
        return init(*args[:shared], **dict(zip(orders[0], rest, strict=False)), **kwargs)

    return cast(Init, wrapper)


def derived(
    init: Callable[..., None], defaults: Mapping[str, Any] | None = None, **fixed: Any
) -> Callable[..., None]:
    """A constructor like `init`, but with other `defaults`, and without the `fixed` arguments."""
    parameters = inspect.signature(init).parameters.values()
    changed = (p.replace(default=(defaults or {}).get(p.name, p.default)) for p in parameters)
    signature = inspect.Signature([each for each in changed if each.name not in fixed])

    def constructor(*args: Any, **kwargs: Any) -> None:
        init(**{**(defaults or {}), **signature.bind(*args, **kwargs).arguments}, **fixed)

    vars(constructor)["__signature__"] = signature
    return in_either_order(constructor) if _REMOVED[0] in signature.parameters else constructor


def _fits(order: list[str], values: tuple[Any, ...], keywords: Mapping[str, Any]) -> bool:
    return len(values) <= len(order) and all(
        name not in keywords and _could_be(name, value)
        for name, value in zip(order, values, strict=False)
    )


def _could_be(name: str, value: Any) -> bool:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if name == "percentile_clipping":
        # It was an index, so only 100, which switches it off, worked as a float.
        return is_number and (isinstance(value, numbers.Integral) or value == 100)
    if name == "max_unorm":
        # It is a fraction of the weight's norm, so the integer 100 is the default percentile.
        return is_number and not (isinstance(value, int) and value == 100)
    if name in ("block_wise", "skip_zeros", "is_paged"):
        return value is None or (isinstance(value, numbers.Integral) and value in (0, 1))
    return is_number or (value is None and name.startswith("t_"))
