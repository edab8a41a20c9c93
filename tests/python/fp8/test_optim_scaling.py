"""Loss scaling, skipped steps and clipping with scaled gradients."""

import copy
import math

import pytest
import torch

from fp8.optim_support import (
    SHAPE,
    decoded,
    fit,
    loss_of,
    small_model,
    snapshot,
    step_by_hand,
    stored_as,
    train,
    weight,
)
from optim.support import assert_identical, assert_same_change, draw, gradient
from pumice import fp8


def spoil(optimizer, parameter, value=math.inf, format="e4m3"):
    values = gradient(parameter.shape, 0).to(parameter.device)
    values[3, 5] = value
    parameter.grad = stored_as(values, format)
    step_by_hand(optimizer)


def test_a_power_of_two_as_loss_scale_cancels_exactly():
    results = []
    for loss_scale in (None, 1024, fp8.LossScale(2.0**20, window=2)):
        model = small_model()
        results.append(
            snapshot(fit(model, fp8.AdamW(model.parameters(), loss_scale=loss_scale), 5))
        )
    assert_identical(results[1], results[0])
    assert_identical(results[2], results[0])


def test_a_loss_that_was_not_scaled_is_refused_before_anything_changes():
    model = small_model()
    optimizer = fp8.AdamW(model.parameters(), loss_scale=1024)
    before = snapshot(optimizer)
    loss_of(model, 0).backward()
    with pytest.raises(RuntimeError, match=r"call optimizer\.backward"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_distributed_checkpointing_can_make_the_state_before_any_loss():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model = small_model()
    optimizer = fp8.AdamW(model.parameters(), loss_scale=1024)
    assert len(get_optimizer_state_dict(model, optimizer)["state"]) == 4


def test_optimizers_that_share_a_dynamic_scale_divide_by_the_same_value():
    parameters, scale = [weight(), weight()], fp8.LossScale(8, window=1)
    first, second = (fp8.AdamW([each], loss_scale=scale) for each in parameters)
    first.backward(sum(each.sum() for each in parameters))
    for optimizer in (first, second):
        optimizer.step()
        assert float(optimizer.grad_norm) == pytest.approx(math.prod(SHAPE) ** 0.5)


@pytest.mark.parametrize("settings", [{"loss_scale": 4.0}, {"max_grad_norm": 1.0}], ids=str)
def test_an_overflow_in_one_gradient_skips_the_whole_step(settings, device):
    parameters = [weight(format, device) for format in ("float16", "e4m3", None)]
    optimizer = train(fp8.AdamW(parameters, **settings), 1)
    assert not optimizer.step_skipped
    before = snapshot(optimizer)
    for value, format in [(math.inf, "e4m3"), (math.nan, "e5m2"), (-math.inf, None)]:
        spoil(optimizer, parameters[2], value, format)
        assert optimizer.step_skipped
        assert_identical(snapshot(optimizer), before)


def test_a_dynamic_scale_falls_to_its_minimum_and_grows_after_a_clean_window(device):
    parameter = weight(device=device, values=draw((4, 9), 0))
    scale = fp8.LossScale(64, factor=4, window=2, minimum=2)
    optimizer = fp8.AdamW([parameter], loss_scale=scale)
    seen = []
    for overflows in (0, 1, 0, 0, 0, 1, 1, 1, 1, 0, 0):
        spoil(optimizer, parameter, math.inf if overflows else 1.0)
        seen.append(scale.value)
    assert seen == [64, 16, 16, 64, 64, 16, 4, 2, 2, 2, 8]
    assert int(optimizer.state[parameter]["step"]) == 6
    assert optimizer.clip_group_norms == {}


def test_a_static_scale_stays_and_a_dynamic_one_stays_finite():
    parameter = weight()
    optimizer = fp8.AdamW([parameter], loss_scale=128)
    spoil(optimizer, parameter)
    assert optimizer.loss_scale.value == 128
    optimizer.loss_scale = fp8.LossScale(2.0**127, window=1)
    assert train(optimizer, 1).loss_scale.value == 2.0**127


def test_clipping_sees_unscaled_gradients(device):
    def run(limit, loss_scale, gradient_scale):
        parameters = [weight(None, device), weight(None, device)]
        # With this eps the step depends on the gradient's size.
        optimizer = fp8.AdamW(parameters, lr=1, eps=1.0, max_grad_norm=limit, loss_scale=loss_scale)
        for index, (parameter, format) in enumerate(zip(parameters, ("e4m3", None), strict=True)):
            parameter.grad = stored_as(gradient(SHAPE, 0, index).to(device), format)
            parameter.grad.mul_(gradient_scale)
        step_by_hand(optimizer)
        return parameters, optimizer.grad_norm

    both = torch.stack([fp8.quantize(gradient(SHAPE, 0, 0)).float(), gradient(SHAPE, 0, 1)])
    norm = float(both.double().norm())
    clipped, reported = run(norm / 3, 1024, 1024)
    assert float(reported) == pytest.approx(norm, rel=1e-6)
    assert_same_change(clipped, run(None, None, 1 / 3)[0], [weight(None)] * 2)


@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_converted_model_steps_under_grad_scaler(unscales_first, device):
    model, twin = small_model(device), small_model(device)
    optimizer = fp8.AdamW(model.parameters())
    scaler = torch.amp.GradScaler(device.type, init_scale=1024.0)

    def take_step(factor):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, 0) * factor).backward()
        if unscales_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()

    expected = snapshot(fit(twin, fp8.AdamW(twin.parameters()), 1))
    take_step(1.0)
    assert_identical(snapshot(optimizer), expected)
    take_step(math.inf)
    assert_identical(snapshot(optimizer), expected)
    assert optimizer.step_skipped
    assert scaler.get_scale() == 512


def test_a_copy_of_the_optimizer_has_a_scale_of_its_own():
    optimizer = train(fp8.AdamW([weight("e4m3")], loss_scale=fp8.LossScale(8, window=2)), 1)
    twin = train(copy.deepcopy(optimizer), 1, 1)
    assert (optimizer.loss_scale.value, twin.loss_scale.value) == (8, 16)
    assert_identical(snapshot(twin), snapshot(train(optimizer, 1, 1)))


@pytest.mark.parametrize(
    "settings",
    [{"value": 0}, {"value": 1e39}, {"factor": 1}, {"window": 0}, {"minimum": -1}],
    ids=str,
)
def test_a_bad_loss_scale_is_refused_by_name(settings):
    with pytest.raises(ValueError, match=f"^LossScale: expected {next(iter(settings))}"):
        fp8.LossScale(**settings)


def with_gradients(device):
    parameters = [weight(None, device) for _ in range(5)]
    for index, format in enumerate(["e4m3", "e5m2", "float16", None]):
        parameters[index].grad = stored_as(
            (1 + index) * gradient(SHAPE, 0, index).to(device), format
        )
    return parameters


@pytest.mark.parametrize("norm_type", [2, 1, math.inf])
def test_clip_grad_norm_scales_without_rounding(norm_type, device):
    parameters = with_gradients(device)
    before = torch.stack([decoded(each.grad) for each in parameters[:4]]).double()
    expected = float(torch.linalg.vector_norm(before, norm_type))
    norm = fp8.clip_grad_norm_(parameters * 2, expected / 3, norm_type)
    assert norm.dtype == torch.float32
    assert float(norm) == pytest.approx(expected, rel=1e-5)
    after = torch.stack([decoded(each.grad) for each in parameters[:4]]).double()
    torch.testing.assert_close(after, before / 3, rtol=1e-5, atol=0)


def test_clip_grad_norm_leaves_small_or_non_finite_gradients_alone():
    parameters = with_gradients("cpu")
    before = decoded(parameters[0].grad)
    fp8.clip_grad_norm_(parameters, 1e9)
    parameters[4].grad = fp8.quantize(torch.full(SHAPE, math.inf))
    assert not fp8.clip_grad_norm_(parameters, 1.0).isfinite()
    with pytest.raises(RuntimeError, match="non-finite"):
        fp8.clip_grad_norm_(parameters, 1.0, error_if_nonfinite=True)
    assert_identical(decoded(parameters[0].grad), before)
