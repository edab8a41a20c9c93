"""Sessions against torch, over 20 steps of signed data in which clipping always acts."""

import functools

import numpy as np
import onnxruntime
import pytest
import torch
from torch import optim

from graph.train import support
from graph.train.support import CLIP, Lamb, batch, session
from pumice import graph

OPTIMIZERS = {
    "sgd": (graph.SGD(0.3, weight_decay=0.01), lambda p: optim.SGD(p, 0.3, weight_decay=0.01)),
    "momentum": (
        graph.SGD(0.1, momentum=0.9, dampening=0.3),
        lambda p: optim.SGD(p, 0.1, momentum=0.9, dampening=0.3),
    ),
    "adam": (graph.Adam(0.01, weight_decay=0.02), lambda p: optim.Adam(p, 0.01, weight_decay=0.02)),
    "adamw": (
        graph.Adam(0.01, weight_decay=0.2, decoupled_weight_decay=True),
        lambda p: optim.AdamW(p, 0.01, weight_decay=0.2),
    ),
    "adam-uncorrected": (
        graph.Adam(0.003, eps=1e-6, bias_correction=False),
        lambda p: Lamb(p, 0.003, corrects=False, trust=False),
    ),
    "lamb": (graph.LAMB(0.02, weight_decay=0.2), lambda p: Lamb(p, 0.02, 0.2)),
    "lamb-uncorrected": (
        graph.LAMB(0.02, weight_decay=0.2, bias_correction=False, max_weight_norm=2),
        lambda p: Lamb(p, 0.02, 0.2, corrects=False, cap=2),
    ),
    "lamb-coupled": (
        graph.LAMB(0.02, weight_decay=0.02, decoupled_weight_decay=False),
        lambda p: Lamb(p, 0.02, 0.02, coupled=True),
    ),
}
SERIALIZE = {
    "m0": graph.Serialization("input_channels", 2),
    "m1": graph.Serialization("reducing_dim", 4),
    "y": graph.Serialization("output_channels", 3),
}
LAYOUTS = {
    "plain": {},
    "summed": {"accumulation": 3, "reduction": "sum", "loss_scale": 128},
    "staged": {"stages": support.THREE_STAGES},
    "serialized": {"serialize": SERIALIZE},
    "all": {"accumulation": 3, "stages": ["h1"], "serialize": SERIALIZE, "loss_scale": 20},
}


@functools.cache
def reference(optimizer, accumulation, reduction):
    return support.train_reference(OPTIMIZERS[optimizer][1], accumulation, reduction)


def compare(optimizer, layout, device="cpu"):
    options = LAYOUTS[layout]
    ours = session(OPTIMIZERS[optimizer][0], max_grad_norm=CLIP, device=device, **options)
    results = [ours.step(batch(step)) for step in range(20)]
    weights, history = reference(
        optimizer, options.get("accumulation", 1), options.get("reduction", "mean")
    )
    support.assert_same_training(ours.model.weights, weights)
    seen = [[float(each) for each in (result.loss, *result.grad_norms)] for result in results]
    np.testing.assert_allclose(seen, history, rtol=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_follows_torch(optimizer, layout):
    compare(optimizer, layout)


def test_follows_torch_on_every_back_end(device):
    compare("lamb", "all", device)


def test_per_weight_settings_and_changes_between_steps():
    def make(p):
        groups = [{"params": [p[0], p[4]]}, {"params": [p[1], p[3]], "weight_decay": 0}]
        return optim.Adam([*groups, {"params": [p[2]], "lr": 0.03}], 0.01, weight_decay=0.02)

    def change(step, optimizer):
        for group in optimizer.param_groups:
            group["betas"] = (0.9 if step < 10 else 0.5, 0.999)
        for group in optimizer.param_groups[:2]:
            group["lr"] = 0.02 / (1 + step)

    per_weight = {"b*": {"weight_decay": 0}, "w1": {"lr": 0.03}}
    ours = session(graph.Adam(0.01, weight_decay=0.02, per_weight=per_weight), max_grad_norm=CLIP)
    for step in range(20):
        ours.set(lr=0.02 / (1 + step), loss_scale=2 ** (step % 3))
        if step == 10:
            ours.set(betas=(0.5, 0.999))
        ours.step(batch(step))
    expected, _ = support.train_reference(make, before_step=change)
    support.assert_same_training(ours.model.weights, expected)


def linear(**options):
    """The loss is x·u + z·v, so a batch is its own gradient."""
    nodes = [
        ("Mul", "x u", "xu"),
        ("Mul", "z v", "zv"),
        ("Add", "xu zv", "both"),
        ("ReduceSum", "both", "loss"),
    ]
    weights = {name: np.zeros(2, np.float32) for name in "uv"}
    proto = support.build(nodes, {"x": [1, 2], "z": [1, 2]}, {"loss": [1, 1]}, weights)
    return graph.TrainingSession(graph.load(proto), "loss", graph.SGD(1), **options)


def fall(trained):
    return [-value for name in "uv" for value in trained.model.weights[name].tolist()]


def test_unscales_before_clipping():
    trained = linear(max_grad_norm=1, loss_scale=1024)
    trained.step({"x": [[3.0, 4.0]], "z": [[0.0, 0.0]]})
    assert fall(trained) == pytest.approx([0.6, 0.8, 0, 0], rel=2e-7)


def test_clips_once_after_accumulating():
    trained = linear(max_grad_norm=1, accumulation=2, reduction="sum")
    trained.step({"x": [[10.0, 0.0], [-9.5, 0.0]], "z": np.zeros((2, 2))})
    assert fall(trained) == [0.5, 0, 0, 0]


def test_stages_share_one_norm():
    trained = linear(max_grad_norm=4.5, stages=["xu"])
    trained.step({"x": [[3.0, 0.0]], "z": [[0.0, 4.0]]})
    assert fall(trained) == pytest.approx([2.7, 0, 0, 3.6])


@pytest.mark.parametrize(
    "options", [{"loss_scale": 8}, {"max_grad_norm": [graph.ClipGroup("u", 9)]}]
)
def test_a_non_finite_gradient_skips_the_whole_step(options):
    trained = linear(**options)
    assert trained.step({"x": [[1.0, 2.0]], "z": [[np.inf, 0.0]]}).skipped
    assert fall(trained) == [0, 0, 0, 0]
    assert not trained.step({"x": [[1.0, 2.0]], "z": [[3.0, 4.0]]}).skipped
    assert fall(trained) == [1, 2, 3, 4]


@pytest.mark.parametrize("stages", [1, support.THREE_STAGES])
def test_anchors_on_tensors_and_gradients(stages):
    model = graph.load(support.network(), trainable=["w*", "b1"])
    names = ["h1", "w0", "x", "b0"]
    options = {"anchors": names, "gradients": names, "accumulation": 2, "loss_scale": 64}
    ours = graph.TrainingSession(
        model, "mse", graph.SGD(1), max_grad_norm=0.01, stages=stages, **options
    )
    result = ours.step(batch(0))
    for micro in range(2):
        x, labels = (torch.tensor(each).double().chunk(2)[micro] for each in batch(0).values())
        w = support.reference_weights()
        y, h1 = support.forward(w, x.requires_grad_())
        values = [h1, w["w0"], x, w["b0"]]
        gradients = torch.autograd.grad((y - labels).square().mean(), values)
        for name, value, gradient in zip(names, values, gradients, strict=True):
            assert (result.anchors[name][micro] - value).norm() <= 1e-6 * value.norm()
            assert (result.gradients[name][micro] - gradient).norm() < 1e-5 * gradient.norm()
    assert model.weights["b0"].tolist() == support.initial_weights()["b0"].tolist()


def test_evaluation_changes_nothing_and_drops_nothing():
    ours = session(model=support.network(noisy=True))
    ours.step(batch(0))
    before = support.snapshot(ours)
    assert before["mean"].abs().max() > 0
    result = ours.evaluate([batch(1), batch(2, size=5)], anchors=["y"])
    support.assert_identical(support.snapshot(ours), before)
    outputs = [ours.model(torch.tensor(each["x"])) for each in (batch(1), batch(2, size=5))]
    torch.testing.assert_close(result.anchors["y"], outputs)
    assert not result.loss.requires_grad


def test_dropout_follows_the_seed_and_leaves_torch_s_generator():
    def kept(**options):
        ours = session(model=support.network(noisy=True), anchors=["h2"], accumulation=2, **options)
        return [each != 0 for _ in range(2) for each in ours.step(batch(0)).anchors["h2"]]

    state = torch.get_rng_state()
    masks = kept()
    assert torch.equal(torch.get_rng_state(), state)
    assert len({str(each.tolist()) for each in masks + kept(seed=1)}) == 8
    torch.testing.assert_close(kept(), masks)
    assert all(each.all() for each in kept(training_mode=False))


def test_inference_and_the_exported_file_agree(tmp_path):
    ours = session()
    ours.step(batch(0))
    ours.export(tmp_path / "tuned.onnx")
    feed = {"x": batch(1)["x"]}
    (expected,) = onnxruntime.InferenceSession(str(tmp_path / "tuned.onnx")).run(None, feed)
    plain = graph.InferenceSession(tmp_path / "tuned.onnx").run(feed)
    split = graph.InferenceSession(ours.model, outputs=["y", "gate"], stages=3, serialize=SERIALIZE)
    for outputs in (plain, split.run(feed)):
        assert np.linalg.norm(outputs["y"].numpy() - expected) < 1e-5 * np.linalg.norm(expected)
    assert split.run(feed)["gate"].dtype == torch.bool


def test_steps_under_no_grad_and_inference_mode():
    expected, ours = session(), session()
    for step, mode in enumerate([torch.inference_mode, torch.no_grad]):
        expected.step(batch(step))
        with mode():
            ours.step({name: torch.tensor(each) for name, each in batch(step).items()})
    support.assert_identical(support.snapshot(ours), support.snapshot(expected))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_models_learn(dtype):
    model = graph.load(support.network()).to(dtype)
    ours = graph.TrainingSession(model, "mse", graph.Adam(0.02), loss_scale=64, serialize=SERIALIZE)
    losses = [float(ours.step(batch(0)).loss) for _ in range(25)]
    assert losses[-1] < losses[0] / 4
