"""A checkpoint of format version 1 loads, and means the same, for ever.

format_version_1.pt was written once, and must never be written again. For each class it holds a
checkpoint of three steps, weights to resume from, and every eighth weight after each of two more
steps. One group has 4,100 weights and 8-bit state; the other 20, 32-bit state and a norm history.
"""

import copy
from pathlib import Path

import pytest
import torch

import pumice.optim
from optim.support import CLASSES, assert_identical, assert_same_change, change_error, copies

RECORDS = torch.load(Path(__file__).with_name("format_version_1.pt"), weights_only=True)


def test_all_nine_rules_are_still_here():
    assert sum(case.name in RECORDS for case in CLASSES) == 9


def take_step(optimizer, step):
    """Gradients come from integers: torch's random numbers vary with its version."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            place = torch.arange(weight.numel())
            weight.grad = (((place % 331 + 5) * (37 + 22 * step) % 101 - 50) / 64).to(weight)
    optimizer.step()


@pytest.mark.parametrize("name", [case.name for case in CLASSES if case.name in RECORDS])
def test_loads_whole_and_resumes_to_the_recorded_weights(name, device):
    record = RECORDS[name]
    weights = copies([each.float() for each in record["weights"]], device)
    optimizer = getattr(pumice.optim, name)([{"params": [each]} for each in weights])
    optimizer.load_state_dict(copy.deepcopy(record["checkpoint"]))

    saved = optimizer.state_dict()
    assert_identical(saved["state"], record["checkpoint"]["state"])
    for ours, theirs in zip(
        saved["param_groups"], record["checkpoint"]["param_groups"], strict=True
    ):
        assert theirs["pumice_format"] == 1
        assert {key: ours[key] for key in theirs} == theirs

    start = [each[::8] for each in record["weights"]]
    take_step(optimizer, 3)
    assert_same_change([each[::8] for each in weights], record["after_one_step"], start)
    # This step also depends on the rounding noise, so it need only come near.
    take_step(optimizer, 4)
    assert change_error([each[::8] for each in weights], record["after_two_steps"], start) < 0.02
