"""Modules that take and return sparse tensors, under wrappers that search those for tensors."""

import copy
import dataclasses

import torch
import torch.distributed as dist
from torch import nn

import deepspeed_ranks
import ranks
from distributed.sharding import mesh_of, whole
from optim.support import draw
from pumice import sparse
from pumice.compat._spconv import pytorch as spconv


class Scale(nn.Module):
    """A user's own layer, whose backward pass needs its parameter."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.linspace(1, 2, 8))

    def forward(self, x):
        replace = getattr(x, "with_features", None) or x.replace_feature
        return replace(x.features * self.gain)


class Network(nn.Module):
    def __init__(self, native, with_unused=False):
        super().__init__()
        torch.manual_seed(0)
        convolution = sparse.SubmanifoldConv3d if native else spconv.SubMConv3d
        self.layers = nn.ModuleList([convolution(3, 8, 3), Scale(), convolution(8, 8, 3)])
        self.unused = nn.Linear(2, 2) if with_unused else None

    def forward(self, x):
        x = self.layers[0](x)
        return x + self.layers[2](self.layers[1](x))


def scene(native, seed):
    cells = torch.randperm(216, generator=torch.Generator().manual_seed(seed))[:60]
    indices = torch.stack([cells * 0, cells // 36, cells // 6 % 6, cells % 6], 1).int()
    kind = sparse.SparseTensor if native else spconv.SparseConvTensor
    return kind(draw((60, 3), seed), indices, (6, 6, 6), 1)


def loss_of(model, native, step, rank):
    return model(scene(native, 2 * step + rank)).features.square().mean()


def train(model, native, own):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        (sum(loss_of(model, native, step, rank) for rank in own) / len(own)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [whole(each) for each in model.parameters()]


def trains_under_torchs_wrappers():
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    own = [dist.get_rank()]
    for native in True, False:
        expected = train(Network(native, True), native, [0, 1])
        for option in "find_unused_parameters", "static_graph":
            model = nn.parallel.DistributedDataParallel(Network(native, True), **{option: True})
            torch.testing.assert_close(train(model, native, own), expected)
        for dtype, tolerance in (None, 1e-5), (torch.bfloat16, 1e-2):
            model, policy = Network(native), MixedPrecisionPolicy(dtype)
            for module in *model.layers, model:
                fully_shard(module, mesh=mesh_of(2), mp_policy=policy)
            actual = train(model, native, own)
            torch.testing.assert_close(actual, expected[:-2], rtol=0, atol=tolerance)


def test_ddp_and_fsdp2_train_as_one_process_does():
    ranks.run(trains_under_torchs_wrappers, 2)


def trains_under_zero_3():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": 3,
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 0,
            "reduce_bucket_size": 10_000,
        },
    }
    for native in True, False:
        expected, model = train(Network(native), native, [0, 1]), Network(native)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        for step in range(3):
            engine.backward(loss_of(engine, native, step, dist.get_rank()))
            engine.step()
        actual = [deepspeed.utils.safe_get_full_fp32_param(each) for each in model.parameters()]
        torch.testing.assert_close(actual, expected)


@deepspeed_ranks.needs_deepspeed
def test_zero_3_trains_as_one_process_does():
    deepspeed_ranks.run(trains_under_zero_3, 2)


def test_a_copy_with_other_features_keeps_everything_else():
    class Tagged(spconv.SparseConvTensor):
        def __init__(self, tensor, tag):
            super().__init__(tensor.features, tensor.indices, tensor.spatial_shape, 1)
            self.tag = tag

    x = Tagged(scene(False, 0), "near")
    y = dataclasses.replace(x, _features=-x.features)
    assert (type(y), y.tag) == (Tagged, "near")
    assert torch.equal(copy.deepcopy(y).dense(), -x.dense())
