"""The operators of ai.graphcore, as PopART writes them."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

from compat.popart_adapter import support
from graph.train.support import signed
from pumice.compat import _popart as popart

CPU = popart.DeviceManager().createCpuDevice()


def as_popart_writes_it(op_type, attributes):
    """The support model, with one such node for its loss."""
    proto, loss = support.model()
    model = onnx.load_from_string(proto)
    del model.graph.node[4:]
    source = "y:0"
    if op_type == "IdentityLoss":
        halves = {"lambda": 0.5, "reduction": "None"}
        model.graph.node.append(helper.make_node("L1", [source], ["each"], **halves))
        source = "each"
    model.graph.node.append(helper.make_node(op_type, [source], [loss], **attributes))
    for index, node in enumerate(model.graph.node):
        node.domain = "ai.graphcore" if index >= 4 else ""
        node.attribute.append(helper.make_attribute("__debug_info_id", index))
    model.opset_import.add(domain="ai.graphcore", version=1)
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("L1", {"lambda": 0.5, "reduction": "Mean"}),
        ("L1", {"lambda": 0.5 / 8, "reduction": "Sum"}),
        ("IdentityLoss", {"reduction": "Mean"}),
    ],
)
def test_a_file_with_a_loss_trains_and_loads_again(op_type, attributes, tmp_path):
    proto, expected = as_popart_writes_it(op_type, attributes), support.session(popart.Adam())
    for step in range(2):
        made = support.session(popart.Adam(), proto=popart.Builder(proto).getModelProto())
        for each in (made, expected):
            support.run(each, signed(2, 6, seed=step))
        proto = tmp_path / f"{step}.onnx"
        made.modelToHost(proto)
    support.assert_same_training(support.trained_weights(made), support.trained_weights(expected))


@pytest.mark.parametrize("logarithms", [False, True])
@pytest.mark.parametrize("reduction", list(popart.ReductionType))
def test_nllloss(reduction, logarithms):
    scores, labels = signed(4, 3, seed=0), np.array([2, 7, 0, 1], np.int32)
    builder = popart.Builder()
    weight = builder.addInitializedInputTensor(scores)
    target = builder.addInputTensor(popart.TensorInfo(labels))
    x = (builder.aiOnnx.logsoftmax if logarithms else builder.aiOnnx.softmax)([weight])
    loss = builder.aiGraphcore.nllloss([x, target], reduction, 7, logarithms)
    total = builder.aiGraphcore.l1loss([loss], 1, popart.ReductionType.Sum)
    gradient = popart.reservedGradientPrefix() + weight
    flow = popart.DataFlow(1, [loss, gradient])
    made = popart.TrainingSession(builder.getModelProto(), flow, total, popart.SGD(), CPU)
    made.prepareDevice()
    made.weightsFromHost()
    anchors = made.initAnchorArrays()
    made.run(popart.PyStepIO({target: labels}, anchors))

    leaf = torch.tensor(scores, dtype=torch.float64, requires_grad=True)
    kind = reduction.name.lower().replace("noreduction", "none")
    expected = torch.nn.functional.cross_entropy(
        leaf, torch.tensor(labels).long(), ignore_index=7, reduction=kind
    )
    expected.sum().backward()
    np.testing.assert_allclose(anchors[loss], expected.detach(), rtol=1e-5)
    np.testing.assert_allclose(anchors[gradient], leaf.grad, rtol=1e-5)
