import torch
import torch.distributed as dist
from torch import nn

from pumice.fp8 import ScaledTensor

BATCH = 48
WIDTH = 64


class Network(nn.Module):
    """`branch` is used only when asked for, and `idle` never."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        hidden = [nn.Linear(WIDTH, WIDTH) for _ in range(3)]
        self.body = nn.Sequential(hidden[0], nn.LayerNorm(WIDTH), nn.Tanh(), *hidden[1:])
        self.branch, self.idle = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3)

    def forward(self, x, branches=True):
        return self.body(x) + self.branch(x) if branches else self.body(x)


def share():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def loss_of(model, step, part=0, parts=1, **options):
    """The mean over one of `parts` equal parts of this step's batch."""
    x = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step))
    x = x.chunk(parts)[part].to(next(model.parameters()).device, next(model.parameters()).dtype)
    return (model(x, **options) - x.flip(1)).float().square().mean()


def train(model, optimizer, steps, **options):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step, *share(), **options).backward()
        optimizer.step()


def values_of(model):
    return torch.cat([each.detach().float().flatten().cpu() for each in model.parameters()])


def assert_tracks(values, expected, start, tolerance):
    """Relative to the distance travelled, so that weights that stand still fail."""
    assert (values - expected).norm() < tolerance * (expected - start).norm()


def assert_same_gradient(gradient, in_float32):
    """FP8's rounding turns a gradient by several percent, but hardly changes its length."""
    assert (gradient - in_float32).norm() < 0.15 * in_float32.norm()
    assert abs(gradient.norm() / in_float32.norm() - 1) < 0.04


def bytes_of(tensors):
    parts = [each.payload if isinstance(each, ScaledTensor) else each for each in tensors]
    return sum(each.untyped_storage().nbytes() for each in parts)
