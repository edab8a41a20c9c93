"""The FP8 linear layer."""

import functools
import math
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from pumice._torch import is_inside_ddp, outside_compiler
from pumice._tracing import refuse_tracing
from pumice.fp8 import _products
from pumice.fp8._autograd import LinearFunction, Plan
from pumice.fp8._kernels import DTYPES, Format
from pumice.fp8._recipe import DEFAULT_RECIPE, Recipe
from pumice.fp8._tensor import ScaledTensor
from pumice.fp8._weight import TAKEN, can_scale, scale_in_place

HISTORIES = ("input_history", "grad_history")
# How many forward passes of one layer can wait for their recomputation under delayed scaling.
_REMEMBERED_CALLS = 256
# In a state dict's metadata: the weight is scaled float16, and so finer than the model's dtype.
_FINER = "scaled_float16"
# An optimizer is given only parameters, and finds their recipes here.
_layers: "weakref.WeakKeyDictionary[Layer, None]" = weakref.WeakKeyDictionary()


def layers_by_weight() -> dict[int, "Layer"]:
    """Every live layer, by the `id` of its weight."""
    return {id(layer._parameters.get("weight")): layer for layer in list(_layers)}


class Layer(torch.nn.Module):
    """What `Linear` shares with a converted Conv1D, whose weight is [in, out]."""

    weight: Any
    bias: Any
    recipe: Recipe
    input_history: Tensor | None
    grad_history: Tensor | None
    _inputs_first = False
    # It is remembered, since a checkpoint recomputes the layer outside DDP's forward pass.
    _is_replicated = False

    def _adopt(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._enlist()
        for name in HISTORIES:
            history = None
            if recipe.scaling == "delayed":
                history = torch.zeros(recipe.window, dtype=torch.float32, device=self.weight.device)
            self.register_buffer(name, history)
        if recipe.weight_format == "e4m3":
            self._scale_weight()

    def _enlist(self) -> None:
        _layers[self] = None
        self._calls: deque[tuple[Tensor, Tensor]] = deque(maxlen=_REMEMBERED_CALLS)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        return state | {"_calls": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._enlist()

    def _scale_weight(self) -> None:
        """Stores the weight in the recipe's format, where that is smaller and can be done."""
        weight, format = self._parameters.get("weight"), self.recipe.weight_format
        if weight is None or format is None or weight.dtype not in DTYPES:
            return
        if (format == "e4m3" or weight.dtype == torch.float32) and can_scale(weight):
            scale_in_place(weight, format)

    @outside_compiler
    def _project(self, x: Tensor, bias: Tensor | None) -> Tensor:
        refuse_tracing("fp8.Linear")
        weight, recipe = self.weight, self.recipe
        _check_input(x, weight, weight.shape[0 if self._inputs_first else 1])
        is_taken = weight.requires_grad and TAKEN in vars(weight)
        if is_taken and type(weight) is torch.nn.Parameter:
            # The optimizer took it before it was converted or unfrozen, or while it was held.
            self._scale_weight()
        rounds_weight = True
        if isinstance(weight, ScaledTensor):
            weight._store.take_back()
            # An E4M3 weight would round back to itself, and lose a merged adapter.
            is_edited = weight._store.plain is not None and weight.format == "e4m3"
            rounds_weight = is_taken or not is_edited
        device = x.device
        autocasts = not x.is_meta and torch.is_autocast_enabled(device.type)
        multiplier = _products.Multiplier(
            native=_products.has_fp8(device) and rounds_weight and x.numel() * weight.numel() > 0,
            per_row=recipe.scaling == "row",
            dtype=torch.get_autocast_dtype(device.type) if autocasts else x.dtype,
        )
        plan = Plan(
            multiplier,
            self._inputs_first,
            trains_weight=weight.requires_grad and torch.is_grad_enabled(),
            rounds_weight=rounds_weight,
            grad_format=self._grad_format(weight),
            accumulation_format=recipe.accumulation_format,
            input_history=self.input_history if self.training else None,
            grad_history=self.grad_history if self.training else None,
            calls=self._calls,
        )
        apply: Callable[..., Tensor] = LinearFunction.apply
        if x.dim() == 2:
            return apply(x, weight, bias, plan)
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        output = apply(rows, weight, bias, plan)
        return output.view(*x.shape[:-1], output.shape[1])

    def _grad_format(self, weight: Tensor) -> Format | None:
        if is_inside_ddp():
            self._is_replicated = True
        is_wanted = self.recipe.weight_format is not None and (
            isinstance(weight, ScaledTensor) or TAKEN in vars(weight)
        )
        if not is_wanted or not weight.is_leaf or weight.grad_dtype != weight.dtype:
            return None
        return None if self._is_replicated or self._may_be_averaged() else self.recipe.grad_format

    def _may_be_averaged(self) -> bool:
        """Whatever averages a gradient across ranks must get it unrounded."""
        return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`half()` and its kin would decode the weight and round the histories."""

        def keeping_formats(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if tensor is self.input_history or tensor is self.grad_history:
                if result is tensor:
                    return tensor
                self._calls.clear()
                if tensor.is_meta:
                    return torch.zeros_like(tensor, device=result.device)
                return tensor.to(result.device)
            if isinstance(tensor, ScaledTensor) and not isinstance(result, ScaledTensor):
                if tensor.is_meta:
                    return result
                return tensor.to(result.device, result.dtype)
            return result

        return super()._apply(keeping_formats, recurse)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        """Ordinary tensors that share the model's memory, as those of any state dict do."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if isinstance(weight := destination.get(prefix + "weight"), ScaledTensor) and not keep_vars:
            destination[prefix + "weight"] = weight._store.lend(weight)
            if weight.format == "float16" and weight.dtype != torch.float32:
                getattr(destination, "_metadata", {}).get(prefix[:-1], {})[_FINER] = True

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        """An unconverted model's state has no histories, so they start afresh."""
        for name in HISTORIES:
            history = getattr(self, name)
            if history is not None and prefix + "weight" in state_dict:
                device = state_dict[prefix + "weight"].device
                state_dict.setdefault(prefix + name, torch.zeros_like(history, device=device))
        weight, saved = self._parameters.get("weight"), state_dict.get(prefix + "weight")
        is_finer = metadata.get(_FINER) or (
            isinstance(saved, ScaledTensor) and saved.format == "float16"
        )
        if is_finer and saved is not None and weight is not None:
            self._make_room_for_float16(weight)
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)
        weight = self._parameters.get("weight")
        if weight is None or saved is None:
            return
        if isinstance(weight, ScaledTensor):
            weight._store.take_back()
        if self._rounds_on_loading():
            self._scale_weight()
            if isinstance(weight, ScaledTensor) and weight.format == "e4m3":
                weight.recast_("e4m3")

    def _make_room_for_float16(self, weight: Tensor) -> None:
        """Neither 16-bit dtype holds every scaled float16 value, which earlier versions saved."""
        is_narrow = weight.dtype in (torch.bfloat16, torch.float16)
        if is_narrow and self.recipe.weight_format == "float16" and can_scale(weight):
            scale_in_place(weight, "float16")

    def _rounds_on_loading(self) -> bool:
        """A weight that trains keeps the finer values, which its optimizer wants."""
        return self.recipe.weight_format == "e4m3" and not self.weight.requires_grad

    def extra_repr(self) -> str:
        sizes = self.weight.shape if self._inputs_first else self.weight.shape[::-1]
        return (
            f"in_features={sizes[0]}, out_features={sizes[1]}, bias={self.bias is not None}, "
            f"fp8={self.recipe.scaling}, weight={getattr(self.weight, 'format', self.weight.dtype)}"
        )


class Linear(Layer, torch.nn.Linear):
    """`torch.nn.Linear` with FP8 operands and FP8 saved inputs.

    Its weight and gradient become low-bit when `pumice.fp8.AdamW` takes them.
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
        self._adopt(recipe)

    def forward(self, input: Tensor) -> Tensor:
        return cast(Tensor, self._project(input, self.bias))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for history in self.buffers(recurse=False):
            history.zero_()


@functools.cache
def conv1d_class(original: type) -> type:
    """A subclass of Hugging Face's Conv1D, since transformers and PEFT look for that type."""

    def forward(self: Layer, x: Tensor) -> Tensor:
        return cast(Tensor, self._project(x, self.bias))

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


def _check_input(x: Tensor, weight: Tensor, width: int) -> None:
    def refuse(expected: str, received: object) -> None:
        raise ValueError(f"fp8.Linear: expected input to be {expected}, got {received}")

    if x.dim() == 0 or x.shape[-1] != width:
        refuse(f"of shape [..., {width}]", list(x.shape))
    if x.dtype not in DTYPES:
        refuse("float32, bfloat16 or float16", x.dtype)
    if weight.dtype not in DTYPES:
        raise ValueError(
            f"fp8.Linear: expected weight to be float32, bfloat16 or float16, got {weight.dtype}"
        )
    if x.device != weight.device:
        refuse(f"on {weight.device}", x.device)
