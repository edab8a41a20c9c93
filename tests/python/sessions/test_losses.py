import pytest
import torch
from torch.nn import functional

from pumice import graph
from sessions import support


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


def test_a_function_of_several_tensors():
    loss = graph.Loss(
        lambda y, bias, labels, weight: (weight * (y - labels) ** 2).sum() + bias.exp().sum(),
        output=["y", "bias"],
        target=["labels", "weight"],
    )
    value, gradient = loss_and_gradient(loss, torch.ones(2), [0.0, 3.0], weight=[2.0, 5.0])
    assert (value.item(), gradient.tolist()) == (24, [4, -20])


def test_no_label_at_all_is_no_loss():
    value, gradient = loss_and_gradient("cross_entropy", torch.randn(2, 3), [-100, -100])
    assert (value.item(), gradient.abs().sum().item()) == (0, 0)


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
