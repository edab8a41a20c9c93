"""Integers at their limits, NaN and empty tensors, which ONNX's node tests mostly leave out."""

import math

import pytest
import torch
from torch import tensor, zeros

from graph.onnx_support import make
from pumice import graph
from pumice.graph._tensors import ONNX_TYPES, type_name

BIG, NAN = 2**62 + 1, math.nan
LOOP = """, rows = Loop(a, , b) <body = body
    (int64 i, bool go, float[2] s) => (bool on, float[2] t, row) {
    on = Identity(go) t = Neg(s) row = Cast<to = 7>(s) }>"""
SCAN = """Scan(a) <num_scan_inputs = 1, scan_output_axes = [1],
    body = body (float[3] s) => (float[3] t) { t = Neg(s) }>"""


def int32(values):
    return tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize(
    ("node", "inputs", "expected"),
    [
        ("y = Pow(a, b)", [tensor(2), int32([3, 40])], tensor([8, 2**40])),
        ("y = Pow(a, b)", [tensor([3]), int32(39)], tensor([3**39])),
        ("y = Pow(a, b)", [tensor([1, -1, 2]), tensor(-1)], tensor([1, -1, 0])),
        ("y = Pow(a, b)", [tensor([3]), tensor(20.0)], tensor([3**20])),
        ("y = Pow(a, b)", [tensor(2.0), tensor([20.0]).half()], tensor([2.0**20])),
        ("y = Pow(a, b)", [tensor([-1.0]), tensor([2**24 + 1])], tensor([-1.0])),
        ("y = Sign(a)", [tensor([NAN, -2, 0])], tensor([NAN, -1, 0])),
        ("y = Sign(a)", [tensor([-BIG, 0])], tensor([-1, 0])),
        ("y = ThresholdedRelu(a)", [tensor([NAN, 1, 2])], tensor([0.0, 0, 2])),
        ("y = ReduceMean(a)", [tensor([2**53 + 1] * 2)], tensor([2**53 + 1])),
        ("y = Pad(a, b, c)", [tensor([1]), tensor([1, 0]), tensor(BIG)], tensor([BIG, 1])),
        ("y = Hardmax(a)", [zeros(2, 0)], zeros(2, 0)),
        ("y = SpaceToDepth<blocksize = 2>(a)", [zeros(0, 3, 2, 4)], zeros(0, 12, 1, 2)),
        (
            "y = RNN<hidden_size = 2>(a, b, c)",
            [zeros(0, 5, 3), zeros(1, 2, 3), zeros(1, 2, 2)],
            zeros(0, 1, 5, 2),
        ),
        ("last" + LOOP + " y = Identity(rows)", [tensor(0), zeros(2)], zeros(0, 2).long()),
        ("y = " + SCAN, [zeros(0, 3)], zeros(3, 0)),
    ],
)
def test_gives_the_exact_result(node, inputs, expected, is_stored):
    """A stored operand reaches some kernels as a number."""
    fed = dict(zip("abc", inputs, strict=False))
    stored = {name: fed.pop(name) for name in "bc" if is_stored and name in fed}

    def declared(name, value):
        sizes = str(list(value.shape)) if value.ndim else ""
        return f"{type_name(ONNX_TYPES[value.dtype])}{sizes} {name}"

    signature = ", ".join(declared(*each) for each in fed.items())
    model = graph.load(make(f"({signature}) => (y) {{ {node} }}", **stored), trainable=[])
    torch.testing.assert_close(model(**fed), expected, rtol=0, atol=0, equal_nan=True)
