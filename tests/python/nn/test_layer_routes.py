"""The linear layers and the loss under autograd's, the compiler's and the exporter's tools."""

import pytest
import torch

from nn.norm_reference import BF16, F32, assert_accurate
from operator_uses import USES
from pumice.nn.functional import linear, linear_cross_entropy, lora_linear

TARGET = torch.tensor([2, -100, 0])
plain = torch.nn.functional

# Each weight is made from the input, so that one gradient checks all.
LAYERS = {
    "linear": (linear, plain.linear),
    "frozen": (
        lambda x, w, b: linear(x, torch.ones(3, 4).tril().to(x)),
        lambda x, w, b: x @ torch.ones(3, 4).tril().to(x).T,
    ),
    "lora": (
        lambda x, w, b: lora_linear(x, w, b, x[:2], w[:, :2], 0.5),
        lambda x, w, b: plain.linear(x, w, b) + 0.5 * x @ x[:2].T @ w[:, :2].T,
    ),
    "mean_loss": (
        lambda x, w, b: linear_cross_entropy(x, w, TARGET, linear_bias=b, label_smoothing=0.1),
        lambda x, w, b: plain.cross_entropy(plain.linear(x, w, b), TARGET, label_smoothing=0.1),
    ),
    "token_losses": (
        lambda x, w, b: linear_cross_entropy(x, w, TARGET, reduction="none", soft_cap=2.0),
        lambda x, w, b: plain.cross_entropy(2 * (x @ w.T / 2).tanh(), TARGET, reduction="none"),
    ),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("layer", LAYERS)
def test_each_use_matches_torch(layer, use):
    x = torch.randn(3, 4)
    actual, expected = (
        USES[use](lambda x, each=each: each(x, x.sin(), x[:, 0].cos()), x.to(dtype))
        for each, dtype in zip(LAYERS[layer], (F32, torch.float64), strict=True)
    )
    assert_accurate(actual, expected, slack=4)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        shapes = [(16, 8), (2, 16), (8, 2), (11, 8)]
        self.weights = torch.nn.ParameterList(torch.randn(shape) / 3 for shape in shapes)

    def forward(self, x, target, count=None):
        weight, a, b, head = self.weights
        x = lora_linear(linear(x, weight), weight.t(), None, a, b, 2.0)
        mean = linear_cross_entropy(x, head, target, num_items_in_batch=count, logit_scale=0.5)
        return mean + linear_cross_entropy(x, head, target, reduction="none")[0, 0]


def batch(length):
    target = torch.randint(11, (2, length))
    target[1, 1] = -100
    return torch.randn(2, length, 8), target


@pytest.mark.parametrize(
    ("compiler", "autocast"),
    [("aot_eager", True), pytest.param("inductor", False, marks=pytest.mark.slow)],
)
def test_compiles_to_one_graph_for_any_number_of_tokens(compiler, autocast):
    torch.compiler.reset()
    model = Model()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=compiler)

    def run(function, *inputs):
        with torch.autocast("cpu", BF16, enabled=autocast):
            loss = function(*inputs)
        return [loss, *torch.autograd.grad(loss, list(model.weights))]

    for length, stance in (3, "default"), (7, "fail_on_recompile"):
        inputs = (*batch(length), 2 * length - 1)
        with torch.compiler.set_stance(stance):
            assert_accurate(run(compiled, *inputs), run(model, *inputs), slack=2)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_needs_no_pumice(strict):
    model, inputs = Model(), batch(3)
    exported = torch.export.export(model, inputs, strict=strict)
    assert not any("pumice" in str(node.target) for node in exported.graph.nodes)
    assert_accurate([exported.module()(*inputs)], [model(*inputs)], slack=2)


def test_symbolic_tracing():
    model, inputs = Model(), batch(3)
    traced = torch.fx.symbolic_trace(model, concrete_args={"count": None})
    assert_accurate([traced(*inputs, None)], [model(*inputs)], slack=2)


def test_meta_tensors():
    model = Model().to("meta")
    loss = model(*(each.to("meta") for each in batch(3)))
    loss.backward()
    assert [each.grad.shape for each in model.weights] == [each.shape for each in model.weights]


@pytest.mark.parametrize("name", ["linear", "lora_linear", "linear_cross_entropy", "summed"])
def test_opcheck(name):
    x, bias, a, b = (torch.randn(each, requires_grad=True) for each in [(3, 4), 5, (2, 4), (5, 2)])
    layer = (x, torch.randn(4, 5).t().requires_grad_(), bias)
    loss = (*layer, TARGET, torch.rand(5), -100, 0.1, 0.5, 3.0, F32)
    operator, arguments = {
        "linear": ("linear", (*layer, BF16)),
        "lora_linear": ("lora_linear", (*layer, a, b, 0.5, BF16, F32)),
        "linear_cross_entropy": ("linear_cross_entropy", loss),
        "summed": ("summed_linear_cross_entropy", (*loss, True, True, True)),
    }[name]
    torch.library.opcheck(getattr(torch.ops.pumice, f"{operator}_forward").default, arguments)
