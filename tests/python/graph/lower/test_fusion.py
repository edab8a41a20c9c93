import warnings
from collections import Counter

import pytest
import torch
from onnx import helper
from torch import nn
from torch.nn import functional

from graph.onnx_support import executed, make, require_same_as_onnxruntime
from pumice import graph
from pumice._cli._bench._case import require_close

CONSTANTS = {"half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "eps": 1e-3, "root2": 2**0.5}
CONSTANTS |= {"k": 0.7978845608, "c": 0.044715, "zero": 0.0}

CENTER = "m = ReduceMean<axes = [-1]>(x) d = Sub(x, m)"
ROOT = "s = Pow(d, two) v = ReduceMean<axes = [-1]>(s) e = Add(v, eps) r = Sqrt(e)"
LAYER_NORM = f"{CENTER} {ROOT} n = Div(d, r) t = Mul(n, g) y = Add(t, b)"
GELU = "a = Div(x, root2) e = Erf(a) p = Add(e, one) h = Mul(x, p) y = Mul(h, half)"
TANH = "t = Tanh(a) p = Add(one, t) h = Mul(half, x) y = Mul(h, p)"
SCORES = "q = MatMul(x, w) kt = Transpose<perm = [0, 2, 1]>(x) s = MatMul(q, kt) t = Div(s, two)"
ATTENTION = f"{SCORES} u = Add(t, bias) p = Softmax<axis = -1>(u) y = MatMul(p, x)"
LINEAR = "p = MatMul(x, w) y = Add(b, p)"


def build(body, opset=13, bias=(4, 4)):
    weights = {"w": (4, 4), "g": (4,), "b": (4,), "bias": bias, "single": (1,)}
    weights |= {"filter": (4, 4, 2), "mean": (4,), "var": (4,)}
    weights = {name: torch.randn(shape) for name, shape in weights.items()}
    proto = make(f"(float[N,4,4] x) => (float y) {{ {body} }}", opset, **CONSTANTS, **weights)
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    return proto


def fused(model, outputs=None, **options):
    return [node.op_type for node in executed(model, outputs, **options) if node.fused]


def require_same_when_unfused(model, x):
    """Asking for every tensor leaves nothing to fuse."""
    everything = [name for node in model._graph.nodes for name in node.outputs]
    assert not fused(model, everything)
    leaves = [x.requires_grad_(), *model.trainable.values()]
    ours, plain = model(x), model.run({"x": x}, everything)["y"]
    weights = torch.randn_like(plain)
    require_close(ours, plain, 1e-5)
    for pair in zip(*(torch.autograd.grad(y, leaves, weights) for y in (ours, plain)), strict=True):
        require_close(*pair, 1e-4)


@pytest.mark.parametrize(
    ("expected", "body"),
    [
        ("LayerNormalization", LAYER_NORM),
        ("LayerNormalization", LAYER_NORM.replace("[-1]", "[1, 2]")),
        ("LayerNormalization", f"{CENTER} {ROOT} y = Div(d, r)"),
        ("LayerNormalization", LAYER_NORM.replace("Mul(n, g)", "Mul(n, single)")),
        ("RMSNormalization", f"d = Neg(x) {ROOT} i = Reciprocal(r) n = Mul(d, i) y = Mul(g, n)"),
        ("RMSNormalization", LAYER_NORM.replace("[-1]>(x)", "[1]>(x)")),
        ("Gelu", GELU),
        ("Gelu", f"u = Pow(x, three) v = Mul(u, c) z = Add(x, v) a = Mul(z, k) {TANH}"),
        ("Gelu", f"u = Mul(c, x) v = Mul(u, x) z = Add(one, v) l = Mul(x, k) a = Mul(l, z) {TANH}"),
        ("Swish", "s = Sigmoid(x) y = Mul(s, x)"),
        ("Linear", LINEAR),
        ("Linear", "p = MatMul(x, w) s = Add(b, p) y = Relu(s)"),
        ("AddRelu", "s = Add(x, b) y = Relu(s)"),
        ("ConvRelu", "s = Conv(x, filter, b) y = Relu(s)"),
        (
            "BatchNormalizationRelu",
            "v = Abs(var) s = BatchNormalization(x, g, b, mean, v) y = Relu(s)",
        ),
        (None, "s = Add(x, b) r = Relu(s) y = Mul(r, s)"),
        ("Attention", ATTENTION),
        (
            "Attention",
            f"{SCORES} p = Softmax(t) n = IsNaN(p) z = Where(n, zero, p) y = MatMul(z, x)",
        ),
        ("Attention", ATTENTION.replace("MatMul(p, x)", "MatMul(p, w)")),
        (None, LAYER_NORM.replace("[-1]", "[1]")),
        (None, LAYER_NORM.replace("Pow(d, two)", "Pow(x, two)")),
        (None, GELU.replace("root2", "two")),
        (None, GELU.replace("Mul(x, p)", "Mul(a, p)")),
        (None, GELU.replace("y = Mul(h, half)", "z = Mul(h, half) y = Add(z, e)")),
        (None, "s = Sigmoid(x) y = Mul(s, g)"),
        (None, "p = MatMul(x, w) y = Add(p, single)"),
        (None, ATTENTION.replace("axis = -1", "axis = 1")),
    ],
)
def test_patterns_and_near_misses(expected, body):
    proto, x = build(body), torch.randn(3, 4, 4)
    model = graph.load(proto)
    assert fused(model) == [expected] * bool(expected)
    require_same_as_onnxruntime(model, proto, {"x": x})
    require_same_when_unfused(model, x)


def test_a_mask_that_enlarges_the_scores():
    model = graph.load(build(ATTENTION, bias=(2, 1, 4, 4)))
    assert fused(model) == ["Attention"]
    require_same_when_unfused(model, torch.randn(3, 4, 4))


@pytest.mark.parametrize("fill", [torch.finfo(torch.float32).min, -1e8])
def test_a_fully_masked_row_attends_evenly_in_both_passes(fill):
    mask = torch.zeros(4, 4)
    mask[1], mask[2, 1:] = fill, fill
    text = """(float[N,4,4] q, float[N,4,4] v) => (float[N,4,4] y) {
        s = MatMul(q, q) u = Add(s, mask) p = Softmax(u) y = MatMul(p, v) }"""
    model = graph.load(make(text, mask=mask))
    assert fused(model) == ["Attention"]
    q, v = torch.rand(2, 4, 4) - 0.5, torch.randn(2, 4, 4, requires_grad=True)
    ours, plain = model(q, v), (q @ q + mask).softmax(-1) @ v
    require_close(ours, plain, 1e-5)
    require_close(*(torch.autograd.grad(y.square().sum(), v)[0] for y in (ours, plain)), 1e-5)


@pytest.mark.parametrize(
    ("masking", "fill", "fuses"),
    [
        ("u = Where(c, t, fill)", -3e38, True),
        ("u = Where(c, fill, t)", -3e38, True),
        ("k = Where(c, t, fill) u = Add(bias, k)", -3e38, True),
        ("k = Where(c, fill, zero) u = Add(k, t)", -3.0, True),
        ("k = Unsqueeze(c, axes) u = Where(k, t, fill)", -3e38, True),
        ("u = Where(c, t, fill)", -3.0, False),
    ],
)
def test_attention_that_is_masked_by_where(masking, fill, fuses):
    allowed = torch.ones(4, 4).tril().bool()
    allowed[1] = False
    text = f"""(float[N,4,4] x) => (float y) {{
        {SCORES} {masking} p = Softmax(u) y = MatMul(p, x) }}"""
    weights = {"w": torch.randn(4, 4), "bias": torch.randn(4, 4), "axes": [0, 1]}
    proto = make(text, c=allowed, fill=fill, two=2.0, zero=0.0, **weights)
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    model, x = graph.load(proto), torch.randn(3, 4, 4)
    assert fused(model) == ["Attention"] * fuses
    require_same_as_onnxruntime(model, proto, {"x": x})
    require_same_when_unfused(model, x)
    with torch.no_grad():
        expected = model(x)
        require_close(model.half()(x.half()), expected, 2e-2)


def test_attention_keeps_its_dropout():
    body = ATTENTION.replace("y = MatMul(p, x)", "o = Dropout(p, half) y = MatMul(o, x)")
    proto, x = build(body), torch.randn(3, 4, 4)
    model = graph.load(proto)
    assert fused(model) == ["Attention"]
    require_same_as_onnxruntime(model, proto, {"x": x})
    assert not torch.equal(model.train()(x), model(x))


def test_a_fused_node_names_the_nodes_that_it_stands_for():
    (node,) = executed(graph.load(build(GELU)))
    assert [each.op_type for each in node.fused] == ["Div", "Erf", "Add", "Mul", "Mul"]
    assert (node.inputs, node.outputs) == (("x",), ("y",))


def test_what_stops_a_fusion():
    proto = build(LINEAR)
    model = graph.load(proto)
    assert fused(model)
    assert not fused(model, keep=["p"])
    assert not fused(model, unfused=["p"])
    assert not fused(graph.load(build(GELU), trainable="half"))
    proto.graph.node[0].attribute.append(helper.make_attribute("__pipeline_stage", 1))
    assert not fused(graph.load(proto))


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (13, LAYER_NORM),
        (17, "y = LayerNormalization(x, g, b)"),
        (23, "y = RMSNormalization(x, g)"),
    ],
)
def test_norms_run_in_pumices_kernels(opset, body, device):
    proto, x = build(body, opset), torch.randn(3, 4, 4)
    expected = graph.load(proto).double()(x.double())
    output = graph.load(proto).to(device)(x.to(device))
    assert "NormBackward" in output.grad_fn.name()
    require_close(output, expected, 1e-5)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(11, 8), nn.LayerNorm(8)
        self.project, self.head = nn.Linear(8, 24), nn.Linear(8, 11, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        batch, length = tokens.shape
        x = self.table(tokens)
        q, k, v = self.project(self.norm(x)).view(batch, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
        positions = torch.arange(length)
        y = functional.scaled_dot_product_attention(q, k, v, positions[:, None] >= positions)
        return self.head(functional.gelu(x + y.transpose(1, 2).reshape(batch, length, 8)))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    block, path = Block(), tmp_path_factory.mktemp("export") / "block.onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            block,
            torch.randint(11, (2, 5)),
            path,
            input_names=["tokens"],
            dynamic_axes={"tokens": [0, 1]},
            opset_version=14,
            dynamo=False,
        )
    return block, path


def test_an_export_has_the_gradients_of_its_source(exported):
    block, path = exported
    model, tokens = graph.load(path), torch.randint(11, (3, 7))
    assert Counter(fused(model)) == {
        "LayerNormalization": 1,
        "Linear": 1,
        "Attention": 1,
        "Gelu": 1,
    }
    for each in (block, model):
        functional.cross_entropy(each(tokens).flatten(0, 1), tokens.flatten().roll(1)).backward()
    assert len(model.trainable) == len(list(block.parameters()))
    for name, weight in model.trainable.items():
        expected = (
            block.project.weight.grad.T if "MatMul" in name else block.get_parameter(name).grad
        )
        require_close(weight.grad, expected, 1e-4)


@pytest.mark.parametrize("where", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_shape_arithmetic_never_waits_for_the_device(exported, where):
    model, tokens = graph.load(exported[1]).to(where), torch.randint(11, (3, 7), device=where)
    if where == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        output = model(tokens)
    finally:
        if where == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert (output.shape, output.device.type) == ((3, 7, 11), where)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_an_export_converts_and_autocasts(exported, dtype):
    model, tokens = graph.load(exported[1]), torch.randint(11, (3, 7))
    with torch.autocast("cpu", torch.bfloat16):
        narrow = model(tokens)
    expected = model(tokens)
    converted = model.to(dtype)(tokens)
    assert (narrow.dtype, converted.dtype) == (torch.bfloat16, dtype)
    require_close(narrow, expected, 3e-2)
    require_close(converted, expected, 3e-2 if dtype == torch.bfloat16 else 1e-5)
    converted.sum().backward()
