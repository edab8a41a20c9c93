"""Lets DDP, FSDP and DeepSpeed find the features in a module's sparse inputs and outputs.

They hang their backward hooks on those tensors. Torch searches dataclasses in some places and
pytrees in others, so a sparse tensor is both. DeepSpeed searches only tuples, lists and dicts. As
one of those a sparse tensor would be taken apart by all other code too, so DeepSpeed is taught.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pumice._torch import register_pytree_node

_DEEPSPEED_MODULES = ("deepspeed.runtime.zero.utils", "deepspeed.runtime.zero.parameter_offload")


class _Attributes:
    """All that a sparse tensor has but its features, in a form that nothing searches."""

    def __init__(self, tensor: "Carrier") -> None:
        self.values = {name: each for name, each in vars(tensor).items() if name != "_features"}


@dataclass(init=False, repr=False, eq=False)
class _Fields:
    _features: Tensor
    _attributes: _Attributes


class Carrier(_Fields):
    """The base of a class that has `_features`, its only tensor that may need a gradient."""

    def __init_subclass__(cls) -> None:
        construct: Any = cls.__init__

        @functools.wraps(construct)
        def construct_or_replace(self: Carrier, *args: Any, **options: Any) -> None:
            # `dataclasses.replace` passes the fields.
            if "_attributes" in options:
                self._attributes, self._features = options["_attributes"], options["_features"]
            else:
                construct(self, *args, **options)

        cls.__init__ = construct_or_replace  # type: ignore[method-assign, assignment]
        register_pytree_node(
            cls,
            lambda tensor: ([tensor._features], tensor._attributes),
            lambda leaves, attributes: _assembled(cls, next(iter(leaves)), attributes),
        )

    @property
    def _attributes(self) -> _Attributes:
        return _Attributes(self)

    @_attributes.setter
    def _attributes(self, attributes: _Attributes) -> None:
        vars(self).update(attributes.values)


def _assembled(kind: type[Carrier], features: Tensor, attributes: _Attributes) -> Carrier:
    tensor = object.__new__(kind)
    tensor._attributes, tensor._features = attributes, features
    return tensor


def teach_deepspeed() -> None:
    """Extends ZeRO-3's search for tensors. Layers call it, as DeepSpeed may be imported late."""
    search = getattr(sys.modules.get(_DEEPSPEED_MODULES[1]), "apply_to_tensors_only", None)
    if search is None or hasattr(search, "finds_sparse_features"):
        return

    def extended(function: Callable[..., Any], value: Any, *args: Any, **options: Any) -> Any:
        if isinstance(value, Carrier):
            return _assembled(type(value), search(function, value._features), value._attributes)
        return search(function, value, *args, **options)

    vars(extended)["finds_sparse_features"] = True
    for name in _DEEPSPEED_MODULES:
        vars(sys.modules[name])["apply_to_tensors_only"] = extended


teach_deepspeed()
