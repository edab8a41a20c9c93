import copy
import io
import math

import pytest
import torch
from torch import nn

import pumice.optim
from optim.support import gradient, weights
from pumice.optim import Muon, _orthogonal

SHAPES = [(48, 130), (130, 48), (7, 7)]


def train(optimizer, parameters, steps=range(4), before=lambda: None):
    """Returns how far each parameter moved."""
    start = [each.detach().clone() for each in parameters]
    for step in steps:
        for index, each in enumerate(parameters):
            each.grad = (3**step * gradient(each.shape, step, index)).to(each.dtype)
        before()
        optimizer.step()
    return [each.detach().float() - old for each, old in zip(parameters, start, strict=True)]


def assert_near(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize("has_bfloat16", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"nesterov": False, "momentum": 0.8, "adjust_lr_fn": "match_rms_adamw"},
        {"momentum": 0.0, "weight_decay": 3.0, "lr": torch.tensor(0.02)},
        {"ns_steps": 2, "ns_coefficients": (1.5, -0.5, 0.0), "eps": 100.0},
    ],
    ids=lambda each: "-".join(each),
)
def test_steps_as_torch_does(settings, has_bfloat16, monkeypatch):
    monkeypatch.setattr(_orthogonal, "_has_cpu_products", lambda _: has_bfloat16)
    theirs = weights(SHAPES[:2])
    expected = train(torch.optim.Muon(theirs, **settings), theirs)
    for bits in (32, 8):
        ours = weights(SHAPES[:2])
        # Torch's own bfloat16 products are a few percent off.
        assert_near(train(Muon(ours, state_bits=bits, **settings), ours), expected, 0.04)


def test_clips_and_keeps_torchs_momentum_while_that_is_scheduled():
    ours, theirs = weights(SHAPES), weights(SHAPES)
    own, other = Muon(ours, state_bits=32, max_grad_norm=200.0), torch.optim.Muon(theirs)
    for step, momentum in enumerate([0.5, 0.9, 0.7]):
        own.param_groups[0]["momentum"] = other.param_groups[0]["momentum"] = momentum
        train(own, ours, [step])
        train(other, theirs, [step], lambda: nn.utils.clip_grad_norm_(theirs, 200.0))
    for key, state in own.torch_state_dict()["state"].items():
        expected = other.state[theirs[key]]["momentum_buffer"]
        torch.testing.assert_close(state["momentum_buffer"], expected)


def test_24_bit_weights_follow_float32_ones():
    narrow = weights(SHAPES, dtype=torch.bfloat16)
    wide = [nn.Parameter(each.detach().float()) for each in narrow]
    start, optimizer = copy.deepcopy(wide), Muon(narrow, weight_bits=24)
    train(optimizer, narrow)
    joined = optimizer.float32_weights(nn.ParameterList(narrow)).values()
    moves = [new - old for new, old in zip(joined, start, strict=True)]
    assert_near(moves, train(Muon(wide), wide), 0.05)


def test_state_moves_to_torch_and_back():
    parameters = weights(SHAPES[:2])
    optimizer = Muon(parameters)
    train(optimizer, parameters, [3])
    assert optimizer.state[parameters[0]]["momentum_buffer_tapered"].dtype == torch.int8
    theirs, again = copy.deepcopy(parameters), copy.deepcopy(parameters)
    other, back = torch.optim.Muon(theirs), Muon(again)
    other.load_state_dict(optimizer.torch_state_dict())
    back.load_state_dict(other.state_dict())
    expected = train(optimizer, parameters, [0])
    assert_near(train(other, theirs, [0]), expected, 0.04)
    assert_near(train(back, again, [0]), expected, 0.04)
    with pytest.raises(ValueError, match="another optimizer"):
        pumice.optim.SGD(again, momentum=0.9).load_state_dict(optimizer.state_dict())


def language_model(head="lm_head"):
    torch.manual_seed(0)
    layers = {"table": nn.Embedding(80, 64), "up": nn.Linear(64, 96), "down": nn.Linear(96, 64)}
    return nn.ModuleDict(layers | {head: nn.Linear(64, 80, bias=False)})


def hidden_names(optimizer, model):
    hidden = {each for g in optimizer.param_groups if g["use_muon"] for each in g["params"]}
    return [name for name, each in model.named_parameters() if each in hidden]


@pytest.mark.parametrize("how", [lambda m: m, nn.Module.parameters, nn.Module.named_parameters])
def test_all_but_a_models_hidden_matrices_step_as_in_adamw(how):
    model, twin = language_model(), language_model()
    optimizer = Muon(how(model), lr=0.02, adamw_lr=0.003, adamw_betas=(0.8, 0.9), state_bits=32)
    assert hidden_names(optimizer, model) == ["up.weight", "down.weight"]
    adamw = torch.optim.AdamW(twin.parameters(), 0.003, (0.8, 0.9), weight_decay=0.1)
    ours, theirs = train(optimizer, [*model.parameters()]), train(adamw, [*twin.parameters()])
    assert_near(ours[::2] + ours[-1:], theirs[::2] + theirs[-1:], 1e-4)


def test_what_it_cannot_tell_is_not_guessed_silently():
    model = language_model(head="last")
    with pytest.warns(UserWarning, match="Muon: last.weight may be an embedding or a head"):
        assert hidden_names(Muon(model), model) == ["up.weight", "down.weight"]
    with pytest.warns(UserWarning, match="table.weight, last.weight may be"):
        Muon(list(model.named_parameters()))
    with pytest.raises(ValueError, match="without names"):
        Muon(list(model.parameters()))
    *rest, last = model.parameters()
    optimizer = Muon([{"params": rest, "use_muon": False}, {"params": last}])
    assert hidden_names(optimizer, model) == ["last.weight"]


def test_the_last_layer_of_a_sequence_is_its_head(recwarn):
    model = nn.Sequential(
        nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2)), nn.Tanh()
    )
    assert hidden_names(Muon(model), model) == ["0.weight", "1.0.weight"]
    assert not recwarn


@pytest.mark.parametrize("marks", [{}, {"use_muon": False}], ids=str)
def test_a_group_for_adamw_keeps_its_own_settings(marks):
    settings = {"lr": 0.003, "betas": (0.5, 0.6), "eps": 2.0, "weight_decay": 0.2}
    ours, theirs = weights([(37,)]), weights([(37,)])
    optimizer = Muon([{"params": ours, **marks, **settings}], adamw_lr=0.1)
    assert_near(train(optimizer, ours), train(torch.optim.AdamW(theirs, **settings), theirs), 1e-4)


@pytest.mark.parametrize("bits", [4, 8, 32])
def test_resumes_bit_for_bit_and_skips_a_step_that_is_not_finite(bits):
    model, file = language_model().bfloat16(), io.BytesIO()
    optimizer = Muon(model, lr=0.02, state_bits=bits, max_grad_norm=1.0, percentile_clipping=5)
    parameters = [*model.parameters()]
    train(optimizer, parameters, range(2))
    torch.save(optimizer.state_dict(), file)
    twin = copy.deepcopy(model)
    resumed = Muon(twin)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    moves = train(optimizer, parameters, [0], lambda: parameters[1].grad.fill_(math.inf))
    assert optimizer.step_skipped
    assert not any(each.any() for each in moves)
    assert_near(train(resumed, [*twin.parameters()]), train(optimizer, parameters), 0)


@pytest.mark.parametrize(
    "setting",
    [{"ns_steps": 100}, {"ns_coefficients": (1, 2)}, {"adjust_lr_fn": "x"}, {"momentum": 1.0}],
)
def test_a_bad_setting_is_refused(setting):
    with pytest.raises(ValueError, match=f"expected {next(iter(setting))} to be"):
        Muon(weights(SHAPES), **setting)


def test_a_flattened_matrix_is_refused_before_anything_changes():
    parameters = weights(SHAPES)
    optimizer = Muon(parameters)
    parameters[1].data = parameters[1].data.flatten()
    with pytest.raises(ValueError, match="to hold matrices"):
        train(optimizer, parameters)
    assert torch.equal(parameters[0], weights(SHAPES)[0])
