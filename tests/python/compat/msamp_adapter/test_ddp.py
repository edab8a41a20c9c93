import io

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ranks
from compat.msamp_adapter.support import (
    Network,
    assert_same_gradient,
    assert_tracks,
    loss_of,
    share,
    train,
    values_of,
)
from pumice.compat import _msamp as msamp
from pumice.distributed import fp8_compress_hook


def initialized(seed=0):
    model = Network(seed).to(ranks.device())
    return msamp.initialize(model, torch.optim.AdamW(model.parameters(), lr=3e-3), "O2")


def wrapped(seed, own_hook=False):
    model, optimizer = initialized(seed + dist.get_rank())
    ddp = DistributedDataParallel(model, find_unused_parameters=True)
    if own_hook:
        ddp.register_comm_hook(None, fp8_compress_hook)
    return ddp, optimizer


def trains_and_resumes(own_hook):
    model, optimizer = wrapped(0, own_hook)
    train(model, optimizer, range(20))
    hook = model._get_ddp_logging_data()["comm_hook"]
    assert hook == ("fp8_compress_hook" if own_hook else "_mixed_hook")
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    first_ranks = [file.getvalue()]
    dist.broadcast_object_list(first_ranks)
    resumed = wrapped(5, own_hook)
    for each, saved in zip(resumed, torch.load(io.BytesIO(first_ranks[0])), strict=True):
        each.load_state_dict(saved)
    for run in ((model, optimizer), resumed):
        train(*run, range(20, 24))
    assert torch.equal(values_of(resumed[0]), values_of(model))
    return values_of(model)


@pytest.mark.parametrize("cuda", [False, pytest.param(True, marks=pytest.mark.cuda)])
@pytest.mark.parametrize("own_hook", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_two_ranks_track_one_and_resume(own_hook, cuda):
    first, second = ranks.run(trains_and_resumes, 2, own_hook, cuda=cuda)
    assert torch.equal(first, second)
    model, optimizer = initialized()
    train(model, optimizer, range(24))
    assert_tracks(first, values_of(model), values_of(Network()), 0.1)


def accumulated_gradients(options):
    model, _ = initialized()
    del model.idle
    ddp, (rank, count) = DistributedDataParallel(model, **options), share()
    # DDP makes its real buckets after the first pass.
    loss_of(ddp, 1).backward()
    ddp.zero_grad()
    with ddp.no_sync():
        (loss_of(ddp, 0, 2 * rank, 2 * count) / 2).backward()
    (loss_of(ddp, 0, 2 * rank + 1, 2 * count) / 2).backward()
    return [each.grad.float().clone() for each in model.parameters()]


@pytest.mark.parametrize("options", [{}, {"gradient_as_bucket_view": True, "static_graph": True}])
def test_gradients_are_the_mean_over_the_ranks(options):
    # Adam's weights would not show a wrong factor.
    model = Network()
    del model.idle
    loss_of(model, 0).backward()
    results = ranks.run(accumulated_gradients, 2, options)
    for first, second, parameter in zip(*results, model.parameters(), strict=True):
        assert torch.equal(first, second)
        assert_same_gradient(first, parameter.grad)


def survives_faults():
    model, optimizer = wrapped(0)
    scaler, seen = torch.amp.GradScaler("cpu", 8.0), []
    for factor in (1, torch.nan if dist.get_rank() else 1, 1):
        optimizer.zero_grad()
        loss = loss_of(model, 0, *share(), branches=bool(dist.get_rank()))
        scaler.scale(loss * factor).backward()
        optimizer.all_reduce_grads(model)
        scaler.step(optimizer)
        scaler.update()
        seen.append(values_of(model))
    assert torch.equal(seen[0], seen[1])
    assert not torch.equal(seen[1], seen[2])
    assert scaler.get_scale() == 4
    return seen[2]


def test_nan_and_an_unused_layer_on_one_rank():
    assert torch.equal(*ranks.run(survives_faults, 2))


def reduced_by_hand():
    model, optimizer = initialized(dist.get_rank())
    layers = (model.body[0], model.branch)
    loss_of(model, 0, *share(), branches=bool(dist.get_rank())).backward()
    own = [torch.zeros(64, 64) if a.weight.grad is None else a.weight.grad.float() for a in layers]
    optimizer.all_reduce_grads(model)
    assert model.idle.weight.grad is None
    gradients = torch.stack([layer.weight.grad.float() for layer in layers])
    return model.branch.weight.detach().float(), torch.stack(own), gradients


def test_all_reduce_grads_without_ddp():
    weights, own, results = zip(*ranks.run(reduced_by_hand, 2), strict=True)
    assert torch.equal(*weights)
    assert torch.equal(*results)
    for result, expected in zip(results[0], sum(own) / 2, strict=True):
        assert (result - expected).norm() < 0.04 * expected.norm()
