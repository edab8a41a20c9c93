import errno
from pathlib import Path

import onnx
import pytest
import torch

from graph.train import support
from graph.train.support import batch, session
from pumice import graph

# Written by `save(FIXTURE, {"epoch": 2})` after steps 0 to 9 of the session in its test.
FIXTURE = Path(__file__).with_name("format_version_1.pt")


def wide():
    """Its weights are large enough for 8-bit state."""
    weights = {"a": support.signed(6, 700, seed=0), "b": support.signed(700, 6, seed=1) / 30}
    nodes = [("MatMul", "x a", "h"), ("MatMul", "h b", "y")]
    return support.build(nodes, {"x": ["n", 6]}, {"y": ["n", 6]}, weights)


@pytest.mark.parametrize(
    ("optimizer", "model"),
    [
        (graph.SGD(0.1, momentum=0.9), support.network()),
        (graph.LAMB(0.02, per_weight={"b*": {"lr": 0.001}}), support.network(noisy=True)),
        (graph.Adam(0.01, state_bits=8), wide()),
    ],
)
def test_resumes_bit_for_bit(optimizer, model, device, tmp_path):
    first = session(optimizer, model, max_grad_norm=0.1, seed=5, device=device)
    for step in range(3):
        first.step(batch(step))
    first.set(lr=0.005, loss_scale=24)
    first.save(tmp_path / "saved", {"epoch": 1, "order": torch.arange(2)})
    second = session(optimizer, model, max_grad_norm=0.1, device=device)
    second.step(batch(9))
    assert second.load(tmp_path / "saved")["order"].tolist() == [0, 1]
    for step in range(3, 6):
        first.step(batch(step))
        second.step(batch(step))
    assert (second.steps, second.loss_scale, second.optimizer) == (6, 24, first.optimizer)
    support.assert_identical(support.snapshot(second), support.snapshot(first))


def test_a_file_of_version_1_resumes():
    resumed = session(graph.Adam(0.5), max_grad_norm=support.CLIP)
    assert resumed.load(FIXTURE) == {"epoch": 2}
    for step in range(10, 20):
        resumed.step(batch(step))
    expected, _ = support.train_reference(lambda weights: torch.optim.Adam(weights, 0.01))
    support.assert_same_training(resumed.model.weights, expected)


@pytest.mark.parametrize("version", [1, 2])
def test_stored_files_with_8_bit_state_resume(version):
    """Each was saved once, after steps 0 to 2 of the unbroken session, and never will be again."""
    resumed, unbroken = (session(graph.Adam(0.01, state_bits=8), wide()) for _ in range(2))
    resumed.load(Path(__file__).with_name(f"format_{version}_codes.pt"))
    for step in range(3):
        unbroken.step(batch(step))
    changes = []
    for each in (resumed, unbroken):
        start = each.model.weights["a"].detach().clone()
        for step in range(3, 6):
            each.step(batch(step))
        changes.append(each.model.weights["a"].detach() - start)
    assert (changes[0] - changes[1]).norm() < 0.05 * changes[1].norm()


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


def rewritten(path, **changes):
    torch.save(torch.load(path, weights_only=True) | changes, path)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    moment = torch.load(path, weights_only=True)["states"]["w1"]["exp_avg"]
    data[data.index(moment.numpy().tobytes())] ^= 1
    path.write_bytes(data)


def saved_by(optimizer=None, trainable=("w*", "b1"), b0=None):
    def write(path):
        model = graph.load(support.network(), trainable=trainable)
        if b0 is not None:
            model.weights["b0"].fill_(b0)
        graph.TrainingSession(model, "mse", optimizer or graph.Adam()).save(path)

    return write


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-200]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (flip_a_bit, "damaged"),
        (lambda path: rewritten(path, states={}), "damaged"),
        (lambda path: rewritten(path, states=Trap()), "damaged"),
        (lambda path: torch.save([1], path), "no file of a training session"),
        (lambda path: rewritten(path, version=3), "format version 3.*upgrade"),
        (saved_by(graph.LAMB()), "state of LAMB, not of Adam"),
        (saved_by(graph.Adam(state_bits=8)), "other state_bits"),
        (saved_by(trainable="w*"), "only one of the two trains 'b1'"),
        (saved_by(b0=1), "another model"),
    ],
)
def test_a_refused_file_changes_nothing(spoil, message, tmp_path):
    models = [graph.load(support.network(), trainable=["w*", "b1"]) for _ in range(2)]
    ours, expected = (graph.TrainingSession(each, "mse", graph.Adam(0.01)) for each in models)
    for step in range(3):
        if step == 1:
            ours.save(tmp_path / "saved")
            spoil(tmp_path / "saved")
        if step == 2:
            with pytest.raises(ValueError, match=message):
                ours.load(tmp_path / "saved")
        ours.step(batch(step))
        expected.step(batch(step))
    support.assert_identical(support.snapshot(ours), support.snapshot(expected))


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(contents, file):
        file.write(b"half")
        try:
            raise OSError(errno.ENOSPC, "no space")
        finally:
            raise RuntimeError("as torch reports it")

    trained, path = session(), tmp_path / "saved"
    trained.save(path)
    old = path.read_bytes()
    with pytest.raises(ValueError, match="not Trap"):
        trained.save(path, {"object": Trap()})
    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        trained.save(path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [old]


@pytest.mark.parametrize("write", ["save", "export"])
def test_weights_that_diverged_replace_no_file(write, tmp_path):
    trained, path = session(), tmp_path / "saved"
    getattr(trained, write)(path)
    old = path.read_bytes()
    trained.step(batch(0) | {"x": batch(0)["x"] * torch.nan})
    with pytest.raises(ValueError, match="NaN or infinity, so nothing was saved"):
        getattr(trained, write)(path)
    assert path.read_bytes() == old


def test_never_writes_over_the_model_and_resumes_on_its_export(tmp_path):
    onnx.save(support.network(), tmp_path / "model.onnx")
    trained = graph.TrainingSession(tmp_path / "model.onnx", "mse", graph.Adam())
    trained.step(batch(0))
    for write in (trained.save, trained.export):
        with pytest.raises(ValueError, match="model that was loaded"):
            write(tmp_path / "model.onnx")
    trained.save(tmp_path / "saved")
    trained.export(tmp_path / "tuned.onnx")
    resumed = graph.TrainingSession(tmp_path / "tuned.onnx", "mse", graph.Adam())
    resumed.load(tmp_path / "saved")
    assert resumed.steps == 1
