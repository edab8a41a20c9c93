"""A real export must train what its torch model does, or say what it cannot know."""

import copy
import io
import warnings

import onnx
import pytest
import torch
from torch import nn

from graph.onnx_support import require_same_as_onnxruntime
from pumice import graph

X = torch.linspace(-2, 2, 160).view(2, 5, 16).sin()
pytestmark = pytest.mark.filterwarnings("ignore:the file leaves open")


def exported(module, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if options.pop("dynamo", False):
            return torch.onnx.export(module.eval(), (X,), verbose=False, **options).model_proto
        file = io.BytesIO()
        torch.onnx.export(module.eval(), (X,), file, dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def count(module):
    return sum(each.numel() for each in module.parameters())


def require_same_training(model, module):
    """Two steps show every missing weight, false tie and broken tie in the output."""
    module, target = copy.deepcopy(module).eval(), torch.randn(2, 5, 16)
    for each in (model, module):
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            (each(X) - target).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(model(X), module(X), rtol=1e-4, atol=1e-5)
    saved = model.to_proto()
    require_same_as_onnxruntime(model, saved, {next(iter(model.inputs)): X})
    assert count(graph.load(saved, split_aliases=False)) == count(model)


def encoder(layers=4):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)


class Decoder(nn.Module):
    """Its cross-attention reads slices of one parameter."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerDecoderLayer(16, 2, 32, batch_first=True)
        self.decoder = nn.TransformerDecoder(layer, 2)

    def forward(self, x):
        return self.decoder(x, x.flip(1))


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(16, 16), nn.LayerNorm(16)

    def forward(self, x):
        return self.norm(self.layer(self.norm(self.layer(x)).tanh()))


class Mirrored(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(16, 4)

    def forward(self, x):
        return self.encode(x).tanh() @ self.encode.weight


class Buffers(nn.Module):
    def __init__(self):
        super().__init__()
        angles = torch.arange(9.0)[:, None] * torch.logspace(0, -3, 8)
        self.register_buffer("table", torch.stack([angles.sin(), angles.cos()], -1).flatten(1))
        self.register_buffer("center", torch.randn(16))
        self.register_buffer("spread", torch.rand(16) + 1)
        self.register_buffer("out_std", torch.rand(16) + 1)
        self.gate, self.heat = nn.Parameter(torch.tensor([0.3])), nn.Parameter(torch.tensor(2.0))
        self.layer = nn.Linear(16, 16)

    def forward(self, x):
        x = (x / 2 - self.center) / self.spread + self.table[:5]
        return (x + self.gate * self.layer(x)) / self.heat * self.out_std


class Token(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.zeros(1, 1, 16))

    def forward(self, x):
        return torch.cat([self.token.expand(len(x), -1, -1), x[:, 1:]], 1)


def tied(bias=True):
    module = nn.Sequential(nn.Linear(16, 16, bias), nn.Tanh(), nn.Linear(16, 16, bias))
    module[2].weight = module[0].weight
    return module


@pytest.mark.parametrize("make", [encoder, Decoder, Twice, Mirrored, Buffers, Token])
@pytest.mark.parametrize(
    "options", [{}, {"do_constant_folding": False}, {"keep_initializers_as_inputs": True}]
)
def test_the_older_exporter(make, options):
    module = make()
    model = graph.load(exported(module, **options))
    assert count(model) == count(module)
    assert make is not encoder or count(model) == 8896
    require_same_training(model, module)


@pytest.mark.slow
@pytest.mark.parametrize("optimize", [True, False])
def test_the_newer_exporter(optimize):
    module = nn.Sequential(Buffers(), Token(), Twice(), Mirrored(), tied(), encoder(2))
    model = graph.load(exported(module, dynamo=True, optimize=optimize))
    assert count(model) == count(module)
    # It merged the parameter `heat` with the constant 2.
    assert [(e.shape, e.trains) for e in model.report() if e.guessed] == [((), False)] * optimize
    require_same_training(model, module)


@pytest.mark.slow
def test_equal_layers_that_the_newer_exporter_computes_only_once_are_refused():
    proto = exported(Decoder(), dynamo=True)
    with pytest.raises(graph.ModelError, match=r"layers.1.multihead_attn.in_proj_weight.*dynamo"):
        graph.load(proto).train()(X)
    with pytest.warns(UserWarning, match="left this parameter out"):
        graph.load(proto, split_aliases=False).train()(X)


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_tie_that_looks_like_a_merge_trains_only_once_the_user_says(is_tied):
    module = tied(bias=False)
    if not is_tied:
        module[2] = copy.deepcopy(module[0])
    proto = exported(module)
    model = graph.load(proto)
    torch.testing.assert_close(model(X), module(X))
    for begin in (
        lambda: model(X).sum().backward(),
        lambda: graph.TrainingSession(model, "mse", graph.SGD()),
        lambda: model.train()(X),
    ):
        with pytest.raises(graph.ModelError, match=r"(?s)split_aliases=True.*split_aliases=False"):
            begin()
    require_same_training(graph.load(proto, split_aliases=not is_tied), module)


def test_merges_whose_aliases_a_simplifier_removed_are_asked_about():
    module = encoder(2)
    proto = exported(module)
    aliases = {n.output[0]: n.input[0] for n in proto.graph.node if n.op_type == "Identity"}
    for node in list(proto.graph.node):
        node.input[:] = [aliases.get(name, name) for name in node.input]
        if node.output[0] in aliases:
            proto.graph.node.remove(node)
    with pytest.raises(graph.ModelError, match="is read by 2 nodes"):
        graph.load(proto).train()(X)
    require_same_training(graph.load(proto, split_aliases=True), module)


def test_names_split_exactly_those_tensors():
    proto = exported(encoder())
    assert count(graph.load(proto, split_aliases=[])) == 2176
    assert count(graph.load(proto, split_aliases="*.linear1.bias")) == 2176 + 3 * 32


def test_guesses_are_reported_once_and_only_until_the_user_chooses():
    proto = exported(Buffers(), do_constant_folding=False)
    model = graph.load(proto).train()
    guesses = {each.name: each.trains for each in model.report() if each.guessed}
    frozen = dict.fromkeys(["table", "center", "spread", "out_std"], False)
    assert guesses == {"gate": True, "heat": True} | frozen
    with pytest.warns(UserWarning, match=r"trains  gate  \[1\].*a guess"):
        model(X)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model(X)
        graph.load(proto, trainable=["layer.*", "gate"]).train()(X)
