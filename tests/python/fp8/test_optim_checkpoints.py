"""pumice.fp8.AdamW's checkpoints.

optim_format_1.pt was written once, and must never be written again. It holds a checkpoint of three
steps over a float16 weight, an E4M3 one and a bias, their values, and every eighth value of each
(or of its master) after one more step.
"""

import math
from pathlib import Path

import pytest
import torch

import pumice.optim
from fp8.optim_support import decoded, fit, small_model, snapshot, step_by_hand, train, weight
from optim.support import assert_identical, assert_same_change, draw, through_file
from pumice import fp8


@pytest.mark.parametrize(
    ("recipe", "formats"),
    [
        ({}, {}),
        ({"weight_format": "e4m3", "scaling": "delayed", "window": 4}, {"exp_avg_format": "e5m2"}),
        ({"weight_format": None}, {"exp_avg_format": "float32", "exp_avg_sq_format": "e4m3"}),
    ],
    ids=str,
)
@pytest.mark.parametrize("optimizer_first", [False, True])
def test_resumes_bit_for_bit(recipe, formats, optimizer_first):
    model = small_model(**recipe)
    scale = fp8.LossScale(8, window=6)
    optimizer = fp8.AdamW(model.parameters(), 0.01, max_grad_norm=0.5, loss_scale=scale, **formats)
    fit(model, optimizer, 20)
    saved = through_file([model.state_dict(), optimizer.state_dict()])

    fresh = small_model(**recipe)
    resumed = fp8.AdamW(fresh.parameters(), loss_scale=fp8.LossScale())
    loads = [(fresh, saved[0]), (resumed, saved[1])]
    for target, state in loads[::-1] if optimizer_first else loads:
        target.load_state_dict(state)
    assert_identical(snapshot(fit(fresh, resumed, 5, 20)), snapshot(fit(model, optimizer, 5, 20)))
    assert resumed.loss_scale.state_dict() == scale.state_dict()
    assert scale.value == 128


def take_step(optimizer, step):
    """Gradients come from integers: torch's random numbers vary with its version."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            place = torch.arange(parameter.numel(), device=parameter.device)
            parameter.grad = fp8.quantize(((place % 331 + 5) * (37 + 22 * step) % 101 - 50) / 8)
    step_by_hand(optimizer)


def test_format_version_1_loads_whole_and_resumes_to_the_recorded_weights(device):
    record = torch.load(Path(__file__).with_name("optim_format_1.pt"), weights_only=True)
    formats = ("float16", "e4m3", None)
    weights = [
        weight(f, device, v.float()) for f, v in zip(formats, record["weights"], strict=True)
    ]
    optimizer = fp8.AdamW([{"params": [each]} for each in weights], loss_scale=1)
    optimizer.load_state_dict(record["checkpoint"])

    saved = optimizer.state_dict()
    assert_identical(saved["state"], record["checkpoint"]["state"])
    for ours, theirs in zip(
        saved["param_groups"], record["checkpoint"]["param_groups"], strict=True
    ):
        assert theirs["pumice_format"] == 1
        assert {key: ours[key] for key in theirs} == theirs | {"pumice_format": 2}

    def sample():
        return [decoded(optimizer.state[each].get("master", each))[::8] for each in weights]

    start = sample()
    take_step(optimizer, 3)
    # Within the weights' rounding, whose noise is no part of the format.
    assert_same_change(sample(), record["after_one_step"], start, 0.02)


def test_whether_the_loss_is_scaled_is_not_the_checkpoints_to_say():
    scaled, plain = (train(fp8.AdamW([weight()], loss_scale=each), 1) for each in (4, None))
    from_scaled, from_plain = scaled.state_dict(), plain.state_dict()
    scaled.load_state_dict(from_plain)
    plain.load_state_dict(from_scaled)
    assert (train(scaled, 1).loss_scale.value, train(plain, 1).loss_scale) == (4, None)


def test_a_format_changed_just_before_saving_resumes():
    parameter = weight()
    optimizer = train(fp8.AdamW([parameter]), 2)
    optimizer.param_groups[0]["exp_avg_format"] = "e5m2"
    resumed = fp8.AdamW([weight(values=decoded(parameter))])
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    assert_identical(snapshot(train(resumed, 1, 2)), snapshot(train(optimizer, 1, 2)))


def test_takes_over_from_torch_and_hands_back():
    theirs = train(torch.optim.AdamW([weight(None)], lr=0.02, weight_decay=0.3), 3, format=None)
    ours = fp8.AdamW([small_model()[0].weight.new_zeros(17, 243).requires_grad_()])
    ours.load_state_dict(through_file(theirs.state_dict()))
    assert "exp_avg_e4m3" in ours.state_dict()["state"][0]

    back = torch.optim.AdamW([weight(None)])
    back.load_state_dict(through_file(ours.torch_state_dict()))
    assert back.param_groups[0]["lr"] == 0.02
    before, after = theirs.state_dict()["state"][0], back.state_dict()["state"][0]
    assert type(after["exp_avg"]) is torch.Tensor
    torch.testing.assert_close(after["exp_avg"], before["exp_avg"], rtol=2**-3, atol=1e-5)
    torch.testing.assert_close(after["exp_avg_sq"], before["exp_avg_sq"], rtol=2**-10, atol=1e-10)
    assert int(train(back, 1, format=None).state_dict()["state"][0]["step"]) == 4


DAMAGE = {
    "format version": lambda state, group: group.update(pumice_format=3),
    "exp_avg_format": lambda state, group: group.update(exp_avg_format="e3m4"),
    "exp_avg_e4m3": lambda state, group: group.update(exp_avg_format="e5m2"),
    "exp_avg_e4m3 holds": lambda state, group: state["exp_avg_e4m3"][0].fill_(0x7F),
    "exp_avg_sq_float16 holds": lambda state, group: state["exp_avg_sq_float16"][0].fill_(-1),
    "exp_avg_scales": lambda state, group: state["exp_avg_scales"].fill_(math.inf),
    "exp_avg is far too large": lambda state, group: state["exp_avg_scales"][3].mul_(2.0**16),
    "exp_avg_sq_scales is damaged": lambda state, group: state["exp_avg_sq_scales"][3].mul_(1.5),
    "master to have shape": lambda state, group: state.update(master=draw((3,), 0)),
    "value": lambda state, group: group["loss_scale"].update(value=0.0),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_checkpoint_is_refused_and_changes_nothing(cause):
    optimizer = train(fp8.AdamW([weight("e4m3")], loss_scale=fp8.LossScale(4, window=2)), 1)
    saved = through_file(optimizer.state_dict())
    DAMAGE[cause](saved["state"][0], saved["param_groups"][0])
    before = snapshot(train(optimizer, 1))
    with pytest.raises(ValueError, match=cause):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)
    assert optimizer.loss_scale.value == 8


def test_other_rules_checkpoints_are_refused():
    def small(optimizer_class, **settings):
        return train(
            optimizer_class([weight(None, values=draw((5,), 0))], **settings), 1, format=None
        )

    ours, lamb = small(fp8.AdamW), small(pumice.optim.LAMB)
    with pytest.raises(ValueError, match="other than Adam"):
        ours.load_state_dict(lamb.state_dict())
    with pytest.raises(ValueError, match="another optimizer"):
        lamb.load_state_dict(ours.state_dict())
    with pytest.raises(ValueError, match="amsgrad"):
        ours.load_state_dict(small(torch.optim.Adam, amsgrad=True).state_dict())
