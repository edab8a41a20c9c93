"""Checkpoints resume bit for bit, pass to and from torch, and are refused whole if damaged."""

import copy

import pytest
import torch

from optim.support import (
    ADAMW,
    CLASSES,
    DTYPES,
    TORCH_CLASSES,
    Case,
    assert_identical,
    assert_same_change,
    change_error,
    copies,
    each,
    on_backend,
    parameters_of,
    refused,
    snapshot,
    through_file,
    train,
    weights,
)


def resumed(build, optimizer, checkpoint, **settings):
    fresh = build(copies(parameters_of(optimizer)), **settings)
    fresh.load_state_dict(through_file(checkpoint))
    return fresh


@each(CLASSES)
@pytest.mark.parametrize(("dtype", "bits"), [(DTYPES[0], 8), (DTYPES[1], 8), (DTYPES[1], 4)])
def test_resumes_bit_for_bit_with_the_checkpoints_settings(case, dtype, bits, device):
    settings = {"max_grad_norm": 5.0, "percentile_clipping": 5, "state_bits": bits}
    optimizer = train(case.build(weights(device=device, dtype=dtype), **settings), 2)
    fresh = resumed(case.build, optimizer, optimizer.state_dict(), lr=7.0, state_bits=32)
    assert_identical(snapshot(fresh), snapshot(optimizer))
    assert_identical(snapshot(train(fresh, 2, first=2)), snapshot(train(optimizer, 2, first=2)))


@each([case for case in CLASSES if not case.sums_norms])
def test_resumes_on_another_back_end_or_device(case, device):
    with on_backend("scalar"):
        straight = train(case.build(weights()), 3)
        first = train(case.build(weights()), 1)
    second = case.build(copies(parameters_of(first), device))
    second.load_state_dict(through_file(first.state_dict()))
    train(second, 1, first=1)
    with on_backend("scalar"):
        third = case.build(copies(parameters_of(second), "cpu"))
        third.load_state_dict(through_file(second.state_dict()))
        train(third, 1, first=2)
    assert_identical(snapshot(third), snapshot(straight))


def test_a_checkpoint_that_is_converted_stays_as_it_was():
    checkpoint = train(ADAMW.build(weights()), 2).torch_state_dict()
    before = copy.deepcopy(checkpoint)
    optimizer = ADAMW.build(weights())
    optimizer.load_state_dict(checkpoint)
    train(optimizer, 1).param_groups[0]["lr"] = 3
    assert_identical(checkpoint["state"], before["state"])
    assert checkpoint["param_groups"] == before["param_groups"]


def test_an_export_shares_nothing_with_its_optimizer():
    optimizer = train(ADAMW.build(weights()), 2)
    exported = optimizer.torch_state_dict()["state"]
    before = copy.deepcopy(exported)
    train(optimizer, 1)
    assert_identical(exported, before)


EXCHANGED = [*TORCH_CLASSES, Case("SGD"), Case("RMSprop"), Case("Adam")]


@each(EXCHANGED)
@pytest.mark.parametrize("state_bits", [8, 32])
def test_continues_from_torchs_checkpoint(case, state_bits, device):
    theirs = train(case.build_torch(weights()), 5)
    start = copies(parameters_of(theirs))
    ours = case.build(copies(start, device), lr=7.0, state_bits=state_bits)
    ours.load_state_dict(through_file(theirs.state_dict()))
    results = [parameters_of(train(each, 3, first=5)) for each in (ours, theirs)]
    assert change_error(*results, start) < (0.03 if state_bits == 8 else 1e-5)


@each(EXCHANGED)
@pytest.mark.parametrize("state_bits", [8, 32])
def test_torch_continues_from_an_export(case, state_bits):
    ours = train(case.build(weights(), state_bits=state_bits), 5)
    start = copies(parameters_of(ours))
    theirs = resumed(case.build_torch, ours, ours.torch_state_dict(), lr=7.0)
    results = [parameters_of(train(each, 1, first=5)) for each in (theirs, ours)]
    assert_same_change(*results, start)


@each(TORCH_CLASSES)
@pytest.mark.parametrize("stepped", [0, 1])
def test_parameters_without_state_pass_to_and_from_torch(case, stepped):
    def begun(build):
        parameters = weights([(37,), (20,)])
        optimizer = build(parameters)
        for parameter in parameters[:stepped]:
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        return optimizer

    ours, theirs = begun(case.build), begun(case.build_torch)
    start = copies(parameters_of(theirs))
    imported = resumed(case.build, theirs, theirs.state_dict())
    exported = resumed(case.build_torch, ours, ours.torch_state_dict())
    expected = parameters_of(train(theirs, 2))
    assert_same_change(parameters_of(train(imported, 2)), expected, start)
    assert_same_change(parameters_of(train(exported, 2)), expected, start)


@each([Case("SGD", momentum=0.9, dampening=0.5)])
def test_a_skipped_first_step_exports_no_momentum(case):
    """torch's first step is undampened, and it knows that step by the missing buffer."""
    ours = case.build(weights(), max_grad_norm=1e9)
    for parameter in parameters_of(ours):
        parameter.grad = torch.full_like(parameter, torch.inf)
    ours.step()
    theirs = resumed(case.build_torch, ours, ours.torch_state_dict())
    results = [parameters_of(train(each, 1)) for each in (theirs, ours)]
    assert_same_change(*results, weights())


def test_torchs_strided_bfloat16_state_loads_as_float32():
    weight = weights([(80, 64)], dtype=torch.bfloat16)[0].detach().t()
    theirs = train(ADAMW.build_torch([weight]), 2)

    def direction(state):
        return state["exp_avg"].float() / state["exp_avg_sq"].float().sqrt()

    expected = direction(theirs.state[weight])
    for state_bits, tolerance in ((32, 0), (8, float(expected.abs().max()) / 60)):
        ours = resumed(ADAMW.build, theirs, theirs.state_dict(), state_bits=state_bits)
        loaded = direction(ours.torch_state_dict()["state"][0])
        torch.testing.assert_close(loaded, expected, rtol=0, atol=tolerance)


def test_an_adam_checkpoint_leaves_adamws_decay_decoupled():
    adam = train(Case("Adam", weight_decay=0.1).build(weights()), 1)
    assert resumed(ADAMW.build, adam, adam.state_dict()).param_groups[0]["decoupled_weight_decay"]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_torch_cannot_mistake_codes_for_values():
    ours = train(ADAMW.build(weights()), 1)
    with pytest.raises(KeyError, match="exp_avg"):
        train(resumed(ADAMW.build_torch, ours, ours.state_dict()), 1)


def put(*path, value):
    def damage(checkpoint):
        for key in path[:-1]:
            checkpoint = checkpoint[key]
        if value is None:
            del checkpoint[path[-1]]
        else:
            checkpoint[path[-1]] = value(checkpoint[path[-1]]) if callable(value) else value

    return damage


DAMAGE = [
    ("version 3.*upgrade", put("param_groups", 0, "pumice_format", value=3)),
    ("'state' and 'param_groups'", put("state", value=None)),
    ("'state' and 'param_groups'", put("param_groups", value=None)),
    ("param_groups", put("param_groups", value=lambda groups: groups[0])),
    ("param_groups", put("param_groups", 0, "params", value=2)),
    (r"\[2\] parameters, got \[3\]", put("param_groups", 0, "params", value=[0, 1, 2])),
    (r"\[2\] parameters, got \[2, 2\]", put("param_groups", value=lambda groups: groups * 2)),
    ("lr", put("param_groups", 0, "lr", value=-1.0)),
    ("betas", put("param_groups", 0, "betas", value=(0.9,))),
    ("state_bits", put("param_groups", 0, "state_bits", value=16)),
    ("other settings", put("param_groups", 0, "state_bits", value=4)),
    ("exp_avg_sq_codes to be torch.int16", put("param_groups", 0, "amsgrad", value=True)),
    ("unlisted", put("state", 7, value={})),
    ("parameter 1", put("state", 1, value=torch.zeros(3))),
    ("step", put("state", 1, "step", value=None)),
    ("step", put("state", 1, "step", value=-1)),
    ("step", put("state", 1, "step", value=torch.tensor(torch.nan))),
    ("lacks exp_avg_sq", put("state", 1, "exp_avg_sq", value=None)),
    ("exp_avg to be a tensor", put("state", 1, "exp_avg", value=torch.Tensor.tolist)),
    ("exp_avg to be floating", put("state", 1, "exp_avg", value=torch.Tensor.long)),
    ("exp_avg to be.* dense", put("state", 1, "exp_avg", value=torch.Tensor.to_sparse)),
    ("exp_avg to be.* meta", put("state", 1, "exp_avg", value=lambda each: each.to("meta"))),
    ("exp_avg_sq holds negative", put("state", 1, "exp_avg_sq", value=torch.neg)),
    ("exp_avg_scales to be a tensor", put("state", 0, "exp_avg_scales", value=None)),
    ("exp_avg_scales to have shape", put("state", 0, "exp_avg_scales", value=lambda s: s[:-1])),
    ("exp_avg_scales holds", put("state", 0, "exp_avg_scales", value=lambda s: s / 0)),
    ("exp_avg_sq_scales holds", put("state", 0, "exp_avg_sq_scales", value=torch.neg)),
    ("exp_avg_codes to be torch.int8", put("state", 0, "exp_avg_codes", value=torch.Tensor.float)),
    ("history to have shape", put("state", 1, "grad_norm_history", value=lambda h: h[1:])),
    ("history holds", put("state", 1, "grad_norm_history", value=lambda h: h * torch.nan)),
]


@pytest.mark.parametrize(("cause", "damage"), DAMAGE, ids=[cause for cause, _ in DAMAGE])
def test_a_damaged_checkpoint_is_refused(cause, damage):
    source = train(ADAMW.build(weights(), lr=0.5, percentile_clipping=5), 2)
    checkpoint = through_file(source.state_dict())
    damage(checkpoint)
    optimizer = train(ADAMW.build(weights()), 1)
    with refused(optimizer, cause):
        optimizer.load_state_dict(checkpoint)
    optimizer.load_state_dict(source.state_dict())
    assert_identical(snapshot(optimizer)[1], snapshot(source)[1])


@each([ADAMW, Case("SGD", momentum=0.9), Case("LAMB", state_bits=4)])
def test_any_flipped_bit_in_a_scale_is_refused(case):
    optimizer = train(case.build(weights()), 2)
    checkpoint = through_file(optimizer.state_dict())
    for name in (name for name in checkpoint["state"][0] if name.endswith("_scales")):
        words = checkpoint["state"][0][name].view(torch.int32)
        for bit in range(32):
            flip = torch.tensor(1, dtype=torch.int32) << bit
            words[bit % 17] ^= flip
            with pytest.raises(ValueError, match=f"{name} (is damaged|holds negative)"):
                optimizer.load_state_dict(checkpoint)
            words[bit % 17] ^= flip


@pytest.mark.parametrize("build", [ADAMW.build, ADAMW.build_torch], ids=["native", "torch"])
@pytest.mark.parametrize("shapes", [[(243, 17), (37,)], [(17, 243), (1,)]], ids=str)
def test_a_checkpoint_of_other_shapes_is_refused(build, shapes):
    optimizer = train(ADAMW.build(weights()), 1)
    with refused(optimizer, "to have shape"):
        optimizer.load_state_dict(train(build(weights(shapes)), 1).state_dict())


def test_torch_state_that_8_bits_cannot_hold_is_refused():
    checkpoint = train(ADAMW.build_torch(weights()), 1).state_dict()
    checkpoint["state"][0]["exp_avg"][3, 3] = torch.nan
    optimizer = train(ADAMW.build(weights()), 1)
    with refused(optimizer, "exp_avg holds inf or NaN"):
        optimizer.load_state_dict(checkpoint)


@each(CLASSES)
@pytest.mark.parametrize("steps", [0, 1])
def test_another_rules_checkpoint_is_refused(case, steps):
    optimizer = train(case.build(weights()), 1)
    for other in [*CLASSES, Case("SGD")]:
        if other.name == case.name or {case.name, other.name} == {"Adam", "AdamW"}:
            continue
        for build in (other.build, other.build_torch)[: 1 + other.in_torch]:
            with refused(optimizer, "(another optimizer|betas)"):
                optimizer.load_state_dict(train(build(weights()), steps).state_dict())
