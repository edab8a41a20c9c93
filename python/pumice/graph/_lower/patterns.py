"""The patterns that run as one kernel. Each takes the name of its last node's output."""

import math
from collections.abc import Callable
from typing import Any

from pumice.graph._ir import Node
from pumice.graph._lower.match import Matcher, NoMatch, both_orders, expect

# A fused node's type, inputs and attributes.
Fusion = tuple[str, list[str], dict[str, Any]]
# Adding a number as low as this to a score is the same as putting it in the score's place.
_SWAMPING = -1e30


def linear(m: Matcher, name: str) -> Fusion:
    for product, bias in both_orders(m.take(name, "Add")):
        if m.made_by(product, "MatMul") and m.rank(bias) == 1:
            x, weight = m.take(product, "MatMul").inputs
            info = m.tensors[weight]
            expect(info.shape and len(info.shape) == 2 and isinstance(info.shape[1], int))
            expect(info.shape and info.shape[1:] == m.tensors[bias].shape)
            expect(info.dtype and info.dtype.is_floating_point)
            return "Linear", [x, weight, bias], {}
    raise NoMatch


def rectified(m: Matcher, name: str) -> Fusion:
    """These operators make a new tensor and do not keep it, so Relu can work in place."""
    source = m.take(name, "Relu").inputs[0]
    node = m.take(source, "Conv", "BatchNormalization", "Add")
    dtype = m.tensors[source].dtype
    expect(len(node.outputs) == 1 and dtype and dtype.is_floating_point)
    # The bias of a dense layer is better fused with its product.
    expect(not node.is_a("Add") or not any(m.made_by(each, "MatMul") for each in node.inputs))
    return f"{node.op_type}Relu", list(node.inputs), {}


def swish(m: Matcher, name: str) -> Fusion:
    for x, gate in both_orders(m.take(name, "Mul")):
        if m.made_by(gate, "Sigmoid") and m.take(gate, "Sigmoid").inputs[0] == x:
            return "Swish", [x], {}
    raise NoMatch


def gelu(m: Matcher, name: str) -> Fusion:
    """x/2 (1 + erf(x/√2)), or x/2 (1 + tanh(√(2/π) (x + 0.044715 x³)))."""
    outer = m.product(name)
    expect(len(outer.factors) == 2 and outer.coefficient == 0.5)
    x, gate = outer.factors
    # Constants of shape [1] would give a scalar a dimension.
    expect(m.rank(x) != 0 and m.rank(gate) != 0)
    if not _is_one_plus_curve(m, gate):
        x, gate = gate, x
    curve_name, one = m.offset(gate)
    expect(one == 1)
    curve = m.take(curve_name, "Erf", "Tanh")
    argument = m.product(curve.inputs[0])
    if curve.is_a("Erf"):
        expect(argument.factors == [x])
        m.expect_close(argument.coefficient, math.sqrt(0.5), x)
        return "Gelu", [x], {}

    m.expect_close(argument.coefficient, math.sqrt(2 / math.pi), x)
    if len(argument.factors) == 1:
        terms = m.take(argument.factors[0], "Add").inputs
        expect(x in terms)
        term, power = terms[1 - terms.index(x)], 3
    else:  # x (1 + 0.044715 x²)
        expect(len(argument.factors) == 2 and x in argument.factors)
        (term, one), power = m.offset(argument.factors[1 - argument.factors.index(x)]), 2
        expect(one == 1)
    monomial = m.product(term)
    expect(monomial.factors == [x] * power)
    m.expect_close(monomial.coefficient, 0.044715, x)
    return "Gelu", [x], {"approximate": "tanh"}


def _is_one_plus_curve(m: Matcher, name: str) -> bool:
    node = m.makers.get(name)
    return bool(node and any(m.made_by(each, "Erf", "Tanh") for each in node.inputs))


def norm(m: Matcher, name: str) -> Fusion:
    """d / sqrt(mean(d²) + eps), with d = x or x - mean(x); then perhaps a scale and a bias."""
    name, bias = _affine_step(m, name, "Add")
    name, scale = _affine_step(m, name, "Mul")
    deviation, root = _quotient(m, name)
    variance, eps = m.offset(m.take(root, "Sqrt").inputs[0])
    squares, axis = _trailing_mean(m, variance)
    square = m.product(squares)
    expect(square.coefficient == 1 and square.factors[:1] == square.factors[1:] != [])
    expect(0 <= eps < math.inf)
    attributes = {"axis": axis, "epsilon": eps}
    taken = list(m.members)
    try:
        x = _centered(m, deviation, axis)
        expect(_centered(m, square.factors[0], axis) == x)
        return "LayerNormalization", [x, scale, bias], attributes
    except NoMatch:
        m.members = taken
    expect(square.factors[0] == deviation and not bias)
    return "RMSNormalization", [deviation, scale], attributes


def _affine_step(m: Matcher, name: str, op_type: str) -> tuple[str, str]:
    """Takes `tensor + vector` or `tensor * vector`, if that is what `name` is."""
    node = m.makers.get(name)
    if node is not None and node.is_a(op_type):
        for tensor, vector in both_orders(node):
            if m.rank(vector) == 1 and m.made_by(tensor, "Mul", "Div"):
                m.take(name, op_type)
                return tensor, vector
    return name, ""


def _quotient(m: Matcher, name: str) -> tuple[str, str]:
    node = m.take(name, "Div", "Mul")
    if node.is_a("Div"):
        return node.inputs[0], node.inputs[1]
    for numerator, inverse in both_orders(node):
        if m.made_by(inverse, "Reciprocal"):
            return numerator, m.take(inverse, "Reciprocal").inputs[0]
        if m.made_by(inverse, "Div") and m.scalar(m.makers[inverse].inputs[0]) == 1:
            return numerator, m.take(inverse, "Div").inputs[1]
    raise NoMatch


def _trailing_mean(m: Matcher, name: str) -> tuple[str, int]:
    """Takes a mean over the last dimensions. Returns its input and the first of them."""
    node = m.take(name, "ReduceMean")
    axes = node.attributes.get("axes")
    if any(node.inputs[1:]):
        expect(node.inputs[1] in m.constants)
        axes = m.constants[node.inputs[1]].reshape(-1).tolist()
    if not axes or not node.attributes.get("keepdims", 1):
        raise NoMatch
    rank = m.rank(node.inputs[0]) or 0
    expect(sorted(each if each < 0 else each - rank for each in axes) == [*range(-len(axes), 0)])
    return node.inputs[0], -len(axes)


def _centered(m: Matcher, name: str, axis: int) -> str:
    x, mean = m.take(name, "Sub").inputs
    expect(_trailing_mean(m, mean) == (x, axis))
    return x


def attention(m: Matcher, name: str) -> Fusion:
    """dropout(softmax(scale q kᵀ + mask)) v. torch's exporters also set NaN probabilities to 0."""
    weights, value = m.take(name, "MatMul").inputs
    ratio = 0.0
    if m.made_by(weights, "Dropout"):
        dropout = m.take(weights, "Dropout")
        weights, ratio = dropout.inputs[0], _dropout_ratio(m, dropout)
    if m.made_by(weights, "Where"):
        is_nan, zero, weights = m.take(weights, "Where").inputs
        expect(m.scalar(zero) == 0 and m.take(is_nan, "IsNaN").inputs[0] == weights)
    softmax = m.take(weights, "Softmax")
    axis = softmax.attributes.get("axis", -1 if softmax.opset >= 13 else 1)
    expect(axis == -1 or axis + 1 == m.rank(softmax.inputs[0]))
    readings = [(softmax.inputs[0], "")]
    if m.made_by(softmax.inputs[0], "Add"):
        readings = both_orders(m.take(softmax.inputs[0], "Add"))
    taken = list(m.members)
    for masked, mask in readings:
        try:
            scores, condition, selection = _selection(m, masked)
            scores, scale = m.scaled(scores)
            product = m.take(scores, "MatMul")
        except NoMatch:
            m.members = list(taken)
            continue
        (query, query_scale), (key, key_scale) = map(m.scaled, product.inputs)
        scale *= query_scale * key_scale
        attributes = {"scale": scale, "dropout": ratio}
        return "Attention", [query, key, value, mask, condition], attributes | selection
    raise NoMatch


def _selection(m: Matcher, name: str) -> tuple[str, str, dict[str, Any]]:
    """Takes a Where that masks scores, if `name` is one. Returns them and the condition."""
    if not m.made_by(name, "Where"):
        return name, "", {}
    condition, *choices = m.take(name, "Where").inputs
    for keeps, (scores, other) in ((1, choices), (0, choices[::-1])):
        if (fill := m.scalar(other)) is not None and fill <= _SWAMPING:
            return scores, condition, {"fill": fill, "condition_keeps": keeps}
    raise NoMatch


def _dropout_ratio(m: Matcher, node: Node) -> float:
    expect("seed" not in node.attributes)
    expect(all(name in m.constants for name in node.inputs[1:] if name))
    stated = m.scalar(node.inputs[1]) if any(node.inputs[1:2]) else None
    ratio: float = node.attributes.get("ratio", 0.5) if stated is None else stated
    return ratio


# By the type of a pattern's last node.
PATTERNS: dict[str, list[Callable[[Matcher, str], Fusion]]] = {
    "Add": [norm, linear],
    "Mul": [norm, gelu, swish],
    "Div": [norm, gelu],
    "MatMul": [attention],
    "Relu": [rectified],
}
