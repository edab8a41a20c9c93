"""The FP8 linear layer."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn.parallel import DistributedDataParallel

from pumice._tracing import refuse_tracing
from pumice.fp8 import _products
from pumice.fp8._autograd import LinearFunction, Plan
from pumice.fp8._kernels import DTYPES
from pumice.fp8._recipe import DEFAULT_RECIPE, Recipe
from pumice.fp8._tensor import ScaledTensor
from pumice.fp8._weight import GatheredWeight, scaled_parameter

HISTORIES = ("input_history", "grad_history")


class Layer(torch.nn.Module):
    """What `Linear` shares with a converted Conv1D, whose weight is [in, out]."""

    weight: Any
    bias: Any
    recipe: Recipe
    input_history: Tensor | None
    grad_history: Tensor | None
    _inputs_first = False

    def _adopt(self, recipe: Recipe) -> None:
        self.recipe = recipe
        for name in HISTORIES:
            history = None
            if recipe.scaling == "delayed":
                history = torch.zeros(recipe.window, dtype=torch.float32, device=self.weight.device)
            self.register_buffer(name, history)

    @_disable_dynamo
    def _project(self, x: Tensor) -> Tensor:
        refuse_tracing("fp8.Linear")
        weight, recipe = self.weight, self.recipe
        _check_input(x, weight, weight.shape[0 if self._inputs_first else 1])
        device = x.device
        autocasts = not x.is_meta and torch.is_autocast_enabled(device.type)
        multiplier = _products.Multiplier(
            native=_products.has_fp8(device) and x.numel() > 0 and weight.numel() > 0,
            per_row=recipe.scaling == "row",
            dtype=torch.get_autocast_dtype(device.type) if autocasts else x.dtype,
        )
        # A gradient that is about to be reduced across ranks is not rounded first.
        reduced = isinstance(weight, GatheredWeight) or _is_inside_ddp()
        plan = Plan(
            multiplier,
            self._inputs_first,
            trains_weight=weight.requires_grad and torch.is_grad_enabled(),
            grad_format=(
                recipe.grad_format if isinstance(weight, ScaledTensor) and not reduced else None
            ),
            accumulation_format=recipe.accumulation_format,
            input_history=self.input_history if self.training else None,
            grad_history=self.grad_history if self.training else None,
        )
        apply: Callable[..., Tensor] = LinearFunction.apply
        if x.dim() == 2:
            return apply(x, weight, self.bias, plan)
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        output = apply(rows, weight, self.bias, plan)
        return output.view(*x.shape[:-1], output.shape[1])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`half()` and its kin would decode the weight and round the histories."""

        def keeping_formats(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if tensor is self.input_history or tensor is self.grad_history:
                if result is tensor:
                    return tensor
                if tensor.is_meta:
                    return torch.zeros_like(tensor, device=result.device)
                return tensor.to(result.device)
            if isinstance(tensor, ScaledTensor) and not isinstance(result, ScaledTensor):
                if result.dtype not in DTYPES:
                    raise ValueError(
                        "fp8.Linear: expected a conversion to float32, bfloat16 or float16, "
                        f"got {result.dtype}"
                    )
                return tensor.to(result.device, result.dtype)
            return result

        apply: Callable[..., Any] = super()._apply
        weight = self._parameters.get("weight")
        if not isinstance(weight, ScaledTensor) or not _convert_in_place(weight, keeping_formats):
            return apply(keeping_formats, recurse)
        self._parameters["weight"] = None
        try:
            return apply(keeping_formats, recurse)
        finally:
            self._parameters["weight"] = weight

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """An unconverted model's state has no histories, so they start afresh."""
        for name in HISTORIES:
            history = getattr(self, name)
            if history is not None and prefix + "weight" in state_dict:
                device = state_dict[prefix + "weight"].device
                state_dict.setdefault(prefix + name, torch.zeros_like(history, device=device))
        scaled = isinstance(self.weight, ScaledTensor) and self.weight.format
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if scaled and not isinstance(self.weight, ScaledTensor):
            # `assign=True` has put an ordinary weight in its place.
            self.weight = scaled_parameter(self.weight, scaled, self.weight.requires_grad)

    def extra_repr(self) -> str:
        sizes = self.weight.shape if self._inputs_first else self.weight.shape[::-1]
        return (
            f"in_features={sizes[0]}, out_features={sizes[1]}, bias={self.bias is not None}, "
            f"fp8={self.recipe.scaling}, weight={getattr(self.weight, 'format', self.weight.dtype)}"
        )


class Linear(Layer, torch.nn.Linear):
    """`torch.nn.Linear` with FP8 operands, a low-bit weight and gradient, and FP8 saved inputs.

    The output has the autocast dtype, or else the input's. The bias is not quantized.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe = DEFAULT_RECIPE,
    ) -> None:
        check_recipe("Linear", recipe)
        torch.nn.Linear.__init__(self, in_features, out_features, bias, device, dtype)
        if recipe.weight_format is not None:
            self.weight = scaled_parameter(self.weight, recipe.weight_format)
        self._adopt(recipe)

    def forward(self, input: Tensor) -> Tensor:
        return self._project(input)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for history in self.buffers(recurse=False):
            history.zero_()


@functools.cache
def conv1d_class(original: type) -> type:
    """A subclass of Hugging Face's Conv1D, since transformers and PEFT look for that type."""

    def forward(self: Layer, x: Tensor) -> Tensor:
        return self._project(x)

    def reduce(self: Layer, protocol: int) -> tuple[Any, ...]:
        return _blank_conv1d, (original,), self.__getstate__()

    members = {
        "forward": forward,
        "_inputs_first": True,
        "__reduce_ex__": reduce,
        "__repr__": torch.nn.Module.__repr__,
        "__module__": __name__,
    }
    return type(original.__name__, (Layer, original), members)


def _blank_conv1d(original: type) -> object:
    """Pickles of converted modules name this function."""
    return object.__new__(conv1d_class(original))


def check_recipe(op: str, recipe: object) -> None:
    if not isinstance(recipe, Recipe):
        raise TypeError(f"{op}: expected recipe to be a pumice.fp8.Recipe, got {recipe!r}")


@torch.no_grad()
def _convert_in_place(weight: ScaledTensor, convert: Callable[[Tensor], Tensor]) -> bool:
    """As torch converts ordinary parameters. Subclasses it swaps, which a weak reference stops."""
    result = convert(weight)
    if not isinstance(result, ScaledTensor) or result.is_meta != weight.is_meta:
        return False
    if result is not weight:
        weight.data = result
    if weight.grad is not None:
        weight.grad = convert(weight.grad)
    return True


def _is_inside_ddp() -> bool:
    return DistributedDataParallel._active_ddp_module is not None


def _check_input(x: Tensor, weight: Tensor, width: int) -> None:
    def refuse(expected: str, received: object) -> None:
        raise ValueError(f"fp8.Linear: expected input to be {expected}, got {received}")

    if x.dim() == 0 or x.shape[-1] != width:
        refuse(f"of shape [..., {width}]", list(x.shape))
    if x.dtype not in DTYPES:
        refuse("float32, bfloat16 or float16", x.dtype)
    if x.device != weight.device:
        refuse(f"on {weight.device}", x.device)
