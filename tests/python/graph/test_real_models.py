"""Pretrained models, exported with dynamic sizes, fine-tuned and saved."""

import onnx
import pytest

from graph.onnx_support import executed, require_same_as_onnxruntime
from pumice import graph
from pumice._cli._bench import _onnx_models
from pumice._cli._bench import graph as family
from pumice._cli._bench._case import Settings
from pumice._cli._bench._measure import measure
from pumice.optim import AdamW

pytestmark = pytest.mark.slow


def make_task(name):
    import transformers

    if name == "resnet18":
        return _onnx_models.resnet18(2, 64, pretrained=True)
    if name == "distilgpt2":
        model = transformers.GPT2LMHeadModel.from_pretrained(f"distilbert/{name}", use_cache=False)
    else:
        kind = transformers.DistilBertForSequenceClassification
        model = kind.from_pretrained(f"distilbert/{name}")
    return _onnx_models.text_task(model, 2, 12)


@pytest.mark.parametrize("name", ["resnet18", "distilbert-base-uncased", "distilgpt2"])
def test_an_export_matches_onnxruntime_before_and_after_fine_tuning(name, tmp_path):
    task, source, tuned = make_task(name), tmp_path / "in.onnx", tmp_path / "tuned.onnx"
    _onnx_models.export(task, source)
    model = graph.load(source)
    # All weights train, a tied one once. Folding BatchNorm removes a few.
    ours, theirs = (sum(p.numel() for p in each.parameters()) for each in (model, task.model))
    assert 0.999 * theirs <= ours <= theirs
    assert not [str(each) for each in model.report() if each.guessed]
    if name != "resnet18":
        fused = [node.op_type for node in executed(model) if node.fused]
        assert fused.count("Attention") == 6

    resized = {
        key: each[[1, 0, 1]] if name == "resnet18" else each[[1, 0, 1], :10]
        for key, each in task.inputs.items()
    }
    require_same_as_onnxruntime(model, source, resized, 1e-4)

    optimizer, losses = AdamW(model.parameters(), lr=3e-5 if name == "distilgpt2" else 1e-5), []
    for _ in range(4):
        optimizer.zero_grad()
        loss = task.loss(model.train()(**task.inputs))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < 0.9 * losses[0]

    model.eval().save(tuned)
    onnx.checker.check_model(tuned)
    require_same_as_onnxruntime(model, tuned, resized, 1e-4)
    for each in tmp_path.iterdir():
        each.unlink()


def test_both_sides_pass_the_benchmarks_check():
    settings = Settings(small=True, repeats=2)
    (case,) = family.cases(settings)
    assert [each.error for each in measure(case, settings)] == [None, None]
    assert case.flops() > 0
