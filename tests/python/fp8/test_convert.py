import copy
import pickle
import weakref

import pytest
import torch
from torch import nn

from fp8.cast_reference import error
from fp8.optim_support import taken
from pumice import fp8
from pumice.fp8 import Recipe, ScaledTensor

DELAYED = Recipe(scaling="delayed")


def stack(count=2):
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(count)))


def test_modules_parameters_and_optimizers_carry_over():
    model, x, calls = stack(), torch.randn(4, 8), []
    with torch.no_grad():
        expected = model(x)
    layer, weight = model[0], model[0].weight
    weight.note = "kept"
    layer.register_forward_hook(lambda *_: calls.append(1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    assert fp8.convert(model) is model
    assert (model[0], model[0].weight.note) == (layer, "kept")
    assert model[0].weight is weight
    assert isinstance(layer, fp8.Linear)
    assert type(weight) is nn.Parameter
    assert taken(model)[0].weight is weight
    assert (weight.format, weight.note) == ("float16", "kept")
    output, before = model(x), weight.float()
    assert 0 < error(output, expected) < 0.1
    output.sum().backward()
    optimizer.step()
    assert calls == [1]
    assert error(before - weight.float(), 0.1 * weight.grad) < 0.01


def test_tied_stay_tied_and_frozen_stay_frozen():
    model = nn.Sequential(nn.Embedding(8, 8), *stack(4))
    model[1].weight = model[2].weight
    model[3].weight.requires_grad_(False)
    model[4].weight = model[0].weight
    taken(fp8.convert(model))
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        each(torch.arange(8)).sum().backward()
        assert each[1].weight is each[2].weight
        assert isinstance(each[1].weight, ScaledTensor)
        assert each[1].weight.grad.any()
        assert (type(each[3].weight), each[3].weight.grad) == (nn.Parameter, None)
        assert each[4].weight is each[0].weight
        assert type(each[0].weight) is nn.Parameter


def test_a_bare_layer_is_copied_and_others_can_be_skipped():
    bare = nn.Linear(4, 4)
    assert isinstance(fp8.convert(bare), fp8.Linear)
    assert (type(bare), type(bare.weight)) == (nn.Linear, nn.Parameter)
    model = fp8.convert(stack(), skip=lambda name, _: name == "1")
    assert [type(layer) for layer in model] == [fp8.Linear, nn.Linear]


def test_what_is_left_is_reported(recwarn):
    experts = nn.Module()
    experts.weights = nn.Parameter(torch.zeros(14, 8, 8))
    fp8.convert(nn.Sequential(nn.Embedding(999, 8), *stack()), skip=lambda name, _: name == "1")
    assert not recwarn
    with pytest.warns(UserWarning, match=r"88% of the weights .*: Module \(88%\)"):
        fp8.convert(nn.Sequential(stack(), experts))
    with pytest.warns(UserWarning, match="100% of the weights .* MultiheadAttention"):
        attention = fp8.convert(nn.MultiheadAttention(8, 2))
    assert not isinstance(attention.out_proj, fp8.Linear)


def test_a_refusal_changes_nothing():
    model = stack()
    model[1].double()
    with pytest.raises(ValueError, match=r"layer '1': its weight is torch\.float64"):
        fp8.convert(model)
    assert (type(model[0]), type(model[0].weight)) == (nn.Linear, nn.Parameter)


def test_a_weight_that_cannot_be_replaced_stays_ordinary_and_trains():
    model, calls = fp8.convert(stack(3)), []
    node = torch.autograd.graph.get_gradient_edge(model[2].weight).node
    node.register_prehook(calls.append)
    model[0].weight.register_hook(calls.append)
    view = model[1].weight.t()
    optimizer, before = fp8.AdamW(model.parameters()), view.clone()
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
    assert [type(layer.weight) for layer in model] == [nn.Parameter] * 3
    assert len(calls) == 2
    assert (view != before).all()


def test_an_optimizer_built_before_converting_takes_the_weights_too():
    model = stack()
    optimizer = fp8.AdamW(model.parameters())
    loss = fp8.convert(model)(torch.randn(4, 8)).sum()
    loss.backward()
    optimizer.step()
    assert (model[0].weight.format, model[0].weight._store.plain) == ("float16", None)


@pytest.mark.parametrize(
    "change", [nn.Module.bfloat16, nn.Module.float, lambda model: model.to(torch.float16)]
)
def test_changing_the_dtype_keeps_the_formats(device, change):
    model = taken(fp8.convert(stack(), DELAYED))
    model(torch.randn(4, 8)).sum().backward()
    layer, weight = model[0], model[0].weight
    weight.note = "kept"
    payload, history = weight.payload.clone(), layer.input_history.clone()
    held = weakref.ref(weight)
    change(model).to(device)
    assert layer.weight is held()
    assert list(layer._parameters) == ["weight", "bias"]
    assert (weight.dtype, weight.grad.format, weight.note) == (layer.bias.dtype, "e4m3", "kept")
    assert torch.equal(weight.payload.cpu(), payload)
    assert torch.equal(layer.input_history.cpu(), history)
    assert model(torch.randn(4, 8).to(layer.bias)).dtype == layer.bias.dtype


def test_a_model_can_start_on_the_meta_device():
    with torch.device("meta"):
        model = fp8.convert(stack(), DELAYED)
    model.to_empty(device="cpu")
    for layer in model:
        layer.reset_parameters()
    assert taken(model)[0].weight.format == "float16"
    assert 0.1 < model[0].weight.float().std() < 0.3
    assert model(torch.randn(4, 8)).isfinite().all()


@pytest.mark.parametrize("assign", [False, True])
def test_state_moves_to_and_from_an_unconverted_model(assign):
    plain, model = stack(), taken(fp8.convert(stack(), DELAYED))
    model.load_state_dict(plain.state_dict(), assign=assign)
    assert torch.equal(model[0].weight, plain[0].weight)
    exported = fp8.export_state_dict(model)
    assert {type(value) for value in exported.values()} == {torch.Tensor}
    plain.load_state_dict(exported)
    assert torch.equal(plain[1].weight, model[1].weight.float())


@pytest.mark.slow
@pytest.mark.parametrize("scaling", ["current", "row"])
def test_gpt2_and_its_conv1d(scaling, tmp_path):
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=32, vocab_size=50, n_positions=16)
    plain = transformers.GPT2LMHeadModel(config).eval()
    model = fp8.convert(copy.deepcopy(plain), Recipe(scaling=scaling))
    model = taken(pickle.loads(pickle.dumps(model)))
    tokens = torch.randint(50, (4, 16))
    for each in (plain, model):
        each(tokens, labels=tokens).loss.backward()
    layer = model.transformer.h[0].mlp.c_fc
    assert isinstance(layer, transformers.pytorch_utils.Conv1D)
    assert (layer.weight.shape, layer.weight.grad.format) == ((32, 128), "e4m3")
    assert model.lm_head.weight is model.transformer.wte.weight
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert error(ours.grad, theirs.grad) < 0.2
    model.save_pretrained(tmp_path)
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    assert torch.equal(loaded.transformer.h[0].mlp.c_fc.weight, layer.weight.float())
