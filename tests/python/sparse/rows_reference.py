"""The specification of pooling, in float64 on dense grids, and what its tests share."""

import itertools
import math

import torch

from sparse import conv_reference

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def random_tensor(*arguments):
    x = conv_reference.random_tensor(*arguments)
    x.features.requires_grad_()
    return x


def windows(indices, shape, batch_size, kernel, stride, padding, dilation):
    """The sorted cells whose window holds a row, and [cells, taps] of those rows or -1."""
    padded = [n + 2 * p for n, p in zip(shape, padding, strict=True)]
    grid = torch.full((batch_size, *padded), -1)
    grid[tuple((indices.long() + torch.tensor([0, *padding])).T)] = torch.arange(len(indices))
    for axis, (k, s, d) in enumerate(zip(kernel, stride, dilation, strict=True), 1):
        grid = grid.unfold(axis, d * (k - 1) + 1, s)[..., ::d]
    grid = grid.flatten(1 + len(shape))
    occupied = (grid >= 0).any(-1)
    return occupied.nonzero(), grid[occupied]


def lists_of(group_of_row, groups):
    """[groups, longest] of each group's rows or -1."""
    lists = [(group_of_row == group).nonzero()[:, 0].tolist() for group in range(groups)]
    return torch.tensor(list(itertools.zip_longest(*lists, fillvalue=-1))).T


def reduced(features, table, how):
    """The first of equal maxima gets the gradient, and an empty list gives zero."""
    present = (table >= 0)[..., None]
    rows = features[table]
    if how == "max":
        return rows.where(present, -math.inf).max(1).values.where(present.any(1), 0)
    total = rows.where(present, 0).sum(1)
    return total if how == "sum" else total / present.sum(1).clamp(min=1)


def assert_rounded(actual, exact):
    """Within one rounding of each element, and a float32 sum's error of the largest."""
    assert exact.abs().max() > 0
    torch.testing.assert_close(
        actual.double(),
        exact,
        rtol=torch.finfo(actual.dtype).eps / 2,
        atol=1e-6 * exact.abs().max().item(),
    )


def assert_reduces(output, features, table, how):
    """Checks the output and the gradient that it sends back."""
    wide = features.detach().double().requires_grad_()
    exact = reduced(wide, table, how)
    assert output.dtype == features.dtype
    assert_rounded(output.detach(), exact.detach())
    grad = torch.randn_like(output)
    assert_rounded(
        torch.autograd.grad(output, features, grad)[0],
        torch.autograd.grad(exact, wide, grad.double())[0],
    )


def with_threads(count, function):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        return function()
    finally:
        torch.set_num_threads(previous)
