"""What the native optimizers share: settings, state and the step. A subclass names its rule."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import ParamsT, StateDict

from pumice import _C
from pumice.optim import _checkpoint, _deepspeed, _engine, _sharded_checkpoint, _shards, _wrappers
from pumice.optim._clipping import HISTORY_LENGTH
from pumice.optim._moments import SMALLEST_CODED, Moment, is_coded

Group = dict[str, Any]
State = dict[str, Tensor]

_WEIGHT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class NativeOptimizer(torch.optim.Optimizer):
    # GradScaler then hands over `grad_scale` and `found_inf` and leaves gradients as they are.
    _step_supports_amp_scaling = True

    # Every moment that the rule can have, whatever its settings.
    _MOMENTS: ClassVar[tuple[Moment, ...]]
    # False if a checkpoint may lack the step count, as torch's SGD's does.
    _NEEDS_STEP: ClassVar[bool] = True

    _report = _engine.StepReport()
    _loans: Sequence[_sharded_checkpoint.Loan] = ()
    _redundancy_group: "torch.distributed.ProcessGroup | None" = None

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        defaults = {"clip_group": "default", **defaults}
        self._check_group(defaults)
        super().__init__(params, defaults)
        self._redundancy_group = _wrappers.redundancy_group()

    def _rule_options(self, group: Group) -> dict[str, Any]:
        """The group's fields of `_C.StepOptions`, other than lr, weight_decay and maximize."""
        raise NotImplementedError

    def _possible_moments(self, group: Group) -> tuple[Moment, ...]:
        return self._MOMENTS

    def _active_moments(self, group: Group) -> tuple[Moment, ...]:
        return self._possible_moments(group)

    def _initial_value(self, group: Group) -> float:
        return 0.0

    def _carried_over(self, group: Group, state: State) -> State:
        """Rewrites the moments that the group's changed settings replace by others."""
        return state

    def _from_torch(self, group: Group, state: State) -> State:
        """Rewrites checked float state from torch's terms into this rule's."""
        return state

    def _to_torch(self, group: Group, state: State) -> State:
        return state

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's norm of all gradients, unscaled and unclipped. None without clipping."""
        return self._report.grad_norm

    @property
    def clip_group_norms(self) -> dict[str, Tensor]:
        """The same for each clip group that has a `max_grad_norm`."""
        return dict(self._report.clip_group_norms)

    @property
    def step_skipped(self) -> bool:
        """Whether a non-finite gradient made the last step do nothing. Waits for the device."""
        return self._report.skipped is not None and bool(self._report.skipped)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._check_group({**self.defaults, **param_group})
        super().add_param_group(param_group)
        try:
            self._check_clip_groups(self.param_groups)
        except ValueError:
            self.param_groups.pop()
            raise
        # From a flattened state dict, set_state_dict takes only the keys that the group has.
        self.param_groups[-1][_checkpoint.VERSION_KEY] = _checkpoint.FORMAT_VERSION

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    @_disable_dynamo
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Updates every parameter that has a gradient. Gradients are not changed."""
        loss = _engine.loss_from(closure)
        # State made in inference mode could not be updated outside it.
        with torch.inference_mode(False), torch.no_grad(), _engine.scaler_released_on_error(self):
            _deepspeed.check_caller(self)
            _wrappers.check_step(self)
            self._check_clip_groups(self.param_groups)
            _sharded_checkpoint.check_loans(self._name, self._loans)
            self._loans = ()
            # New state joins the optimizer only once the step is known to be in order.
            new_states: dict[Tensor, State] = {}
            batches: list[_engine.Batch] = []
            first_identity = 0
            for group in self.param_groups:
                batches += self._batches(group, first_identity, new_states)
                first_identity += len(group["params"])
            self._report = self._run(
                batches, getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
            )
            self.state.update(new_states)
        return loss

    def state_dict(self) -> StateDict:
        """With DTensor parameters, every rank must call."""
        _wrappers.check_state_dict(self)

        def finish(_: torch.optim.Optimizer, state_dict: StateDict) -> None:
            _checkpoint.publish_groups(self, state_dict)
            loans = _sharded_checkpoint.publish(self, state_dict)
            # Earlier ones stand until the next step has checked them.
            self._loans = self._loans or loans

        with self.register_state_dict_post_hook(finish, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Loads a checkpoint of Pumice, of torch or of bitsandbytes, or changes nothing."""
        _checkpoint.load_with(self, state_dict, lambda saved: _checkpoint.convert(self, saved))
        self._loans = ()

    def torch_state_dict(self) -> StateDict:
        """A float32 copy of the state, which torch's optimizer of the same name loads."""
        return _checkpoint.export(self)

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _run(
        self, batches: list[_engine.Batch], grad_scale: Tensor | None, found_inf: Tensor | None
    ) -> _engine.StepReport:
        return _engine.run_step(
            self._name, batches, grad_scale, found_inf, _wrappers.peers_of(self)
        )

    def _options(self, group: Group, lr: float | Tensor) -> _C.StepOptions:
        with _engine.errors_named(self._name):
            return _engine.step_options(
                lr=lr,
                weight_decay=group["weight_decay"],
                maximize=bool(group["maximize"]),
                **self._rule_options(group),
            )

    def _check_group(self, group: Group) -> None:
        self._check_storage_and_clipping(group)
        _C.check_step_options(self._name, self._options(group, _engine.lr_of(group)))

    def _check_storage_and_clipping(self, group: Group) -> None:
        def require(holds: bool, name: str, expected: str) -> None:
            if not holds:
                raise ValueError(
                    f"{self._name}: expected {name} to be {expected}, got {group[name]!r}"
                )

        limit, percentile = group["max_grad_norm"], group["percentile_clipping"]
        require(group["state_bits"] in (8, 32), "state_bits", "8 or 32")
        require(
            limit is None or (isinstance(limit, numbers.Real) and float(limit) > 0),
            "max_grad_norm",
            "a positive number or None",
        )
        require(isinstance(group["clip_group"], str), "clip_group", "a name")
        require(
            isinstance(percentile, int) and 0 <= percentile <= 100,
            "percentile_clipping",
            "an integer from 0 to 100",
        )
        require(not group.get("differentiable"), "differentiable", "False (True is not supported)")

    def _check_clip_groups(self, groups: list[Group]) -> None:
        limits: dict[str, float] = {}
        for group in groups:
            name, limit = group["clip_group"], group["max_grad_norm"]
            if limit is not None and limits.setdefault(name, limit) != limit:
                raise ValueError(
                    f"{self._name}: clip group {name!r} has max_grad_norm {limits[name]} and "
                    f"{limit}; give each threshold its own clip_group"
                )

    def _batches(
        self, group: Group, first_identity: int, new_states: dict[Tensor, State]
    ) -> list[_engine.Batch]:
        self._check_storage_and_clipping(group)
        op = self._name
        moments = self._active_moments(group)
        may_code = group["state_bits"] == 8
        keeps_history = group["percentile_clipping"] < 100
        batches: dict[torch.device, _engine.Batch] = {}

        def enter(
            batch: _engine.Batch, parameter: Tensor, gradient: Tensor, identity: int, state: State
        ) -> None:
            stored: list[Any]
            if may_code and parameter.numel() >= SMALLEST_CODED:
                stored = [m.operand(state) for m in moments]
            else:
                stored = [state[m.name] for m in moments]
            step = state["step"]
            if not _is_counter(step, batch.device):
                raise KeyError("step")  # Like a missing entry, it is made anew.
            if keeps_history:
                batch.histories.append(state[_checkpoint.HISTORY])
            if type(parameter) is not torch.nn.Parameter and _shards.is_distributed(parameter):
                shard, parameter, gradient = _shards.unwrap(op, parameter, gradient)
                identity = shard.identity(identity)
                batch.shards[len(batch.entries)] = shard
            batch.entries.append((parameter, gradient, identity, step, stored, None))

        for identity, parameter in enumerate(group["params"], first_identity):
            gradient = _engine.dense_gradient(op, parameter)
            if gradient is None and not _shards.may_step_elsewhere(parameter):
                continue
            device = parameter.device
            batch = batches.get(device)
            if batch is None:
                batch = batches[device] = self._new_batch(group, device)
            if gradient is None:
                batch.add_idle(op, parameter, len(moments))
                continue
            state = self.state.get(parameter, {})
            try:
                enter(batch, parameter, gradient, identity, state)
            except KeyError:
                if parameter not in new_states:
                    new_states[parameter] = self._completed_state(group, parameter, state)
                enter(batch, parameter, gradient, identity, new_states[parameter])
        return list(batches.values())

    def _new_batch(self, group: Group, device: torch.device) -> _engine.Batch:
        lr, lr_on_device = _engine.split_lr(_engine.lr_of(group), device)
        return _engine.Batch(
            self._options(group, lr),
            device,
            lr=lr_on_device,
            max_grad_norm=group["max_grad_norm"],
            clip_group=group["clip_group"],
            percentile=group["percentile_clipping"],
        )

    def _completed_state(self, group: Group, parameter: Tensor, old: State) -> State:
        """The state for a first step, or for the first since the group's settings changed."""
        op, device = self._name, parameter.device
        if parameter.dtype not in _WEIGHT_DTYPES:
            raise ValueError(
                f"{op}: expected a parameter and its gradient to be float32, bfloat16 or float16, "
                f"got {parameter.dtype}"
            )
        if parameter.is_cuda and torch.cuda.is_current_stream_capturing():
            # Every replay would set the state back to zero.
            raise RuntimeError(f"{op}: take one step before capturing a CUDA graph")
        # ZeroRedundancyOptimizer puts a checkpoint, which may be torch's, straight into the state.
        old = self._carried_over(group, self._from_torch(group, old))
        state = dict(old)
        coded = is_coded(parameter, group["state_bits"])
        parameter = _shards.local(parameter)
        moments = self._active_moments(group)
        if not any(moment.is_in(old) for moment in moments):
            state["step"] = torch.zeros((), dtype=torch.int64, device=device)
        elif not _is_counter(old.get("step"), device):
            count = _checkpoint.step_count(op, old.get("step", 0 if self._NEEDS_STEP else 1))
            state["step"] = torch.full((), count, dtype=torch.int64, device=device)
        initial = self._initial_value(group)
        for moment in moments:
            for key in moment.keys:
                state.pop(key, None)
            if moment.is_in(old):
                state |= moment.stored(op, parameter, old, coded)
            elif initial:
                state |= moment.filled(parameter, coded, initial)
            else:
                state |= moment.zeros(parameter, coded)
        if group["percentile_clipping"] < 100 and _checkpoint.HISTORY not in state:
            state[_checkpoint.HISTORY] = torch.zeros(
                HISTORY_LENGTH, dtype=torch.float32, device=device
            )
        return state


def _is_counter(step: object, device: torch.device) -> bool:
    """Whether the engine can advance it. It would take an int for the number of every step."""
    return isinstance(step, Tensor) and step.dtype is torch.int64 and step.device == device


def betas_of(group: Group, count: int) -> dict[str, Any]:
    betas = group["betas"]
    if not hasattr(betas, "__len__") or len(betas) != count:
        raise ValueError(f"expected betas to be {count} numbers, got {betas!r}")
    return {f"beta{index}": beta for index, beta in enumerate(betas, 1)}


def settings(arguments: Mapping[str, Any]) -> Group:
    """A constructor's `locals()` as its defaults."""
    return {k: v for k, v in arguments.items() if k not in ("self", "params", "__class__")}
