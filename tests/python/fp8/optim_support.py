"""What the tests of pumice.fp8.AdamW share."""

import copy

import torch
from torch import nn

from optim.support import draw, gradient
from pumice import fp8

# It has low-bit moments, and ends in part of a tile.
SHAPE = (17, 243)
MOMENT_FORMATS = ["e4m3", "e5m2", "float16", "float32"]


def stored_as(values, format):
    return values if format is None else fp8.quantize(values, format)


def weight(format="float16", device="cpu", values=None):
    values = 0.1 * draw(SHAPE, 0) if values is None else values
    return nn.Parameter(stored_as(values.to(device, copy=True), format))


def taken(model):
    """With the weights and gradients that `fp8.AdamW` gives it."""
    fp8.AdamW(model.parameters())
    return model


def decoded(tensor):
    return tensor.detach().float().to("cpu", copy=True)


def parameters_of(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def train(optimizer, steps, first=0, format="e4m3", scale=1.0):
    for step in range(first, first + steps):
        for index, parameter in enumerate(parameters_of(optimizer)):
            values = (scale * gradient(parameter.shape, step, index)).to(parameter.device)
            parameter.grad = stored_as(values, format)
        step_by_hand(optimizer)
    return optimizer


def step_by_hand(optimizer):
    """For gradients that were assigned, and count as scaled."""
    if isinstance(optimizer, fp8.AdamW):
        optimizer.scale_loss(torch.ones((), device=parameters_of(optimizer)[0].device))
    optimizer.step()


def snapshot(optimizer):
    """The weights with their scales, and the state."""
    weights = [
        [part.clone() for part in (each.payload, each.scale, each.amax)]
        if isinstance(each, fp8.ScaledTensor)
        else decoded(each)
        for each in parameters_of(optimizer)
    ]
    return weights, copy.deepcopy(optimizer.state_dict()["state"])


def small_model(device="cpu", **recipe):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(67, 80), nn.Tanh(), nn.Linear(80, 5))
    return fp8.convert(model.to(device), fp8.Recipe(**recipe))


def loss_of(model, step):
    inputs = draw((16, 67), 100 + step).to(next(model.parameters()).device)
    return (model(inputs) - inputs[:, :5].tanh()).square().mean()


def fit(model, optimizer, steps, first=0):
    for step in range(first, first + steps):
        optimizer.zero_grad()
        optimizer.backward(loss_of(model, step))
        optimizer.step()
    return optimizer
