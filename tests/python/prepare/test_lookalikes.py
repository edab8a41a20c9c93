import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.llama import modeling_llama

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


ROTATE = modeling_llama.apply_rotary_pos_emb
ROTATIONS = {
    "backwards": lambda q, k, cos, sin: ROTATE(q, k, cos, -sin),
    "query only": lambda q, k, cos, sin: (ROTATE(q, k, cos, sin)[0], k),
    "detached": lambda q, k, cos, sin: ROTATE(q, k.detach(), cos, sin),
    "clamped": lambda q, k, cos, sin: ROTATE(q.clamp(-99, 99), k, cos, sin),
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
