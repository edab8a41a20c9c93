"""Moves a model's linear layers to FP8, and its state back to ordinary tensors."""

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn import Module

from pumice._swap import original_class
from pumice.fp8._kernels import DTYPES
from pumice.fp8._linear import HISTORIES, Layer, Linear, check_recipe, conv1d_class
from pumice.fp8._recipe import DEFAULT_RECIPE, Recipe
from pumice.fp8._tensor import ScaledTensor
from pumice.fp8._weight import scaled_parameter

_Model = TypeVar("_Model", bound=Module)


def convert(
    model: _Model,
    recipe: Recipe = DEFAULT_RECIPE,
    *,
    skip: Callable[[str, Module], bool] | None = None,
) -> _Model:
    """Converts every `torch.nn.Linear` and Hugging Face `Conv1D` in place, and returns `model`.

    Modules and parameters stay the same objects, so hooks, tied and frozen weights and existing
    optimizers are unaffected. A weight that another kind of module shares, as an embedding may,
    stays ordinary. Subclasses of those layers are left alone. A bare layer is copied first.

    Args:
        skip: Takes a layer's name and the layer, and says whether to leave it alone.
    """
    if not isinstance(model, Module):
        raise TypeError(
            f"convert: expected model to be a torch.nn.Module, got {type(model).__name__}"
        )
    check_recipe("convert", recipe)
    if _replacement(model) is not None:
        model = copy.deepcopy(model)
    layers = {}
    for name, module in model.named_modules():
        if type(getattr(module, "weight", None)).__name__ == "DTensor" and _is_linear(module):
            raise ValueError(f"convert: layer {name!r} is sharded; convert the model before that")
        replacement = _replacement(module)
        if replacement is not None and not (skip is not None and skip(name, module)):
            _check_layer(name, module)
            layers[module] = replacement

    if recipe.weight_format is not None:
        weights = _own_weights(model, layers)
        for name, weight in weights.items():
            _check_replaceable(name, weight)
        for weight in weights.values():
            scaled = scaled_parameter(weight, recipe.weight_format, weight.requires_grad)
            vars(scaled).update(vars(weight))
            scaled.grad = weight.grad
            torch.utils.swap_tensors(weight, scaled)
    for layer, replacement in layers.items():
        layer.__class__ = replacement
        Layer._adopt(layer, recipe)
    for module in model.modules():
        if any(_is_from_transformers(kind, "PreTrainedModel") for kind in type(module).__mro__):
            vars(module)["save_pretrained"] = functools.partial(_save_pretrained, module)
    return model


def export_state_dict(model: Module) -> dict[str, Any]:
    """The state dict in ordinary tensors, as the unconverted model and safetensors take it."""
    state = model.state_dict()
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name in HISTORIES if isinstance(module, Layer) else ():
            state.pop(f"{prefix}.{name}" if prefix else name, None)
    return _decoded(state)


def _decoded(state: dict[str, Any]) -> dict[str, Any]:
    """Tied weights stay one tensor."""
    result = copy.copy(state)
    seen: dict[object, torch.Tensor] = {}
    for name, value in state.items():
        if isinstance(value, ScaledTensor):
            key = (value._store, value.shape, value.stride(), value.storage_offset())
            if key not in seen:
                seen[key] = value.detach().dequantize()
            result[name] = seen[key]
    return result


def _save_pretrained(model: Any, *args: Any, state_dict: Any = None, **kwargs: Any) -> Any:
    """Trainer saves through this method, and safetensors takes only ordinary tensors."""
    state = export_state_dict(model) if state_dict is None else _decoded(state_dict)
    return type(model).save_pretrained(model, *args, state_dict=state, **kwargs)


def _is_from_transformers(kind: type, name: str) -> bool:
    return kind.__name__ == name and kind.__module__.startswith("transformers.")


def _is_conv1d(kind: type) -> bool:
    return _is_from_transformers(kind, "Conv1D")


def _is_linear(module: Module) -> bool:
    kinds = type(module).__mro__
    return Layer not in kinds and (torch.nn.Linear in kinds or any(map(_is_conv1d, kinds)))


def _replacement(module: Module) -> type | None:
    kind: type = original_class(module)
    if kind is torch.nn.Linear:
        return Linear
    return conv1d_class(kind) if _is_conv1d(kind) else None


def _check_layer(name: str, module: Module) -> None:
    weight = module._parameters.get("weight")
    if "forward" in vars(module):
        problem = "its forward was replaced, as by accelerate's hooks"
    elif type(weight) is not torch.nn.Parameter and not isinstance(weight, ScaledTensor):
        problem = "its weight is not an ordinary parameter"
    elif weight.dtype not in DTYPES:
        problem = f"its weight is {weight.dtype}, not float32, bfloat16 or float16"
    elif weight.device.type not in ("cpu", "cuda", "meta"):
        problem = f"its weight is on {weight.device}, not the CPU or CUDA"
    else:
        return
    raise ValueError(f"convert: cannot convert layer {name!r}: {problem}; leave it out with skip=")


def _own_weights(model: Module, layers: dict[Module, type]) -> dict[str, Any]:
    """The ordinary weights that only `layers` hold, each once."""
    own = {id(layer.weight) for layer in layers}
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if module not in layers or name != "weight":
                own.discard(id(parameter))
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if id(parameter) in own and not isinstance(parameter, ScaledTensor)
    }


def _check_replaceable(name: str, weight: torch.Tensor) -> None:
    if weight._backward_hooks or weight._post_accumulate_grad_hooks:
        raise ValueError(f"convert: {name!r} has gradient hooks; register them after converting")
    try:
        torch.utils.swap_tensors(weight, weight)
    except RuntimeError as error:
        raise RuntimeError(
            f"convert: {name!r} is held by a view, a graph or a wrapper such as DDP; "
            "convert the model before using or wrapping it"
        ) from error
