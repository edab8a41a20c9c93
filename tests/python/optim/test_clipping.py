"""Clipping inside the step, and on its own."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from optim.support import (
    ADAMW,
    CLASSES,
    DTYPES,
    SHAPES,
    Case,
    assert_identical,
    assert_same_change,
    each,
    flat,
    gradient,
    parameters_of,
    refused,
    set_gradients,
    snapshot,
    train,
    weights,
)
from pumice.optim import SGD, clip_grad_norm_


def with_gradient(values, device="cpu"):
    weight = torch.zeros(len(values), device=device)
    weight.grad = torch.tensor(values, dtype=torch.float32, device=device)
    return weight


@pytest.mark.parametrize(("fused", "left"), [(True, 1024), (None, 1)])
def test_unscales_then_clips(fused, left, device):
    weight = with_gradient([3 * 1024, 4 * 1024], device)
    optimizer = SGD([weight], lr=1, max_grad_norm=1, fused=fused)
    scaler = torch.amp.GradScaler(device.type, 1024.0)
    scaler.scale(weight.sum())
    scaler.step(optimizer)
    assert weight.tolist() == pytest.approx([-0.6, -0.8])
    assert optimizer.grad_norm == 5
    assert weight.grad.tolist() == [3 * left, 4 * left]


@pytest.mark.parametrize("fused", [True, None])
def test_reports_the_steps_that_a_scaler_skips(fused, device):
    weight = with_gradient([0, 0], device)
    optimizer = SGD([weight], max_grad_norm=1, fused=fused)
    scaler = torch.amp.GradScaler(device.type, 1024.0)
    for overflows in (True, False, True):
        weight.grad = scaler.scale(weight.new_tensor([3, torch.inf if overflows else 4]))
        scaler.step(optimizer)
        scaler.update()
        # Lightning asks this before its hooks, where users log the last step.
        assert optimizer._step_supports_amp_scaling == bool(fused)
        assert optimizer.step_skipped == overflows
        for norm in (optimizer.grad_norm, optimizer.clip_group_norms["default"]):
            assert not norm.isfinite() if overflows else norm == 5


def test_clips_once_after_accumulating(device):
    weight = torch.zeros((), device=device, requires_grad=True)
    optimizer = SGD([weight], lr=1, max_grad_norm=1)
    for micro_batch in (10, -9.5):
        (micro_batch * weight).backward()
    optimizer.step()
    assert weight.item() == -0.5


@each([Case(case.name, **case.settings | {"weight_decay": 0.3}) for case in CLASSES])
def test_each_rule_clips_all_gradients_together_before_it_decays(case, device):
    parameters = weights(device=device)
    optimizer = case.build([{"params": [p]} for p in parameters], state_bits=32, max_grad_norm=10)
    clipped = []
    for step, scale in enumerate([1, 0.01, 5]):
        set_gradients(parameters, step, scale)
        given = [each.grad.clone() for each in parameters]
        versions = [each.grad._version for each in parameters]
        optimizer.step()
        assert_identical([each.grad for each in parameters], given)
        assert [each.grad._version for each in parameters] == versions
        norm = float(flat(given).norm())
        assert float(optimizer.grad_norm) == pytest.approx(norm, rel=1e-6)
        assert not optimizer.step_skipped
        clipped.append([each.double() * min(1, 10 / (norm + 1e-6)) for each in given])
    expected = map(case.expected, weights(), zip(*clipped, strict=True))
    assert_same_change(parameters, list(expected), weights(), tolerance=5e-4)


def test_each_clip_group_has_its_own_norm_and_threshold(device):
    a, b, c, free = (with_gradient([value], device) for value in (3, 4, 12, 84))
    optimizer = SGD(
        [
            {"params": [a], "clip_group": "body", "max_grad_norm": 4.5},
            {"params": [c], "clip_group": "head", "max_grad_norm": 6},
            {"params": [b], "clip_group": "body", "max_grad_norm": 4.5},
            {"params": [free]},
        ],
        lr=1,
    )
    optimizer.step()
    assert flat([a, b, c, free]).tolist() == pytest.approx([-2.7, -3.6, -6, -84])
    assert optimizer.clip_group_norms == {"body": 5, "head": 12}
    assert optimizer.grad_norm == 85


def test_one_clip_group_cannot_have_two_thresholds():
    first, second, third = weights([(3,)] * 3)
    optimizer = train(SGD([{"params": [first]}, {"params": [second]}], max_grad_norm=1), 1)
    with refused(optimizer, "clip group 'default'"):
        optimizer.add_param_group({"params": [third], "max_grad_norm": 2})
    optimizer.param_groups[1]["max_grad_norm"] = 2
    with refused(optimizer, "clip group 'default'"):
        optimizer.step()


def test_reports_nothing_without_clipping():
    optimizer = ADAMW.build(weights(), max_grad_norm=1)
    assert optimizer.grad_norm is None
    assert train(optimizer, 1).grad_norm > 0
    optimizer.param_groups[0]["max_grad_norm"] = None
    train(optimizer, 1)
    assert (optimizer.grad_norm, optimizer.clip_group_norms) == (None, {})


@each([ADAMW, Case("LAMB")])
@pytest.mark.parametrize("poison", [math.inf, math.nan])
@pytest.mark.parametrize("guard", ["max_grad_norm", "percentile_clipping", "scaler"])
def test_a_non_finite_gradient_skips_the_whole_step(case, poison, guard, device):
    def begun():
        first, second = weights(device=device)
        guarded = {} if guard == "scaler" else {guard: 5}
        return train(case.build([{"params": [first], **guarded}, {"params": [second]}]), 2)

    optimizer = begun()
    before = snapshot(optimizer)
    parameters_of(optimizer)[1].grad[-1] = poison
    scaler = torch.amp.GradScaler(device.type, enabled=guard == "scaler")
    scaler.scale(torch.ones((), device=device))
    scaler.step(optimizer)
    assert optimizer.step_skipped
    assert guard == "scaler" or not optimizer.grad_norm.isfinite()
    assert_identical(snapshot(optimizer), before)
    assert_identical(snapshot(train(optimizer, 1, 2)), snapshot(train(begun(), 1, 2)))
    assert not optimizer.step_skipped


def test_the_norm_of_float16_gradients_may_exceed_float16(device):
    weight = torch.zeros(400, dtype=torch.float16, device=device)
    weight.grad = torch.full_like(weight, 60_000)
    optimizer = SGD([weight], lr=1, max_grad_norm=10)
    optimizer.step()
    assert float(optimizer.grad_norm) == pytest.approx(1.2e6)
    assert weight.tolist() == pytest.approx([-0.5] * 400, rel=1e-3)


@pytest.mark.parametrize("percentile", [0, 5, 60])
def test_percentile_clipping_follows_each_tensors_last_100_norms(percentile, device):
    parameters = weights([(5,), (9,)], device)
    optimizer = SGD(parameters, lr=1, percentile_clipping=percentile)
    expected = [each.detach().double() for each in weights([(5,), (9,)])]
    norms = [[], []]
    for step in range(130):
        set_gradients(parameters, step)
        optimizer.step()
        for weight, seen, parameter in zip(expected, norms, parameters, strict=True):
            values = flat(parameter.grad)
            seen += [float(values.norm())] * (1 if seen else 100)
            weight -= values * min(1, sorted(seen[-100:])[percentile] / seen[-1])
    assert_same_change(parameters, expected, weights([(5,), (9,)]))


def test_a_first_gradient_of_zero_does_not_hold_a_tensor_still():
    weight = with_gradient([0, 0])
    optimizer = SGD([weight], lr=1, percentile_clipping=5)
    optimizer.step()
    weight.grad = torch.tensor([3.0, 4.0])
    optimizer.step()
    assert weight.tolist() == [-3, -4]


def test_the_stricter_of_two_clippings_applies():
    for limit, second_step in ((1.5, 1), (0.5, 0.5)):
        weight = with_gradient([1])
        optimizer = SGD([weight], lr=1, percentile_clipping=5, max_grad_norm=limit)
        optimizer.step()
        weight.zero_().grad.fill_(10)
        optimizer.step()
        assert weight.item() == pytest.approx(-second_step)


def assert_clips_as_float64(parameters, max_norm, norm_type=2.0):
    given = flat([each.grad for each in parameters])
    norm = float(given.norm(norm_type)) if given.numel() else 0
    result = clip_grad_norm_(iter(parameters), max_norm, norm_type)
    assert (result.dtype, result.shape) == (torch.float32, ())
    assert float(result) == pytest.approx(norm, rel=1e-5)
    torch.testing.assert_close(
        flat([each.grad for each in parameters]),
        given * min(1, max_norm / (norm + 1e-6)),
        rtol=max(1e-5, torch.finfo(parameters[0].dtype).eps / 1.9),
        atol=2**-25 if parameters[0].dtype == torch.float16 else 0,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("norm_type", [2, 1, math.inf])
def test_clip_grad_norm(dtype, norm_type, device):
    shapes = [(0,), (), (255,), (8193,), (65537,), (20, 30)]
    parameters = weights(shapes, device, dtype)
    set_gradients(parameters, 0)
    parameters[-1].grad = gradient((30, 40), 0).to(device, dtype)[:, ::2].t()
    assert_clips_as_float64(parameters, 2, norm_type)


@given(
    sizes=st.lists(st.integers(0, 9000), min_size=1, max_size=4),
    dtype=st.sampled_from(DTYPES),
    max_norm=st.floats(0.01, 200),
)
def test_clip_grad_norm_of_any_sizes(device, sizes, dtype, max_norm):
    parameters = weights(sizes, device, dtype)
    set_gradients(parameters, 0)
    assert_clips_as_float64(parameters, max_norm)


def test_clip_grad_norm_takes_one_tensor_repeats_or_no_gradients():
    weight = with_gradient([3, 4])
    version = weight.grad._version
    assert clip_grad_norm_([weight, torch.ones(2), weight], 2.5) == 5
    assert clip_grad_norm_(weight, 10).item() == pytest.approx(2.5)
    assert weight.grad._version > version
    assert clip_grad_norm_([torch.ones(2)], 1) == clip_grad_norm_([], 1) == 0


def test_clip_grad_norm_leaves_gradients_alone_if_the_norm_is_not_finite(device):
    weight = with_gradient([3, math.inf], device)
    assert clip_grad_norm_(weight, 1) == math.inf
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(weight, 1, error_if_nonfinite=True)
    assert weight.grad.tolist() == [3, math.inf]


@pytest.mark.parametrize(
    ("cause", "values", "arguments"),
    [
        ("max_norm", torch.ones(37), (-1,)),
        ("norm_type", torch.ones(37), (1, 0)),
        ("float64", torch.ones(37).double(), (1,)),
        ("sparse", torch.ones(37).to_sparse(), (1,)),
        ("expanded", torch.ones(1).expand(37), (1,)),
    ],
)
def test_clip_grad_norm_refuses_before_it_scales(cause, values, arguments):
    first, second = weights()
    set_gradients([first], 0)
    second.grad_dtype = None
    second.grad = values
    with pytest.raises(ValueError, match=f"^clip_grad_norm_: .*{cause}"):
        clip_grad_norm_([first, second], *arguments)
    assert_identical(first.grad, gradient(SHAPES[0], 0))


@pytest.mark.parametrize("loss_scale", [1.0, 2.0**70, 2.0**120])
def test_finite_gradients_whose_squares_overflow_are_clipped(loss_scale, device):
    size = 1e30 if loss_scale == 1 else 1
    weight = with_gradient([3 * size * loss_scale, 4 * size * loss_scale], device)
    optimizer = SGD([weight], lr=1, max_grad_norm=1)
    optimizer.grad_scale = torch.tensor(loss_scale, device=device)
    optimizer.step()
    assert not optimizer.step_skipped
    assert float(optimizer.grad_norm) == pytest.approx(5 * size)
    assert weight.tolist() == pytest.approx([-0.6, -0.8], rel=1e-5)


def test_steps_without_a_gradient_do_not_bring_the_percentile_to_zero():
    weight = with_gradient([0])
    optimizer = SGD([weight], lr=1, percentile_clipping=5)
    for step in range(200):
        weight.grad.fill_(step % 10 != 0)
        optimizer.step()
    assert weight.item() == -180
