"""Finds out whether a hand-written module, such as Hugging Face's many RMSNorms, is a plain norm.

Names prove nothing: classes called RMSNorm add one to the weight, gate, group or cast in other
orders. So the module is run on a probe. It must use only a norm's arithmetic, with nothing that
could depend on shapes, values or modes, and its results must match a known recipe.
"""

import inspect
import itertools
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from pumice._op import belongs_to_torch
from pumice._swap import Change, Forward
from pumice.nn import _norm_formulas as _formulas
from pumice.nn._norm import normalize
from pumice.nn._probe import Recorder, StandIn, agree, draw, probing

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_EPS_NAMES = ("variance_epsilon", "eps")
_ARITHMETIC = frozenset(
    {
        *("dtype", "to", "type_as", "float", "bfloat16", "half"),
        *("add", "sub", "mul", "div", "__rdiv__", "mean", "pow", "square", "sqrt", "rsqrt"),
    }
)
_PROBE_EPS = 0.25


@dataclass(frozen=True)
class Recipe(Change):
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

    def members(self, original: Any, forward: Forward) -> dict[str, Any]:
        argument = list(inspect.signature(forward).parameters)[1]

        def norm(module: Any, input: Tensor | None = None, /, **named: Tensor) -> Any:
            if named.keys() != ({argument} if input is None else set()):
                raise TypeError(f"{original.__name__}.forward takes one argument, {argument}")
            x = named[argument] if input is None else input
            weight = module.weight
            if belongs_to_torch(x, weight) or x.dtype not in DTYPES or weight.dtype not in DTYPES:
                return forward(module, x)
            return normalize(
                x,
                None,
                weight.shape,
                self.scale(weight),
                None,
                getattr(module, self.eps_name),
                self.centered,
                self.output_dtype(x, weight),
                module.memory_efficient,
            )

        return {"forward": norm, "memory_efficient": False}


def recognize(module: torch.nn.Module) -> Recipe | None:
    eps_names = [name for name in _EPS_NAMES if isinstance(vars(module).get(name), float | int)]
    weight = module._parameters.get("weight")
    if (
        len(eps_names) != 1
        or weight is None
        or weight.dim() != 1
        or weight.numel() == 1  # it would be broadcast over any width
        or len(module._parameters) + len(module._buffers) + len(module._modules) != 1
        or len(inspect.signature(module.forward).parameters) != 1
    ):
        return None
    try:
        with probing():
            return _match(module, eps_names[0])
    except Exception:
        return None  # it needs some other kind of input, or does more than a norm


def _run(module: torch.nn.Module, eps_name: str, input: Tensor, weight: Tensor) -> Tensor:
    settings = {name: value for name, value in vars(module).items() if name == "with_scale"}
    stand_in = StandIn(module, weight=weight, **{eps_name: _PROBE_EPS}, **settings)
    with Recorder() as recorder:
        output: Tensor = stand_in.forward(input)
    known = {id(input), id(weight), *(id(call.result) for call in recorder.calls)}
    for call in recorder.calls:
        if call.name not in _ARITHMETIC or not known.issuperset(map(id, call.tensors)):
            raise NotImplementedError(call.name)
    return output


def _match(module: torch.nn.Module, eps_name: str) -> Recipe | None:
    draws = draw(2, 3, 5, 16).detach()
    # In the smallest rows eps rules, and in the largest a square would overflow float16.
    x = (draws + 0.5) * draws.new_tensor([1e-2, 1.0, 1e3]).view(3, 1, 1)
    weight = draws[0, 0, 0]

    recipes = [
        Recipe(eps_name, centered, adds_one, output_like)
        for centered, adds_one in itertools.product((False, True), repeat=2)
        for output_like in ("input", "weight", "promoted")
    ]
    for input_dtype, weight_dtype in itertools.product(DTYPES, repeat=2):
        input, cast_weight = x.to(input_dtype), weight.to(weight_dtype)
        actual = _run(module, eps_name, input, cast_weight)
        recipes = [each for each in recipes if _agrees(each, input, cast_weight, actual)]
    if not recipes:
        return None
    # A dimension counted from the front is the last one at one rank only.
    rows, weight = draw(1, 2, 3, 5, 16), draw(16)
    actual, expected = _run(module, eps_name, rows, weight), _expected(recipes[0], rows, weight)
    return recipes[0] if agree([actual], [expected], [rows, weight]) else None


def _expected(recipe: Recipe, input: Tensor, weight: Tensor) -> Tensor:
    scale = recipe.scale(weight)
    return _formulas.forward(input, scale, None, 1, _PROBE_EPS, recipe.centered, torch.float32)


def _agrees(recipe: Recipe, input: Tensor, weight: Tensor, actual: Tensor) -> bool:
    if actual.dtype != recipe.output_dtype(input, weight) or actual.shape != input.shape:
        return False
    expected = _expected(recipe, input, weight)
    # Rounding before the weight is applied, as well as after, is the one difference allowed.
    tolerance = 1e-6 + 2 * max(torch.finfo(input.dtype).eps, torch.finfo(actual.dtype).eps)
    return bool(((actual - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all())
