"""Builds small models from ONNX's text syntax, and runs them elsewhere."""

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper

from pumice._cli._bench._case import require_close
from pumice.graph._lower.emit import lower


def make(text, opset=18, imports="", **initializers):
    header = f'<ir_version: 10, opset_import: ["": {opset}{imports}]>'
    model = onnx.parser.parse_model(f"{header} graph {text}")
    for name, value in initializers.items():
        model.graph.initializer.append(
            numpy_helper.from_array(torch.as_tensor(value).numpy(), name)
        )
    return model


def dense():
    """Two layers with a reshape, a scalar and a mask between them."""
    return make(
        """(float[batch, 6] x) => (float[batch, 2] y) {
            product = MatMul(x, w1)
            hidden = Add(product, b1)
            shaped = Reshape(hidden, shape)
            scaled = Mul(shaped, scale)
            masked = Mul(scaled, mask)
            y = Gemm(masked, w2, b2)
        }""",
        w1=torch.randn(6, 4),
        b1=torch.randn(4),
        shape=[-1, 4],
        scale=0.5,
        mask=[1.0, 0.0, 1.0, 1.0],
        w2=torch.randn(4, 2),
        b2=torch.randn(2),
    )


def in_onnxruntime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = torch.get_num_threads()
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    feeds = {name: each.numpy() for name, each in inputs.items()}
    outputs = onnxruntime.InferenceSession(source, options).run(None, feeds)
    return [torch.from_numpy(np.array(each)) for each in outputs]


def require_same_as_onnxruntime(module, source, inputs, tolerance=1e-5):
    with torch.no_grad():
        actual = module.run(inputs).values()
    for ours, theirs in zip(actual, in_onnxruntime(source, inputs), strict=True):
        assert ours.dtype == theirs.dtype
        require_close(ours, theirs, tolerance)


def executed(model, outputs=None, **options):
    """The nodes that the lowered model runs."""
    module = lower(model, outputs or model._graph.outputs, training=True, **options)
    return [each.meta["onnx"] for each in module.graph.nodes if "onnx" in each.meta]
