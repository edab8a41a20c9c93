"""Real models under DDP, FSDP2 and tensor parallelism, against one process."""

import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

import ranks
from distributed.sharding import (
    fit,
    local,
    mesh_of,
    on_each_device,
    place,
    small_model,
    under,
    wholes,
)
from optim.support import ADAMW, Case, assert_identical, assert_same_change, draw

MANUAL = Path(__file__).parents[3] / "docs/distributed.md"
QUICK = [("ddp", 2), ("fsdp", 3), ("tp", 2)]
SLOW = [("ddp", 3), ("fsdp", 2), ("tp", 3), ("offload", 2), ("hsdp", 4), ("fsdp+tp", 4)]
ENGINES = QUICK + [pytest.param(*each, marks=pytest.mark.slow) for each in SLOW]


def against_one_process(engine):
    def trained(case, steps, parallel, **settings):
        model, share = under(engine, small_model()) if parallel else (small_model(), (0, 1))
        optimizer = case.build(model.parameters(), max_grad_norm=0.5, **settings)
        return fit(model, optimizer, share, steps), wholes(model.parameters()), optimizer

    adamw = Case("AdamW", lr=1e-3, eps=1e-6)
    for case in (adamw, Case("LAMB")):
        loss, actual, optimizer = trained(case, 5, True, state_bits=32)
        expected_loss, expected, _ = trained(case, 5, False, state_bits=32)
        assert optimizer.grad_norm > 0.5
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        for mine, other in zip(actual, expected, strict=True):
            assert (mine - other).norm() <= 1e-5 * other.norm()

    loss, _, optimizer = trained(adamw, 20, True)
    assert loss == pytest.approx(trained(adamw, 20, False)[0], rel=0.01)
    assert loss < 0.5 * trained(adamw, 0, False)[0]
    codes = [s["exp_avg_codes"] for s in optimizer.state.values() if "exp_avg_codes" in s]
    assert [each.device.type for each in codes] == 2 * [
        "cpu" if engine == "offload" else ranks.device().type
    ]


@pytest.mark.parametrize(("engine", "size"), ENGINES)
@on_each_device
def test_each_engine_matches_one_process(engine, size, cuda):
    ranks.run(against_one_process, size, engine, cuda=cuda)


@pytest.mark.cuda
@pytest.mark.parametrize("engine", ["fsdp", "offload"])
def test_fsdp_on_one_card(engine):
    ranks.run(against_one_process, 1, engine, cuda=True)


def normalize_a_sharded_sequence():
    def trained(parallel):
        model = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.LayerNorm(8))
        inputs, targets = draw((2, 6, 8), 0), draw((2, 6, 8), 1)
        if parallel:
            parallelize_module(model, mesh_of(2), {"*": SequenceParallel()})
            inputs, targets = (place(each, mesh_of(2), (1,)) for each in (inputs, targets))
        optimizer = Case("SGD").build(model.parameters(), max_grad_norm=0.5)
        (model(inputs) * targets).sum().backward()
        optimizer.step()
        return wholes(model.parameters())

    assert_same_change(trained(True), trained(False), 2 * [torch.ones(8), torch.zeros(8)])


def test_sequence_parallel_norms_get_their_whole_gradient():
    ranks.run(normalize_a_sharded_sequence, 2)


def train_a_replica():
    model, _ = under("ddp", small_model().bfloat16())
    optimizer = ADAMW.build(model.parameters(), max_grad_norm=1.0)
    torch.manual_seed(dist.get_rank())
    for _ in range(10):
        model(torch.randn(8, 67).to(ranks.device(), torch.bfloat16)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return wholes(model.parameters()), [wholes(s.values()) for s in optimizer.state.values()]


@on_each_device
def test_ddp_replicas_stay_identical_despite_stochastic_rounding(cuda):
    first, *others = ranks.run(train_a_replica, 3, cuda=cuda)
    assert not torch.equal(first[0][0], small_model().bfloat16()[0].weight)
    for other in others:
        assert_identical(other, first)


def measure_bytes(engine):
    return [*bytes_a_weight(engine, 8), *bytes_a_weight(engine, 32)]


def bytes_a_weight(engine, state_bits):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(250, 601), torch.nn.Tanh(), torch.nn.Linear(601, 300)]
    model, _ = under(engine, torch.nn.Sequential(*layers))
    optimizer = ADAMW.build(model.parameters(), state_bits=state_bits)
    model(draw((2, 250), 0)).sum().backward()
    optimizer.step()

    def held(tensors):
        return sum(local(each).untyped_storage().nbytes() for each in tensors)

    large = [each for each in model.parameters() if each.numel() >= 4096]
    count = sum(each.numel() for each in large)
    state = held(value for each in large for value in optimizer.state[each].values())
    gradients = sum(local(each.grad).nbytes for each in large)
    return state / count, (state + held(large) + gradients) / count


@pytest.mark.parametrize(("engine", "size"), [("ddp", 2), ("fsdp", 2), ("fsdp", 3)])
def test_bytes_a_weight_are_those_of_the_manual(engine, size):
    shards = 1 if engine == "ddp" else size
    row = re.search(rf"^\| {shards} \|(.*)\|$", MANUAL.read_text(), re.MULTILINE)[1]
    documented = [float(cell) for cell in row.split("|")]
    formula = [(rest + 2 * s) / shards for s in (1 + 4 / 256, 4) for rest in (0, 4 + 4)]
    assert documented == pytest.approx(formula, abs=0.005)
    for measured in ranks.run(measure_bytes, size, engine):
        assert measured == pytest.approx(formula, rel=0.01)
        assert measured[0] <= 2.1 / shards


def run_the_manuals_script(folder):
    os.chdir(folder)
    dist.init_process_group = dist.destroy_process_group = lambda *_: None
    names = {}
    exec(re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1], names)
    return [int(state["step"]) for state in names["optimizer"].state.values()]


def test_the_manuals_script_trains_and_resumes(tmp_path):
    assert ranks.run(run_the_manuals_script, 2, tmp_path) == 2 * [[10, 10]]
    assert ranks.run(run_the_manuals_script, 1, tmp_path) == [[20, 20]]
