"""Linear layers: torch's, transformers' `Conv1D`, and PEFT's LoRA layer around either."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from pumice._swap import Change, Forward, original_class, swap
from pumice.nn import functional
from pumice.nn._prepare._conditions import can_multiply, loaded
from pumice.nn._prepare._head import deferred_logits
from pumice.nn._prepare._lora import fused_lora
from pumice.nn._prepare._trl import prepare_trl_head


@dataclass(frozen=True)
class Linear(Change):
    transposed: bool

    def members(self, original: Any, forward: Forward) -> dict[str, Any]:
        transposed, argument = self.transposed, "x" if self.transposed else "input"

        def matrix(module: Any) -> Any:
            return module.weight.t() if transposed else module.weight

        def linear(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            input = args[0] if args else kwargs.get(argument)
            weight, bias = module.weight, module.bias
            if len(args) + len(kwargs) != 1 or not can_multiply(input, weight, bias):
                return forward(module, *args, **kwargs)
            assert input is not None
            weight = weight.t() if transposed else weight
            logits = deferred_logits(module, input, weight, bias)
            if logits is not None:
                return logits
            if not input.is_cpu:
                return forward(module, input)
            return functional.linear(input, weight, bias)

        return {"forward": linear, "_pumice_matrix": matrix}


@dataclass(frozen=True)
class Lora(Change):
    def members(self, original: Any, forward: Forward) -> dict[str, Any]:
        def lora(module: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
            output = None if args or kwargs else fused_lora(module, x)
            return forward(module, x, *args, **kwargs) if output is None else output

        def update_layer(module: Any, *args: Any, **kwargs: Any) -> Any:
            result = original.update_layer(module, *args, **kwargs)
            _adopt(module)
            return result

        return {"forward": lora, "update_layer": update_layer}


@dataclass(frozen=True)
class Parent(Change):
    """Prepares what is assigned to a module later: PEFT's layers, a resized head, TRL's head."""

    def members(self, original: Any, forward: Forward) -> dict[str, Any]:
        def assign(module: Any, name: str, value: Any) -> None:
            original.__setattr__(module, name, value)
            if name == "forward":
                prepare_trl_head(module)
            elif isinstance(value, torch.nn.Module) and not is_compiling():
                _adopt(value)

        return {"__setattr__": assign}


def recognize_projection(module: torch.nn.Module) -> Change | None:
    kind = original_class(module)
    if getattr(kind.forward, "__globals__", {}).get("__name__") != kind.__module__:
        return None  # the class has been patched
    if kind is torch.nn.Linear:
        return Linear(transposed=False)
    if kind is loaded("transformers.pytorch_utils", "Conv1D"):
        return Linear(transposed=True)
    return Lora() if kind is loaded("peft.tuners.lora.layer", "Linear") else None


def _adopt(layer: torch.nn.Module) -> None:
    if recognize_projection(layer):
        for module in layer.modules():
            if (change := recognize_projection(module)) and "forward" not in vars(module):
                swap(module, change)
