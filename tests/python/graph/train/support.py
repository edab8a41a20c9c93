"""A small model in ONNX and in float64 torch, and its training there as the reference."""

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper

from pumice import graph

SHAPES = {"w0": (6, 8), "b0": (8,), "w1": (8, 8), "b1": (8,), "w2": (8, 8)}
GROUPS = [(["w0", "w2"], 0.05), (["w1", "b1"], 0.02)]
CLIP = [graph.ClipGroup(*group) for group in GROUPS]


def build(nodes, inputs, outputs, weights, opset=17):
    """Nodes are (type, inputs, output[, attributes]); inputs and outputs map names to shapes."""

    def declared(name, shape):
        integers = name in ("input_ids", "attention_mask")
        kind = TensorProto.INT64 if integers else TensorProto.FLOAT
        return helper.make_tensor_value_info(name, kind, shape)

    body = helper.make_graph(
        [helper.make_node(n[0], n[1].split(), [n[2]], **dict(*n[3:])) for n in nodes],
        "test",
        [declared(*each) for each in inputs.items()],
        [declared(*each) for each in outputs.items()],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()],
    )
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def signed(*shape, seed):
    return np.random.RandomState(seed).standard_normal(shape).astype(np.float32)


def initial_weights():
    return {name: signed(*shape, seed=i) / 2 for i, (name, shape) in enumerate(SHAPES.items())}


def network(batch="batch", noisy=False):
    """`h1` and the boolean `gate` skip the middle layer, and `w0` is used at both ends."""
    weights = initial_weights()
    middle = [("Tanh", "a1", "h2")]
    if noisy:
        middle = [
            ("BatchNormalization", "a1 gain shift mean variance", "normal"),
            ("Dropout", "normal", "h2"),
        ]
        ones, zeros = np.ones(8, np.float32), np.zeros(8, np.float32)
        weights |= {"gain": ones, "shift": zeros, "mean": zeros, "variance": ones}
    nodes = [
        ("MatMul", "x w0", "m0"),
        ("Add", "m0 b0", "a0"),
        ("Tanh", "a0", "h1"),
        ("Greater", "h1 a0", "gate"),
        ("MatMul", "h1 w1", "m1"),
        ("Add", "m1 b1", "a1"),
        *middle,
        ("MatMul", "h2 w2", "m2"),
        ("Where", "gate m2 h1", "mixed"),
        ("Add", "mixed h1", "h3"),
        ("Transpose", "w0", "w0t"),
        ("MatMul", "h3 w0t", "y"),
    ]
    return build(nodes, {"x": [batch, 6]}, {"y": [batch, 6]}, weights)


THREE_STAGES = {"h1": 0, "gate": 0, "h2": 1, "y": 2}


def forward(w, x):
    a0 = x @ w["w0"] + w["b0"]
    h1 = a0.tanh()
    h2 = (h1 @ w["w1"] + w["b1"]).tanh()
    return (torch.where(h1 > a0, h2 @ w["w2"], h1) + h1) @ w["w0"].T, h1


def batch(step, size=12):
    return {"x": signed(size, 6, seed=100 + step), "labels": signed(size, 6, seed=200 + step)}


def reference_weights():
    return {k: torch.tensor(v).double().requires_grad_() for k, v in initial_weights().items()}


class Lamb(torch.optim.Optimizer):
    """LAMB, and without `trust` Adam, with the switches that torch's lacks."""

    def __init__(self, params, lr, decay=0.0, corrects=True, coupled=False, trust=True, cap=np.inf):
        super().__init__(params, {"lr": lr})
        self.settings = decay, corrects, coupled, trust, cap

    @torch.no_grad()
    def step(self):
        decay, corrects, coupled, trust, cap = self.settings
        for w in self.param_groups[0]["params"]:
            g, s = w.grad + coupled * decay * w, self.state[w]
            s["t"] = t = s.get("t", 0) + 1
            s["m"] = m = 0.9 * s.get("m", 0) + 0.1 * g
            s["v"] = v = 0.999 * s.get("v", 0) + 0.001 * g * g
            if corrects:
                m, v = m / (1 - 0.9**t), v / (1 - 0.999**t)
            u = m / (v.sqrt() + 1e-6) + (not coupled) * decay * w
            w -= self.param_groups[0]["lr"] * u * (min(w.norm(), cap) / u.norm() if trust else 1)


def train_reference(make_optimizer, accumulation=1, reduction="mean", steps=20, before_step=None):
    """The trained weights, and each step's loss and norms. Every group is clipped in every step."""
    w = reference_weights()
    optimizer = make_optimizer(list(w.values()))
    history = []
    for step in range(steps):
        if before_step:
            before_step(step, optimizer)
        optimizer.zero_grad()
        x, y = (torch.tensor(each).double().chunk(accumulation) for each in batch(step).values())
        pairs = zip(x, y, strict=True)
        losses = torch.stack([(forward(w, a)[0] - b).square().mean() for a, b in pairs])
        getattr(losses, reduction)().backward()
        norms = []
        for names, limit in GROUPS:
            norms.append(float(torch.nn.utils.clip_grad_norm_([w[n] for n in names], limit)))
            assert norms[-1] > 2 * limit
        optimizer.step()
        history.append([float(losses.detach().mean()), *norms])
    return w, history


def assert_same_training(actual, expected, tolerance=1e-4):
    """Relative to how far each weight moved, so that a weight that stood still fails."""
    for name, start in initial_weights().items():
        ours, theirs = (
            torch.as_tensor(e[name]).detach().cpu().double() for e in (actual, expected)
        )
        moved = (theirs - torch.tensor(start)).norm()
        assert (ours - theirs).norm() < tolerance * moved, name


def snapshot(session):
    return {name: each.detach().cpu().clone() for name, each in session.model.weights.items()}


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert torch.equal(actual[name], expected[name]), name


def session(optimizer=None, model=None, **options):
    model = graph.load(model or network())
    return graph.TrainingSession(model, "mse", optimizer or graph.Adam(0.01), **options)
