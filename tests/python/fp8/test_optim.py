"""pumice.fp8.AdamW's updates, against torch's on the decoded values."""

import itertools

import pytest
import torch
from torch import nn

from fp8.optim_support import (
    MOMENT_FORMATS,
    SHAPE,
    decoded,
    fit,
    loss_of,
    small_model,
    snapshot,
    stored_as,
    train,
    weight,
)
from optim.support import (
    assert_identical,
    assert_same_change,
    change_error,
    draw,
    gradient,
    on_backend,
)
from pumice import fp8

FULL = {"exp_avg_format": "float32", "exp_avg_sq_format": "float32"}


def torch_weights(start, steps, format="e4m3", optimizer=torch.optim.AdamW, **settings):
    parameter = nn.Parameter(start.double())
    reference = optimizer([parameter], **settings)
    for step in range(steps):
        parameter.grad = stored_as(gradient(start.shape, step), format).float().double()
        reference.step()
    return parameter.detach()


def finest(optimizer, parameter):
    return decoded(optimizer.state[parameter].get("master", parameter))


@pytest.mark.parametrize("weight_format", ["float16", "e4m3", "e5m2", None])
def test_each_combination_of_weight_and_moment_types_tracks_adamw(weight_format):
    start = decoded(weight(weight_format))
    expected = torch_weights(start, 20, lr=0.01)
    # Rounding errors of the moments, which are zero-mean, after 20 steps.
    tolerances = {"e4m3": 0.1, "e5m2": 0.2, "float16": 0.005, "float32": 0.005}
    for mean, square in itertools.product(MOMENT_FORMATS, repeat=2):
        parameter = weight(weight_format)
        optimizer = fp8.AdamW([parameter], lr=0.01, exp_avg_format=mean, exp_avg_sq_format=square)
        values = finest(train(optimizer, 20), parameter)
        assert change_error(values, expected, start) < max(tolerances[mean], tolerances[square])
        assert_identical(decoded(parameter), decoded(stored_as(values, weight_format)))


@pytest.mark.parametrize("format", ["e4m3", "e5m2", "float16", None])
def test_every_gradient_format_gives_torchs_step(format, device):
    parameter = weight(None, device)
    start = decoded(parameter)
    train(fp8.AdamW([parameter], lr=0.01, **FULL), 3, format=format)
    assert_same_change(parameter, torch_weights(start, 3, format, lr=0.01), start)


def test_the_update_uses_unrounded_moments(device):
    parameter = weight(None, device)
    start = decoded(parameter)
    formats = {"exp_avg_format": "e5m2", "exp_avg_sq_format": "e5m2"}
    train(fp8.AdamW([parameter], lr=0.01, **formats), 1, format=None)
    assert_same_change(parameter, torch_weights(start, 1, None, lr=0.01), start)


def test_every_back_end_writes_the_same_bits(device):
    def run(device):
        return snapshot(train(fp8.AdamW([weight("float16", device), weight("e4m3", device)]), 2))

    with on_backend("scalar"):
        expected = run("cpu")
    assert_identical(run(device), expected)


@pytest.mark.parametrize("decoupled", [True, False])
def test_both_decays_and_maximize_are_torchs(decoupled):
    settings = {"lr": 0.1, "weight_decay": 2.0, "maximize": True, "betas": (0.8, 0.9), "eps": 0.1}
    parameter = weight(None)
    start = decoded(parameter)
    train(fp8.AdamW([parameter], decoupled_weight_decay=decoupled, **settings, **FULL), 3)
    theirs = torch.optim.AdamW if decoupled else torch.optim.Adam
    assert_same_change(parameter, torch_weights(start, 3, optimizer=theirs, **settings), start)


def test_bias_correction_can_be_left_out():
    parameter = weight(None, values=torch.zeros(SHAPE))
    parameter.grad = torch.ones(SHAPE)
    fp8.AdamW([parameter], lr=1.0, bias_correction=False).step()
    torch.testing.assert_close(decoded(parameter), torch.full(SHAPE, -0.1 / 0.001**0.5))


def test_updates_far_below_a_float16_step_survive():
    for format in ("float16", "e4m3"):
        parameter = weight(format, values=torch.ones(SHAPE))
        optimizer = fp8.AdamW([parameter], lr=2e-5, weight_decay=0)
        parameter.grad = torch.ones(SHAPE)
        for _ in range(100):
            optimizer.step()
        assert 1 - float(finest(optimizer, parameter).mean()) == pytest.approx(2e-3, rel=0.03)


def median_steps(optimizer_class, gradients):
    parameter = nn.Parameter(torch.zeros(4096))
    optimizer = optimizer_class([parameter], lr=1.0, weight_decay=0)
    for values in gradients:
        parameter.detach().zero_()
        parameter.grad = values
        optimizer.step()
    return parameter.detach().abs().view(-1, 2).median(dim=0).values


def test_second_moments_decay_after_gradients_shrink():
    def gradients():
        for step in range(3500):
            yield 0.01 * draw((2048, 2), step).mul_(
                torch.tensor([1, 1 if step < 500 else 0.01])
            ).view(-1)

    ours, theirs = (median_steps(each, gradients()) for each in (fp8.AdamW, torch.optim.AdamW))
    torch.testing.assert_close(ours, theirs, rtol=0.15, atol=0)


def test_small_second_moments_beside_large_ones_do_not_blow_the_step_up():
    sizes = torch.ones(4096)
    sizes[::256] = 1e7

    def gradients():
        return (sizes * draw((4096,), step) for step in range(5))

    parameter = nn.Parameter(torch.zeros(4096))
    optimizer = fp8.AdamW([parameter], lr=1.0, exp_avg_format="float32")
    for parameter.grad in gradients():
        optimizer.step()
    before = decoded(parameter)
    # With no new gradient, only the stored second moment stands between the mean and eps.
    parameter.grad = torch.zeros(4096)
    optimizer.step()
    assert 0 < float((decoded(parameter) - before).abs().max()) < 1


def test_weights_whose_gradient_is_zero_do_not_move():
    parameter = weight()
    start = decoded(parameter)
    optimizer = fp8.AdamW([parameter], lr=1e-4, weight_decay=0)
    for step in range(50):
        values = gradient(SHAPE, step)
        values[:, ::2] = 0
        parameter.grad = fp8.quantize(values)
        optimizer.step()
    assert_identical(decoded(parameter)[:, ::2], start[:, ::2])
    assert (decoded(parameter) != start)[:, 1::2].float().mean() > 0.8


def test_the_scale_follows_weights_that_start_at_zero(device):
    parameter = weight(device=device, values=torch.zeros(SHAPE))
    optimizer = fp8.AdamW([parameter], **FULL)
    for lr in (1e-9, 1e3):
        optimizer.param_groups[0]["lr"] = lr
        optimizer.state.clear()
        train(optimizer, 1)
        expected = torch_weights(torch.zeros(SHAPE), 1, lr=lr)
        assert_same_change(decoded(parameter), expected, torch.zeros(SHAPE), 2e-3)
        again = fp8.quantize(parameter.detach().float(), "float16")
        assert_identical(snapshot(optimizer)[0][0], [again.payload, again.scale, again.amax])


def test_a_weight_that_rounds_back_into_the_old_scale_leaves_its_neighbours_alone(device):
    start = torch.full((2, 256), 0.5)
    start[0, 0] = 65504 / 65536
    parameter = weight(device=device, values=start)
    parameter.grad = torch.full_like(start, -1, device=device)
    fp8.AdamW([parameter], lr=1e-6, weight_decay=0).step()
    assert decoded(parameter)[0, 0] == start[0, 0]
    torch.testing.assert_close(decoded(parameter), start, rtol=2**-10, atol=0)


def test_gradients_may_be_strided_or_scaled_by_row():
    values = gradient(SHAPE, 0)
    for scaled in (fp8.quantize(values.T.contiguous()).T, fp8.quantize(values, per_row=True)):
        results = []
        for each in (scaled, scaled.float().contiguous()):
            parameter = weight()
            parameter.grad = each
            optimizer = fp8.AdamW([parameter])
            optimizer.step()
            results.append(snapshot(optimizer))
        assert_identical(*results)


@pytest.mark.parametrize("alias", [lambda each: each, lambda each: each.data], ids=["self", "data"])
def test_an_edit_of_an_fp8_weight_is_not_undone_by_its_master(alias):
    parameter = weight("e4m3")
    optimizer = train(fp8.AdamW([parameter], lr=1e-3), 3)
    master = finest(optimizer, parameter)
    with torch.no_grad():
        alias(parameter)[0] = 0
    optimizer.param_groups[0]["lr"] = 0
    train(optimizer, 1)
    assert not decoded(parameter)[0].any()
    assert_identical(finest(optimizer, parameter)[1:], master[1:])


@pytest.mark.parametrize(
    "edit",
    [
        lambda each: each.data.mul_(2),
        lambda each: each.data.zero_(),
        lambda each: each.data.copy_(fp8.quantize(draw(SHAPE, 5))),
        lambda each: setattr(each, "data", fp8.quantize(draw(SHAPE, 5))),
    ],
)
def test_an_fp8_weight_can_be_replaced_through_data(edit):
    parameter = weight("e4m3")
    optimizer = train(fp8.AdamW([parameter], lr=0), 1)
    edit(parameter)
    edited = decoded(parameter)
    train(optimizer, 1)
    assert_identical(decoded(parameter), edited)


def test_formats_can_change_between_steps():
    parameter = weight()
    start = decoded(parameter)
    optimizer = fp8.AdamW([parameter], lr=0.01)
    for step, format in enumerate(["e4m3", "float16", "float32", "e5m2", "e4m3"]):
        optimizer.param_groups[0]["exp_avg_format"] = format
        train(optimizer, 1, step)
        key = "exp_avg" if format == "float32" else f"exp_avg_{format}"
        others = {"step", "exp_avg_scales", "exp_avg_sq_float16", "exp_avg_sq_scales"}
        assert set(optimizer.state[parameter]) - others == {key}
    assert change_error(decoded(parameter), torch_weights(start, 5, lr=0.01), start) < 0.1


@pytest.mark.parametrize("weight_format", ["float16", "e4m3"])
def test_a_converted_model_learns_and_an_unused_layer_stays(weight_format):
    model = small_model(weight_format=weight_format)
    unused = fp8.Linear(67, 80)
    optimizer = fp8.AdamW([*model.parameters(), *unused.parameters()], lr=0.01, max_grad_norm=1.0)
    before, first = decoded(unused.weight), float(loss_of(model, 99).detach())
    optimizer.step()
    fit(model, optimizer, 60)
    assert float(loss_of(model, 99).detach()) < 0.3 * first
    assert_identical(decoded(unused.weight), before)
    assert unused.weight not in optimizer.state


def test_a_step_between_forward_and_backward_is_noticed():
    parameter = weight()
    loss = (parameter * parameter).sum()
    train(fp8.AdamW([parameter]), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"exp_avg_format": torch.uint8}, "exp_avg_format"),
        ({"exp_avg_sq_format": "bfloat16"}, "exp_avg_sq_format"),
        ({"loss_scale": 2.0}, "own loss_scale"),
        ({"amsgrad": True}, "amsgrad"),
        ({"lr": -1}, "lr"),
    ],
)
def test_a_bad_setting_is_refused_by_name(settings, cause):
    with pytest.raises(ValueError, match=f"^AdamW: .*{cause}"):
        fp8.AdamW([{"params": [weight()], **settings}])


def test_a_weight_without_a_scale_of_its_own_is_refused_before_any_changes():
    values = draw(SHAPE, 1)
    for odd in (fp8.quantize(values, "float16", per_row=True), fp8.quantize(values, "float16")[1:]):
        good = weight()
        before = decoded(good)
        optimizer = fp8.AdamW([good, nn.Parameter(odd)])
        with pytest.raises(ValueError, match="one scale of its own"):
            train(optimizer, 1)
        assert_identical(decoded(good), before)
        assert not optimizer.state
