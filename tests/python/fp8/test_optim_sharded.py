"""pumice.fp8.AdamW over FSDP2's shards of FP8 layers."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import ranks
from distributed import sharding
from optim.support import assert_identical, change_error
from pumice import fp8


def build(weight_format, sharded=True):
    model = fp8.convert(sharding.small_model(), fp8.Recipe(weight_format=weight_format))
    model, share = sharding.under("fsdp", model) if sharded else (model, (0, 1))
    optimizer = fp8.AdamW(
        model.parameters(), lr=0.01, max_grad_norm=0.5, loss_scale=fp8.LossScale(1)
    )
    # The shared loops call backward themselves, which is right for a scale of 1.
    optimizer.scale_loss(torch.ones(()))
    return model, optimizer, share


def local_values(model):
    return [sharding.local(each).float().cpu().clone() for each in model.parameters()]


def step_given_gradients(weight_format, sharded):
    model, optimizer, _ = build(weight_format, sharded)
    start = local_values(model)
    sharding.train(optimizer, list(model.parameters()), 10)
    return start, local_values(model)


def joined(shards):
    return [torch.cat(parts) for parts in zip(*shards, strict=True)]


@sharding.on_each_device
def test_uneven_and_empty_shards_move_as_in_one_process(cuda):
    [(start, expected)] = ranks.run(step_given_gradients, 1, "float16", False, cuda=cuda)
    results = ranks.run(step_given_gradients, 2, "float16", True, cuda=cuda)
    # The two draw different noise for their E4M3 moments.
    assert change_error(joined(end for _, end in results), expected, start) < 0.1


def overflow_on_one_rank():
    model, optimizer, share = build("float16")
    optimizer.loss_scale = fp8.LossScale(8)
    optimizer.scale_loss(torch.ones(()))
    sharding.fit(model, optimizer, share, 1)
    before = local_values(model)
    sharding.set_gradients(list(model.parameters()), 0)
    if dist.get_rank() == 1:
        model[0].weight.grad.to_local()[0, 0] = math.nan
    optimizer.step()
    assert_identical(local_values(model), before)
    return optimizer.step_skipped, optimizer.loss_scale.value


@sharding.on_each_device
def test_a_nan_on_one_rank_makes_every_rank_skip(cuda):
    assert ranks.run(overflow_on_one_rank, 2, cuda=cuda) == [(True, 4)] * 2


def train_and_save(weight_format, folder):
    model, optimizer, share = build(weight_format)
    first = sharding.fit(model, optimizer, share, 0)
    sharding.fit(model, optimizer, share, 20)
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
    return first, sharding.fit(model, optimizer, share, 10, 20), local_values(model)


def resume(weight_format, folder):
    model, optimizer, share = build(weight_format)
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    return sharding.fit(model, optimizer, share, 10, 20), local_values(model)


@sharding.on_each_device
def test_trains_and_resumes_at_the_same_or_another_size(tmp_path, cuda):
    # Shards are ordinary under any format, and this one is scaled before they are cut.
    weight_format = "e4m3"
    straight = ranks.run(train_and_save, 2, weight_format, tmp_path, cuda=cuda)
    first, last, _ = straight[0]
    assert last < 0.5 * first
    same = ranks.run(resume, 2, weight_format, tmp_path, cuda=cuda)
    assert_identical([each[1] for each in same], [each[2] for each in straight])
    [(alone, _)] = ranks.run(resume, 1, weight_format, tmp_path, cuda=cuda)
    assert alone == pytest.approx(last, rel=0.1)


def reload_without_moving(source, target, sharded):
    """Trains if there is no source. Returns the first weight, or its master."""
    model, optimizer, share = build("e4m3", sharded)
    if source is None:
        sharding.fit(model, optimizer, share, 2)
    else:
        state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=source)
        set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
        optimizer.param_groups[0]["lr"] = 0.0
        sharding.fit(model, optimizer, share, 1)
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=target)
    weight = model[0].weight
    return sharding.local(optimizer.state[weight].get("master", weight)).detach().float().clone()


def test_masters_survive_sharding_and_its_end(tmp_path):
    one, two, three = (tmp_path / name for name in "123")
    [master] = ranks.run(reload_without_moving, 1, None, one, False)
    assert torch.equal(torch.cat(ranks.run(reload_without_moving, 2, one, two, True)), master)
    assert torch.equal(ranks.run(reload_without_moving, 1, two, three, False)[0], master)
