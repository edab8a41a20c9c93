"""The harness itself: a rank's fault must never pass for success."""

import time

import pytest
import torch
import torch.distributed as dist

import ranks


def total(value):
    tensor = torch.tensor(value * dist.get_rank())
    dist.all_reduce(tensor)
    return dist.get_rank(), tensor


def fail_on_rank_one():
    assert dist.get_rank() != 1, "the second rank objects"
    time.sleep(100)


def test_results_come_in_rank_order():
    assert ranks.run(total, 3, value=10) == [(0, 30), (1, 30), (2, 30)]


def test_a_failure_brings_its_traceback_and_ends_the_others():
    with pytest.raises(ranks.RankFailure, match="the second rank objects") as failure:
        ranks.run(fail_on_rank_one, 2)
    assert failure.value.exit_codes == [-9, 1]


def test_a_hang_times_out():
    with pytest.raises(ranks.RankFailure, match="timed out"):
        ranks.run(fail_on_rank_one, 1, timeout=1)
