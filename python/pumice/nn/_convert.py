"""Moves a model's norms onto Pumice's kernels by changing each module's class, and nothing else."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from pumice._op import belongs_to_torch
from pumice.nn._modules import LayerNorm, RMSNorm
from pumice.nn._norm import normalize
from pumice.nn._recognize import DTYPES, Recipe, recognize

_REPLACEMENTS: dict[type, type] = {torch.nn.LayerNorm: LayerNorm, torch.nn.RMSNorm: RMSNorm}


def convert_norms(model: torch.nn.Module, *, memory_efficient: bool = False) -> list[str]:
    """Converts `model`'s norms in place, and returns the names of those converted.

    It takes torch's LayerNorm and RMSNorm, and any other module, such as Hugging Face's RMSNorms,
    that it can show to compute a plain norm. The rest are left alone. Modules and parameters stay
    the same objects, so state dicts, hooks, tied weights and existing optimizers are unaffected.
    `memory_efficient=True` also applies to norms that are Pumice's already.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"convert_norms: expected model to be a torch.nn.Module, got {type(model).__name__}"
        )
    found = [(name, module, _replacement(module)) for name, module in model.named_modules()]
    for _, module, replacement in found:
        if replacement is not None:
            module.__class__ = replacement
            vars(module).setdefault("memory_efficient", False)
        if memory_efficient and _is_pumices(module):
            vars(module)["memory_efficient"] = True
    return [name for name, _, replacement in found if replacement is not None]


def _is_pumices(module: torch.nn.Module) -> bool:
    return isinstance(module, LayerNorm | RMSNorm) or type(module).__module__ == __name__


def _replacement(module: torch.nn.Module) -> type | None:
    # A forward set on the instance, as accelerate's hooks do, would hide the new class's.
    if "forward" in vars(module) or not all(map(_is_supported, module.parameters(recurse=False))):
        return None
    if type(module) in _REPLACEMENTS:
        return _REPLACEMENTS[type(module)]
    recipe = recognize(module)
    original: type = type(module)
    return None if recipe is None else _subclass(original, recipe)


def _is_supported(parameter: Tensor) -> bool:
    return (
        type(parameter) is torch.nn.Parameter
        and parameter.dtype in DTYPES
        and parameter.device.type in ("cpu", "cuda", "meta")
    )


@functools.cache
def _subclass(original: Any, recipe: Recipe) -> type:
    """It keeps the original's name: transformers finds norms by name as well as by type."""
    argument = list(inspect.signature(original.forward).parameters)[1]

    def forward(self: Any, input: Tensor | None = None, /, **named: Tensor) -> Any:
        if named.keys() != ({argument} if input is None else set()):
            raise TypeError(f"{original.__name__}.forward takes one argument, {argument}")
        x = named[argument] if input is None else input
        weight = self.weight
        if belongs_to_torch(x, weight):
            return original.forward(self, x)
        return normalize(
            x,
            None,
            weight.shape,
            recipe.scale(weight),
            None,
            getattr(self, recipe.eps_name),
            recipe.centered,
            recipe.output_dtype(x, weight),
            self.memory_efficient,
        )

    def reduce(self: torch.nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (original, recipe), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "__module__": __name__}
    return type(original.__name__, (original,), members)


def _blank(original: type, recipe: Recipe) -> object:
    """Pickles of converted modules name this function."""
    return object.__new__(_subclass(original, recipe))
