"""What ONNX's node tests leave out: older opsets, rare attributes, modes and control flow."""

import itertools

import pytest
import torch
from torch import nn

from graph.onnx_support import in_onnxruntime, make, require_same_as_onnxruntime
from pumice import graph
from pumice._cli._bench._case import require_close

SPEC = """Add And BatchNormalization Cast Concat Constant ConstantOfShape Conv Div Dropout Equal Erf
Expand Flatten Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GreaterOrEqual Identity
IsNaN LayerNormalization LessOrEqual MatMul MaxPool Mul Pow Range ReduceMean Relu Reshape Shape
Slice Softmax Split Sqrt Squeeze Sub Tanh Transpose Unsqueeze Where"""


def compare(body, opset, shape=(2, 4, 5, 6), outputs="float y", **initializers):
    proto = make(f"(float{list(shape)} x) => ({outputs}) {{ {body} }}", opset, **initializers)
    for each in proto.graph.output:
        each.type.tensor_type.ClearField("shape")
    require_same_as_onnxruntime(graph.load(proto), proto, {"x": torch.randn(shape)})


def test_the_operators_of_common_exports_are_supported():
    assert set(SPEC.split()) <= set(graph.supported_operators())


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (9, "y = Softmax(x)"),
        (11, "y = Softmax<axis = -2>(x)"),
        (12, "y = LogSoftmax<axis = 2>(x)"),
        (11, "y = Hardmax(x)"),
        (13, "y = Softmax<axis = 1>(x)"),
        (9, "y = Clip<min = -0.5>(x)"),
        (10, "y = Clip<min = -0.5, max = 0.25>(x)"),
        (9, "y = Slice<starts = [1, -4], ends = [3, 1000], axes = [1, 3]>(x)"),
        (9, "y = Slice<starts = [1], ends = [2]>(x)"),
        (10, "y = Pad<pads = [0, 0, 1, 2, 0, 1, -1, 0], value = 1.5>(x)"),
        (10, 'y = Pad<pads = [0, 0, 1, 2, 0, 0, 3, 0], mode = "reflect">(x)'),
        (11, "a = Unsqueeze<axes = [-1, 0]>(x) y = Squeeze<axes = [0]>(a)"),
        (11, "a, y = Split<axis = 2, split = [2, 3]>(x)"),
        (9, "a, y, b = Split<axis = 3>(x)"),
        (9, "y, i = TopK<k = 2, axis = 1>(x)"),
        (11, "y = ReduceSum<axes = [1, -1], keepdims = 0>(x)"),
        (17, "y = ReduceMean<axes = [2]>(x)"),
        (13, "y = ReduceL2(x)"),
        (12, "y = ReduceMax<axes = [0]>(x)"),
        (9, "y = Dropout<ratio = 0.3>(x)"),
        (9, "y = Flatten<axis = 0>(x)"),
        (9, "y = DepthToSpace<blocksize = 2>(x)"),
        (9, "y = LRN<size = 3, alpha = 0.5>(x)"),
        (9, "y = GlobalLpPool<p = 3>(x)"),
        (7, 'y = Upsample<scales = [1.0, 1.0, 2.0, 1.5], mode = "linear">(x)'),
    ],
)
def test_older_forms_match_onnxruntime(opset, body):
    compare(body, opset)


def test_opset_6_broadcasts_from_an_axis():
    b = torch.randn(3)
    proto = make(
        "(float[2,3,3] x) => (float[2,3,3] y) {y = Sub<broadcast=1, axis=1>(x, b)}", 6, b=b
    )
    x = torch.randn(2, 3, 3)
    assert torch.equal(graph.load(proto)(x), x - b[:, None])


@pytest.mark.parametrize(
    ("start", "end", "step"),
    [(-1, -(2**63), -1), (4, 0, -3), (-99, -(2**63), -2), (1, 2**63 - 1, 2**62)],
)
def test_slices_with_extreme_bounds(start, end, step):
    compare("y = Slice(x, s, e, a, t)", 13, s=[start], e=[end], a=[-1], t=[step])


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("scales", [[2.0, 3.0], [1.5, 1.7], [0.6, 0.7]])
def test_resize_10(mode, scales):
    compare(f'y = Resize<mode = "{mode}">(x, s)', 10, s=[1.0, 1.0, *scales])


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
def test_resize_in_torch_and_by_taps(mode, coordinates):
    settings = (
        f'mode="{mode}", coordinate_transformation_mode="{coordinates}", nearest_mode="floor"'
    )
    for sizes in ([10, 12], [8, 3], [1, 7]):
        compare(f"y = Resize<{settings}>(x, , , s)", 13, s=[2, 4, *sizes])
    compare(f"y = Resize<{settings}>(x, , s)", 13, s=[1.0, 1.0, 1.5, 0.75])


PADDINGS = ["pads = [1, 1, 1, 1]", "pads = [0, 2, 1, 0]", 'auto_pad = "VALID"']
PADDINGS += ['auto_pad = "SAME_UPPER"', 'auto_pad = "SAME_LOWER"']


@pytest.mark.parametrize("padding", PADDINGS)
def test_windows(padding):
    window = f"{padding}, strides = [2, 1], kernel_shape = [2, 3]"
    weights = {"w": torch.randn(4, 2, 2, 3), "b": torch.randn(4)}
    compare(f"y = Conv<{window}, group = 2>(x, w, b)", 10, **weights)
    compare(f"y = ConvTranspose<{window}, group = 2>(x, w, b)", 11, **weights)
    for ceil, counted in itertools.product((0, 1) if "pads" in padding else (0,), (0, 1)):
        compare(f"y = AveragePool<{window}, ceil_mode={ceil}, count_include_pad={counted}>(x)", 19)
        compare(
            f"y, i = MaxPool<{window}, ceil_mode = {ceil}, storage_order = {counted}>(x)",
            12,
            outputs="float y, int64 i",
        )


@pytest.mark.parametrize(("kind", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
@pytest.mark.parametrize("variant", ["plain", "lengths", "clip"])
def test_bidirectional_recurrence(kind, gates, variant):
    settings = 'hidden_size = 3, direction = "bidirectional"'
    settings += ", linear_before_reset = 1" * (kind == "GRU") + ", clip = 0.8" * (variant == "clip")
    lengths = "n" * (variant == "lengths")
    compare(
        f"y, last = {kind}<{settings}>(x, w, r, b, {lengths}, h)",
        14,
        shape=(5, 2, 4),
        outputs="float y, float last",
        w=torch.randn(2, 3 * gates, 4),
        r=torch.randn(2, 3 * gates, 3),
        b=torch.randn(2, 6 * gates),
        n=torch.tensor([5, 2], dtype=torch.int32),
        h=torch.randn(2, 2, 3),
    )


@pytest.mark.parametrize("opset", [9, 15])
def test_batch_norm_follows_the_mode(opset):
    theirs = nn.BatchNorm2d(3, momentum=0.25)
    for each in theirs.state_dict().values():
        each.copy_(torch.rand(each.shape) + 0.5)
    weights = {name: each.clone() for name, each in theirs.state_dict().items() if each.ndim}
    body = "y = BatchNormalization<momentum = 0.75>(x, weight, bias, running_mean, running_var)"
    ours = graph.load(
        make(f"(float[N,3,2,2] x) => (float[N,3,2,2] y) {{{body}}}", opset, **weights)
    )
    x = torch.randn(4, 3, 2, 2) * 2 + 1
    require_close(ours(x), theirs.eval()(x), 1e-6)
    assert torch.equal(ours.running_mean, weights["running_mean"])
    require_close(ours.train()(x), theirs.train()(x), 1e-6)
    require_close(ours.running_mean, theirs.running_mean, 1e-6)
    biased = x.var((0, 2, 3), correction=0)
    require_close(ours.running_var, 0.75 * weights["running_var"] + 0.25 * biased, 1e-6)
    require_same_as_onnxruntime(ours.eval(), ours.to_proto(), {"x": x})


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (10, "y = Dropout<ratio = 0.25>(x)"),
        (13, "y = Dropout(x, r, on)"),
        (13, "y, m = Dropout(x, r)"),
    ],
)
def test_dropout_follows_the_mode(opset, body):
    model = graph.load(make(f"(float[N] x) => (float[N] y) {{{body}}}", opset, r=0.25, on=True))
    x = torch.ones(4000, requires_grad=True)
    assert torch.equal(model(x), x)
    y = model.train()(x)
    assert y.unique().tolist() == pytest.approx([0, 4 / 3])
    assert float((y == 0).float().mean()) == pytest.approx(0.25, abs=0.03)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert not torch.equal(model(x), y)


@pytest.mark.parametrize(
    ("call", "mean", "deviation"),
    [
        ("RandomNormal<shape = [9000], mean = 3.0, scale = 2.0>()", 3, 2),
        ("RandomNormalLike<mean = -1.0, seed = 1.0>(x)", -1, 1),
        ("RandomUniform<shape = [9000], low = 1.0, high = 7.0>()", 4, 3**0.5),
        ("RandomUniformLike(x)", 0.5, 12**-0.5),
    ],
)
def test_random_operators_draw_anew(call, mean, deviation):
    model = graph.load(make(f"(float[N] x) => (float[9000] y) {{ y = {call} }}"))
    first, second = (model(torch.zeros(9000)) for _ in range(2))
    assert [float(first.mean()), float(first.std())] == pytest.approx([mean, deviation], rel=0.05)
    assert not torch.equal(first, second)


CONTROL = """(float[3] x, bool flag) => (float[3] y) {
    chosen = If(flag) <
        then_branch = yes () => (float[3] a) { a = Mul(x, w) },
        else_branch = no () => (float[3] b) { b = Sub(w, x) }
    >
    y = Loop(trips, , chosen) <
        body = step (int64 i, bool going, float[3] old) => (bool still, float[3] new) {
            still = Identity(going)
            product = Mul(old, w)
            new = Tanh(product)
        }
    >
}"""


@pytest.mark.parametrize("flag", [True, False])
def test_gradients_pass_through_branches_and_loops(flag):
    proto = make(CONTROL, w=torch.randn(3), trips=3)
    model, flag, x = graph.load(proto), torch.tensor(flag), torch.randn(3)
    require_close(model(x, flag), in_onnxruntime(proto, {"x": x, "flag": flag})[0], 1e-5)
    assert list(model.double().trainable) == ["w"]
    assert torch.autograd.gradcheck(
        lambda x, w: torch.func.functional_call(model, {"w": w}, (x, flag)),
        [each.detach().double().requires_grad_() for each in (x, model.w)],
    )


def test_batch_norm_with_the_five_outputs_of_old_training_files():
    text = """(float[5, 2] x) => (float[5, 2] y) {
        y, mean, var, saved_mean, saved_var = BatchNormalization(x, g, g, m, v) }"""
    model = graph.load(
        make(text, 9, g=torch.ones(2), m=torch.zeros(2), v=torch.ones(2)), split_aliases=False
    )
    x = torch.randn(5, 2)
    assert model(x).shape == (5, 2)
    results = model.train().run({"x": x}, ["mean", "saved_mean", "saved_var"])
    require_close(results["mean"], 0.1 * x.mean(0), 1e-5)
    require_close(results["saved_mean"], x.mean(0), 1e-5)
    require_close(results["saved_var"], x.var(0, correction=0), 1e-5)


def test_gradients_reach_statistics_that_the_graph_computes():
    text = """(double[4, 3] x) => (double[4, 3] y) {
        m = ReduceMean<axes = [0], keepdims = 0>(x) v = Exp(m) y = BatchNormalization(x, g, g, m, v)
    }"""
    proto, x = make(text, 15, g=torch.randn(3).double()), torch.randn(4, 3).double()
    model = graph.load(proto)
    require_close(model(x.clone().requires_grad_()), model(x), 1e-12)
    assert torch.autograd.gradcheck(model, x.requires_grad_())


def test_gradients_reach_a_padding_that_the_graph_computes():
    text = "(double[3] x) => (double[5] y) { v = ReduceMean<keepdims = 0>(x) y = Pad(x, pads, v) }"
    model = graph.load(make(text, pads=[3, -1]))
    assert torch.autograd.gradcheck(model, torch.randn(3).double().requires_grad_())


def test_rms_normalization_gives_the_type_of_its_scale():
    text = "(float16[N, 4] x) => (float[N, 4] y) { y = RMSNormalization(x, g) }"
    model, x = graph.load(make(text, 23, g=torch.randn(4))), torch.randn(3, 4).half()
    assert model(x).dtype == torch.float32
    require_close(model(x), nn.functional.rms_norm(x.float(), [4], model.g, 1e-5), 2e-3)


def test_the_gradient_of_trilu():
    model = graph.load(make("(double[3, 4] x) => (double[3, 4] y) { y = Trilu(x, k) }", k=1))
    assert torch.autograd.gradcheck(model, torch.randn(3, 4).double().requires_grad_())


def test_local_functions_are_inlined_and_saved_as_they_were():
    text = """(float[N, 3] x) => (float[N, 3] y) { h = own.Layer<slope = 0.5>(x, w) y = Neg(h) }
        <domain: "own", opset_import: ["": 18]>
        Layer <slope> (a, b) => (c) { p = MatMul(a, b) c = LeakyRelu<alpha: float = @slope>(p) }"""
    model = graph.load(make(text, imports=', "own": 1', w=torch.randn(3, 3)))
    assert list(model.trainable) == ["w"]
    assert len(model.to_proto().functions) == 1
    require_same_as_onnxruntime(model, model.to_proto(), {"x": torch.randn(4, 3)})
