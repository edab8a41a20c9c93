import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import rotate_half

import pumice
from prepare.support import assert_close, batch, counting, gradients, prepared_copy, step, twins


class LlamaMLP(nn.Module):
    def __init__(self, activation=nn.SiLU):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(8, 8) for _ in range(3))
        self.both, self.act_fn, self.limit = nn.Linear(8, 16), activation(), None

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def mlp(forward):
    return lambda: type("LlamaMLP", (LlamaMLP,), {"forward": forward})()


def gate(m, x):
    return m.act_fn(m.gate_proj(x))


def second_half_gates(m, x):
    up, gate = m.both(x).chunk(2, dim=-1)
    return m.down_proj(up * F.gelu(gate, approximate="tanh"))


def keeps_its_hidden_state(m, x):
    m.hidden = gate(m, x) * m.up_proj(x)
    return m.down_proj(m.hidden)


def halves_the_batch(m, x):
    first, second = m.up_proj(x).chunk(2)
    return m.down_proj(m.act_fn(first) * second)


FLAGS = {"negate": False}


def by_flag(x):
    return -x if FLAGS["negate"] else x


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: F.silu(x))
    backward = staticmethod(lambda ctx, grad: grad)


def plain(m, x):
    return m.down_proj(gate(m, x) * m.up_proj(x))


def without_dropout():
    model = mlp(lambda m, x: m.drop(plain(m, x)) if m.drop else plain(m, x))()
    model.register_module("drop", None)
    return model


class Clipped(nn.SiLU):
    def forward(self, x):
        return F.silu(x).clamp(max=1000)


class Quick(nn.SiLU):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


GATED = {
    "plain": LlamaMLP,
    "gelu": lambda: LlamaMLP(nn.GELU),
    "exchanged": mlp(lambda m, x: m.down_proj(m.gate_proj(x) * m.act_fn(m.up_proj(x)))),
    "function": mlp(lambda m, x: m.down_proj(F.silu(m.gate_proj(x)) * m.up_proj(x))),
    "second half": mlp(second_half_gates),
}
NOT_GATED = {
    "relu": lambda: LlamaMLP(nn.ReLU),
    "clipped far out": lambda: LlamaMLP(Clipped),
    "another slope": lambda: LlamaMLP(Quick),
    "sum": mlp(lambda m, x: m.down_proj(gate(m, x) + m.up_proj(x))),
    "scaled": mlp(lambda m, x: m.down_proj(gate(m, x) * m.up_proj(x) * 1.0001)),
    "residual": mlp(lambda m, x: x + m.down_proj(gate(m, x) * m.up_proj(x))),
    "detached": mlp(lambda m, x: m.down_proj(gate(m, x) * m.up_proj(x).detach())),
    "no_grad": mlp(lambda m, x: m.down_proj(torch.no_grad()(gate)(m, x) * m.up_proj(x))),
    "own precision": mlp(torch.autocast("cpu", enabled=False)(LlamaMLP.forward)),
    "by mode": mlp(lambda m, x: LlamaMLP.forward(m, x) if m.training else x),
    "by setting": mlp(lambda m, x: LlamaMLP.forward(m, x.clamp(m.limit) if m.limit else x)),
    "by length": mlp(lambda m, x: LlamaMLP.forward(m, x if len(x) < 4 else -x)),
    "by getattr": mlp(lambda m, x: -plain(m, x) if hasattr(m, "limit") else plain(m, x)),
    "by a child": mlp(lambda m, x: plain(m, -x if isinstance(m.up_proj, nn.Linear) else x)),
    "by a global": mlp(lambda m, x: plain(m, by_flag(x))),
    "by grad mode": mlp(lambda m, x: plain(m, x) if torch.is_grad_enabled() else x),
    "own gradient": mlp(
        lambda m, x: m.down_proj(StraightThrough.apply(m.gate_proj(x)) * m.up_proj(x))
    ),
    "absent child": without_dropout,
    "side effect": mlp(keeps_its_hidden_state),
    "halved batch": mlp(halves_the_batch),
}


def compare(model):
    """The calls that a prepared copy makes, given that it computes the same."""
    x, found = 3 * torch.randn(4, 5, 8), []
    prepared = prepared_copy(model)
    with counting() as calls:
        for each in prepared, model:
            output = each(x)
            output.square().sum().backward()
            found.append([output, gradients(each)])
    assert_close(*found)
    return calls


@pytest.mark.parametrize("name", GATED | NOT_GATED)
def test_an_mlp_is_fused_only_if_it_is_just_a_gate(name):
    assert compare((GATED | NOT_GATED)[name]())["swiglu"] == (name in GATED)


class Swish(nn.Module):
    def __init__(self):
        super().__init__()
        self.beta = 1.0

    def forward(self, x):
        return x * torch.sigmoid(self.beta * x)


@pytest.mark.parametrize(
    ("activation", "name", "value"), [(Swish, "beta", 2.0), (nn.GELU, "approximate", "tanh")]
)
def test_an_activation_follows_its_settings(activation, name, value):
    model, x = LlamaMLP(activation), 3 * torch.randn(4, 8)
    prepared = prepared_copy(model)
    with counting() as calls:
        prepared(x)
        for each in prepared, model:
            setattr(each.act_fn, name, value)
        assert_close(prepared(x), model(x), tolerance=1e-6)
    assert calls["swiglu"] == 1


def rms(m, x, eps):
    z = x.float()
    return (m.weight * z * torch.rsqrt(z.square().mean(-1, keepdim=True) + eps)).type_as(x)


NORMS = {
    "plain": lambda m, x: rms(m, x, m.eps),
    "by getattr": lambda m, x: rms(m, x, m.eps) * getattr(m, "gain", 1),
    "by a global": lambda m, x: by_flag(rms(m, x, m.eps)),
    "least eps": lambda m, x: rms(m, x, m.eps if m.eps > 0.1 else 0.1),
    "by autocast": lambda m, x: x if torch.is_autocast_enabled("cpu") else rms(m, x, m.eps),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_converted_only_if_a_probe_sees_all_that_it_does(name):
    norm = type("RMSNorm", (nn.Module,), {"forward": NORMS[name]})()
    norm.weight, norm.eps, norm.gain = nn.Parameter(torch.randn(8)), 1e-6, 2
    assert bool(pumice.nn.convert_norms(norm)) == (name == "plain")


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("kind", [nn.Linear, nn.LayerNorm, nn.SiLU, LlamaMLP])
def test_a_patched_class_takes_effect(kind, when, monkeypatch):
    model, x, forward = nn.Sequential(nn.LayerNorm(8), LlamaMLP()), torch.randn(4, 8), kind.forward
    prepared = prepared_copy(model)
    monkeypatch.setattr(kind, "forward", functools.wraps(forward)(lambda m, x: -forward(m, x)))
    if when == "before":
        prepared = prepared_copy(model)
    assert_close([prepared(x), copy.deepcopy(prepared)(x)], [model(x)] * 2)


def test_a_later_parametrization_runs_once_a_call():
    layer, x, found = nn.Linear(8, 8).double(), torch.randn(4, 8).double(), []
    for each in prepared_copy(layer), layer:
        nn.utils.parametrize.register_parametrization(each, "weight", nn.Dropout(0.5))
        torch.manual_seed(1)
        found.append(each(x))
    assert_close(*found)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Registered(LlamaMLP):
    def __init_subclass__(cls):
        raise ValueError(f"{cls.__name__} is registered already")


def with_own_forward():
    layer = nn.Linear(8, 8)
    layer.forward = layer.forward
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubled(8, 8), "Doubled: a subclass of Linear"),
        (with_own_forward, "Linear: its forward was replaced"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), "is parametrized"),
        (Registered, "Registered: its class runs code for each subclass"),
        (lambda: nn.GroupNorm(1, 5), "GroupNorm: it was not shown to be a plain"),
    ],
)
def test_other_layers_are_left_and_reported(make, reason, capsys):
    layer = make()
    kind = type(layer)
    assert compare(layer) == ({"linear": 3} if kind is Registered else {})
    assert type(pumice.prepare(layer)) is kind
    assert reason in capsys.readouterr().out


def rotate(q, k, cos, sin):
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return tuple(x * cos + rotate_half(x) * sin for x in (q, k))


ROTATIONS = {
    "backwards": lambda q, k, cos, sin: rotate(q, k, cos, -sin),
    "query only": lambda q, k, cos, sin: (rotate(q, k, cos, sin)[0], k),
    "detached": lambda q, k, cos, sin: rotate(q, k.detach(), cos, sin),
    "by length": lambda q, k, cos, sin: rotate(q if q.shape[2] < 9 else -q, k, cos, sin),
    "from a place on": lambda q, k, cos, sin: rotate(
        torch.cat([q[:, :, :9], -q[:, :, 9:]], 2), k, cos, sin
    ),
    "clamped": lambda q, k, cos, sin: rotate(q.clamp(-99, 99), k, cos, sin),
}


@pytest.mark.parametrize("name", ROTATIONS)
def test_another_rotation_under_the_same_name_is_left(name, monkeypatch, capsys):
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", ROTATIONS[name])
    model, inputs = twins()[1], batch()
    prepared = prepared_copy(model)
    with counting() as calls:
        assert_close(step(prepared, inputs), step(model, inputs))
    assert (calls["rope"], calls["attention"]) == (0, 2)
    pumice.prepare(prepared)
    assert "rotary embedding that was not shown to be a plain rotation" in capsys.readouterr().out


def test_a_rotation_in_other_words_is_taken(monkeypatch):
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", rotate)
    models, inputs = twins(), batch()
    with counting() as calls:
        assert_close(*(step(model, inputs) for model in models))
    assert calls["rope"] == 4


def test_a_patched_helper_of_the_rotation_takes_effect(monkeypatch):
    (early, model), inputs = twins(), batch()
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x)
    for prepared in early, prepared_copy(model):
        assert_close(step(prepared, inputs), step(model, inputs))
