"""Finds out whether a hand-written module, such as Hugging Face's many RMSNorms, is a plain norm.

Names prove nothing: classes called RMSNorm add one to the weight, gate, group or cast in other
orders. So the module's code must use only a norm's arithmetic, with nothing that could depend on
shapes, values or modes, and its results on a probe must then match a known recipe.
"""

import copy
import dis
import inspect
import itertools
from dataclasses import dataclass
from types import FunctionType
from typing import Literal

import torch
from torch import Tensor

from pumice.nn import _norm_formulas as _formulas

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_EPS_NAMES = ("variance_epsilon", "eps")
_ALLOWED_NAMES = frozenset(
    {
        *_EPS_NAMES,
        *("torch", "weight", "with_scale", "_norm"),
        *("dtype", "to", "type_as", "float", "float32", "bfloat16", "float16"),
        *("mean", "pow", "square", "sqrt", "rsqrt"),
    }
)
_REFUSED_INSTRUCTIONS = frozenset({"COMPARE_OP", "STORE_ATTR", "MAKE_FUNCTION", "LOAD_DEREF"})
_PROBE_EPS = 0.25


@dataclass(frozen=True)
class Recipe:
    """What a module computes from its one-dimensional `weight`."""

    eps_name: str
    centered: bool
    adds_one: bool
    output_like: Literal["input", "weight", "promoted"]

    def scale(self, weight: Tensor) -> Tensor:
        return 1.0 + weight.float() if self.adds_one else weight

    def output_dtype(self, input: Tensor, weight: Tensor) -> torch.dtype:
        if self.output_like == "promoted":
            return torch.promote_types(input.dtype, weight.dtype)
        return input.dtype if self.output_like == "input" else weight.dtype


def recognize(module: torch.nn.Module) -> Recipe | None:
    eps_names = [name for name in _EPS_NAMES if isinstance(vars(module).get(name), float | int)]
    weight = module._parameters.get("weight")
    if (
        len(eps_names) != 1
        or weight is None
        or weight.dim() != 1
        or weight.numel() == 1  # it would be broadcast over any width
        or len(module._parameters) + len(module._buffers) + len(module._modules) != 1
        or not _is_plain_arithmetic(module, "forward")
    ):
        return None
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return _match(module, eps_names[0])
    except (RuntimeError, TypeError, AttributeError, IndexError):
        return None  # it needs some other kind of input


def _is_plain_arithmetic(module: torch.nn.Module, name: str) -> bool:
    method = inspect.getattr_static(module, name, None)
    if not isinstance(method, FunctionType) or len(inspect.signature(method).parameters) != 2:
        return False
    names = method.__code__.co_names
    return (
        _ALLOWED_NAMES.issuperset(names)
        and not any(each.opname in _REFUSED_INSTRUCTIONS for each in dis.get_instructions(method))
        and ("_norm" not in names or (name != "_norm" and _is_plain_arithmetic(module, "_norm")))
    )


def _match(module: torch.nn.Module, eps_name: str) -> Recipe | None:
    generator = torch.Generator().manual_seed(0)
    draws = torch.randn(2, 3, 5, 16, generator=generator, dtype=torch.float32, device="cpu")
    # In the smallest rows eps rules, and in the largest a square would overflow float16.
    x = (draws + 0.5) * draws.new_tensor([1e-2, 1.0, 1e3]).view(3, 1, 1)
    weight = draws[0, 0, 0]

    probe = copy.copy(module)
    vars(probe)[eps_name] = _PROBE_EPS
    recipes = [
        Recipe(eps_name, centered, adds_one, output_like)
        for centered, adds_one in itertools.product((False, True), repeat=2)
        for output_like in ("input", "weight", "promoted")
    ]
    for input_dtype, weight_dtype in itertools.product(DTYPES, repeat=2):
        input, cast_weight = x.to(input_dtype), weight.to(weight_dtype)
        vars(probe)["_parameters"] = {"weight": cast_weight}
        actual = probe.forward(input.clone())
        recipes = [each for each in recipes if _agrees(each, input, cast_weight, actual)]
    # A dimension counted from the front is the last one at one rank only.
    rows = x[None]
    vars(probe)["_parameters"] = {"weight": weight}
    recipes = [each for each in recipes if _agrees(each, rows, weight, probe.forward(rows.clone()))]
    return recipes[0] if recipes else None


def _agrees(recipe: Recipe, input: Tensor, weight: Tensor, actual: Tensor) -> bool:
    if actual.dtype != recipe.output_dtype(input, weight) or actual.shape != input.shape:
        return False
    expected = _formulas.forward(
        input, recipe.scale(weight), None, 1, _PROBE_EPS, recipe.centered, torch.float32
    )
    # Rounding before the weight is applied, as well as after, is the one difference allowed.
    tolerance = 1e-6 + 2 * max(torch.finfo(input.dtype).eps, torch.finfo(actual.dtype).eps)
    return bool(((actual - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all())
