"""Gated MLPs: `down(activation(gate(x)) * up(x))`, with the gate and up apart or in one layer.

The module's forward is run with stand-ins for its children, and what it did must be just that.
The replacement calls the same children in the same order, except for the activation.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pumice._swap import Change, Forward
from pumice.nn import functional
from pumice.nn._prepare._conditions import has_kernels, is_unobserved
from pumice.nn._probe import Call, Recorder, StandIn, draw, probing
from pumice.nn._probe_code import depends_only_on_arguments, is_constant

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}
_ELEMENTWISE = frozenset({"silu", "gelu", "sigmoid", "tanh", "erf", "add", "mul", "div", "pow"})
_MARK = "_pumice_activation"


@dataclass(frozen=True)
class Gated(Change):
    """Children are named as attributes."""

    inputs: tuple[str, ...]  # two layers, or one whose output is cut in halves
    gate_is_first: bool
    activation: str
    activation_is_child: bool  # otherwise it is one of _ACTIVATIONS, called as a function
    outputs: tuple[str, ...]  # called in turn, such as a norm, the down projection and a dropout

    def members(self, original: Any, forward: Forward) -> dict[str, Any]:
        inputs, gate_is_first, outputs = self.inputs, self.gate_is_first, self.outputs
        activation, is_child = self.activation, self.activation_is_child

        def gated(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            kind = _current_kind(getattr(module, activation)) if is_child else activation
            if not kind or kwargs or len(args) != 1 or not has_kernels(args[0]):
                return forward(module, *args, **kwargs)
            found = [getattr(module, name)(args[0]) for name in inputs]
            first, second = found if len(found) == 2 else found[0].chunk(2, dim=-1)
            gate, up = (first, second) if gate_is_first else (second, first)
            if has_kernels(gate, up) and gate.dtype == up.dtype and gate.shape == up.shape:
                hidden = functional.swiglu(gate, up, kind)
            else:
                hidden = _ACTIVATIONS[kind](gate) * up
            for name in outputs:
                hidden = getattr(module, name)(hidden)
            return hidden

        return {"forward": gated}


def recognize_gated(module: torch.nn.Module) -> Gated | None:
    """Also marks the activation, if that is a child, with the function that it computes."""
    if len(module._modules) < 2 or len(inspect.signature(module.forward).parameters) != 1:
        return None
    try:
        with probing():
            gated = _match(*_trace(module))
            if gated and gated.activation_is_child:
                child = getattr(module, gated.activation)
                settings = _settings(child)
                if not (kind := _kind_of(child, settings)):
                    return None
                vars(child)[_MARK] = kind, type(child).forward, tuple(settings.items())
    except Exception:
        return None  # it needs a setting or another kind of input, so it does something else
    return gated


def _current_kind(activation: Any) -> str:
    """Empty if the activation must be called. One that was assigned later has no mark."""
    kind, forward, settings = getattr(activation, _MARK, ("", None, ()))
    for name, value in settings:
        now = getattr(activation, name)
        if not (is_constant(now) and now == value if is_constant(value) else now is value):
            return ""
    return (
        kind if kind and type(activation).forward is forward and is_unobserved(activation) else ""
    )


def _trace(module: torch.nn.Module) -> tuple[Tensor, list[Call], Any]:
    recorder, x = Recorder(), draw(2, 3, 8)

    def call_child(name: str, input: Tensor, /) -> Tensor:
        count = len(recorder.calls)
        result = draw(*input.shape)
        recorder.calls[count:] = [Call(f"self.{name}", (input,), {}, result)]
        return result

    children = {
        name: functools.partial(call_child, name)
        for name, child in module._modules.items()
        if child is not None
    }
    with recorder:
        output = StandIn(module, **children).forward(x)
    return x, recorder.calls, output


def _match(x: Tensor, calls: list[Call], output: Any) -> Gated | None:
    place = [call.name for call in calls].index("mul")
    before, product, after = calls[:place], calls[place], calls[place + 1 :]
    inputs = [call for call in before if _is_child_call(call, x)]
    others = [call for call in before if call not in inputs]
    halves = [call.result for call in inputs]
    if len(inputs) == 1 and _is_halving(others[0], halves[0]):
        halves = list(others.pop(0).result)
    (activation,) = others
    first, second = halves
    gate, up = (first, second) if activation.args[0] is first else (second, first)
    if (
        activation.args[0] is not gate
        or product.kwargs
        or sorted(map(id, product.args)) != sorted(map(id, (activation.result, up)))
    ):
        return None
    hidden = product.result
    for call in after:
        if not _is_child_call(call, hidden):
            return None
        hidden = call.result
    is_child = _is_child_call(activation, gate)
    name = activation.name.removeprefix("self.")
    if name == "gelu" and activation.kwargs.get("approximate") == "tanh":
        name = "gelu_tanh"
    if output is not hidden or not (is_child or name in _ACTIVATIONS):
        return None
    return Gated(_children(inputs), gate is first, name, is_child, _children(after))


def _is_child_call(call: Call, input: Tensor) -> bool:
    return call.name.startswith("self.") and call.args[0] is input


def _is_halving(call: Call, input: Tensor) -> bool:
    options = (*call.args[1:], *call.kwargs.values())
    return call.name == "chunk" and call.args[0] is input and options in ((2, -1), (-1, 2))


def _children(calls: list[Call]) -> tuple[str, ...]:
    return tuple(call.name.removeprefix("self.") for call in calls)


def _settings(activation: torch.nn.Module) -> dict[str, Any]:
    """The attributes that can change only by an assignment, such as GELU's `approximate`."""
    return {
        name: value
        for name, value in vars(activation).items()
        if not name.startswith("_")
        and name != "training"
        and (is_constant(value) or depends_only_on_arguments(value))
    }


def _kind_of(activation: torch.nn.Module, settings: dict[str, Any]) -> str | None:
    x = torch.linspace(-4, 4, 41, dtype=torch.float64).sinh().requires_grad_()
    kinds = list(_ACTIVATIONS)
    for training in True, False:
        input = x.clone()
        with Recorder() as recorder:
            actual = StandIn(activation, training=training, **settings).forward(input)
        if not _ELEMENTWISE.issuperset(call.name for call in recorder.calls):
            return None
        (slope,) = torch.autograd.grad(actual.sum(), x)
        for kind in list(kinds):
            expected = _ACTIVATIONS[kind](x)
            pairs = (actual, expected), (slope, *torch.autograd.grad(expected.sum(), x))
            if not all(torch.allclose(a, b, 1e-8, 1e-8) for a, b in pairs):
                kinds.remove(kind)
    return kinds[0] if kinds else None
