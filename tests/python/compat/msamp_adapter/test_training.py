"""One process, without DeepSpeed."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

from compat.msamp_adapter.support import Network, assert_tracks, loss_of, train, values_of
from pumice.compat import _msamp as msamp
from pumice.compat._apex.optimizers import FusedAdam
from pumice.compat._msamp.common.dtype import Dtypes
from pumice.compat._msamp.nn import FP8Linear, LinearReplacer, ScalingModule, ScalingParameter
from pumice.compat._msamp.optim import DSAdam, LBAdam, LBAdamW


def initialized(level="O2", seed=0):
    model = Network(seed)
    return msamp.initialize(model, torch.optim.AdamW(model.parameters(), lr=3e-3), level)


def test_a_bare_linear_gives_a_new_layer():
    linear = nn.Linear(5, 3)
    linear.weight.tag = linear.tag = "kept"
    layer = LinearReplacer.replace(linear)
    assert type(linear) is nn.Linear
    assert isinstance(layer, FP8Linear)
    assert isinstance(layer.weight, ScalingParameter)
    assert layer.weight.tag == layer.tag == "kept"
    assert torch.equal(layer.weight.float(), linear.weight.cast(Dtypes.kfloat16).float())
    assert layer.bias.data_ptr() != linear.bias.data_ptr()
    layer(torch.randn(2, 5)).sum().backward()
    assert layer.weight.grad.qtype == Dtypes.kfloat8_e4m3


def test_the_constructor_takes_ms_amps_arguments():
    layer = FP8Linear(4, 2, False, Dtypes.kfloat8_e4m3)
    assert (layer.bias, layer.weight.qtype) == (None, Dtypes.kfloat8_e4m3)
    with pytest.raises(ValueError, match="weight_qtype"):
        FP8Linear(4, 2, weight_qtype=Dtypes.kfloat8_e5m2)


@pytest.mark.parametrize(
    "qtype", [Dtypes.kfloat16, Dtypes.kfloat8_e4m3, Dtypes.kbfloat16, Dtypes.kfloat32], ids=int
)
def test_every_type_of_weight_computes_alike_through_f_linear(qtype):
    first, x = LinearReplacer.replace(nn.Linear(16, 8), qtype), torch.randn(2, 3, 16)
    for layer in (first, copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        assert isinstance(layer, ScalingModule)
        assert isinstance(layer.weight, ScalingParameter)
        assert layer.weight.qtype == qtype
        output = nn.functional.linear(x, layer.weight, bias=layer.bias)
        assert torch.equal(output, layer(x))
        before = layer.weight.detach().float().clone()
        output.sum().backward()
        LBAdamW(layer.parameters(), 0.1).step()
        assert (layer.weight.float() != before).all()


def test_a_scaling_module_holds_scaling_parameters():
    module = ScalingModule()
    module.weight = ScalingParameter(torch.ones(2).cast(Dtypes.kfloat16))
    assert [each.qtype for each in module.to("cpu").parameters()] == [Dtypes.kfloat16]


def test_tied_frozen_and_marked_layers():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    model[1].weight = model[0].weight
    model[2].requires_grad_(False)
    model[3].use_fp32_linear = True
    converted, optimizer = msamp.initialize(model)
    assert converted is model
    assert model[1].weight is model[0].weight
    assert type(model[3]) is nn.Linear
    before = [layer.weight.float().clone() for layer in model]
    model(torch.randn(4, 8)).square().sum().backward()
    optimizer.step()
    moved = [not torch.equal(a.weight.float(), b) for a, b in zip(model, before, strict=True)]
    assert moved == [True, True, False, True]


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(
    ("original", "reference", "low_bit"),
    [
        (torch.optim.AdamW, torch.optim.AdamW, LBAdamW),
        (torch.optim.Adam, torch.optim.Adam, LBAdam),
        (FusedAdam, torch.optim.AdamW, DSAdam),
    ],
)
def test_initialize_keeps_the_rule_and_the_groups(level, original, reference, low_bit):
    def optimizer_for(model, kind):
        groups = [
            {"params": model.body.parameters()},
            {"params": [model.branch.weight], "lr": 1e-2},
        ]
        return kind(groups, lr=3e-3, betas=(0.8, 0.99), weight_decay=0.3)

    model, expected = Network(), Network()
    model, optimizer = msamp.initialize(model, optimizer_for(model, original), level)
    assert type(optimizer) is low_bit
    train(model, optimizer, range(10))
    train(expected, optimizer_for(expected, reference), range(10))
    assert_tracks(values_of(model), values_of(expected), values_of(Network()), 0.15)
    moments = optimizer.state[model.branch.weight].values()
    size = sum(each.nbytes for each in moments) / model.branch.weight.numel()
    assert size == pytest.approx({"O1": 8, "O2": 3}[level], abs=0.05)


MOMENTS = [torch.uint8, torch.int8, torch.float16, torch.float32]


@pytest.mark.parametrize("qtype", [Dtypes.kfloat16, Dtypes.kfloat8_e4m3, Dtypes.kfloat32], ids=int)
@pytest.mark.parametrize("first", MOMENTS, ids=str)
@pytest.mark.parametrize("second", MOMENTS, ids=str)
def test_every_combination_of_types_tracks_adamw(qtype, first, second):
    plain = nn.Parameter(torch.randn(4096) * 0.02)
    start, weight = plain.detach().clone(), ScalingParameter(plain.detach().cast(qtype))
    ours = LBAdamW([weight], 1e-2, exp_avg_dtype=first, exp_avg_sq_dtype=second)
    theirs = torch.optim.AdamW([plain], 1e-2)
    drift = torch.randn(4096)
    for _ in range(8):
        weight.grad = (drift + torch.randn(4096)).cast(Dtypes.kfloat8_e4m3)
        plain.grad = weight.grad.float()
        ours.step()
        theirs.step()
    assert_tracks(weight.float(), plain, start, 0.12)


def test_grad_scaler_steps_and_skips():
    model, optimizer = initialized()
    scaler = torch.amp.GradScaler("cpu", 1024.0)
    for factor, unscales in ((1, False), (torch.inf, False), (1, True), (torch.inf, True)):
        before, scale = values_of(model), scaler.get_scale()
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            loss = loss_of(model, 0)
        scaler.scale(loss * factor).backward()
        if unscales:
            scaler.unscale_(optimizer)
            assert (msamp.clip_grad_norm_(model.parameters(), 1.0) < 5) == (factor == 1)
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(values_of(model), before) == (factor != 1)
        assert scaler.get_scale() == (scale if factor == 1 else scale / 2)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_checkpoint_resumes_bit_for_bit(level):
    model, optimizer = initialized(level)
    train(model, optimizer, range(20))
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    file.seek(0)
    resumed = initialized(level, seed=1)
    for each, saved in zip(resumed, torch.load(file, weights_only=True), strict=True):
        each.load_state_dict(saved)
    runs = [(model, optimizer), resumed, copy.deepcopy((model, optimizer))]
    for run in runs:
        train(*run, range(20, 24))
    assert all(torch.equal(values_of(other), values_of(model)) for other, _ in runs[1:])


@pytest.mark.filterwarnings("error")
def test_a_scheduler_built_before_initialize_still_sets_the_rate():
    model = Network()
    original = torch.optim.AdamW(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(original, 0.5)
    model, optimizer = msamp.initialize(model, original)
    scheduler.step()
    optimizer.load_state_dict(optimizer.state_dict())
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.25


def stepped(model, kind):
    optimizer = kind(model.parameters())
    train(model, optimizer, [0])
    return optimizer


def test_initialize_keeps_the_optimizers_state():
    model = Network()
    original = stepped(model, torch.optim.Adam)
    expected = original.state[model.branch.weight]["exp_avg"].clone()
    model, optimizer = msamp.initialize(model, original)
    assert torch.equal(optimizer.state[model.branch.weight]["exp_avg"], expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda model: {"opt_level": "O3"}, "opt_level"),
        (lambda model: {"use_te": True}, "use_te"),
        (lambda model: {"optimizer": torch.optim.SGD(model.parameters())}, "SGD"),
        (
            lambda model: {"optimizer": torch.optim.Adam(model.parameters(), amsgrad=True)},
            "amsgrad",
        ),
        (lambda model: {"optimizer": stepped(model, FusedAdam)}, "already has state"),
    ],
)
def test_initialize_refuses_before_it_converts(arguments, message):
    model = Network()
    with pytest.raises(ValueError, match=message):
        msamp.initialize(model, **arguments(model))
    assert type(model.branch) is nn.Linear


def test_an_unknown_type_of_moment_is_refused_by_name():
    with pytest.raises(ValueError, match="exp_avg_dtype"):
        LBAdamW(Network().parameters(), exp_avg_dtype=torch.bfloat16)


@pytest.mark.parametrize("setting", [{"amsgrad": True}, {"tensor_scale": False}])
def test_settings_without_an_effect_warn_once(setting):
    weights = [torch.ones(3), torch.ones(3)]
    with pytest.warns(UserWarning, match=f"{next(iter(setting))}=.* has no effect") as seen:
        first = LBAdamW(weights[:1], 0.1, betas=(0.5, 0.5), **setting)
    assert len(seen) == 1
    for weight, optimizer in zip(
        weights, (first, LBAdamW(weights[1:], 0.1, betas=(0.5, 0.5))), strict=True
    ):
        for size in 8, 1, 1:
            weight.grad = torch.full((3,), float(size))
            optimizer.step()
    assert torch.equal(*weights)


@pytest.mark.parametrize(("set_to_none", "moves"), [(None, True), (False, True), (True, False)])
def test_a_layer_that_misses_a_pass_steps_on_its_zeroed_gradient(set_to_none, moves):
    layer = LinearReplacer.replace(nn.Linear(16, 8))
    optimizer = LBAdamW(layer.parameters(), 0.1, weight_decay=0)
    values = [[each.detach().float().clone() for each in layer.parameters()]]
    layer(torch.ones(2, 16)).sum().backward()
    for _ in range(2):
        optimizer.step()
        optimizer.zero_grad(set_to_none)
        values.append([each.detach().float().clone() for each in layer.parameters()])
    # Adam's second direction, after the gradients g and 0.
    expected = 0.1 * (0.09 / 0.19) / (0.000999 / 0.001999) ** 0.5 if moves else 0
    for before, after in zip(values[1], values[2], strict=True):
        torch.testing.assert_close(
            before - after, torch.full_like(after, expected), atol=1e-3, rtol=0
        )
