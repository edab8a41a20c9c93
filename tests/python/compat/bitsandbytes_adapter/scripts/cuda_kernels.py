"""What bitsandbytes 0.51's CUDA kernels compute, in float64, to stand in for its CPU kernels.

Three things are not as on CUDA. The 8-bit kernels take "lamb" and "lars", as the CPU's do. A
skipped element's 8-bit moment is kept, and not left undefined. Lion is not clipped by a norm that
is the root of a signed sum.
"""

import math

import bitsandbytes.functional as F
import torch

RULES = {"lamb": "adam", "lars": "momentum"}


def advance(rule, moments, g, betas, alpha, eps, step):
    """Returns the direction and the new moments."""
    first, second, third = betas
    if rule in ("adam", "ademamix"):
        means = [moments[0].lerp(g, 1 - first), *(m.lerp(g, 1 - third) for m in moments[1:-1])]
        square = moments[-1].lerp(g * g, 1 - second)
        mean = means[0] / (1 - first**step) + alpha * sum(means[1:])
        return mean / (square.sqrt() / math.sqrt(1 - second**step) + eps), [*means, square]
    (old,) = moments
    if rule == "momentum":
        new = g if step == 1 else first * old + g
        return new, [new]
    if rule == "lion":
        return old.lerp(g, 1 - first).sign(), [old.lerp(g, 1 - second)]
    new = old + g * g if rule == "adagrad" else old.lerp(g * g, 1 - first)
    return g / (new.sqrt() + eps), [new]


def rows(rule, tensor):
    return list(tensor) if rule == "ademamix" else [tensor]


def move(rule, p, direction, lr, weight_decay, held):
    shrink = lr * weight_decay if rule in ("adam", "ademamix", "lion") else 0
    p.copy_(torch.where(held, p, p.double() * (1 - shrink) - lr * direction))


def with_decay(rule, g, p, weight_decay):
    return g if rule in ("adam", "ademamix", "lion") else g + weight_decay * p.double()


# fmt: off
def update_32bit(
    name, g, p, state1, beta1, eps, step, lr, state2, beta2, beta3, alpha, weight_decay,
    gnorm_scale, unorm_vec, max_unorm, skip_zeros,
):
    # fmt: on
    rule, g, settings = RULES.get(name, name), g.double(), ((beta1, beta2, beta3), alpha, eps, step)
    stored = rows(rule, state1) + ([] if state2 is None else [state2])
    old, taken = [each.double() for each in stored], with_decay(rule, g, p, weight_decay)
    direction, new = advance(rule, old, taken, *settings)
    if max_unorm > 0 and rule in ("adam", "momentum", "rmsprop"):
        # A kernel of its own finds this norm, and knows of neither decay nor skipping.
        norm = advance(rule, old, g, *settings)[0].norm()
        unorm_vec.fill_(norm.square())
        direction = direction * min(1, max_unorm * p.double().norm() / norm)
    held = (taken == 0) & (skip_zeros and rule != "ademamix")
    move(rule, p, direction, lr, weight_decay, held)
    for tensor, values in zip(stored, new, strict=True):
        tensor.copy_(torch.where(held, tensor, values))


# fmt: off
def update_8bit(
    name, g, p, state1, state2, beta1, beta2, beta3, alpha, eps, step, lr, qmap1, qmap2, absmax1,
    absmax2, weight_decay, gnorm_scale, skip_zeros,
):
    # fmt: on
    rule, g = RULES.get(name, name), g.double()
    stored = [(*each, qmap1) for each in zip(rows(rule, state1), rows(rule, absmax1), strict=True)]
    stored += [] if state2 is None else [(state2, absmax2, qmap2)]
    old = [
        table.double()[codes.long()] * scales.repeat_interleave(256)[: g.numel()].view_as(g)
        for codes, scales, table in stored
    ]
    taken = with_decay(rule, g, p, weight_decay)
    direction, new = advance(rule, old, taken, (beta1, beta2, beta3), alpha, eps, step)
    if rule in ("rmsprop", "adagrad"):
        direction = g / (new[0].sqrt() + eps)
    held = (g == 0) & skip_zeros if state2 is None else ~g.isfinite()
    move(rule, p, direction, lr, weight_decay, held)
    for (codes, scales, table), before, after in zip(stored, old, new, strict=True):
        values = torch.where(held, before if state2 is None else 0, after).flatten()
        blocks = torch.nn.functional.pad(values, (0, -len(values) % 256)).view(-1, 256)
        scales.copy_(blocks.abs().amax(1))
        ratios = (blocks / scales[:, None]).flatten()[: len(values)].float()
        codes.copy_(torch.bucketize(ratios, (table[1:] + table[:-1]) / 2).view_as(codes))


def install():
    F.optimizer_update_32bit, F.optimizer_update_8bit_blockwise = update_32bit, update_8bit
