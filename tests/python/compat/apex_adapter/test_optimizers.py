import copy
import io
import math
import pickle

import pytest
import torch

from nn.norm_reference import BF16, F16, F32, assert_same_bits, error
from pumice.compat._apex.optimizers import FusedAdagrad, FusedAdam, FusedLAMB, FusedSGD

SHAPES = [(30, 11), (7,), (5,)]


def make(kind, options, device="cpu", dtype=F32):
    """Two groups, the second without weight decay."""
    torch.manual_seed(1)
    weights = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in SHAPES]
    groups = [{"params": weights[:2]}, {"params": weights[2:], "weight_decay": 0.0}]
    return kind(groups, **{"lr": 0.1, **options})


def weights_of(optimizer):
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def gradients(step):
    """The second weight joins late, which shows that a group has one step count."""
    generator = torch.Generator().manual_seed(step)
    drawn = [torch.randn(shape, generator=generator) * 3**-step for shape in SHAPES]
    return [drawn[0], drawn[1] if step > 1 else None, drawn[2]]


def train(optimizer, steps):
    for step in steps:
        for weight, gradient in zip(weights_of(optimizer), gradients(step), strict=True):
            weight.grad = None if gradient is None else gradient.to(weight)
        optimizer.step()
    return [weight.detach().cpu() for weight in weights_of(optimizer)]


def adam_update(weight, gradient, state, step, decay, options, eps):
    decoupled = options.get("adam_w_mode", True)
    gradient = gradient if decoupled else gradient + decay * weight
    share = 0.1 if options.get("grad_averaging", True) else 1
    state["m"] = m = 0.9 * state.get("m", 0) + share * gradient
    state["v"] = v = 0.999 * state.get("v", 0) + 0.001 * gradient**2
    if options.get("bias_correction", True):
        m, v = m / (1 - 0.9**step), v / (1 - 0.999**step)
    return m / (v.sqrt() + eps) + (decay * weight if decoupled else 0)


def sgd_update(weight, gradient, state, decay, options):
    after, momentum = options.get("wd_after_momentum"), options.get("momentum", 0)
    gradient = gradient if after else gradient + decay * weight
    dampened = (1 - options.get("dampening", 0)) * gradient
    state["m"] = m = momentum * state["m"] + dampened if state else gradient
    update = gradient + momentum * m if options.get("nesterov") else m
    return update + decay * weight if after else update


def adagrad_update(weight, gradient, state, decay, options):
    after = options.get("adagrad_w_mode")
    gradient = gradient if after else gradient + decay * weight
    state["h"] = h = state.get("h", 0) + gradient**2
    return gradient / (h.sqrt() + options.get("eps", 1e-10)) + (decay * weight if after else 0)


def reference(kind, options, weights, steps):
    weights, states = [each.detach().cpu().double() for each in weights], [{}, {}, {}]
    decays = [options.get("weight_decay", 0.01 if kind is FusedLAMB else 0)] * 2 + [0]
    for step in steps:
        drawn = {i: each.double() for i, each in enumerate(gradients(step)) if each is not None}
        norm = math.hypot(*(each.norm() for each in drawn.values()))
        for i, gradient in drawn.items():
            if kind is FusedSGD:
                update = sgd_update(weights[i], gradient, states[i], decays[i], options)
            elif kind is FusedAdagrad:
                update = adagrad_update(weights[i], gradient, states[i], decays[i], options)
            elif kind is FusedAdam:
                update = adam_update(
                    weights[i], gradient, states[i], step, decays[i], options, 1e-8
                )
            else:
                gradient /= max(1, norm / options.get("max_grad_norm", 1))
                update = adam_update(
                    weights[i], gradient, states[i], step, decays[i], options, 1e-6
                )
                if decays[i] or options.get("use_nvlamb"):
                    update *= weights[i].norm() / update.norm()
            weights[i] = weights[i] - 0.1 * update
    return weights


CASES = [
    (FusedAdam, {}),
    (FusedAdam, {"weight_decay": 0.3}),
    (FusedAdam, {"weight_decay": 0.3, "adam_w_mode": False, "bias_correction": False}),
    (FusedAdam, {"weight_decay": 0.3, "capturable": True}),
    (FusedLAMB, {}),
    (FusedLAMB, {"use_nvlamb": True, "grad_averaging": False, "max_grad_norm": 3.0}),
    (FusedLAMB, {"weight_decay": 0.3, "adam_w_mode": False, "bias_correction": False}),
    (FusedSGD, {"weight_decay": 0.3}),
    (FusedSGD, {"weight_decay": 0.3, "momentum": 0.9, "dampening": 0.5}),
    (FusedSGD, {"weight_decay": 0.3, "momentum": 0.9, "nesterov": True, "wd_after_momentum": True}),
    (FusedAdagrad, {"weight_decay": 0.3}),
    (FusedAdagrad, {"weight_decay": 0.3, "adagrad_w_mode": True, "eps": 0.1}),
]


@pytest.mark.parametrize(("kind", "options"), CASES)
def test_steps_follow_apexs_rule(kind, options, device):
    optimizer = make(kind, options, device)
    start = [each.detach().cpu().clone() for each in weights_of(optimizer)]
    expected = reference(kind, options, start, range(1, 5))
    for actual, exact, first in zip(train(optimizer, range(1, 5)), expected, start, strict=True):
        assert error(actual.double() - first, exact - first) < 1e-5


@pytest.mark.parametrize(
    ("kind", "options"), [*CASES[2:], (FusedAdam, {"capturable": True, "master_weights": True})]
)
def test_checkpoints_and_copies_resume_bit_for_bit(kind, options):
    optimizer = make(kind, options, dtype=BF16)
    train(optimizer, [1, 2])
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    loaded = make(kind, options, dtype=BF16)
    for weight, trained in zip(weights_of(loaded), weights_of(optimizer), strict=True):
        weight.data.copy_(trained)
    loaded.load_state_dict(torch.load(file, weights_only=True))
    others = [loaded, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    expected = train(optimizer, [3, 4])
    for other in others:
        assert_same_bits(train(other, [3, 4]), expected)


def apex_checkpoint(**changes):
    state = {"exp_avg": torch.full((2,), 0.5, dtype=F16), "exp_avg_sq": torch.ones(2, dtype=F16)}
    group = {"lr": 0.1, "bias_correction": True, "betas": (0.5, 0.75), "eps": 0.0}
    group |= {"weight_decay": 0.0, "step": 1, "params": [0]}
    return {"state": {0: state | changes}, "param_groups": [group]}


def test_apexs_checkpoint_layout_is_read_and_written():
    weight = torch.zeros(2, requires_grad=True)
    optimizer = FusedAdam([weight])
    optimizer.load_state_dict(apex_checkpoint())
    weight.grad = torch.ones(2)
    optimizer.step()
    assert weight.tolist() == pytest.approx([-0.1 * math.sqrt(1 - 0.75**2)] * 2)
    saved = optimizer.state_dict()
    assert list(saved["state"][0]) == ["exp_avg", "exp_avg_sq"]
    assert saved["param_groups"] == [
        apex_checkpoint()["param_groups"][0] | {"step": 2, "pumice_format": 1}
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"exp_avg": torch.ones(3)}, "exp_avg to have shape"), ({"step": 3}, "another optimizer")],
)
def test_a_bad_checkpoint_changes_nothing(changes, message):
    optimizer = FusedAdam([torch.zeros(2, requires_grad=True)])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(apex_checkpoint(**changes))
    assert (optimizer.state, optimizer.param_groups[0]["lr"]) == ({}, 1e-3)


def test_a_refused_step_changes_nothing():
    weight, double = torch.ones(2, requires_grad=True), torch.ones(2).double().requires_grad_()
    optimizer = FusedAdam([{"params": [weight]}, {"params": [double]}])
    (weight.sum() + double.sum()).backward()
    with pytest.raises(ValueError, match="float64"):
        optimizer.step()
    assert (weight.tolist(), optimizer.state) == ([1, 1], {})
    assert "step" not in optimizer.param_groups[0]


def test_master_weights_keep_updates_that_float16_would_lose(device):
    weight = torch.ones(64, dtype=F16, device=device, requires_grad=True)
    optimizer = FusedAdam([weight], lr=1e-4, capturable=True, master_weights=True)
    weight.grad = torch.ones_like(weight)
    for _ in range(20):
        optimizer.step()
    assert torch.equal(weight, torch.full_like(weight, 0.998))


@pytest.mark.parametrize("capturable", [False, True])
def test_a_grad_scaler_unscales_and_skips(capturable, device):
    weight = torch.ones(4, device=device, requires_grad=True)
    optimizer = FusedAdam([weight], lr=0.5, eps=1.0, capturable=capturable)
    scaler = torch.amp.GradScaler(device.type)
    for factor in math.inf, 1.0:
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert weight.tolist() == pytest.approx([0.75] * 4)
    assert int(optimizer.param_groups[0]["step"]) == 1
    assert weight.grad.tolist() == [1] * 4


@pytest.mark.parametrize("masters", [False, True])
def test_a_capturable_step_unscales_the_gradients_unless_it_is_skipped(masters, device):
    weights = [torch.ones(2, dtype=dtype, device=device).requires_grad_() for dtype in (F32, BF16)]
    optimizer = FusedAdam(weights, capturable=True, master_weights=masters)
    scaler = torch.amp.GradScaler(device.type, init_scale=8)
    for first, left in (math.inf, 24), (1, 3):
        optimizer.zero_grad()
        scaler.scale(weights[0].sum() * first + weights[1].sum() * 3).backward()
        scaler.step(optimizer)
        scaler.update()
        assert [each.grad.tolist() for each in weights] == [[first] * 2, [left] * 2]


def test_options_that_apex_ignores_are_ignored_with_one_warning():
    with pytest.warns(UserWarning, match="materialize_master_grads.*pumice.optim.SGD") as seen:
        weights = train(make(FusedSGD, {"materialize_master_grads": False}), [1, 2])
    assert len(seen) == 1
    assert_same_bits(weights, train(make(FusedSGD, {}), [1, 2]))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((kind, "maximize") for kind in (FusedAdam, FusedAdagrad, FusedLAMB, FusedSGD)),
        (FusedAdam, "amsgrad"),
        (FusedAdagrad, "lr_decay"),
        (FusedLAMB, "max_grad_norm"),
    ],
)
def test_so_are_a_groups_settings(kind, name):
    groups = [each | {name: 0.01} for each in make(kind, {}).param_groups]
    with pytest.warns(UserWarning, match=f"{name} has no effect.*pumice.optim") as seen:
        weights = train(kind(groups), [1, 2])
    assert len(seen) == 1
    assert_same_bits(weights, train(make(kind, {}), [1, 2]))


def test_a_momentum_that_starts_later_is_dampened_at_once():
    weight = torch.zeros(1)
    optimizer = FusedSGD([weight], lr=1, dampening=0.75)
    weight.grad = torch.ones(1)
    optimizer.step()
    optimizer.param_groups[0]["momentum"] = 0.9
    optimizer.step()
    assert weight.item() == -1.25


def test_lamb_clips_a_tiny_gradient_exactly():
    weight = torch.ones(1)
    optimizer = FusedLAMB([weight], betas=(0, 0), max_grad_norm=1e-6)
    weight.grad = torch.tensor([2e-6])
    optimizer.step()
    assert optimizer.state[weight]["exp_avg"].item() == pytest.approx(1e-6, rel=1e-5)


def test_apexs_adagrad_checkpoint_has_no_step():
    weight = torch.zeros(2, requires_grad=True)
    optimizer = FusedAdagrad([weight])
    group = {"lr": 0.5, "eps": 0.0, "weight_decay": 0.0, "params": [0]}
    optimizer.load_state_dict({"state": {0: {"sum": torch.ones(2) * 3}}, "param_groups": [group]})
    weight.grad = torch.ones(2)
    optimizer.step()
    assert weight.tolist() == pytest.approx([-0.25] * 2)
    assert list(optimizer.state_dict()["state"][0]) == ["sum"]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (FusedAdam, {"amsgrad": True}),
        (FusedAdam, {"master_weights": True}),
        (FusedAdam, {"eps": -1.0}),
        (FusedLAMB, {"amsgrad": True}),
        (FusedLAMB, {"max_grad_norm": 0.0}),
        (FusedSGD, {"lr": None}),
        (FusedSGD, {"nesterov": True}),
        (FusedAdagrad, {"eps": -1.0}),
    ],
)
def test_options_are_refused_by_name(kind, options):
    with pytest.raises((RuntimeError, ValueError), match=next(iter(options))):
        make(kind, options)


def test_a_skipped_lamb_step_is_not_counted():
    weight = torch.ones(1)
    optimizer = FusedLAMB([weight], lr=0.1, weight_decay=0)
    for value in math.inf, 0.1:
        weight.grad = torch.tensor([value])
        optimizer.step()
    assert optimizer.param_groups[0]["step"] == 1
    assert weight.item() == pytest.approx(0.9, rel=1e-4)


def test_state_filled_with_zeros_before_the_first_step_loads():
    weight = torch.zeros(1)
    optimizer = FusedAdam([weight], lr=1)
    optimizer.state[weight] = {"exp_avg": torch.zeros(1), "exp_avg_sq": torch.zeros(1)}
    optimizer.load_state_dict(optimizer.state_dict())
    weight.grad = torch.ones(1)
    optimizer.step(grad_scaler=None)
    assert weight.item() == pytest.approx(-1)
