"""One process for each stage gives what one process gives."""

import json

import numpy as np
import pytest
import torch
import torch.distributed as dist

import ranks
from graph.train import support
from graph.train.support import batch, session
from pumice import graph

PRELOAD = ("onnx", "pumice.graph", "torch.distributed.pipelining")
SLOW = pytest.mark.slow
CARDS = [False, pytest.param(True, marks=pytest.mark.cuda)]


def trained(stages, accumulation, noisy=False, trainable=None, device=None):
    model = graph.load(support.network(noisy=noisy), trainable=trainable)
    ours = graph.TrainingSession(
        model,
        "mse",
        graph.LAMB(0.02, weight_decay=0.2),
        max_grad_norm=0.01 if trainable else support.CLIP,
        accumulation=accumulation,
        loss_scale=32,
        stages=stages,
        serialize={"m1": graph.Serialization("output_channels", 2)},
        anchors=["gate", "y"],
        gradients=[] if trainable else ["w0", "h1"],
        device=device or ranks.device(),
    )
    for step in range(20):
        last = ours.step(batch(step))
    validation = ours.evaluate(batch(20, size=5)).loss
    ours.gather_weights()
    seen = [last.loss, last.grad_norms, last.anchors, last.gradients, validation]
    return support.snapshot(ours), seen


@pytest.fixture
def _one_thread():
    """As in the ranks. torch's BatchNorm sums by thread, and the bias before it has a gradient of
    rounding errors alone, which LAMB makes into a full step."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("_one_thread")
@pytest.mark.parametrize("cuda", CARDS)
@pytest.mark.parametrize(
    ("count", "options"),
    [
        (2, {"stages": 2, "accumulation": 3}),
        (3, {"stages": support.THREE_STAGES, "accumulation": 2}),
        pytest.param(2, {"stages": ["h2"], "accumulation": 1, "noisy": True}, marks=SLOW),
        pytest.param(2, {"stages": ["h2"], "accumulation": 2, "trainable": ["w2"]}, marks=SLOW),
    ],
)
def test_processes_give_the_weights_of_one(count, options, cuda):
    results = ranks.run(trained, count, preload=PRELOAD, cuda=cuda, **options)
    weights, seen = trained(**options, device="cuda" if cuda else "cpu")
    for their_weights, their_seen in results:
        torch.testing.assert_close(their_weights, weights, rtol=1e-5, atol=1e-6)
        torch.testing.assert_close(their_seen, seen, rtol=1e-4, atol=1e-6, check_device=False)
    if options.keys() == {"stages", "accumulation"}:
        make = lambda each: support.Lamb(each, 0.02, 0.2)  # noqa: E731
        expected, _ = support.train_reference(make, options["accumulation"])
        support.assert_same_training(results[0][0], expected)


def two_norms():
    nodes = [("Mul", "x u", "xu"), ("Add", "xu v", "both"), ("MatMul", "both z", "loss")]
    weights = {name: np.zeros((1, 2), np.float32) for name in "uv"}
    proto = support.build(nodes, {"x": [1, 2], "z": [2, 1]}, {"loss": [1, 1]}, weights)
    ours = graph.TrainingSession(
        graph.load(proto), "loss", graph.SGD(1), max_grad_norm=4.5, stages=["xu"]
    )
    skipped = ours.step({"x": [[np.inf, 0.0]], "z": [[4.0], [0.0]]}).skipped
    ours.step({"x": [[0.75, 0.0]], "z": [[4.0], [0.0]]})
    ours.gather_weights()
    updated = [op["name"] for op in json.loads(ours.dump())["maingraph"] if "Update" in op["type"]]
    return skipped, [-ours.model.weights[name][0, 0].item() for name in "uv"], updated


def test_norms_3_and_4_are_clipped_together():
    expected = [(True, pytest.approx([2.7, 3.6]), [name]) for name in "uv"]
    assert ranks.run(two_norms, 2, preload=PRELOAD) == expected


def held(model):
    """By their memory, whatever the session says."""
    return {n for n, w in model.weights.items() if w.untyped_storage().nbytes() >= w.nbytes}


def wandering(folder):
    model = graph.load(support.network(), trainable=["w0", "w1", "b1"])
    ours = graph.TrainingSession(model, "mse", graph.SGD(0.1), stages=["h1"], accumulation=2)
    holdings = [held(model)]
    ours.step(batch(0))
    ours.save(folder / "saved")
    ours.load(folder / "saved")
    ours.evaluate(batch(1))
    holdings.append(held(model))
    if dist.is_initialized():
        for attempt in (model.to_proto, lambda: graph.InferenceSession(model)):
            with pytest.raises(graph.ModelError, match="gather_weights"):
                attempt()
    y = graph.InferenceSession(model, stages=["h2"]).run({"x": batch(1)["x"]})["y"]
    holdings.append(held(model))
    ours.step(batch(2))
    ours.export(folder / "tuned.onnx")
    return [*holdings, held(model)], y, graph.load(folder / "tuned.onnx").weights


def test_a_process_holds_only_the_weights_that_it_runs(tmp_path):
    first, second = ranks.run(wandering, 2, tmp_path, preload=PRELOAD)
    early, middle, late = {"w0", "b0"}, {"w1", "b1"}, {"w0", "w2"}
    assert first[0] == [early, early, early | middle, early]
    assert second[0] == [middle | late, middle | late, late, middle | late]
    expected = wandering(tmp_path)[1:]
    torch.testing.assert_close([first[1:], second[1:]], [expected, expected])


def continued(folder, start, end):
    ours = session(stages=["h1"], accumulation=2, max_grad_norm=support.CLIP)
    ours.load(folder / start)
    for step in range(ours.steps, ours.steps + 3):
        ours.step(batch(step))
    ours.save(folder / end)
    ours.export(folder / f"{end}.onnx")


def test_files_pass_between_one_process_and_two(tmp_path):
    session().save(tmp_path / "0")
    continued(tmp_path, "0", "3")
    ranks.run(continued, 2, tmp_path, "3", "6", preload=PRELOAD)
    continued(tmp_path, "6", "9")
    expected = session(accumulation=2, max_grad_norm=support.CLIP)
    for step in range(9):
        expected.step(batch(step))
        if step in (5, 8):
            exported = graph.load(tmp_path / f"{step + 1}.onnx").weights
            support.assert_same_training(exported, expected.model.weights)


def failing(folder):
    with pytest.raises(ValueError, match="3 stages run in 1 process or in 3, not in 2"):
        session(stages=3)
    model = graph.load(support.network())
    ours = graph.TrainingSession(model, "cross_entropy", graph.SGD(1), stages=2, accumulation=2)
    x = batch(0, size=2)["x"]
    with pytest.raises(ValueError, match=r"from 0 to 5.*got 6"):
        ours.step({"x": x, "labels": [0, 6]})
    with pytest.raises(ValueError, match="lacks 'labels'"):
        ours.step({"x": x} if dist.get_rank() else {"x": x, "labels": [0, 1]})
    with pytest.raises(ValueError, match="the same batch"):
        ours.step({"x": x, "labels": [0, dist.get_rank()]})
    with pytest.raises(ValueError, match="not a writable folder"):
        ours.save(folder / "missing" / "saved")
    ours.step({"x": x, "labels": [0, 1]})
    ours.gather_weights()
    weights = support.snapshot(ours)
    inference = graph.InferenceSession(model, stages=2).run_many([{"x": x}, {"x": -x}])
    return weights, [each["y"] for each in inference]


def test_a_failure_in_one_process_is_raised_in_all_and_changes_nothing(tmp_path):
    expected = graph.TrainingSession(graph.load(support.network()), "cross_entropy", graph.SGD(1))
    x = torch.tensor(batch(0, size=2)["x"])
    expected.step({"x": x, "labels": [0, 1]})
    for weights, outputs in ranks.run(failing, 2, tmp_path, preload=PRELOAD):
        support.assert_same_training(weights, expected.model.weights)
        torch.testing.assert_close(outputs, [expected.model(x), expected.model(-x)])
