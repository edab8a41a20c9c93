"""A PopART model and session, and PopART's update rules in float64."""

import numpy as np
import torch

from graph.train.support import signed
from pumice.compat import _popart as popart

WEIGHTS = {"a": signed(6, 8, seed=0), "b": signed(8, 4, seed=1) * 3, "shift": np.float32(1.5)}
ALL = popart.AnchorReturnType("All")


def model(serialize=("none", 0), stages=False):
    builder = popart.Builder()
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", [2, 6]), "x")
    a, b, shift = (builder.addInitializedInputTensor(np.array(v), k) for k, v in WEIGHTS.items())
    with builder.virtualGraph(0):
        product = builder.aiOnnx.matmul([x, a], "product")
        hidden = builder.aiOnnx.tanh([product], "hidden")
    with builder.virtualGraph(int(stages)):
        y = builder.aiOnnx.add([builder.aiOnnx.matmul([hidden, b]), shift], "y")
        loss = builder.aiGraphcore.l1loss([y], 0.5)
    builder.setSerializeMatMul({product}, *serialize)
    builder.addOutputTensor(y)
    return builder.getModelProto(), loss


def options(**values):
    result = popart.SessionOptions()
    for name, value in values.items():
        setattr(result, name, value)
    return result


def session(optimizer=None, flow=None, proto=None, ready=True, **values):
    default, loss = model()
    made = popart.TrainingSession(
        proto or default,
        flow or popart.DataFlow(1, {}),
        loss,
        optimizer or popart.SGD(),
        popart.DeviceManager().createIpuModelDevice({"numIPUs": 2}),
        userOptions=options(**values),
    )
    if ready:
        made.prepareDevice()
        made.weightsFromHost()
    return made


def run(made, x):
    anchors = made.initAnchorArrays()
    made.run(popart.PyStepIO({"x": x}, anchors))
    return anchors


def read(made):
    arrays = {name: np.empty_like(value) for name, value in WEIGHTS.items()}
    made.readWeights(popart.PyWeightsIO(arrays))
    return arrays


def trained_weights(made):
    made.weightsToHost()
    return read(made)


def gradients(weights, x):
    """Of the sum of the micro-batches' losses."""
    w = {name: torch.tensor(np.float64(v), requires_grad=True) for name, v in weights.items()}
    y = (torch.tensor(x).double() @ w["a"]).tanh() @ w["b"] + w["shift"]
    (0.5 * y.abs().mean((-2, -1))).sum().backward()
    return {name: each.grad.numpy() for name, each in w.items()}


# Each rule yields the tensor that PopART clips, is sent the clip factor, and yields the new weight.


def sgd(w, g, state, step, gain, lr=0.1, decay=0.0, momentum=None, dampening=0.0, nesterov=False):
    """`gain` is the velocity scaling, or without a momentum the loss scaling."""
    if momentum is None:
        factor = yield gain * g
        yield w - lr * (1 if nesterov else 1 - dampening) * (factor * g + decay * w)
    state["v"] = momentum * state.get("v", 0) + (1 - dampening) * (g + decay * w)
    update = g + decay * w + momentum * state["v"] if nesterov else state["v"]
    factor = yield gain * update
    yield w - lr * factor * update


def adam(w, g, state, step, mode, coupled, gain=1, lr=0.01, decay=0.05, cap=10):
    g = g + coupled * decay * w
    g = g * (yield gain * g)
    m = state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    v = state["v"] = 0.999 * state.get("v", 0) + 0.001 * g * g
    state["peak"] = np.maximum(0.999 * state.get("peak", 0), abs(g))
    if not mode.endswith("NoBias"):
        m, v = m / (1 - 0.9**step), v / (1 - 0.999**step)
    u = m / ((state["peak"] if mode == "AdaMax" else np.sqrt(v)) + 1e-6) + (not coupled) * decay * w
    trust = min(np.linalg.norm(w), cap) / np.linalg.norm(u) if mode.startswith("Lamb") else 1
    yield w - lr * trust * u


def adaptive(w, g, state, step, mode, coupled, momentum, lr=0.01, decay=0.05, alpha=0.8):
    yield None
    g = g + coupled * decay * w
    keep, take = (1, 1) if mode == "AdaGrad" else (alpha, 1 - alpha)
    square = state["square"] = keep * state.get("square", 0) + take * g * g
    mean = state["mean"] = keep * state.get("mean", 0) + take * g
    spread = np.sqrt(square - mean**2 * (mode == "CenteredRMSProp"))
    state["v"] = momentum * state.get("v", 0) + g / (spread + 1e-3)
    yield w - lr * (state["v"] + (not coupled) * decay * w)


def train_reference(rule, data, divisor=1, limit=0.1):
    """`rule(name)` updates that weight. "a" and "b" form a clip group, which always clips."""
    weights = {name: np.float64(value) for name, value in WEIGHTS.items()}
    states = {name: {} for name in weights}
    for step, x in enumerate(data, 1):
        g = {name: each / divisor for name, each in gradients(weights, x).items()}
        updates = {n: rule(n)(weights[n], g[n], states[n], step) for n in weights}
        clipped, factor = {name: next(each) for name, each in updates.items()}, 1
        if limit:
            factor = limit / np.hypot(np.linalg.norm(clipped["a"]), np.linalg.norm(clipped["b"]))
            assert factor < 1
        weights = {n: each.send(1 if n == "shift" else factor) for n, each in updates.items()}
    return weights


def assert_same_training(actual, expected):
    for name, start in WEIGHTS.items():
        error, moved = (np.linalg.norm(each - expected[name]) for each in (actual[name], start))
        assert error < 1e-4 * moved, name
