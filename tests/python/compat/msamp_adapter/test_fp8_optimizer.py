"""FP8Optimizer by itself, without an engine."""

import copy
from pathlib import Path

import pytest
import torch

from compat.msamp_adapter.engines import snapshot
from compat.msamp_adapter.support import values_of
from deepspeed_ranks import needs_deepspeed, run
from pumice.compat._msamp.nn import LinearReplacer
from pumice.compat._msamp.optim import LBAdamW

pytestmark = needs_deepspeed

HERE = Path(__file__).parent


def fp8_optimizer(seed=0, **arguments):
    from pumice.compat._msamp.deepspeed.runtime.fp8.fused_optimizer import FP8Optimizer

    torch.manual_seed(seed)
    model = LinearReplacer.replace(torch.nn.Linear(4, 2))
    return model, FP8Optimizer(LBAdamW(model.parameters(), lr=0.1), **arguments)


def step(model, optimizer, factor=1.0):
    optimizer.backward(model(torch.eye(4)).square().sum() * factor)
    return optimizer.step()


def scales_and_clips():
    settings = {"scale_window": 2, "min_scale": 2, "delayed_shift": 2}
    model, optimizer = fp8_optimizer(
        dynamic_loss_scale=True, initial_dynamic_scale=4, dynamic_loss_args=settings
    )
    for factor, scale in zip((1, 1, *[torch.inf] * 4, 1, 1), (4, 8, 8, 4, 2, 2, 2, 4), strict=True):
        before = values_of(model)
        assert step(model, optimizer, factor) == (factor != 1)
        assert torch.equal(values_of(model), before) == (factor != 1)
        assert (optimizer.cur_scale, model.weight.grad) == (scale, None)

    model, optimizer = fp8_optimizer(static_loss_scale=1024, clip_grad=1.0)
    optimizer.backward(model.bias @ torch.tensor([3.0, 4.0]))
    optimizer.step()
    (state,) = optimizer.state.values()
    assert state["exp_avg"].tolist() == pytest.approx([0.06, 0.08], rel=1e-5)


def test_fp8_optimizer_scales_and_clips():
    run(scales_and_clips, 1)


def trains_under_a_mask():
    model, optimizer = fp8_optimizer()
    # Each update is far below E4M3's spacing.
    optimizer.set_lr(1e-3)
    optimizer.param_groups[0]["weight_decay"] = 0
    steps, mask = [], torch.tensor([0.0, 1, 1, 1])
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    (master,) = optimizer.fp8_master_groups[0]
    start = master.float()
    for _ in range(30):
        model.weight.data.mul_(mask)
        optimizer.backward(model(torch.eye(4)).sum())
        optimizer.step()
    assert len(steps) == 30
    expected = torch.where(mask > 0, start - 0.03, -1e-3)
    torch.testing.assert_close(master.float(), expected, rtol=0, atol=0.003)

    master = optimizer.fp8_master_groups[0][0].float()
    model.weight.data.add_(0.01).sub_(0.01)
    optimizer.refresh_fp32_params()
    assert torch.equal(optimizer.fp8_master_groups[0][0].float(), master)


def test_a_mask_on_the_weights_reaches_only_its_own_masters():
    run(trains_under_a_mask, 1)


def keeps_nothing_of_a_mapped_checkpoint():
    _, optimizer = fp8_optimizer()
    saved = torch.load(HERE / "fp8_optimizer_version_1.pt", weights_only=True, mmap=True)
    optimizer.load_state_dict(saved)
    for state in saved["optimizer_state_dict"]["state"].values():
        state["exp_avg"].zero_()
    assert [bool(state["exp_avg"].any()) for state in optimizer.state.values()] == [True, True]


def test_loaded_state_does_not_follow_the_checkpoints_file():
    run(keeps_nothing_of_a_mapped_checkpoint, 1)


def reads_format_version_1():
    model, optimizer = fp8_optimizer(static_loss_scale=128.0)
    step(model, optimizer)
    loaded = fp8_optimizer(seed=1, dynamic_loss_scale=True)
    saved = torch.load(HERE / "fp8_optimizer_version_1.pt", weights_only=True)
    with pytest.raises(ValueError, match="format 2"):
        loaded[1].load_state_dict(saved | {"pumice_format": 2})
    loaded[1].load_state_dict(saved)
    runs = [(model, optimizer), loaded, copy.deepcopy(loaded)]
    for each in runs:
        step(*each)
    for other, other_optimizer in runs[1:]:
        torch.testing.assert_close(values_of(other), values_of(model), rtol=1e-5, atol=0)
        assert (other_optimizer.cur_scale, other_optimizer.dynamic_loss_scale) == (128, False)


def test_fp8_optimizer_reads_format_version_1():
    run(reads_format_version_1, 1)


def refuses_damaged_state():
    model, optimizer = fp8_optimizer(seed=1, dynamic_loss_scale=True, initial_dynamic_scale=4)
    optimizer.set_lr(0.5)
    step(model, optimizer)
    before = snapshot(model, optimizer)
    saved = torch.load(HERE / "fp8_optimizer_version_1.pt", weights_only=True)
    master, inner = saved["fp8_master_groups"][0][0].flatten(), saved["optimizer_state_dict"]
    short = inner["state"] | {1: inner["state"][1] | {"exp_avg": torch.ones(1)}}
    cases = [({key: saved[key] for key in saved if key != name}, name) for name in saved]
    for name, value in (
        ("fp8_master_groups", [[master[:1]]]),
        ("fp8_master_groups", [[master[:3]]]),
        ("fp8_master_groups", [[]]),
        ("fp8_master_groups", [["x"]]),
        ("fp32_groups_flat", [torch.ones(1)]),
        ("fp32_groups_flat", []),
        ("held", [[True]]),
        ("cur_scale", "x"),
        ("cur_scale", 0.0),
        ("cur_scale", torch.nan),
        ("scale_window", 0),
    ):
        cases.append((saved | {name: value}, name))
    for state, message in (({7: {}}, "parameters below 2"), (short, "exp_avg")):
        cases.append((saved | {"optimizer_state_dict": inner | {"state": state}}, message))
    messages = {"pumice_format": "did not write", "layout": "shape, is scaled"}
    for damaged, cause in cases:
        with pytest.raises(ValueError, match=messages.get(cause, cause)):
            optimizer.load_state_dict(damaged)
        assert snapshot(model, optimizer) == before, cause


def test_fp8_optimizer_refuses_damaged_state_and_changes_nothing():
    run(refuses_damaged_state, 1)
