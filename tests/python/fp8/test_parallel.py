"""FP8 layers under DDP and FSDP2, against one process."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import ranks
from fp8.cast_reference import error
from fp8.optim_support import taken
from pumice import fp8
from pumice.fp8 import Recipe


def network(recipe, seed=0):
    """Two ranks and three divide no layer evenly, and three leave the last an empty shard."""
    torch.manual_seed(seed)
    layers = nn.Linear(16, 35), nn.Tanh(), nn.Linear(35, 25), nn.Tanh(), nn.Linear(25, 2)
    return fp8.convert(nn.Sequential(*layers), recipe)


def sharded(model, **options):
    mesh = init_device_mesh(ranks.device().type, (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh, **options)
    fully_shard(model[2], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def loss_of(model, step, rank=0, world_size=1):
    x = torch.randn(24, 16, generator=torch.Generator().manual_seed(step)).chunk(world_size)[rank]
    x = x.to(next(model.parameters()).device)
    # A mean over three ranks' shares would triple the gradients, which E5M2 rounds otherwise.
    return (model(x) - x[:, :2]).square().sum() / 48


def whole(tensor):
    tensor = tensor.detach()
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).float().flatten()


def values_of(model):
    return torch.cat([whole(parameter) for parameter in model.parameters()])


def train(model, make_optimizer, *place):
    """The first gradient, the change of the weights, and the last loss."""
    optimizer, start = make_optimizer(model.parameters(), 3e-3), values_of(model)
    for step in range(8):
        optimizer.zero_grad()
        loss_of(model, step, *place).backward()
        if step == 0:
            first = torch.cat([whole(parameter.grad) for parameter in model.parameters()])
        optimizer.step()
    with torch.no_grad():
        return first.cpu(), (values_of(model) - start).cpu(), loss_of(model, 100).cpu()


def assert_matches_one_process(results, scaling, make_optimizer):
    first, change, loss = train(
        network(Recipe(scaling=scaling, weight_format=None)), make_optimizer
    )
    for result in results:
        assert all(map(torch.equal, result, results[0]))
        assert error(result[0] * len(results), first) < 1e-5
        assert error(result[1], change) < 0.05
        assert error(result[2], loss) < 0.01


def train_sharded(recipe, make_optimizer):
    return train(sharded(network(recipe)), make_optimizer, dist.get_rank(), dist.get_world_size())


@pytest.mark.parametrize(
    ("world_size", "scaling", "make_optimizer"),
    [
        (2, "current", fp8.AdamW),
        (3, "delayed", fp8.AdamW),
        pytest.param(3, "current", torch.optim.AdamW, marks=pytest.mark.slow),
    ],
)
def test_fsdp_matches_one_process(world_size, scaling, make_optimizer):
    results = ranks.run(train_sharded, world_size, Recipe(scaling=scaling), make_optimizer)
    assert_matches_one_process(results, scaling, make_optimizer)


@pytest.mark.cuda
def test_fsdp_trains_on_cards():
    results = ranks.run(train_sharded, 2, Recipe(), fp8.AdamW, cuda=True)
    first, _, loss = train(network(Recipe(grad_format=None)), fp8.AdamW)
    # Tensor cores sum FP8 products in fewer bits than float32 has.
    assert error(results[0][0] * 2, first) < 0.05
    assert error(results[0][2], loss) < 0.01


def output_in_bfloat16():
    model = sharded(network(Recipe()), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    output = model(torch.ones(3, 16))
    output.sum().backward()
    return output.detach()


@pytest.mark.slow
def test_fsdp_with_mixed_precision():
    expected = network(Recipe()).bfloat16()(torch.ones(3, 16, dtype=torch.bfloat16))
    assert all(torch.equal(output, expected) for output in ranks.run(output_in_bfloat16, 2))


def accumulated_gradient(shard):
    model = taken(network(Recipe(grad_format=None)))
    model[2].weight.requires_grad_(False)
    model[2].weight.recast_("e4m3")
    apply_activation_checkpointing(model, check_fn=lambda module: module is model[0])
    place = (dist.get_rank(), 2) if shard else ()
    model = sharded(model) if shard else model
    for step in range(2):
        loss_of(model, step, *place).backward()
    return torch.cat([whole(each.grad) for each in model.parameters() if each.requires_grad])


@pytest.mark.slow
def test_fsdp_with_recomputation_accumulation_and_a_frozen_weight():
    for gradient in ranks.run(accumulated_gradient, 2, True):
        assert error(2 * gradient, accumulated_gradient(False)) < 1e-5


def save_after_a_step(folder):
    model = sharded(network(Recipe()))
    loss_of(model, 0).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    dcp.save(model.state_dict(), checkpoint_id=folder)
    return values_of(model), loss_of(model, 1).detach()


def load_into_an_empty_model(folder):
    with torch.device("meta"):
        model = network(Recipe())
    model = sharded(model).to_empty(device="cpu")
    state = model.state_dict()
    dcp.load(state, checkpoint_id=folder)
    model.load_state_dict(state)
    return values_of(model), loss_of(model, 1).detach()


@pytest.mark.slow
def test_sharded_weights_load_at_another_world_size(tmp_path):
    saved = ranks.run(save_after_a_step, 2, tmp_path)[0]
    for loaded in ranks.run(load_into_an_empty_model, 3, tmp_path):
        assert all(map(torch.equal, loaded, saved))


def train_replicated(bucket_views):
    # Rank 0's weights must replace the others'.
    model = network(Recipe(), seed=dist.get_rank())
    if bucket_views:
        taken(model)
        model.load_state_dict(network(Recipe(), seed=dist.get_rank()).state_dict())
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=bucket_views)
    result = train(wrapped, torch.optim.AdamW, dist.get_rank(), 2)
    assert type(model[0].weight.grad) is torch.Tensor
    return result


@pytest.mark.parametrize("bucket_views", [False, True])
def test_ddp_matches_one_process(bucket_views):
    results = ranks.run(train_replicated, 2, bucket_views)
    assert_matches_one_process(results, "current", torch.optim.AdamW)


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x.requires_grad_(), use_reentrant=True)


def recomputed_gradient(grad_format):
    model = taken(Recomputed(*network(Recipe(grad_format=grad_format))))
    wrapped = nn.parallel.DistributedDataParallel(model)
    loss_of(wrapped, 0, dist.get_rank(), 2).backward()
    return model[0].weight.grad


def recomputed_gradients():
    return recomputed_gradient("e4m3"), recomputed_gradient(None)


def test_ddp_averages_recomputed_gradients_unrounded():
    for gradient, expected in ranks.run(recomputed_gradients, 2):
        assert type(gradient) is torch.Tensor
        assert torch.equal(gradient, expected)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes, self.never = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x, both):
        return self.always(self.sometimes(x) if both else x)


def step_with_unused_layers():
    model = fp8.convert(Branches(), Recipe(scaling="delayed"))
    wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    optimizer, start = torch.optim.AdamW(model.parameters(), 0.1), values_of(model)
    for _ in range(2):
        optimizer.zero_grad()
        wrapped(torch.ones(2, 4), both=dist.get_rank() == 0).sum().backward()
        optimizer.step()
    return (values_of(model) - start).view(3, -1)


def test_layers_may_be_unused_on_one_rank_or_all():
    first, second = ranks.run(step_with_unused_layers, 2)
    assert torch.equal(first, second)
    assert first.any(1).tolist() == [True, True, False]


def collectives():
    rank = dist.get_rank()
    summed, sent = (fp8.quantize(torch.full((3,), 1000.0**rank), "float16") for _ in range(2))
    dist.all_reduce(summed, async_op=True).wait()
    dist.broadcast(sent, 1)
    with pytest.raises(RuntimeError, match="cannot be applied to a ScaledTensor"):
        dist.irecv(sent, 1 - rank)
    return summed.tolist(), sent.tolist()


def test_collectives_write_to_a_scaled_tensor():
    assert ranks.run(collectives, 2) == [([1001] * 3, [1000] * 3)] * 2
