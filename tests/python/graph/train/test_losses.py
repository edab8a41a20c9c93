import pytest
import torch
from onnx import parser
from torch.nn import functional

from graph.onnx_support import make
from graph.train import support
from pumice import graph


def loss_and_gradient(loss, scores, labels, ending="Identity", **more):
    shape = list(scores.shape)
    nodes = [("Add", "x bias", "scores"), (ending, "scores", "y")]
    proto = support.build(nodes, {"x": shape}, {"y": shape}, {"bias": torch.zeros(shape).numpy()})
    trained = graph.TrainingSession(graph.load(proto), loss, graph.SGD(1), gradients=["x"])
    result = trained.step({"x": scores, "labels": labels, **more})
    return result.loss, result.gradients["x"][0]


def next_token(scores, labels):
    return functional.cross_entropy(scores[:, :-1].transpose(1, 2), labels[:, 1:])


def tokens(scores, labels):
    return functional.cross_entropy(scores.transpose(1, 2), labels)


def column(scores, labels):
    return functional.binary_cross_entropy_with_logits(scores[:, 0], labels.float())


CLASSES = torch.tensor([[1, 3, -100], [0, 2, 2]])


@pytest.mark.parametrize(
    ("loss", "shape", "labels", "ending", "reference"),
    [
        ("cross_entropy", (3, 4), CLASSES[0], "Identity", functional.cross_entropy),
        ("cross_entropy", (3, 4), CLASSES[0], "Softmax", functional.cross_entropy),
        ("cross_entropy", (3, 4), CLASSES[0], "LogSoftmax", functional.cross_entropy),
        ("cross_entropy", (2, 4, 3), CLASSES, "Identity", functional.cross_entropy),
        ("cross_entropy", (2, 3, 4), CLASSES, "Identity", tokens),
        (graph.Loss("cross_entropy", class_axis=-1), (2, 3, 3), CLASSES % 3, "Identity", tokens),
        ("causal_lm", (2, 3, 4), CLASSES, "Identity", next_token),
        ("binary_cross_entropy", (3, 1), torch.tensor([0, 1, 1]), "Identity", column),
        ("binary_cross_entropy", (3, 1), torch.tensor([0, 1, 1]), "Sigmoid", column),
        ("mse", (2, 3), CLASSES / 7, "Identity", functional.mse_loss),
        ("l1", (2, 3), CLASSES / 7, "Identity", functional.l1_loss),
        (functional.huber_loss, (2, 3), CLASSES / 7, "Identity", functional.huber_loss),
    ],
)
def test_equals_torch(loss, shape, labels, ending, reference):
    scores = torch.randn(shape, requires_grad=True)
    expected = reference(scores, labels)
    expected.backward()
    actual = loss_and_gradient(loss, scores, labels, ending)
    torch.testing.assert_close(actual, (expected.detach(), scores.grad), rtol=1e-5, atol=1e-7)


def ending_in(nodes):
    text = f"""<ir_version: 8, opset_import: ["": 17]> g (float[4, 3] x) => (float[] y)
        <float[3] bias = {{0.5, -1, 2}}, int64[1] one = {{1}}, int64[1] zero = {{0}},
        int64[1] two = {{2}}, int64[2] order = {{2, 0}}, float half = {{0.5}}, float ten = {{10}}>
        {{ z = Add(x, bias) {nodes} }}"""
    return graph.load(parser.parse_model(text))


LABELS = torch.tensor([0, 2, 1, 1])
HOT = functional.one_hot(LABELS).float()


@pytest.mark.parametrize(
    ("loss", "nodes", "labels"),
    [
        ("cross_entropy", "p = Softmax(z) y = Cast<to = 1>(p)", LABELS),
        ("cross_entropy", "t = Transpose(z) p = Softmax<axis = 0>(t) y = Transpose(p)", LABELS),
        ("cross_entropy", "y = Sigmoid(z)", LABELS),
        ("binary_cross_entropy", "u = Unsqueeze(z, one) p = Sigmoid(u) y = Squeeze(p, one)", HOT),
        ("binary_cross_entropy", "p = Sigmoid(z) y = Transpose<perm = [1, 0]>(p)", HOT.T),
        ("binary_cross_entropy", "y = Sigmoid(z)", HOT),
        ("binary_cross_entropy", "y = Softmax(z)", HOT),
    ],
)
@pytest.mark.parametrize("watched", ["x", "y"])
def test_probabilities_are_not_squashed_again(loss, nodes, labels, watched):
    model, x = ending_in(nodes), torch.linspace(-2, 2, 12).view(4, 3).requires_grad_()
    y = model(x)
    if loss == "cross_entropy":
        expected = functional.cross_entropy(y.log(), labels)
    else:
        expected = functional.binary_cross_entropy(y, labels)
    (gradient,) = torch.autograd.grad(expected, {"x": x, "y": y}[watched])
    session = graph.TrainingSession(model, loss, graph.SGD(1), gradients=[watched])
    result = session.step({"x": x, "labels": labels})
    torch.testing.assert_close((result.loss, result.gradients[watched][0]), (expected, gradient))


SOFT = "p = Softmax(z) "


@pytest.mark.parametrize(
    "nodes",
    [
        SOFT + "y = Slice(p, zero, two, one)",
        SOFT + "y = Gather<axis = 1>(p, order)",
        SOFT + "a, y = Split<axis = 1>(p, sizes)",
        SOFT + "n = Neg(z) q = Softmax(n) s = Add(p, q) y = Mul(s, half)",
        SOFT + "u = Unsqueeze(p, two) y = ReduceMean<axes = [2], keepdims = 0>(u)",
        SOFT + "y = Clip(p, , ten)",
        "e = Exp(z) s = ReduceSum(e, one) y = Div(e, s)",
        "l = LogSoftmax(z) y = Exp(l)",
        "s = Sigmoid(z) p = Slice(s, zero, one, one) u = Add(half, half) q = Sub(u, p) "
        "y = Concat<axis = 1>(q, p)",
    ],
)
@pytest.mark.parametrize("loss", ["cross_entropy", "binary_cross_entropy"])
@pytest.mark.parametrize("as_logs", [False, True])
def test_probabilities_are_recognized_behind_other_operators(nodes, loss, as_logs):
    nodes = "sizes = Concat<axis = 0>(one, two) " + nodes
    model = ending_in(nodes.replace("y = ", "last = ") + " y = Log(last)" if as_logs else nodes)
    x, labels = torch.linspace(-2, 2, 12).view(4, 3).requires_grad_(), LABELS % 2
    y = model(x).exp() if as_logs else model(x)
    if loss == "cross_entropy":
        expected = functional.nll_loss(y.log(), labels)
    else:
        labels = HOT[:, : y.shape[1]]
        expected = functional.binary_cross_entropy(y, labels)
    (gradient,) = torch.autograd.grad(expected, x)
    session = graph.TrainingSession(model, loss, graph.SGD(1), gradients=["x"])
    result = session.step({"x": x, "labels": labels})
    torch.testing.assert_close((result.loss, result.gradients["x"][0]), (expected, gradient))


@pytest.mark.parametrize(
    "nodes",
    [SOFT + "y = Mul(p, z)", "s = Sigmoid(z) t = Transpose(z) w = MatMul(t, z) y = MatMul(s, w)"],
)
def test_scores_that_are_computed_from_probabilities_are_scores(nodes):
    model, x = ending_in(nodes), torch.randn(4, 3)
    session = graph.TrainingSession(model, "cross_entropy", graph.SGD(1))
    expected = functional.cross_entropy(model(x), LABELS)
    torch.testing.assert_close(session.evaluate({"x": x, "labels": LABELS}).loss, expected)


@pytest.mark.parametrize(
    "ending",
    [
        *("y = Mul(p, ten)", "y = Sqrt(p)", "y = Concat<axis = 1>(p, z)", "y = Mul(p, x)"),
        "l = ReduceLogSumExp(z) d = Sub(z, l) y = Exp(d)",
        "m = Neg(z) e = Exp(m) s = Add(e, ten) y = Div(ten, s)",
    ],
)
def test_an_unclear_output_needs_the_user_s_word(ending):
    model, x = ending_in(SOFT + ending), torch.rand(4, 3) + 1
    with pytest.raises(ValueError, match=r"from_logits=False.*from_logits=True"):
        graph.TrainingSession(model, "cross_entropy", graph.SGD(1))
    for from_logits, scores in ((True, model(x)), (False, model(x).log())):
        loss = graph.Loss("cross_entropy", from_logits=from_logits)
        result = graph.TrainingSession(model, loss, graph.SGD(1)).evaluate(
            {"x": x, "labels": LABELS}
        )
        torch.testing.assert_close(result.loss, functional.cross_entropy(scores, LABELS))


@pytest.mark.parametrize("gap", [8.0, 30.0])
def test_a_float16_softmax_learns_from_a_confident_mistake(gap):
    def step(nodes):
        model = ending_in(nodes).half()
        session = graph.TrainingSession(model, "cross_entropy", graph.SGD(1), loss_scale=1024)
        result = session.step({"x": gap * HOT.roll(1, 1), "labels": LABELS})
        assert not result.skipped
        return result.loss, model.weights["bias"]

    torch.testing.assert_close(step("y = Softmax(z)"), step("y = Identity(z)"))


def test_a_function_of_several_tensors():
    loss = graph.Loss(
        lambda y, bias, labels, weight: (weight * (y - labels) ** 2).sum() + bias.exp().sum(),
        output=["y", "bias"],
        target=["labels", "weight"],
    )
    value, gradient = loss_and_gradient(loss, torch.ones(2), [0.0, 3.0], weight=[2.0, 5.0])
    assert (value.item(), gradient.tolist()) == (24, [4, -20])


@pytest.mark.parametrize(
    ("loss", "labels"), [("cross_entropy", [[-100] * 2] * 4), ("causal_lm", [[1, -100]] * 4)]
)
def test_no_label_at_all_is_refused(loss, labels):
    with pytest.raises(ValueError, match="'labels' has nothing to score"):
        loss_and_gradient(loss, torch.randn(4, 2, 3), labels)


@pytest.mark.parametrize("labels", [[0, -100, 1, 2], [-100, -100, 1, 2]])
def test_micro_batches_with_unequal_numbers_of_labels_give_the_step_of_one_batch(labels):
    x = torch.randn(4, 3)

    def step(count):
        text = "(float[N, 3] x) => (float[N, 3] y) { y = MatMul(x, w) }"
        model = graph.load(make(text, w=torch.eye(3)))
        session = graph.TrainingSession(model, "cross_entropy", graph.SGD(1), accumulation=count)
        return session.step({"x": x, "labels": labels}).loss, model.w

    torch.testing.assert_close(step(2), step(1))


@pytest.mark.parametrize(
    ("loss", "shape", "labels", "message"),
    [
        ("cross_entropy", (2, 4), [1, 4], r"from 0 to 3, or -100 for none, got 4 at \[1\]"),
        ("cross_entropy", (2, 4), [-1, 0], "got -1"),
        ("cross_entropy", (2, 4), [1.0, 2.0], "as integers"),
        ("cross_entropy", (2, 4), [1, 2, 3], r"shape \[2\], got \[3\]"),
        ("cross_entropy", (2, 1), [0, 0], "one score takes binary_cross_entropy"),
        ("cross_entropy", (2, 3, 3), CLASSES % 3, "axis 1 or the last"),
        ("binary_cross_entropy", (2, 1), [1, 2], "from 0 to 1, got 2"),
        ("mse", (2, 2), [1.0, 2.0], r"shape \[2, 2\], got \[2\]"),
        (torch.sub, (2,), [1.0, 2.0], "one floating-point number"),
    ],
)
def test_refuses_targets(loss, shape, labels, message):
    with pytest.raises(ValueError, match=message):
        loss_and_gradient(loss, torch.randn(shape), labels)
