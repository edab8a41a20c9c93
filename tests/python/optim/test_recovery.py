"""States that torch's own tools leave an optimizer in."""

import copy

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR

from optim.support import (
    Case,
    assert_identical,
    assert_same_change,
    copies,
    refused,
    set_gradients,
    snapshot,
    through_file,
    train,
    weights,
)
from pumice.compat._apex.optimizers import FusedAdam
from pumice.compat._bitsandbytes.optim import AdamW8bit
from pumice.optim import SGD, AdamW


@pytest.mark.parametrize("kind", [AdamW, AdamW8bit, FusedAdam])
def test_a_schedule_that_ends_below_zero_loads_and_stands_still(kind):
    parameters = weights([(5,)])
    optimizer = kind(parameters)
    scheduler = OneCycleLR(optimizer, 1e-3, total_steps=20, anneal_strategy="linear")
    for step in range(20):
        train(optimizer, 1, first=step)
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] < 0
    (before,), resumed = copies(parameters), kind(parameters)
    resumed.load_state_dict(optimizer.state_dict())
    train(resumed, 1)
    assert torch.equal(parameters[0], before)


def test_a_refused_step_leaves_no_loss_scale_behind():
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer, scaler = SGD([weight], lr=1, fused=True), torch.amp.GradScaler("cpu", 1024.0)
    scaler.scale(weight.sum()).backward()
    optimizer.param_groups[0]["lr"] = -1
    with pytest.raises(ValueError, match="lr"):
        scaler.step(optimizer)
    optimizer.param_groups[0]["lr"] = 1
    scaler.step(optimizer)
    assert weight.item() == -1


def test_a_first_step_in_inference_mode_does_not_spoil_the_next():
    weight = torch.zeros(1)
    weight.grad = torch.ones(1)
    optimizer = SGD([weight], lr=1, percentile_clipping=5)
    with torch.inference_mode():
        optimizer.step()
    optimizer.step()
    assert weight.item() == -2


def test_torchs_fused_kernel_continues_on_channels_last_weights():
    (weight,) = weights([(16, 32, 3, 3)])
    weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    ours = train(AdamW([weight], fused=True, state_bits=32), 5)
    start, taken_over = copies([weight]), copies([weight])
    theirs = torch.optim.AdamW(taken_over)
    theirs.load_state_dict(ours.torch_state_dict())
    set_gradients([weight], 5)
    taken_over[0].grad = torch.empty_like(weight).copy_(weight.grad)
    ours.step()
    theirs.step()
    assert_same_change(taken_over, [weight], start, 1e-3)


@pytest.mark.parametrize(
    "count", [2, torch.tensor(2), torch.tensor([2.0])], ids=["int", "on-the-host", "float"]
)
def test_a_step_count_that_a_wrapper_put_into_the_state_goes_on(count, device):
    """ZeroRedundancyOptimizer restores state without load_state_dict, and so do some scripts."""
    optimizer, straight = (train(AdamW(weights(device=device)), 2) for _ in range(2))
    for state in optimizer.state.values():
        state["step"] = copy.deepcopy(count)
    assert_identical(snapshot(train(optimizer, 2, first=2)), snapshot(train(straight, 2, first=2)))


@pytest.mark.parametrize(
    "case", [Case("SGD", momentum=0.9, dampening=0.5), Case("RMSprop", centered=True)], ids=repr
)
def test_torchs_state_that_a_wrapper_put_in_goes_on(case):
    theirs = train(case.build_torch(expected := weights()), 5)
    ours, start = case.build(actual := copies(expected), state_bits=32), copies(expected)
    for own, other in zip(actual, expected, strict=True):
        ours.state[own] = copy.deepcopy(theirs.state[other])
    train(ours, 1, first=5)
    train(theirs, 1, first=5)
    assert_same_change(actual, expected, start, 1e-3)


@pytest.mark.parametrize("build", [AdamW, AdamW8bit, FusedAdam])
def test_settings_that_numpy_computed_are_saved_as_plain_numbers(build):
    optimizer = build(weights(), betas=(np.float32(0.5), np.float64(0.75)))
    LambdaLR(optimizer, lambda step: np.cos(step + 1))
    [group] = through_file(train(optimizer, 1).state_dict())["param_groups"]
    assert (group["lr"], group["betas"]) == (1e-3 * np.cos(1), (0.5, 0.75))


def test_a_step_count_that_is_no_count_is_refused():
    optimizer = train(AdamW(weights()), 1)
    next(iter(optimizer.state.values()))["step"] = -1
    with refused(optimizer, "expected step to be a count, got -1"):
        optimizer.step()
