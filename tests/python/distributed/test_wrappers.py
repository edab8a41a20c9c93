"""Wrappers that hide a part of the model from the optimizer, and adapters that take no shards."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer

import pumice.fp8
import pumice.optim
import ranks
from distributed.sharding import fit, mesh_of, place, small_model, under, wholes
from optim.support import assert_identical, assert_same_change
from pumice.compat._apex.optimizers import FusedAdam
from pumice.compat._bitsandbytes.optim import AdamW8bit

CLIPPED = {"lr": 0.1, "momentum": 0.9, "max_grad_norm": 0.1, "state_bits": 32}


def assert_matches_one_process(weights, steps, count=None):
    model = small_model()
    optimizer = pumice.optim.SGD(list(model.parameters())[:count], **CLIPPED)
    fit(model, optimizer, (0, 1), steps)
    assert optimizer.grad_norm > 0.1
    start = wholes(small_model().parameters())
    assert_same_change(weights[:count], wholes(model.parameters())[:count], start[:count])


def clip_without_redundancy():
    for count in (None, 1):  # With one parameter, a rank has none.
        model, share = under("ddp", small_model())
        parameters = list(model.parameters())[:count]
        optimizer = ZeroRedundancyOptimizer(parameters, pumice.optim.SGD, **CLIPPED)
        fit(model, optimizer, share, 3)
        assert_matches_one_process(wholes(model.parameters()), 3, count)

    def build():
        return ZeroRedundancyOptimizer(model.parameters(), pumice.optim.AdamW, max_grad_norm=0.1)

    first, second = build(), build()
    fit(model, first, share, 1)
    for rank in range(2):
        first.consolidate_state_dict(to=rank)
        if rank == dist.get_rank():
            second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert_identical(list(second.optim.state.values()), list(first.optim.state.values()))


def test_zero_redundancy_clips_by_the_whole_models_norm_and_resumes():
    ranks.run(clip_without_redundancy, 2)


def step_fp8_without_redundancy():
    model, share = under("ddp", pumice.fp8.convert(small_model()))

    def build(**options):
        return ZeroRedundancyOptimizer(model.parameters(), pumice.fp8.AdamW, **options)

    refusal = "loss_scale is not supported inside ZeroRedundancyOptimizer"
    for scale in (8, pumice.fp8.LossScale(8)):
        with pytest.raises(ValueError, match=refusal):
            build(loss_scale=scale)
    inner = build().optim
    with pytest.raises(ValueError, match=refusal):
        inner.loss_scale = 8

    start = [each.float().clone().detach() for each in model.parameters()]
    fit(model, build(), share, 2)
    end = [each.float().detach() for each in model.parameters()]
    assert not any(map(torch.equal, start, end))
    return end


def test_zero_redundancy_steps_fp8_weights_but_refuses_a_loss_scale():
    assert_identical(*ranks.run(step_fp8_without_redundancy, 2))


def step_under_fsdp1(use_orig_params):
    def step(build, **options):
        model = FullyShardedDataParallel(
            small_model(), device_id=ranks.device(), use_orig_params=use_orig_params, **options
        )
        optimizer = build(model.parameters())
        model(torch.ones(1, 67)).sum().backward()
        optimizer.step()
        return model, optimizer

    def clipped(parameters):
        return pumice.optim.SGD(parameters, **CLIPPED)

    for build, cause in [
        (clipped, "max_grad_norm"),
        (lambda each: pumice.optim.Adam(each, percentile_clipping=5), "percentile_clipping"),
        (pumice.optim.LAMB, "a trust ratio"),
    ]:
        with pytest.raises(ValueError, match=f"{cause} needs whole tensors.*FSDP1"):
            step(build)
    assert step(clipped, sharding_strategy=ShardingStrategy.NO_SHARD)[1].grad_norm > 0

    model, optimizer = step(pumice.optim.AdamW)
    optimizer.load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="the norm needs whole tensors"):
        pumice.optim.clip_grad_norm_(model.parameters(), 1.0)
    for gather in (FullyShardedDataParallel.optim_state_dict, get_optimizer_state_dict):
        with pytest.raises(ValueError, match="cannot gather 8-bit state"):
            gather(model, optimizer)

    # One moment, since on a CPU FSDP1 gathers all of a parameter's into one buffer.
    model, first = step(lambda each: pumice.optim.Lion(each, state_bits=32))
    expected = copy.deepcopy(first.state_dict()["state"])
    saved = FullyShardedDataParallel.optim_state_dict(model, first)
    second = pumice.optim.Lion(model.parameters())
    second.load_state_dict(FullyShardedDataParallel.optim_state_dict_to_load(model, second, saved))
    loaded = second.state_dict()["state"]
    assert_identical({key: loaded[key] for key in expected}, expected)


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_is_refused_only_where_slices_would_be_wrong(use_orig_params):
    ranks.run(step_under_fsdp1, 2, use_orig_params)


def step_adapters_on_shards():
    parameter = nn.Parameter(place(torch.ones(64, 64), mesh_of(1), (0,)))
    parameter.grad = parameter.detach().clone()
    for adapter in (AdamW8bit, FusedAdam):
        optimizer = adapter([parameter])
        with pytest.raises(ValueError, match=r"cannot step a DTensor.*pumice\.optim\.AdamW"):
            optimizer.step()
        assert not optimizer.state


def test_adapters_point_dtensors_to_the_native_classes():
    ranks.run(step_adapters_on_shards, 1)
