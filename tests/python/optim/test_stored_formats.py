"""A checkpoint of each format loads, and means the same, for ever.

Each format_version_N.pt was written once, and must never be written again. For each case it holds a
checkpoint of three steps, weights to resume from, and every eighth weight after one or two more
steps. One group has 4,100 weights and coded state; the other 20, 32-bit state and a norm history.
"""

import copy
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import pumice.optim
from optim.support import (
    CLASSES,
    assert_identical,
    assert_same_change,
    change_error,
    copies,
    parameters_of,
    refused,
)
from pumice.optim.checkpoint import own_settings

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

FIRST, SECOND = (
    torch.load(Path(__file__).with_name(f"format_version_{n}.pt"), weights_only=True)
    for n in (1, 2)
)


def test_all_nine_rules_are_still_here():
    assert sum(case.name in FIRST for case in CLASSES) == 9


def take_step(optimizer, step):
    """Gradients come from integers: torch's random numbers vary with its version."""
    for weight in parameters_of(optimizer):
        place = torch.arange(weight.numel())
        weight.grad = (((place % 331 + 5) * (37 + 22 * step) % 101 - 50) / 64).to(weight)
    optimizer.step()


def built(name, record, device="cpu", alike=False):
    """With default settings, or with those that decide which state the checkpoint has."""
    weights = copies([each.float() for each in record["weights"]], device)
    groups = [
        {k: v for k, v in saved.items() if alike and k != "pumice_format"} | {"params": [weight]}
        for weight, saved in zip(weights, record["checkpoint"]["param_groups"], strict=True)
    ]
    return getattr(pumice.optim, name.split("-")[0])(groups)


def loaded(name, record, device="cpu"):
    optimizer = built(name, record, device)
    optimizer.load_state_dict(copy.deepcopy(record["checkpoint"]))
    return optimizer


def sampled(optimizer):
    return [each[::8] for each in parameters_of(optimizer)]


@pytest.mark.parametrize("name", SECOND)
def test_format_2_loads_whole_and_resumes_to_the_recorded_weights(name, device):
    record = SECOND[name]
    optimizer = loaded(name, record, device)
    saved = optimizer.state_dict()
    assert_identical(saved["state"], record["checkpoint"]["state"])
    for ours, theirs in zip(
        saved["param_groups"], record["checkpoint"]["param_groups"], strict=True
    ):
        assert {key: ours[key] for key in theirs} == theirs
    take_step(optimizer, 3)
    start = [each[::8] for each in record["weights"]]
    assert_same_change(sampled(optimizer), record["after_one_step"], start)


@pytest.mark.parametrize("name", FIRST)
def test_format_1_is_decoded_exactly_and_trains_on(name, device):
    record = FIRST[name]
    start = [each[::8] for each in record["weights"]]
    widened = copy.deepcopy(record)
    widened["checkpoint"]["param_groups"][0]["state_bits"] = 32
    take_step(exact := loaded(name, widened, device), 3)
    assert_same_change(sampled(exact), record["after_one_step"], start)

    optimizer = loaded(name, record, device)
    for ours, theirs in zip(
        optimizer.state_dict()["param_groups"], record["checkpoint"]["param_groups"], strict=True
    ):
        assert theirs["pumice_format"] == 1
        assert {key: ours[key] for key in theirs} == theirs | {"pumice_format": 2}
    # These steps also depend on the rounding noise, so they need only come near.
    take_step(optimizer, 3)
    take_step(optimizer, 4)
    assert change_error(sampled(optimizer), record["after_two_steps"], start) < 0.02


def write_folder(record, path, flatten=False):
    """As `dcp.save` wrote what `get_state_dict` gave for a ParameterList, beside other state."""
    states = {str(key): state for key, state in record["checkpoint"]["state"].items()}
    groups = [g | {"params": [str(*g["params"])]} for g in record["checkpoint"]["param_groups"]]
    saved = {"state": states, "param_groups": groups}
    if flatten:
        saved = {f"state.{n}.{k}": v for n, state in states.items() for k, v in state.items()}
        saved |= {f"param_groups.{n}.{k}": v for n, g in enumerate(groups) for k, v in g.items()}
    dcp.save({"optimizer": saved, "schedule": {"epoch": 3}}, checkpoint_id=path)


def read_folder(optimizer, path, flatten=False):
    model = torch.nn.ParameterList(parameters_of(optimizer))
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    saved = get_optimizer_state_dict(model, optimizer, options=options)
    dcp.load({"optimizer": saved, "schedule": {"epoch": 0}}, checkpoint_id=path)
    return saved, lambda: set_optimizer_state_dict(model, optimizer, saved, options=options)


@pytest.mark.parametrize(
    ("name", "flatten"), [*((name, False) for name in FIRST), ("AdamW", True), ("SGD", True)]
)
def test_a_dcp_folder_of_format_1_loads_as_its_file_does(name, flatten, tmp_path):
    record = FIRST[name]
    write_folder(record, tmp_path, flatten)
    optimizer, expected = built(name, record, alike=True), loaded(name, record)
    kept, set_state = read_folder(optimizer, tmp_path, flatten)
    with pytest.raises(RuntimeError, match="pass that to set_state_dict"):
        take_step(optimizer, 3)
    set_state()
    for each in (optimizer, expected):
        take_step(each, 3)
    assert_identical(sampled(optimizer), sampled(expected))
    assert_identical(optimizer.state_dict()["state"], expected.state_dict()["state"])
    if flatten:
        # Its version is out of the optimizer's reach, so its codes must not change either.
        for key, value in record["checkpoint"]["state"][0].items():
            assert_identical(kept[f"state.0.{key}"].to(value.dtype), value)
    else:
        assert kept["param_groups"][0]["pumice_format"] == 2
        assert_identical(kept["state"]["0"], expected.state_dict()["state"][0])


@pytest.mark.parametrize("flatten", [False, True])
def test_a_setting_that_format_1_lacks_is_not_asked_of_it(flatten, tmp_path, monkeypatch):
    monkeypatch.setitem(own_settings.LATER, "added", None)
    write_folder(FIRST["AdamW"], tmp_path, flatten)
    optimizer = built("AdamW", FIRST["AdamW"], alike=True)
    optimizer.defaults["added"] = None
    for group, value in zip(optimizer.param_groups, (3, None), strict=True):
        group["added"] = value
    read_folder(optimizer, tmp_path, flatten)[1]()
    assert optimizer.param_groups[0]["added"] == 3
    assert ["added" in each for each in optimizer.state_dict()["param_groups"]] == [True, False]


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_format_1_that_is_put_straight_into_the_state_is_converted(name):
    """As ZeroRedundancyOptimizer loads, and as an optimizer was pickled."""
    record = copy.deepcopy(FIRST[name])
    optimizer, expected = built(name, record), loaded(name, record)
    for index, group in enumerate(optimizer.param_groups):
        group |= record["checkpoint"]["param_groups"][index] | {"params": group["params"]}
        optimizer.state[group["params"][0]] = record["checkpoint"]["state"][index]
    saved_again = loaded(name, record | {"checkpoint": optimizer.state_dict()})
    # Some frameworks copy the checkpoint's settings after they have loaded it.
    saved_again.param_groups[0]["pumice_format"] = 1
    take_step(expected, 3)
    for each in (pickle.loads(pickle.dumps(optimizer)), saved_again):
        take_step(each, 3)
        assert_identical(each.state_dict()["state"], expected.state_dict()["state"])


@pytest.mark.parametrize(("key", "factor"), [("exp_avg", 2.0**16), ("exp_avg_sq", 2.0**-32)])
def test_a_flipped_exponent_bit_in_format_1_is_refused(key, factor):
    checkpoint = copy.deepcopy(FIRST["AdamW"]["checkpoint"])
    checkpoint["state"][0][f"{key}_scales"][5] *= factor
    optimizer = built("AdamW", FIRST["AdamW"])
    with refused(optimizer, "exp_avg is far too large"):
        optimizer.load_state_dict(checkpoint)
