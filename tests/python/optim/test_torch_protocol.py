"""What torch's optimizers do besides their rule: schedulers, scalers, hooks, copies and modes."""

import copy
import pickle

import pytest
import torch
from torch.optim import lr_scheduler

from optim.support import (
    ADAMW,
    CLASSES,
    SHAPES,
    TORCH_CLASSES,
    Case,
    assert_identical,
    assert_same_change,
    change_error,
    each,
    parameters_of,
    set_gradients,
    snapshot,
    train,
    weights,
)


def assert_behaves_as_torch(case, script, device="cpu"):
    """`script(build, parameters)` trains the parameters with the optimizer that `build` makes."""
    ours, theirs = weights(device=device), weights()
    script(lambda *groups, **more: case.build(*groups, state_bits=32, **more), ours)
    script(case.build_torch, theirs)
    assert_same_change(ours, theirs, weights())


SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "warm_up_from_zero": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 8),
    "one_cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], total_steps=9),
}


@each([ADAMW, Case("SGD", momentum=0.9), Case("RMSprop")])
@pytest.mark.parametrize("schedule", SCHEDULERS.values(), ids=SCHEDULERS)
@pytest.mark.parametrize("tensor_lr", [False, True])
@pytest.mark.filterwarnings("error")
def test_groups_follow_a_scheduler(case, schedule, tensor_lr, device):
    def script(build, parameters):
        rates = [torch.tensor(lr) if tensor_lr else lr for lr in (0.03, 0.01)]
        optimizer = build(
            [{"params": [p], "lr": lr} for p, lr in zip(parameters, rates, strict=True)]
        )
        scheduler = schedule(optimizer)
        for step in range(8):
            train(optimizer, 1, step)
            scheduler.step()

    assert_behaves_as_torch(case, script, device)


@each([case for case in CLASSES if not case.in_torch])
def test_one_cycle_drives_the_momentum_of_rules_that_torch_lacks(case):
    results = []
    for cycle_momentum in (True, False):
        optimizer = case.build(weights())
        lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9, cycle_momentum=cycle_momentum)
        results.append(parameters_of(train(optimizer, 3)))
    assert 1e-3 < change_error(*results, weights()) < 0.5


@each(TORCH_CLASSES)
def test_a_late_group_and_missing_gradients(case, device):
    def script(build, parameters):
        optimizer = train(build(parameters[:1]), 2)
        optimizer.add_param_group({"params": parameters[1], "lr": 0.05})
        if type(optimizer) is torch.optim.Adagrad:
            # torch 2.11's Adagrad makes state only in its constructor.
            optimizer.state.update(build(parameters[1:2]).state)
        for step in range(4):
            set_gradients(parameters, step)
            parameters[step % 2].grad = None
            optimizer.step()
        optimizer.zero_grad()
        optimizer.step()

    assert_behaves_as_torch(case, script, device)


def test_a_parameter_without_a_gradient_gets_no_state():
    optimizer = ADAMW.build(weights(), max_grad_norm=1)
    assert optimizer.step() is None
    assert not optimizer.state
    assert not optimizer.step_skipped


@each([Case("SGD", dampening=0.3), Case("RMSprop")])
def test_momentum_switched_on_and_off(case, device):
    def script(build, parameters):
        optimizer = build(parameters)
        for phase, momentum in enumerate([0, 0.9, 0, 0.5]):
            optimizer.param_groups[0]["momentum"] = momentum
            if momentum and type(optimizer) is torch.optim.RMSprop:
                # torch's RMSprop makes its buffer only at the first step.
                for parameter, state in optimizer.state.items():
                    state.setdefault("momentum_buffer", torch.zeros_like(parameter))
            train(optimizer, 2, 2 * phase)

    assert_behaves_as_torch(case, script, device)


def test_centering_switched_on_and_off_keeps_the_size_of_steps():
    def last_step(phases):
        optimizer = Case("RMSprop").build(weights())
        for phase, centered in enumerate(phases):
            optimizer.param_groups[0]["centered"] = centered
            before, _ = snapshot(optimizer)
            train(optimizer, 50 if phase + 1 < len(phases) else 1, 50 * phase)
        return (parameters_of(optimizer)[0] - before[0]).norm().item()

    assert last_step([False, True]) == pytest.approx(last_step([False, False]), rel=0.05)
    assert last_step([False, True, False]) == pytest.approx(last_step([False] * 3), rel=0.05)


@each(CLASSES)
def test_state_bits_changed_mid_run(case, device):
    optimizer = case.build(weights(device=device))
    for phase, state_bits in enumerate([32, 8, 32]):
        optimizer.param_groups[0]["state_bits"] = state_bits
        train(optimizer, 3, 3 * phase)
        state = optimizer.state_dict()["state"][0]
        assert {name.endswith(("_codes", "_scales")) for name in state if name != "step"} == {
            state_bits == 8
        }
    plain = train(case.build(weights(), state_bits=32), 9)
    error = change_error(parameters_of(optimizer), parameters_of(plain), weights())
    assert error < (0.1 if case.name == "Lion" else 0.02)


def test_a_closure_runs_first_with_gradients_enabled(device):
    def script(build, parameters):
        optimizer = build(parameters)
        losses = []

        def closure():
            optimizer.zero_grad()
            losses.append(sum((each - 1).square().sum() for each in parameters))
            losses[-1].backward()
            return losses[-1]

        with torch.no_grad():
            for _ in range(3):
                assert optimizer.step(closure) is losses[-1]
        assert len(losses) == 3

    assert_behaves_as_torch(ADAMW, script, device)


@each([Case("SGD", momentum=0.9, weight_decay=0.1), Case("Adam", eps=0.1, weight_decay=0.1)])
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("max_grad_norm", [None, 20.0])
def test_grad_scaler(case, fused, unscale_first, max_grad_norm, device):
    def run(optimizer, before_step):
        parameters = parameters_of(optimizer)
        scaler = torch.amp.GradScaler(parameters[0].device.type, 1024.0, growth_interval=2)
        for step in range(6):
            set_gradients(parameters, step, float(scaler.scale(parameters[0].new_ones(()))))
            if step in (0, 3):
                parameters[1].grad[5] = torch.inf
            before_step(scaler, optimizer)
            scaler.step(optimizer)
            scaler.update()
            assert getattr(optimizer, "step_skipped", step in (0, 3)) == (step in (0, 3))
        return parameters, scaler.get_scale()

    def unscale_and_clip(scaler, optimizer):
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(parameters_of(optimizer), max_grad_norm or 1e9)

    ours, our_scale = run(
        case.build(weights(device=device), state_bits=32, max_grad_norm=max_grad_norm, fused=fused),
        lambda scaler, optimizer: scaler.unscale_(optimizer) if unscale_first else None,
    )
    theirs, their_scale = run(case.build_torch(weights()), unscale_and_clip)
    assert_same_change(ours, theirs, weights())
    assert our_scale == their_scale


@each([ADAMW, Case("Adam"), Case("Lion")])
def test_each_hook_runs_once_and_sees_the_whole_state(case):
    optimizer = case.build(weights())
    seen = []
    optimizer.register_step_pre_hook(lambda o, *_: seen.append(("step", len(o.state))))
    optimizer.register_step_post_hook(lambda o, *_: seen.append(("stepped", len(o.state))))
    optimizer.register_state_dict_pre_hook(lambda o: seen.append(("save", len(o.state))))
    optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    optimizer.register_load_state_dict_post_hook(lambda o: seen.append(("loaded", len(o.state))))
    saved = train(optimizer, 1).state_dict()
    assert saved["wrapped"]["param_groups"][0]["pumice_format"] == 2
    optimizer.state.clear()
    optimizer.load_state_dict(saved)
    assert seen == [("step", 0), ("stepped", 2), ("save", 2), ("loaded", 2)]


def test_named_parameters_keep_their_names():
    optimizer = train(ADAMW.build(zip(["weight", "bias"], weights(), strict=True)), 1)
    assert optimizer.torch_state_dict()["param_groups"][0]["param_names"] == ["weight", "bias"]
    optimizer.load_state_dict(train(ADAMW.build(weights()), 1).state_dict())
    assert optimizer.param_groups[0]["param_names"] == ["weight", "bias"]


@each(CLASSES)
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)
def test_a_copy_continues_alike_and_apart(case, duplicate):
    optimizer = train(case.build(weights(), max_grad_norm=1, percentile_clipping=5), 2)
    twin = duplicate(optimizer)
    before = snapshot(twin)
    train(optimizer, 2, first=2)
    assert_identical(snapshot(twin), before)
    assert_identical(snapshot(train(twin, 2, first=2)), snapshot(optimizer))


@pytest.fixture(params=["autocast", "float64", "bfloat16", "meta", "deterministic"])
def in_mode(request, device):
    """Calls a function under one of torch's global modes."""

    def call(function):
        if request.param in ("float64", "bfloat16", "deterministic"):
            torch.use_deterministic_algorithms(request.param == "deterministic")
            torch.set_default_dtype(getattr(torch, request.param, torch.float32))
            try:
                return function()
            finally:
                torch.set_default_dtype(torch.float32)
                torch.use_deterministic_algorithms(False)
        with torch.device("meta") if request.param == "meta" else torch.autocast(device.type):
            return function()

    return call


@each([ADAMW, Case("Adagrad", initial_accumulator_value=0.1)])
def test_global_modes_change_nothing(case, in_mode, device):
    def run(call):
        optimizer = case.build(weights(SHAPES, device), max_grad_norm=1, percentile_clipping=5)
        call(lambda: train(optimizer, 1))
        train(optimizer, 1, first=1)
        call(lambda: optimizer.load_state_dict(optimizer.state_dict()))
        train(optimizer, 1, first=2)
        return snapshot(optimizer), call(optimizer.torch_state_dict)["state"]

    assert_identical(run(in_mode), run(lambda function: function()))


def test_a_step_inside_a_compiled_function():
    def run(wrap):
        optimizer = ADAMW.build(weights(), max_grad_norm=1)

        @wrap
        def step_then_read():
            optimizer.step()
            return parameters_of(optimizer)[1].detach() * 2

        results = []
        for step in range(3):
            set_gradients(parameters_of(optimizer), step)
            results.append(step_then_read())
        return results, snapshot(optimizer)

    assert_identical(run(torch.compile(backend="aot_eager")), run(lambda function: function))
