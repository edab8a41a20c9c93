"""What frameworks and scripts rely on torch's optimizers to do."""

import copy
import sys
import weakref

import pytest
import torch

from optim.support import (
    ADAMW,
    CLASSES,
    Case,
    assert_identical,
    assert_same_change,
    copies,
    each,
    parameters_of,
    set_gradients,
    snapshot,
    through_file,
    train,
    weights,
)
from pumice import fp8
from pumice.compat._apex import optimizers as apex
from pumice.compat._bitsandbytes import optim as bitsandbytes
from pumice.compat._msamp import optim as msamp

BUILDERS = {repr(case): case.build for case in CLASSES} | {
    "32 bits": lambda parameters: ADAMW.build(parameters, state_bits=32, percentile_clipping=5),
    "fp8": lambda parameters: fp8.AdamW(parameters, exp_avg_format="e5m2"),
    "apex": lambda parameters: apex.FusedSGD(parameters, lr=0.1, momentum=0.9),
    "PytorchLARS": lambda parameters: bitsandbytes.PytorchLARS(parameters, momentum=0.9),
    "DSAdam": lambda parameters: msamp.DSAdam(parameters, adam_w_mode=False, weight_decay=0.1),
}
each_builder = pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)


@each_builder
def test_a_dict_that_was_loaded_follows_later_steps(build):
    kept = through_file(train(build(weights()), 1).state_dict())
    optimizer = build(weights())
    optimizer.load_state_dict(kept)
    before = copy.deepcopy(kept["state"])
    train(optimizer, 2, first=1)
    assert_identical(through_file(kept)["state"], optimizer.state_dict()["state"])
    with pytest.raises(AssertionError):
        assert_identical(kept["state"], before)


def test_a_dict_that_was_taken_follows_a_change_of_bits():
    optimizer = train(ADAMW.build(weights()), 1)
    kept = optimizer.state_dict()
    optimizer.param_groups[0]["state_bits"] = 32
    assert_identical(kept["state"], train(optimizer, 1).state_dict()["state"])


def test_state_that_is_copied_back_in_place_trains_on():
    optimizer, straight = (train(ADAMW.build(weights()), 2) for _ in range(2))
    before = copy.deepcopy(optimizer.state_dict()["state"])
    train(optimizer, 1, first=2)
    for state, saved in zip(optimizer.state.values(), before.values(), strict=True):
        for key, tensor in state.items():
            tensor.copy_(saved[key])
    assert_identical(*(snapshot(train(each, 1, first=2))[1] for each in (optimizer, straight)))


def test_a_tensor_that_a_checkpoint_has_twice_is_not_stepped_twice():
    optimizer = train(ADAMW.build(weights()), 1)
    saved = through_file(optimizer.state_dict())
    saved["state"][1]["step"] = saved["state"][0]["step"]
    optimizer.load_state_dict(saved)
    assert [int(state["step"]) for state in train(optimizer, 1).state.values()] == [2, 2]


@pytest.mark.parametrize("build", [ADAMW.build, BUILDERS["32 bits"], fp8.AdamW, apex.FusedAdam])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("saved_first", [False, True])
def test_zeros_assigned_to_the_state_reset_the_moments(build, dtype, saved_first):
    assigned, cleared = (train(build(weights(dtype=dtype)), 3) for _ in range(2))
    for parameter, state in assigned.state.items():
        state["exp_avg"] = torch.zeros_like(parameter)
        state["exp_avg_sq"] = torch.zeros_like(parameter)
    for state in cleared.state.values():
        for name in (name for name in state if name.startswith("exp_avg")):
            state[name].zero_()
    if saved_first:
        assigned.load_state_dict(through_file(assigned.state_dict()))
    assert_identical(*(snapshot(train(each, 2, first=3))[0] for each in (assigned, cleared)))


@pytest.mark.parametrize("name", ["exp_avg", "exp_avg_sq"])
@pytest.mark.parametrize("value", [0.0, 0.02])
def test_assigning_one_moment_keeps_the_other(name, value):
    optimizer = train(ADAMW.build(weights()), 3)
    weight = parameters_of(optimizer)[0]
    expected = optimizer.torch_state_dict()["state"][0] | {name: torch.full_like(weight, value)}
    optimizer.state[weight][name] = torch.full_like(weight, value)
    optimizer.load_state_dict(through_file(optimizer.state_dict()))
    found = optimizer.torch_state_dict()["state"][0]
    for key, least in (("exp_avg", 0), ("exp_avg_sq", 1e-3)):
        assert (found[key] - expected[key]).norm() <= 0.03 * expected[key].norm() + least


@pytest.mark.parametrize("state_bits", [8, 32])
def test_a_momentum_set_to_none_starts_anew(state_bits):
    case = Case("SGD", momentum=0.9, dampening=0.5)
    ours = train(case.build(weights(), state_bits=state_bits), 3)
    start = copies(parameters_of(ours))
    for state in ours.state.values():
        state["momentum_buffer"] = None
    theirs = case.build_torch(copies(start))
    assert_same_change(*(parameters_of(train(each, 1)) for each in (ours, theirs)), start)


def test_state_that_is_offloaded_is_freed_and_comes_back():
    optimizer, straight = (train(ADAMW.build(weights()), 3) for _ in range(2))
    state = optimizer.state[parameters_of(optimizer)[0]]
    old = weakref.ref(state["exp_avg_codes"]), weakref.ref(parameters_of(optimizer)[0].grad)
    state.update({name: value.clone() for name, value in state.items()})
    optimizer.zero_grad()
    assert [each() for each in old] == [None, None]
    assert_identical(*(snapshot(train(each, 2, first=3)) for each in (optimizer, straight)))


@each([ADAMW, Case("SGD", momentum=0.9), Case("Adagrad")])
@pytest.mark.parametrize(
    "edit",
    [
        lambda x: x.bfloat16().to(x.dtype) if x.is_floating_point() else x,
        lambda x: x * 0.9 if x.is_floating_point() else x,
        lambda x: x[:-1] if x.is_floating_point() else x,
        lambda x: x.float(),
    ],
    ids=["rounded", "scaled", "cut", "cast"],
)
def test_codes_that_were_taken_for_values_are_refused(case, edit):
    optimizer = train(case.build(weights()), 3)
    state = optimizer.state[parameters_of(optimizer)[0]]
    state.update({name: edit(value) for name, value in state.items()})
    with pytest.raises(ValueError, match="was cast, resized or computed with"):
        optimizer.step()


@pytest.mark.parametrize("build", [ADAMW.build, torch.optim.AdamW])
@pytest.mark.parametrize("steps", [0, 2])
def test_what_a_wrapper_keeps_in_the_state_is_loaded(build, steps):
    """As timm's Lookahead keeps its slow weights."""
    first, second = train(build(weights()), steps), ADAMW.build(weights())
    added = {"slow": parameters_of(first)[0].detach() / 2, "steps_since_sync": 3}
    first.state[parameters_of(first)[0]].update(added)
    second.load_state_dict(through_file(first.state_dict()))
    state = train(second, 1).state[parameters_of(second)[0]]
    assert_identical({name: state[name] for name in added}, added)
    assert state["step"] == steps + 1


@each_builder
@pytest.mark.parametrize("loaded", [False, True])
def test_its_defaults_build_an_equal_optimizer(build, loaded):
    first = build(weights())
    if loaded:
        first.load_state_dict(first.state_dict())
    second = type(first)(weights(), **first.defaults)
    assert second.state_dict() == first.state_dict()
    assert_identical(snapshot(train(second, 2)), snapshot(train(first, 2)))


@each(
    [Case("SGD"), Case("SGD", momentum=0.9), Case("Adagrad", lr_decay=0.1), Case("Adagrad", eps=0)]
)
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_gradients_give_torchs_result(case, device):
    def fit(optimizer, steps):
        (table,) = parameters_of(optimizer)
        for step in steps:
            optimizer.zero_grad()
            rows = torch.tensor([step, 3, 3, 2 * step + 1], device=table.device)
            torch.nn.functional.embedding(rows, table, sparse=True).cos().sum().backward()
            optimizer.step()
        return [table]

    shapes = [(12, 5)]
    ours, theirs = case.build(weights(shapes, device)), case.build_torch(weights(shapes))
    assert_same_change(fit(ours, range(3)), fit(theirs, range(3)), weights(shapes))
    # torch's momentum is sparse too.
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    assert_same_change(fit(ours, range(3, 5)), fit(theirs, range(3, 5)), weights(shapes))


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_apexs_adam_resumes_from_torchs_checkpoint(kind):
    theirs = train(kind(weights(), lr=0.01, weight_decay=0.1), 3)
    start = copies(parameters_of(theirs))
    ours = apex.FusedAdam(copies(start), adam_w_mode=kind is torch.optim.AdamW)
    ours.load_state_dict(through_file(theirs.state_dict()))
    assert_same_change(*(parameters_of(train(each, 2, first=3)) for each in (ours, theirs)), start)
    with pytest.raises(ValueError, match="amsgrad=True"):
        ours.load_state_dict(kind(weights(), amsgrad=True).state_dict())


@pytest.mark.parametrize(
    "kind", [Case("LAMB").build, apex.FusedLAMB, bitsandbytes.LAMB, bitsandbytes.PytorchLARS]
)
def test_a_trust_ratio_is_refused_on_a_flat_slice_but_not_on_masters(kind):
    optimizer, expected = kind(weights()), train(kind(weights()), 1)
    group = optimizer.param_groups[0]
    group["params"] = masters = [each.detach().clone() for each in group["params"]]
    train(optimizer, 1)
    assert_identical(masters, parameters_of(expected))

    group["params"] = [torch.cat([each.flatten() for each in masters]).chunk(2)[0]]
    with pytest.raises(ValueError, match="a trust ratio needs whole tensors"):
        train(optimizer, 1)


def test_a_scaler_takes_float16_gradients():
    weight = torch.nn.Parameter(torch.zeros(4, dtype=torch.float16))
    optimizer, scaler = Case("SGD", lr=0.5).build([weight]), torch.amp.GradScaler("cpu", 8.0)
    scaler.scale(weight.float().sum()).backward()
    scaler.step(optimizer)
    assert weight.tolist() == [-0.5] * 4


@pytest.mark.parametrize("settings", [{}, {"max_grad_norm": 1.0}], ids=str)
def test_a_small_tensor_costs_a_step_no_python_call(settings):
    def count_calls(tensors):
        optimizer = train(ADAMW.build(weights([(3,)] * tensors), **settings), 2)
        set_gradients(parameters_of(optimizer), 2)
        events = []
        sys.setprofile(lambda frame, event, _: events.append(event))
        try:
            optimizer.step()
        finally:
            sys.setprofile(None)
        return events.count("call")

    assert count_calls(210) - count_calls(10) < 20
