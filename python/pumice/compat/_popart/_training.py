"""PopART's training session. The optimizer's state counts among its weights."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pumice import graph
from pumice.compat._popart import _optimizers
from pumice.compat._popart._data_flow import DataFlow
from pumice.compat._popart._errors import as_popart_errors, require
from pumice.compat._popart._options import (
    DeviceInfo,
    InputShapeInfo,
    Patterns,
    ReductionType,
    SessionOptions,
)
from pumice.compat._popart._sessions import Session
from pumice.compat._popart._tuning import PREFIXES
from pumice.graph._internal import GRADIENT

_STATE = {
    "step": "Step",
    "exp_avg": "Accl1",
    "exp_avg_sq": "Accl2",
    "exp_inf": "Accl2",
    "sum": "Accl1",
    "square_avg": "Accl1",
    "grad_avg": "Accl2",
    "variance": "Accl1",
}
# A centered RMSProp tracks this, where PopART tracks the mean square.
_VARIANCE = "Variance___"


class TrainingSession(Session):
    _native: graph.TrainingSession

    @as_popart_errors()
    def __init__(
        self,
        fnModel: Any,
        dataFlow: DataFlow,
        loss: str,
        optimizer: _optimizers.Base,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "training",
    ) -> None:
        super().__init__(fnModel, dataFlow, deviceInfo, userOptions)
        options = userOptions or SessionOptions()
        reduction = options.accumulationAndReplicationReductionType
        require(reduction in (ReductionType.Sum, ReductionType.Mean), "expected Sum or Mean")
        self._model._graph.require([loss])
        strategy = options.meanAccumulationAndReplicationReductionStrategy.name
        late = {"Post": self._accumulation * self._replicas, "PostAndLoss": self._accumulation}
        self._summed = late.get(strategy, 1) if reduction is ReductionType.Mean else 1
        self._optimizer = self._last_used = copy.deepcopy(optimizer)
        anchors = dataFlow.anchors()
        self._native = graph.TrainingSession(
            self._model,
            loss,
            optimizer._native(self._summed),
            max_grad_norm=optimizer._native_clip(),
            accumulation=self._accumulation * self._replicas,
            reduction=reduction.name.lower(),
            loss_scale=optimizer.getLossScalingVal(),
            anchors=[each for each in anchors if not each.startswith(GRADIENT)],
            gradients=[
                each.removeprefix(GRADIENT) for each in anchors if each.startswith(GRADIENT)
            ],
            **self._layout,
        )
        self._measure(inputShapeInfo)
        self._state_layout = self._native._fresh_states()
        for weight, state in self._state_layout.items():
            for key, layout in state.items():
                name = self._state_name(key, weight)
                stored = self._host.get(name, torch.zeros(layout.shape))
                require(stored.numel() == layout.numel(), f"{name!r} does not fit its weight")
                self._host[name] = stored.float().reshape(layout.shape)

    @as_popart_errors()
    def updateOptimizerFromHost(self, optimizer: _optimizers.Base) -> None:
        self._optimizer._require_successor(optimizer)
        first_step = optimizer._native(self._summed, self._last_used)
        self._native.set(loss_scale=optimizer.getLossScalingVal(), **vars(first_step))
        self._optimizer = copy.deepcopy(optimizer)

    def _state_name(self, key: str, weight: str) -> str:
        is_momentum = key == "momentum_buffer"
        return PREFIXES[self._optimizer._momentum_prefix if is_momentum else _STATE[key]] + weight

    def _state_names(self) -> set[str]:
        layout = self._state_layout
        names = {self._state_name(key, weight) for weight in layout for key in layout[weight]}
        return names | {_VARIANCE + weight for weight in layout if "variance" in layout[weight]}

    def _upload(self) -> None:
        super()._upload()
        states = {
            weight: {k: self._host[self._state_name(k, weight)].to(v.dtype) for k, v in s.items()}
            for weight, s in self._state_layout.items()
        }
        for weight, state in states.items():
            if "variance" in state:
                state["variance"] = self._variance(weight, state["variance"], state["grad_avg"])
        self._native._assign_states(states)

    def _variance(self, weight: str, mean_square: Tensor, mean: Tensor) -> Tensor:
        """Subtracting loses digits, so the stored variance serves wherever it still fits."""
        variance = (mean_square - mean.square()).clamp(min=0)
        stored = self._host.get(_VARIANCE + weight)
        if stored is None or stored.shape != mean.shape:
            return variance
        return stored.float().where(stored + mean.square() == mean_square, variance)

    def _download(self) -> None:
        super()._download()
        for weight, state in self._native._all_states(everywhere=True).items():
            for key, value in state.items():
                self._host[self._state_name(key, weight)].copy_(value)
            if "variance" in state:
                self._host[_VARIANCE + weight] = state["variance"].clone()
                self._host[self._state_name("variance", weight)] += state["grad_avg"].square()

    def _execute(self, micro_batches: Sequence[dict[str, Tensor]]) -> dict[str, list[Tensor]]:
        values: dict[str, list[Tensor]] = {name: [] for name in self._flow._anchors}
        size, scale = self._accumulation * self._replicas, self._native.loss_scale
        for start in range(0, len(micro_batches), size):
            result = self._native.step(micro_batches[start : start + size])
            if self._last_used is not self._optimizer:
                self._last_used = self._optimizer
                self._native.set(**vars(self._optimizer._native(self._summed)))
            for name, tensors in result.anchors.items():
                values[name] += tensors
            for name, tensors in result.gradients.items():
                values[GRADIENT + name] += [each * scale for each in tensors]
        return values
