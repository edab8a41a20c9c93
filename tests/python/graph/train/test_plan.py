"""The dump is what runs, and serialization and stages really divide the work."""

import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from graph.train import support
from graph.train.support import batch, session
from pumice import graph
from pumice.graph._train import plan


def dumped(trained, example=None):
    return json.loads(trained.dump(example))["maingraph"]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function.overloadpacket.__name__, args))
        return function(*args, **(kwargs or {}))

    def products(self):
        """Each one's M, K and N."""
        pairs = [args[-2:] for name, args in self.calls if name in ("mm", "addmm")]
        return [(*left.shape, right.shape[1]) for left, right in pairs]


def elaborate():
    return session(
        max_grad_norm=support.CLIP,
        stages=support.THREE_STAGES,
        serialize={"m1": graph.Serialization("reducing_dim", 2)},
        anchors=["h2"],
        gradients=["w0"],
    )


def test_the_dump_lists_the_executed_operations_in_order(monkeypatch):
    trained, executed, execute = elaborate(), [], plan._execute

    def recording(call, values):
        executed.extend((op.type, op.name, list(op.inputs), list(op.outputs)) for op in call)
        execute(call, values)

    listed = [
        (op["type"], op["name"], *([each["name"] for each in op[k]] for k in ("inputs", "outputs")))
        for op in dumped(trained)
    ]
    monkeypatch.setattr(plan, "_execute", recording)
    trained.step(batch(0))
    assert executed == listed
    kinds = [each[0] for each in listed]
    assert [kinds.count(k) for k in ("Backward", "ReduceSumSquare", "AdamUpdate")] == [3, 4, 5]


def test_no_arithmetic_happens_outside_the_plan(monkeypatch):
    trained, recorder, execute = elaborate(), Recorder(), plan._execute

    def unrecorded(call, values):
        count = len(recorder.calls)
        execute(call, values)
        del recorder.calls[count:]

    monkeypatch.setattr(plan, "_execute", unrecorded)
    feeds = {name: torch.tensor(each) for name, each in batch(0).items()}
    with recorder:
        trained.step(feeds)
    # What is left makes the loss scale, and gathers the caller's results.
    assert {name for name, _ in recorder.calls} <= {"detach", "full", "add", "stack", "mean"}


def test_what_leaves_the_plan_leaves_the_dump_and_the_step():
    trained = session(graph.SGD(0.1))
    kept = [op for op in trained._update.ops if op.name != "w1"]
    trained._update = plan.Program(kept, [])
    before = support.snapshot(trained)
    trained.step(batch(0))
    moved = [n for n, each in support.snapshot(trained).items() if not each.equal(before[n])]
    assert moved == [op["name"] for op in dumped(trained) if op["type"] == "SGDUpdate"]
    assert moved == ["w0", "b0", "b1", "w2"]


def test_the_dump_has_shapes_and_current_settings():
    trained = session(model=support.network(noisy=True), max_grad_norm=1)
    before = support.snapshot(trained)
    trained.set(lr=0.25)
    assert dumped(trained)[0]["inputs"][0]["shape"] == "[batch 6]"
    ops = dumped(trained, batch(0, size=4))
    assert ops[0]["inputs"][0] == {"name": "x", "shape": "[4 6]", "type": "FLOAT", "index": "0"}
    assert ops[-1]["attributes"]["lr"] == "0.25"
    assert all(each["shape"] != "?" for op in ops for each in op["inputs"])
    support.assert_identical(support.snapshot(trained), before)


@pytest.mark.parametrize(
    ("mode", "piece"),
    [
        ("input_channels", [3, 20, 28]),
        ("reducing_dim", [5, 12, 28]),
        ("output_channels", [7, 12, 20]),
    ],
)
def test_serialization_splits_forward_and_backward(mode, piece):
    weights = {"a": support.signed(12, 20, seed=0), "b": support.signed(20, 28, seed=1)}
    proto = support.build([("MatMul", "a b", "y")], {}, {"y": [12, 28]}, weights)
    serialize = {"y": graph.Serialization(mode, 4)}
    trained = session(model=proto, serialize=serialize, gradients=["a", "b"])
    labels = torch.randn(12, 28)
    with Recorder() as recorder:
        result = trained.step({"labels": labels})
    # Four pieces forward, and two products for each backward, all a quarter of the whole.
    assert [sorted(each) for each in recorder.products()] == [piece] * 12
    a, b = (torch.tensor(each).requires_grad_() for each in weights.values())
    (a @ b - labels).square().mean().backward()
    torch.testing.assert_close(result.gradients, {"a": [a.grad], "b": [b.grad]})


def test_keep_precision_sums_in_float32():
    weights = {"w": torch.tensor([[2048.0], [1], [1], [1], [1]]).numpy()}
    proto = support.build([("MatMul", "x w", "y")], {"x": [1, 5]}, {"y": [1, 1]}, weights)
    for keep, expected in ((True, 2052), (False, 2048)):
        serialize = {"y": graph.Serialization("reducing_dim", 5, keep_precision=keep)}
        y = graph.InferenceSession(graph.load(proto).half(), serialize=serialize).run(
            {"x": torch.ones(1, 5)}
        )["y"]
        assert (y.dtype, y.item()) == (torch.float16, expected)


def test_a_count_of_stages_balances_the_weights():
    nodes = [("MatMul", f"h{i} w{i}", f"h{i + 1}") for i in range(6)]
    weights = {f"w{i}": support.signed(4, 4, seed=i) for i in range(6)}
    proto = support.build(nodes, {"h0": [1, 4]}, {"h6": [1, 4]}, weights)
    ops = dumped(graph.InferenceSession(graph.load(proto), stages=3))
    assert [op["attributes"]["stage"] for op in ops if op["type"] == "MatMul"] == list("001122")
