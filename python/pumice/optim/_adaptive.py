"""The rules that divide the gradient itself by a running size."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from pumice import _C
from pumice.optim._base import Group, NativeOptimizer, State, settings
from pumice.optim._moments import Moment

_SQUARE = Moment("square_avg", signed=False)
_VARIANCE = Moment("variance", signed=False)
_MEAN = Moment("grad_avg", signed=True)
_MOMENTUM = Moment("momentum_buffer", signed=True)


class RMSprop(NativeOptimizer):
    """`torch.optim.RMSprop` with 8-bit state and fused clipping.

    If centered, the state holds `variance` in place of `square_avg`, from which torch derives it
    by a subtraction that 8 bits could turn negative.
    """

    _MOMENTS = (_SQUARE, _VARIANCE, _MEAN, _MOMENTUM)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        state_bits: int = 8,
        max_grad_norm: float | None = None,
        percentile_clipping: int = 100,
    ) -> None:
        super().__init__(params, settings(locals()))

    def _rule_options(self, group: Group) -> dict[str, Any]:
        return {
            "rule": _C.Rule.rmsprop,
            "alpha": group["alpha"],
            "eps": group["eps"],
            "momentum": group["momentum"],
            "centered": bool(group["centered"]),
        }

    def _active_moments(self, group: Group) -> tuple[Moment, ...]:
        spread = (_VARIANCE, _MEAN) if group["centered"] else (_SQUARE,)
        return (*spread, _MOMENTUM) if group["momentum"] != 0 else spread

    def _carried_over(self, group: Group, state: State) -> State:
        old, new = (_SQUARE, _VARIANCE) if group["centered"] else (_VARIANCE, _SQUARE)
        if not old.is_in(state):
            return state
        spread = old.values(self._name, state)
        if old is _VARIANCE:
            spread = spread + _MEAN.values(self._name, state).square()
        dropped = old.keys + new.keys + _MEAN.keys
        return {key: state[key] for key in state if key not in dropped} | {new.name: spread}

    def _from_torch(self, group: Group, state: State) -> State:
        from_torch = _SQUARE.name in state and _MEAN.name in state and not _VARIANCE.is_in(state)
        if group["centered"] and from_torch:
            state = dict(state)
            square, mean = state.pop(_SQUARE.name).float(), state[_MEAN.name].float()
            state[_VARIANCE.name] = (square - mean.square()).clamp(min=0)
        return state

    def _to_torch(self, group: Group, state: State) -> State:
        if group["centered"] and _VARIANCE.name in state:
            state[_SQUARE.name] = state.pop(_VARIANCE.name) + state[_MEAN.name].square()
        return state


class Adagrad(NativeOptimizer):
    """`torch.optim.Adagrad` for dense gradients, with 8-bit state and fused clipping."""

    _MOMENTS = (Moment("sum", signed=False),)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state_bits: int = 8,
        max_grad_norm: float | None = None,
        percentile_clipping: int = 100,
    ) -> None:
        super().__init__(params, settings(locals()))

    def _rule_options(self, group: Group) -> dict[str, Any]:
        if not 0 <= (initial := self._initial_value(group)) < math.inf:
            raise ValueError(
                f"expected initial_accumulator_value to be finite and not negative, got {initial}"
            )
        return {"rule": _C.Rule.adagrad, "eps": group["eps"], "lr_decay": group["lr_decay"]}

    def torch_state_dict(self) -> StateDict:
        """Has a sum for every parameter, since torch 2.10's Adagrad makes none after loading."""
        saved = super().torch_state_dict()
        for group, keys in zip(self.param_groups, saved["param_groups"], strict=True):
            for parameter, key in zip(group["params"], keys["params"], strict=True):
                if key not in saved["state"]:
                    initial = self._initial_value(group)
                    total = torch.full_like(parameter, initial, dtype=torch.float32)
                    step = torch.zeros((), dtype=torch.float32, device="cpu")
                    saved["state"][key] = {"step": step, "sum": total}
        return saved

    def _initial_value(self, group: Group) -> float:
        return float(group["initial_accumulator_value"])
