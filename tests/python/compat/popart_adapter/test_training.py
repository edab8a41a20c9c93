"""20 steps of signed data in which clipping always acts, against PopART's formulas."""

import functools

import numpy as np
import onnx
import onnxruntime
import pytest

import ranks
from compat.popart_adapter import support
from compat.popart_adapter.support import run, session, trained_weights
from graph.train.support import signed
from pumice.compat import _popart as popart

CLIP = [popart.ClipNormSettings(["a", "b"], 0.1)]


def adam(mode, decay_mode, scaled=False):
    values = {
        "defaultLearningRate": (0.01, False),
        "defaultWeightDecay": (0.05, True),
        "lossScaling": (20, True),
    }
    optimizer = popart.Adam(
        values, mode, decay_mode, clip_norm_settings=CLIP, scaled_optimizer_state=scaled
    )
    coupled = decay_mode is popart.WeightDecayMode.L2Regularization
    return optimizer, functools.partial(
        support.adam, mode=mode.name, coupled=coupled, gain=20 if scaled else 1
    )


def sgd(momentum, nesterov=False, **more):
    values = {
        # Clipped steps are short, and must stay far above float32's rounding of the weights.
        "defaultLearningRate": (0.8, True),
        "defaultMomentum": (momentum, True),
        "defaultDampening": (0.4, True),
        "defaultWeightDecay": (0.01, True),
        "defaultVelocityScaling": (4, True),
        "lossScaling": (8, True),
        "nesterov": (nesterov, True),
    }
    rule = functools.partial(
        support.sgd, gain=4 if momentum else 8, decay=0.01, momentum=momentum or None, dampening=0.4
    )
    return popart.SGD(values, CLIP, **more), functools.partial(rule, lr=0.8, nesterov=nesterov)


SEPARATE = {
    "accumulatorAndMomentum": popart.SGDAccumulatorAndMomentum.Separate,
    "accl1Type": popart.DataType.FLOAT16,
}
OPTIMIZERS = {
    "sgd": sgd(0),
    "momentum": sgd(0.8),
    "nesterov": sgd(0.8, True, **SEPARATE),
    "nesterov without momentum": sgd(0, True),
    "scaled state": adam(popart.AdamMode.Adam, popart.WeightDecayMode.L2Regularization, True),
} | {
    f"{mode.name}-{decay.name}": adam(mode, decay)
    for mode in popart.AdamMode
    for decay in popart.WeightDecayMode
}
ACCUMULATING = {"enableGradientAccumulation": True, "accumulationFactor": 3}
PIPELINED = {"enablePipelining": True, "virtualGraphMode": popart.VirtualGraphMode.Manual}
MEAN = {"accumulationAndReplicationReductionType": popart.ReductionType.Mean}


def train(name, proto, **options):
    made = session(OPTIMIZERS[name][0], popart.DataFlow(10, {}), proto, **options)
    data = signed(20, options.get("accumulationFactor", 1), 2, 6, seed=7)
    run(made, data[:10])
    run(made, data[10:])
    divisor = 3 if MEAN.keys() <= options.keys() else 1
    rule = OPTIMIZERS[name][1]
    if name in ("sgd", "nesterov without momentum"):
        # It clips the sum, and then averages.
        rule = functools.partial(rule, gain=8 * divisor)
    expected = support.train_reference(lambda _: rule, data, divisor)
    support.assert_same_training(trained_weights(made), expected)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    ("serialize", "options"),
    [
        (("none", 0), {}),
        (("output_channels", 4), ACCUMULATING),
        (("reducing_dim", 3), ACCUMULATING | PIPELINED | MEAN),
    ],
)
def test_follows_the_formulas(name, serialize, options):
    train(name, support.model(serialize, stages=True)[0], **options)


@pytest.mark.slow
def test_a_pipeline_runs_across_processes():
    proto, _ = support.model(("input_channels", 2), stages=True)
    preload = ("onnx", "pumice.graph", "torch.distributed.pipelining")
    ranks.run(train, 2, "Lamb-Decay", proto, preload=preload, **ACCUMULATING, **PIPELINED)


@pytest.mark.parametrize("how", popart.SGDAccumulatorAndMomentum)
def test_specific_values_and_updates_keep_the_state(how):
    """A combined accumulator takes a new momentum and decay one step late."""

    def optimizer(lr, momentum, decay):
        values = {"defaultLearningRate": (lr, False), "defaultMomentum": (momentum, False)}
        made = popart.SGD(values | {"defaultWeightDecay": (decay, False)}, CLIP, how)
        made.insertSpecific("shift", {"learningRate": (0.03, True)})
        return made

    def rule(name):
        def update(w, g, state, step):
            lr = 0.03 if name == "shift" else 2 if step <= 2 else 1
            decay, momentum = (0.1, 0) if step <= 2 + (how.name == "Combined") else (0.02, 0.5)
            return support.sgd(w, g, state, step, 1, lr, decay, momentum)

        return update

    made, data = session(optimizer(2, 0, 0.1), popart.DataFlow(2, {})), signed(4, 2, 6, seed=7)
    run(made, data[:2])
    made.updateOptimizerFromHost(optimizer(1, 0.5, 0.02))
    run(made, data[2:])
    support.assert_same_training(trained_weights(made), support.train_reference(rule, data))


def adaptive(mode, decay_mode=popart.WeightDecayMode.Decay, momentum=0):
    values = {"defaultAlpha": 0.8, "defaultWeightDecay": 0.05, "defaultEps": 1e-3, "lossScaling": 8}
    values["defaultMomentum"] = momentum
    changeable = {name: (value, False) for name, value in values.items()}
    return popart.Adaptive(changeable, popart.AdaptiveMode[mode], decay_mode)


@pytest.mark.parametrize("decay_mode", popart.WeightDecayMode)
@pytest.mark.parametrize(
    ("mode", "later"), [("AdaGrad", 0), ("RMSProp", 0.5), ("CenteredRMSProp", 0.5)]
)
def test_adaptive_follows_the_formulas_and_its_momentum_may_start_later(mode, later, decay_mode):
    def update(w, g, state, step):
        coupled = decay_mode.name == "L2Regularization"
        return support.adaptive(w, g, state, step, mode, coupled, later if step > 5 else 0)

    made = session(adaptive(mode, decay_mode), popart.DataFlow(5, {}))
    run(made, (data := signed(10, 2, 6, seed=7))[:5])
    made.updateOptimizerFromHost(adaptive(mode, decay_mode, later))
    run(made, data[5:])
    expected = support.train_reference(lambda _: update, data, limit=None)
    support.assert_same_training(trained_weights(made), expected)


def test_centered_state_is_popart_s_and_resumes_bit_for_bit(tmp_path):
    optimizer, data = adaptive("CenteredRMSProp", momentum=0.5), signed(3, 2, 6, seed=7)
    saving, plain = session(optimizer), session(optimizer)
    for each in saving, plain:
        run(each, data[0])
    saving.modelToHost(path := str(tmp_path / "saved.onnx"))
    model = onnx.load(path)
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    gradient = support.gradients(support.WEIGHTS, data[0])["a"]
    np.testing.assert_allclose(stored["Accl1___a"], 0.2 * gradient**2, atol=1e-6)
    np.testing.assert_allclose(stored["Accl2___a"], 0.2 * gradient, atol=1e-6)
    for each in [each for each in model.graph.initializer if "Variance___" in each.name]:
        model.graph.initializer.remove(each)

    resumed = session(optimizer, proto=path)
    from_popart = session(optimizer, proto=model.SerializeToString())
    for each in saving, plain, resumed, from_popart:
        run(each, data[1])
        run(each, data[2])
    expected = trained_weights(plain)
    np.testing.assert_equal([trained_weights(saving), trained_weights(resumed)], [expected] * 2)
    support.assert_same_training(trained_weights(from_popart), expected)


@pytest.mark.parametrize("name", ["momentum", "scaled state"])
def test_a_gradient_that_is_not_finite_skips_the_step(name):
    made = session(OPTIMIZERS[name][0])
    run(made, np.full((2, 6), np.nan, np.float32))
    np.testing.assert_equal(trained_weights(made), support.WEIGHTS)


@pytest.mark.parametrize(
    ("name", "prefixes"),
    [("momentum", ["Accl___"]), ("Lamb-Decay", ["Accl1___", "Accl2___", "Step___"])],
)
def test_a_saved_model_resumes_bit_for_bit(name, prefixes, tmp_path):
    data, path = signed(2, 3, 2, 6, seed=7), str(tmp_path / "saved.onnx")
    first = session(OPTIMIZERS[name][0], popart.DataFlow(3, {}))
    run(first, data[0])
    first.modelToHost(path)
    onnx.checker.check_model(path)
    assert {each + "a" for each in prefixes} <= {e.name for e in onnx.load(path).graph.initializer}
    second = session(OPTIMIZERS[name][0], popart.DataFlow(3, ["y:0"]), path)
    run(first, data[1])
    y = run(second, data[1])["y:0"][0]
    np.testing.assert_equal(trained_weights(second), trained_weights(first))
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": data[1, 0]})
    np.testing.assert_allclose(y, expected, rtol=1e-4)
    second.modelToHost(tmp_path / "again.onnx")
    with pytest.raises(popart.popart_exception, match="model that was loaded"):
        second.modelToHost(path)


def test_a_constant_does_not_train_beside_a_single_number():
    builder, start = popart.Builder(), np.ones(1, np.float32)
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", [3]), "x")
    scaled = builder.aiOnnx.mul([x, builder.addInitializedInputTensor(start)])
    target = builder.aiOnnx.constant(np.array([2, 4, 6], np.float32))
    loss = builder.aiGraphcore.l1loss([builder.aiOnnx.sub([scaled, target])], 1.0)
    flow, device = popart.DataFlow(2, [loss]), popart.DeviceManager().createCpuDevice()
    made = popart.TrainingSession(builder.getModelProto(), flow, loss, popart.SGD(), device)
    made.prepareDevice()
    made.weightsFromHost()
    np.testing.assert_allclose(run(made, np.ones((2, 3), np.float32))[loss], [3, 2.9], rtol=1e-6)


def test_the_host_has_its_own_weights():
    made, x = session(popart.Adam()), signed(2, 6, seed=7)
    run(made, x)
    np.testing.assert_equal(support.read(made), support.WEIGHTS)
    made.weightsFromHost()
    run(made, x)
    fresh = session(popart.Adam())
    run(fresh, x)
    np.testing.assert_equal(trained_weights(made), trained_weights(fresh))
    made.writeWeights(popart.PyWeightsIO({"shift": np.array(7, np.float32)}))
    made.weightsFromHost()
    assert trained_weights(made)["shift"] == 7
