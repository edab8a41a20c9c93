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


def adam(mode, decay_mode):
    values = {
        "defaultLearningRate": (0.01, False),
        "defaultWeightDecay": (0.05, True),
        "lossScaling": (20, True),
    }
    optimizer = popart.Adam(values, mode, decay_mode, clip_norm_settings=CLIP)
    coupled = decay_mode is popart.WeightDecayMode.L2Regularization
    return optimizer, functools.partial(support.adam, mode=mode.name, coupled=coupled)


def sgd(momentum, nesterov=False, **more):
    values = {
        "defaultMomentum": (momentum, True),
        "defaultDampening": (0.4, True),
        "defaultWeightDecay": (0.01, True),
        "defaultVelocityScaling": (4, True),
        "lossScaling": (8, True),
        "nesterov": (nesterov, True),
    }
    rule = functools.partial(support.sgd, decay=0.01, momentum=momentum, dampening=0.4)
    return popart.SGD(values, CLIP, **more), functools.partial(rule, nesterov=nesterov)


SEPARATE = {
    "accumulatorAndMomentum": popart.SGDAccumulatorAndMomentum.Separate,
    "accl1Type": popart.DataType.FLOAT16,
}
OPTIMIZERS = {
    "sgd": sgd(0),
    "momentum": sgd(0.8),
    "nesterov": sgd(0.8, True, **SEPARATE),
    "nesterov without momentum": sgd(0, True),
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
    expected = support.train_reference(lambda _: OPTIMIZERS[name][1], data, divisor)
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


def test_specific_values_and_updates_keep_the_state():
    def optimizer(lr, momentum):
        values = {"defaultLearningRate": (lr, False), "defaultMomentum": (momentum, False)}
        made = popart.SGD(values, CLIP)
        made.insertSpecific("shift", {"learningRate": (0.03, True)})
        return made

    def rule(name):
        def update(w, g, state, step):
            lr, momentum = (2, 0) if step <= 2 else (1, 0.5)
            return support.sgd(w, g, state, step, 0.03 if name == "shift" else lr, 0, momentum)

        return update

    made, data = session(optimizer(2, 0), popart.DataFlow(2, {})), signed(4, 2, 6, seed=7)
    run(made, data[:2])
    made.updateOptimizerFromHost(optimizer(1, 0.5))
    run(made, data[2:])
    support.assert_same_training(trained_weights(made), support.train_reference(rule, data))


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
