import copy
import pickle
import weakref

import pytest
import torch
from torch import nn

from fp8.cast_reference import error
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
    fp8.convert(model)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        each(torch.arange(8)).sum().backward()
        assert each[1].weight is each[2].weight
        assert isinstance(each[1].weight, ScaledTensor)
        assert each[1].weight.grad.any()
        assert each[3].weight.grad is None
        assert each[4].weight is each[0].weight
        assert type(each[0].weight) is nn.Parameter


def test_a_bare_layer_is_copied_and_others_can_be_skipped():
    bare = nn.Linear(4, 4)
    assert isinstance(fp8.convert(bare), fp8.Linear)
    assert (type(bare), type(bare.weight)) == (nn.Linear, nn.Parameter)
    model = fp8.convert(stack(), skip=lambda name, _: name == "1")
    assert [type(layer) for layer in model] == [fp8.Linear, nn.Linear]
    attention = fp8.convert(nn.MultiheadAttention(8, 2))
    assert type(attention.out_proj.weight) is nn.Parameter


def test_a_refusal_changes_nothing():
    model = stack()
    model[1].double()
    with pytest.raises(ValueError, match=r"layer '1': its weight is torch\.float64"):
        fp8.convert(model)
    view = model[1].float().weight.t()
    with pytest.raises(RuntimeError, match=r"'1\.weight' is held by a view"):
        fp8.convert(model)
    del view
    assert (type(model[0]), type(model[0].weight)) == (nn.Linear, nn.Parameter)


@pytest.mark.parametrize(
    "change", [nn.Module.bfloat16, nn.Module.float, lambda model: model.to(torch.float16)]
)
def test_changing_the_dtype_keeps_the_formats(device, change):
    model = fp8.convert(stack(), DELAYED)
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
    assert model[0].weight.format == "float16"
    assert 0.1 < model[0].weight.float().std() < 0.3
    assert model(torch.randn(4, 8)).isfinite().all()


@pytest.mark.parametrize("assign", [False, True])
def test_state_moves_to_and_from_an_unconverted_model(assign):
    plain, model = stack(), fp8.convert(stack(), DELAYED)
    model.load_state_dict(plain.state_dict(), assign=assign)
    assert model[0].weight.format == "float16"
    assert error(model[0].weight, plain[0].weight) < 2**-11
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
    model = pickle.loads(pickle.dumps(model))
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
