"""AdamW over scaled weights and gradients, with moments in small floats."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from pumice import _C
from pumice.fp8 import _clipping, _optim_checkpoint, _optim_state
from pumice.fp8._loss_scale import LossScale
from pumice.fp8._optim_state import MASTER, MOMENT_FORMATS, MOMENT_NAMES
from pumice.fp8._tensor import ScaledTensor
from pumice.optim import _engine, _wrappers
from pumice.optim._base import Group, NativeOptimizer, State, betas_of, settings
from pumice.optim._moments import Moment


@dataclass
class _Batch(_engine.Batch):
    scaled_weights: list[ScaledTensor] = field(default_factory=list)
    # A parameter, the FP8 weights of it that this rank holds, and their master.
    masters: list[tuple[Tensor, ScaledTensor, ScaledTensor]] = field(default_factory=list)


class AdamW(NativeOptimizer):
    """AdamW for converted models. Weights and gradients may each be scaled or ordinary.

    A float16 weight is stepped in place, and an FP8 one through a float16 master in the state.
    Weights and moments are rounded stochastically.

    Args:
        decoupled_weight_decay: If False, the decay is added to the gradient, as in Adam.
        exp_avg_format, exp_avg_sq_format: "e4m3", "e5m2", "float16" or "float32". Tensors of fewer
            than 4,096 elements keep float32 moments.
        max_grad_norm: Clips the unscaled gradients' joint norm.
        loss_scale: A fixed number, or a `LossScale`. Start backward with `backward(loss)`.

    With `max_grad_norm` or `loss_scale`, a gradient that is not finite skips the step.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
        bias_correction: bool = True,
        decoupled_weight_decay: bool = True,
        exp_avg_format: str = "e4m3",
        exp_avg_sq_format: str = "float16",
        max_grad_norm: float | None = None,
        loss_scale: float | LossScale | None = None,
    ) -> None:
        loss_scale = _as_loss_scale(loss_scale)
        _check_not_dealt(loss_scale, _wrappers.redundancy_group())
        super().__init__(
            params, {**settings(locals()), "state_bits": 8, "percentile_clipping": 100}
        )
        # Each FP8 weight's version when it was last made from its master.
        self._recast_versions: dict[Tensor, object] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._recast_versions = {}

    @property
    def loss_scale(self) -> LossScale | None:
        scale: LossScale | None = self.defaults["loss_scale"]
        return scale

    @loss_scale.setter
    def loss_scale(self, value: float | LossScale | None) -> None:
        scale = _as_loss_scale(value)
        _check_not_dealt(scale, self._redundancy_group)
        for group in (self.defaults, *self.param_groups):
            group["loss_scale"] = scale

    def scale_loss(self, loss: Tensor) -> Tensor:
        return loss if self.loss_scale is None else self.loss_scale._apply(loss)

    def backward(self, loss: Tensor, **options: Any) -> None:
        """`loss.backward(**options)` under the loss scale."""
        self.scale_loss(loss).backward(**options)

    def state_dict(self) -> StateDict:
        self._apply_changed_formats()
        with self.register_state_dict_post_hook(_optim_checkpoint.publish, prepend=True):  # type: ignore[arg-type]
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Loads a checkpoint of this class or of torch's Adam or AdamW, or changes nothing."""
        extras = _optim_checkpoint.Extras(self)
        with (
            self.register_load_state_dict_pre_hook(extras.take),
            self.register_load_state_dict_post_hook(extras.put, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def torch_state_dict(self) -> StateDict:
        if not all(group["bias_correction"] for group in self.param_groups):
            raise ValueError(f"{self._name}: torch's AdamW cannot take bias_correction=False")
        self._apply_changed_formats()
        exported = super().torch_state_dict()
        for group in exported["param_groups"]:
            for name in _optim_checkpoint.OWN_SETTINGS:
                del group[name]
            group["amsgrad"] = False
        return exported

    def _rule_options(self, group: Group) -> dict[str, Any]:
        return {
            "rule": _C.Rule.adam,
            "eps": group["eps"],
            "bias_correction": bool(group["bias_correction"]),
            "decoupled_weight_decay": bool(group["decoupled_weight_decay"]),
            **betas_of(group, 2),
        }

    def _possible_moments(self, group: Group) -> tuple[Moment, ...]:
        return tuple(_optim_state.moment(name, group[f"{name}_format"]) for name in MOMENT_NAMES)

    def _carried_over(self, group: Group, state: State) -> State:
        for moment in _optim_state.foreign_moments(self._active_moments(group), state):
            values = moment.values(self._name, state)
            state = {key: each for key, each in state.items() if key not in moment.keys}
            state[moment.name] = values
        return state

    def _apply_changed_formats(self) -> None:
        """Ahead of the next step, as a checkpoint is read in the formats that its groups name."""
        for group in self.param_groups:
            self._check_storage_and_clipping(group)
            moments = self._active_moments(group)
            for parameter in group["params"]:
                state = self.state.get(parameter, {})
                if _optim_state.foreign_moments(moments, state):
                    with torch.inference_mode(False), torch.no_grad():
                        self.state[parameter] = self._completed_state(group, parameter, state)

    def _check_storage_and_clipping(self, group: Group) -> None:
        super()._check_storage_and_clipping(group)
        for name in ("exp_avg_format", "exp_avg_sq_format"):
            if group[name] not in MOMENT_FORMATS:
                raise ValueError(
                    f"{self._name}: expected {name} to be one of {MOMENT_FORMATS}, "
                    f"got {group[name]!r}"
                )
        if group.get("amsgrad"):
            raise ValueError(f"{self._name}: amsgrad=True is not supported")

    def _check_clip_groups(self, groups: list[Group]) -> None:
        super()._check_clip_groups(groups)
        if any(group["loss_scale"] is not self.loss_scale for group in groups):
            raise ValueError(
                f"{self._name}: a group cannot have its own loss_scale; set the optimizer's"
            )

    def _new_batch(self, group: Group, device: torch.device) -> _engine.Batch:
        return _Batch(**vars(super()._new_batch(group, device)))

    def _batches(
        self, group: Group, first_identity: int, new_states: dict[Tensor, State]
    ) -> list[_engine.Batch]:
        batches = super()._batches(group, first_identity, new_states)
        for batch in batches:
            assert isinstance(batch, _Batch)
            for index, (weight, gradient, *rest) in enumerate(batch.entries):
                if isinstance(weight, ScaledTensor):
                    shard = batch.shards.get(index)
                    parameter = weight if shard is None else shard.parameter
                    stepped = self._stepped_for(batch, parameter, weight, new_states)
                    weight, rest = stepped.payload, [*rest, stepped.scale, stepped.amax]
                batch.entries[index] = (weight, _clipping.operand(gradient), *rest)
        return batches

    def _stepped_for(
        self,
        batch: _Batch,
        parameter: Tensor,
        weight: ScaledTensor,
        new_states: dict[Tensor, State],
    ) -> ScaledTensor:
        """The float16 tensor that the engine updates: the weight itself, or its master."""
        if weight.per_row or not weight._store.is_covered_by(weight):
            raise ValueError(
                f"{self._name}: expected a scaled parameter to have one scale of its own, got "
                + ("one for each row" if weight.per_row else "a view of a larger tensor")
            )
        state = new_states[parameter] if parameter in new_states else self.state[parameter]
        if weight.format == "float16":
            if MASTER in state:
                new_states[parameter] = {key: each for key, each in state.items() if key != MASTER}
            batch.scaled_weights.append(weight)
            return weight
        master: Any = state.get(MASTER)
        if master is None or self._recast_versions.get(parameter) != _version_of(weight):
            # The weight may have been loaded or edited, and that must not be undone.
            master = _optim_state.master_for(weight, master)
            new_states[parameter] = {**state, MASTER: master}
        batch.masters.append((parameter, weight, master))
        return master  # type: ignore[no-any-return]

    def _run(
        self,
        batches: list[_engine.Batch],
        grad_scale: Tensor | None,
        found_inf: Tensor | None,
    ) -> _engine.StepReport:
        scale = self.loss_scale
        if scale is None or not batches:
            report = super()._run(batches, grad_scale, found_inf)
        else:
            report = self._run_under(scale, batches, grad_scale, found_inf)
        for batch in batches:
            assert isinstance(batch, _Batch)
            torch.autograd.graph.increment_version(batch.scaled_weights)
            for parameter, weight, master in batch.masters:
                weight.copy_(master)
                self._recast_versions[parameter] = _version_of(weight)
        return report

    def _run_under(
        self,
        scale: LossScale,
        batches: list[_engine.Batch],
        grad_scale: Tensor | None,
        found_inf: Tensor | None,
    ) -> _engine.StepReport:
        # torch.distributed.checkpoint makes the state by a step with no loss and an lr of zero.
        if scale._applied is None and any(group["lr"] for group in self.param_groups):
            raise RuntimeError(
                f"{self._name}: step() divides gradients by loss_scale, but no loss was multiplied "
                "by it; call optimizer.backward(loss) or optimizer.scale_loss(loss).backward()"
            )
        applied = scale._value if scale._applied is None else scale._applied
        value = applied.to(batches[0].device)
        clips = any(batch.clips for batch in batches)
        if not clips:
            # Any limit makes the engine take the norm of all gradients, and so find an overflow.
            batches[0].max_grad_norm = math.inf
        report = super()._run(
            batches, value if grad_scale is None else value * grad_scale.to(value), found_inf
        )
        if not clips:
            report.clip_group_norms.clear()
        assert report.skipped is not None
        scale._update(report.skipped)
        return report


def _version_of(weight: ScaledTensor) -> object:
    return weight._version, weight._store.revision


def _check_not_dealt(scale: LossScale | None, redundancy_group: object) -> None:
    """Each rank would skip and rescale alone, and the wrapper's checkpoints bypass the scale."""
    if scale is not None and redundancy_group is not None:
        raise ValueError(
            "AdamW: loss_scale is not supported inside ZeroRedundancyOptimizer; "
            "use fully_shard (FSDP2), or DDP without it"
        )


def _as_loss_scale(value: float | LossScale | None) -> LossScale | None:
    if value is None or isinstance(value, LossScale):
        return value
    return LossScale(value, dynamic=False)
