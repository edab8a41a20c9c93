"""Real models under DDP, FSDP2 and tensor parallelism, against one process."""

import math

import pytest
import torch
import torch.distributed as dist

import ranks
from distributed.sharding import fit, local, on_each_device, small_model, under, wholes
from optim.support import ADAMW, Case, assert_identical, draw

ENGINES = [(name, size) for name in ("ddp", "fsdp", "tp") for size in (2, 3)]
ENGINES += [("offload", 2), ("hsdp", 4), ("fsdp+tp", 4)]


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


def measure_bytes(engine, state_bits):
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
@pytest.mark.parametrize("state_bits", [8, 32])
def test_bytes_a_weight_follow_the_documented_formula(engine, size, state_bits):
    shards = 1 if engine == "ddp" else size
    moment = 1 + 4 / 256 if state_bits == 8 else 4
    for state, total in ranks.run(measure_bytes, size, engine, state_bits):
        assert math.isclose(state, 2 * moment / shards, rel_tol=0.01)
        assert math.isclose(total, (4 + 4 + 2 * moment) / shards, rel_tol=0.01)
        assert state_bits == 32 or state <= 2.1 / shards
