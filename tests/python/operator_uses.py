"""The ways in which torch may run a function of one tensor. Each returns a list of tensors."""

import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode


def gradients(function, x):
    x = x.detach().requires_grad_()
    output = function(x)
    return output, *torch.autograd.grad(output, x, output.detach().cos())


def second_order(function, x):
    x = x.detach().requires_grad_()
    (grad,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), x)


def forward_mode(function, x):
    with forward_ad.dual_level():
        return [forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent]


def recomputed_under_a_mode(function, x):
    x = x.detach().requires_grad_()
    output = checkpoint(function, x, use_reentrant=False)
    with FlopCounterMode(display=False):
        output.sum().backward()
    return [x.grad]


def vmapped(function, x):
    return [torch.func.vmap(torch.func.grad(lambda x: function(x).sum()))(torch.stack([x, -x]))]


def batched(function, x):
    return [torch.autograd.functional.jacobian(function, x, vectorize=True)]


def compiled(function, x):
    torch.compiler.reset()
    return gradients(torch.compile(function, fullgraph=True, backend="aot_eager"), x)


USES = {
    "eager": gradients,
    "in_place": lambda function, x: gradients(lambda x: function(x).mul_(2), x),
    "second_order": second_order,
    "forward_mode": forward_mode,
    "vmap": vmapped,
    "batched": batched,
    "checkpoint": recomputed_under_a_mode,
    "make_fx": lambda function, x: make_fx(lambda x: gradients(function, x))(x + 1)(x),
    "compiled": compiled,
}
