"""The pool of activations and scratch."""

import copy
import io
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pumice.optim
from pumice import _memory

MIB = 2**20


def resident():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def filled(mebibytes):
    return _memory.empty(torch.empty(0), (mebibytes * MIB // 4,)).fill_(1)


def test_freed_blocks_serve_another_size_without_page_faults():
    _memory.release()
    small = [filled(1) for _ in range(80)]
    del small
    before = resident(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    large = filled(48)
    assert resident() - before[0] < 4 * MIB
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before[1] < 1000
    assert large.sum() == large.numel()


def test_release_returns_only_what_is_free():
    kept, dropped = filled(8), filled(64)
    del dropped
    before = resident()
    _memory.release()
    assert before - resident() > 60 * MIB
    assert kept.sum() == kept.numel()


def test_a_pooled_tensor_is_an_ordinary_one():
    tensor = _memory.empty(torch.empty(0), (4, 256, 256), order=(1, 0, 2)).normal_()
    assert tensor.stride() == (256, 1024, 1)
    stored = io.BytesIO()
    torch.save(tensor, stored)
    stored.seek(0)
    copies = [torch.load(stored), copy.deepcopy(tensor), torch.from_numpy(tensor.numpy().copy())]
    assert all(torch.equal(each, tensor.share_memory_()) for each in copies)


def test_more_than_any_machine_has_is_a_memory_error():
    with pytest.raises(MemoryError):
        _memory.empty(torch.empty(0), (2**40, 2**40))


IDLE = """
import os, re, time, torch
import pumice.optim
from pumice import _memory
torch.set_num_threads(1)
def resident():
    return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024
def use():
    _memory.empty(torch.empty(0), (2**26,)).fill_(1)
use()
child = os.fork()
use()
before, deadline = resident(), time.monotonic() + 60
while resident() > before - 200 and time.monotonic() < deadline:
    time.sleep(0.5)
assert resident() <= before - 200
assert child == 0 or os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.slow
def test_idle_memory_goes_back_by_itself_also_after_a_fork():
    subprocess.run([sys.executable, "-c", IDLE], check=True, timeout=120)


@pytest.mark.parametrize("option", [{"gradient_bits": 8}, {"step_in_backward": True}], ids=str)
def test_a_lean_step_gives_back_the_gaps_in_the_heap_and_the_pool(option):
    weight = torch.zeros(2**23, dtype=torch.bfloat16, requires_grad=True)
    optimizer = pumice.optim.SGD([weight], lr=0.1, **option)
    # Every second block stays, so that the heap cannot shrink from its end.
    blocks = [torch.ones(2**14) for _ in range(2048)]
    del blocks[::2]
    _memory.empty(weight, (16 * MIB,), torch.float32).zero_()
    before = resident()
    weight.sum().backward()
    optimizer.step()
    assert before - resident() > 80 * MIB
