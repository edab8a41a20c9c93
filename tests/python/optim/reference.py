"""The nine rules in float64, as torch's documentation and the papers state them.

Each takes a weight, its gradient, the state and the step's number, and returns the new weight.
"""

import math

import torch


def _average(state, name, beta, sample):
    state[name] = beta * state.get(name, 0) + (1 - beta) * sample
    return state[name]


def _momentum(state, g, momentum, dampening, nesterov):
    if momentum == 0:
        return g
    state["b"] = momentum * state["b"] + (1 - dampening) * g if "b" in state else g
    return g + momentum * state["b"] if nesterov else state["b"]


def sgd(w, g, state, t, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False):
    return w - lr * _momentum(state, g + weight_decay * w, momentum, dampening, nesterov)


def adam(
    w,
    g,
    state,
    t,
    lr,
    betas=(0.9, 0.999),
    eps=1e-8,
    weight_decay=0,
    amsgrad=False,
    decoupled_weight_decay=False,
):
    if decoupled_weight_decay:
        w = w - lr * weight_decay * w
    else:
        g = g + weight_decay * w
    m = _average(state, "m", betas[0], g)
    v = _average(state, "v", betas[1], g * g)
    if amsgrad:
        v = state["largest"] = torch.maximum(state.get("largest", v), v)
    return w - lr * (m / (1 - betas[0] ** t)) / ((v / (1 - betas[1] ** t)).sqrt() + eps)


def adamw(*arguments, weight_decay=1e-2, **settings):
    return adam(*arguments, weight_decay=weight_decay, decoupled_weight_decay=True, **settings)


def rmsprop(w, g, state, t, lr, alpha=0.99, eps=1e-8, weight_decay=0, momentum=0, centered=False):
    g = g + weight_decay * w
    v = _average(state, "v", alpha, g * g)
    if centered:
        v = v - _average(state, "mean", alpha, g) ** 2
    return w - lr * _momentum(state, g / (v.sqrt() + eps), momentum, 0, False)


def adagrad(w, g, state, t, lr, lr_decay=0, weight_decay=0, initial_accumulator_value=0, eps=1e-10):
    g = g + weight_decay * w
    state["sum"] = state.get("sum", initial_accumulator_value) + g * g
    return w - lr / (1 + (t - 1) * lr_decay) * g / (state["sum"].sqrt() + eps)


def lion(w, g, state, t, lr, betas=(0.9, 0.99), weight_decay=0):
    blend = betas[0] * state.get("m", 0) + (1 - betas[0]) * g
    _average(state, "m", betas[1], g)
    return w - lr * (blend.sign() + weight_decay * w)


def lamb(w, g, state, t, lr, betas=(0.9, 0.999), eps=1e-6, weight_decay=1e-2, bias_correction=True):
    m = _average(state, "m", betas[0], g)
    v = _average(state, "v", betas[1], g * g)
    if bias_correction:
        m, v = m / (1 - betas[0] ** t), v / (1 - betas[1] ** t)
    update = m / (v.sqrt() + eps) + weight_decay * w
    return w - lr * (w.norm() / update.norm() if w.any() and update.any() else 1) * update


def lars(
    w,
    g,
    state,
    t,
    lr,
    momentum=0.9,
    dampening=0,
    weight_decay=0,
    nesterov=False,
    trust_coefficient=1e-3,
):
    if w.any() and g.any():
        lr = lr * trust_coefficient * w.norm() / (g.norm() + weight_decay * w.norm())
    return w - _momentum(state, lr * (g + weight_decay * w), momentum, dampening, nesterov)


def ademamix(
    w,
    g,
    state,
    t,
    lr,
    betas=(0.9, 0.999, 0.9999),
    alpha=5,
    t_alpha=None,
    t_beta3=None,
    eps=1e-8,
    weight_decay=1e-2,
):
    beta1, beta2, beta3 = betas
    if t_alpha:
        alpha = min(t * alpha / t_alpha, alpha)
    if t_beta3 and t < t_beta3:
        done = t / t_beta3
        beta3 = math.exp(1 / ((1 - done) / math.log(beta1) + done / math.log(beta3)))
    fast = _average(state, "fast", beta1, g) / (1 - beta1**t)
    slow = _average(state, "slow", beta3, g)
    v = _average(state, "v", beta2, g * g) / (1 - beta2**t)
    return w - lr * ((fast + alpha * slow) / (v.sqrt() + eps) + weight_decay * w)


RULES = {
    rule.__name__: rule for rule in (sgd, adam, adamw, rmsprop, adagrad, lion, lamb, lars, ademamix)
}
# Each class, with settings that give it every moment that it can have.
CASES = {
    "AdamW": {"weight_decay": 0.1},
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "SGD": {"momentum": 0.9, "dampening": 0.2},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.01},
    "Lion": {"weight_decay": 0.1},
    "LAMB": {},
    "LARS": {"weight_decay": 0.1},
    "AdEMAMix": {"betas": (0.9, 0.99, 0.999)},
}


def run(name, weight, gradients, maximize=False, **settings):
    """The weight after one step for each gradient."""
    weight, state = weight.detach().cpu().double(), {}
    for t, gradient in enumerate(gradients, 1):
        gradient = gradient.cpu().double() * (-1 if maximize else 1)
        weight = RULES[name.lower()](weight, gradient, state, t, **settings)
    return weight
