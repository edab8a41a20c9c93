"""What the distributed tests share: awkward shards, and a small model under each engine."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

import ranks
from optim.support import draw, gradient

on_each_device = pytest.mark.parametrize(
    "cuda", [pytest.param(False, id="gloo"), pytest.param(True, id="nccl", marks=pytest.mark.cuda)]
)
# Four ranks cost most, so the grid is quick only where a test is cheap.
GRID = pytest.param((2, 2), marks=pytest.mark.slow)

# A shape, and the dimension that each mesh dimension cuts: None replicates. No cuts is no DTensor.
TENSORS = [
    ((17, 243), (0, None)),  # uneven, and each shard is under 4,096 elements
    ((19, 230), (1, 0)),
    ((24, 256), (0, 0)),  # the shards' blocks are the whole tensor's
    ((1, 4200), (0, 1)),  # empty shards
    ((5, 7, 131), (2, 1)),
    ((18, 240), (None, 0)),
    ((18, 241), (None, None)),
    ((18, 242), None),
    ((37,), (0, None)),
    ((1,), (0, 0)),
    ((), (None, None)),
]


def mesh_of(*shape):
    names = ("outer", "inner")[: len(shape)]
    return init_device_mesh(ranks.device().type, shape, mesh_dim_names=names)


def place(tensor, mesh, cuts):
    tensor = tensor.to(ranks.device())
    if mesh is None or cuts is None:
        return tensor
    placements = [Replicate() if dim is None else Shard(dim) for dim in cuts[: mesh.ndim]]
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def parameters_on(mesh, dtype=torch.float32):
    """`TENSORS`, or without a mesh the same in one piece."""
    return nn.ParameterList(
        place((0.1 * draw(shape, index)).to(dtype), mesh, cuts)
        for index, (shape, cuts) in enumerate(TENSORS)
    )


def like(values, parameter):
    values = values.to(parameter.device, parameter.dtype)
    if not isinstance(parameter, DTensor):
        return values
    mesh, placements = parameter.device_mesh, parameter.placements
    return distribute_tensor(values, mesh, placements, src_data_rank=None)


def set_gradients(parameters, step, scale=1):
    for index, parameter in enumerate(parameters):
        # Rows of different sizes give each block its own scale, so a wrong one shows.
        sizes = 4 ** draw((*parameter.shape[:1], *[1] * (parameter.ndim - 1)), index)
        parameter.grad = like(scale * sizes * gradient(parameter.shape, step, index), parameter)


def train(optimizer, parameters, steps, first=0):
    for step in range(first, first + steps):
        set_gradients(parameters, step)
        optimizer.step()
    optimizer.zero_grad()


def whole(tensor):
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
    return tensor.to("cpu", copy=True)


def wholes(tensors):
    return [whole(each) for each in tensors]


def local(tensor):
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()


class Collectives(TorchDispatchMode):
    """Lists the collective operators that run, whoever calls them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in function.namespace and "wait" not in function.__name__:
            self.calls.append(function.__name__)
        return function(*args, **(kwargs or {}))


def small_model():
    """Its sizes divide by neither two nor three, except the one that tensor parallelism cuts."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        layers = [nn.Linear(67, 96), nn.Tanh(), nn.Linear(96, 71), nn.LayerNorm(71)]
        return nn.Sequential(*layers, nn.Linear(71, 1)).to(ranks.device())


def under(engine, model):
    """The model under an engine, and which of how many parts of a batch this rank takes."""
    size, rank = dist.get_world_size(), dist.get_rank()
    if engine == "ddp":
        return nn.parallel.DistributedDataParallel(model), (rank, size)
    mesh = mesh_of(2, size // 2) if engine in ("hsdp", "fsdp+tp") else mesh_of(size)
    if engine.endswith("tp"):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(model, mesh[mesh.mesh_dim_names[-1]], plan)
        if engine == "tp":
            return model, (0, 1)
        mesh = mesh["outer"]
        rank, size = mesh.get_local_rank(), mesh.size()
    options = {}
    if engine == "offload":
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda")
    for module in (model[0], model):
        fully_shard(module, mesh=mesh, **options)
    return model, (rank, size)


def fit(model, optimizer, share, steps, first=0):
    """Learns a fixed function; returns the loss on data that it has not seen."""
    teacher = draw((67, 1), 7) / 8

    def loss_on(inputs):
        targets = (inputs @ teacher).tanh().to(ranks.device())
        return (model(inputs.to(ranks.device())) - targets).square().mean()

    for step in range(first, first + steps):
        loss_on(draw((48, 67), 100 + step).chunk(share[1])[share[0]]).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        loss = loss_on(draw((256, 67), 99)).item()
    with contextlib.suppress(AttributeError):
        model.reshard()
    return loss
