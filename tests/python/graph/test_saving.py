import os

import onnx
import pytest
import torch
from torch import nn

from graph.onnx_support import dense, make, require_same_as_onnxruntime
from pumice import graph
from pumice.graph import _save

INPUTS = {"x": torch.linspace(-1, 1, 80).view(2, 40)}


@pytest.fixture
def source(tmp_path):
    text = "(float[N, 40] x) => (float[N, 30] y) { p = MatMul(x, w) y = Add(p, b) }"
    proto = make(text, w=torch.randn(40, 30), b=torch.randn(30))
    onnx.save(proto, tmp_path / "in.onnx", save_as_external_data=True, location="in.data")
    return tmp_path / "in.onnx"


def contents(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


def test_an_untrained_model_is_saved_as_it_was():
    proto = dense()
    onnx.helper.set_model_props(proto, {"labels": "cat, dog"})
    assert graph.load(proto).to_proto() == proto


@pytest.mark.parametrize("how", ["inside", "asked", "too large"])
def test_the_saved_file_is_valid_and_has_the_new_weights(source, tmp_path, how, monkeypatch):
    if how == "too large":
        monkeypatch.setattr(_save, "_LARGEST_FILE", 4000)
    model, before, path = graph.load(source), contents(tmp_path), tmp_path / "out.onnx"
    for _ in range(2):
        nn.init.normal_(model.w)
        model.save(path, external_data=how == "asked")
        onnx.checker.check_model(path, full_check=True)
        require_same_as_onnxruntime(model, path, INPUTS)
        assert torch.equal(graph.load(path).w, model.w)
    assert before.items() <= contents(tmp_path).items()
    assert len(contents(tmp_path)) == len(before) + (1 if how == "inside" else 2)


def test_extra_initializers(source):
    model = graph.load(source)
    again = graph.load(model._draft({"step": torch.tensor(3)}).fill())
    assert graph.load(again._draft({"step": torch.tensor(4)}).fill()).weights["step"] == 4
    with pytest.raises(graph.ModelError, match="'p' is an input or a node's output"):
        model._draft({"p": torch.ones(1)}).fill()
    with pytest.raises(graph.ModelError, match=r"'b' has shape \[1\]"):
        model._draft({"b": torch.ones(1)}).fill()


@pytest.mark.parametrize("name", ["in.onnx", "in.data"])
@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_the_input_is_never_overwritten(source, tmp_path, name, link, monkeypatch):
    model = graph.load(source)
    monkeypatch.chdir(tmp_path)
    if link:
        link(name, "other")
    before = contents(tmp_path)
    with pytest.raises(graph.ModelError, match="part of the model that was loaded"):
        model.save("other" if link else name)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("name", "message"), [(".", "regular file"), ("no/out.onnx", "folder")])
def test_impossible_destinations(source, tmp_path, name, message):
    with pytest.raises(graph.ModelError, match=message):
        graph.load(source)._check_destination(tmp_path / name)


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failed_save_leaves_the_old_files(source, tmp_path, failing, monkeypatch):
    model, path = graph.load(source), tmp_path / "out.onnx"
    model.save(path, external_data=True)
    before, calls = contents(tmp_path), iter(range(2))

    def fsync(descriptor):
        if next(calls) == failing:
            raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    nn.init.normal_(model.w)
    with pytest.raises(OSError, match="No space"):
        model.save(path, external_data=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("write", [lambda t: t.fill_(3), lambda t: t.data.numpy().fill(3)])
@pytest.mark.parametrize("name", ["scale", "mask"])
def test_a_write_to_a_folded_constant_reaches_the_model_its_session_and_its_file(name, write):
    model, inputs = graph.load(dense()), {"x": torch.randn(3, 6)}
    training = graph.TrainingSession(model, "mse", graph.SGD(0.0))
    inference, batch = graph.InferenceSession(model), inputs | {"labels": torch.zeros(3, 2)}
    constant, before = model.weights[name], model(**inputs)
    training.evaluate(batch)
    write(constant)
    torch.testing.assert_close(inference.run(inputs)["y"], after := model(**inputs))
    assert not torch.allclose(after, before)
    require_same_as_onnxruntime(model, model.to_proto(), inputs)
    for result in (training.evaluate(batch), training.step(batch)):
        torch.testing.assert_close(result.loss, after.square().mean())
