import copy
import importlib
import itertools
import pickle

import pytest
import torch
from torch import nn

import pumice.nn
from nn.norm_reference import BF16, DTYPES, F32, TOLERANCE, assert_accurate, error
from pumice.nn import convert_norms


def hugging_face(model, name):
    return getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)


def randomized(module):
    for parameter in module.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    return module


def test_conversion_keeps_modules_parameters_hooks_and_keys():
    model = randomized(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.RMSNorm(8, eps=0.1)))
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    calls = []
    model[0].register_forward_hook(lambda *_: calls.append("hook"))
    x = torch.randn(3, 8)
    expected, before = model(x), model.state_dict(keep_vars=True)

    assert convert_norms(model, memory_efficient=True) == ["0", "2"]
    assert [type(each) for each in model] == [pumice.nn.LayerNorm, nn.Linear, pumice.nn.RMSNorm]
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[key] is before[key] for key in before)
    assert model[0].memory_efficient
    assert_accurate([model(x)], [expected])
    assert calls == ["hook", "hook"]
    assert convert_norms(model) == []


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("llama", "LlamaRMSNorm"),  # casts, then scales
        ("olmo2", "Olmo2RMSNorm"),  # scales, then casts
        ("gemma", "GemmaRMSNorm"),  # 1 + weight, and `eps`
        ("t5", "T5LayerNorm"),  # an RMSNorm, in the weight's dtype
        ("cohere", "CohereLayerNorm"),  # centred
    ],
)
def test_hugging_face_norms_keep_their_values_gradients_and_dtypes(model, name):
    kind = hugging_face(model, name)
    for dtype, weight_dtype in itertools.product(DTYPES, repeat=2):
        original = randomized(kind(32, eps=0.01)).to(weight_dtype)
        converted = copy.deepcopy(original)
        assert convert_norms(converted) == [""]
        x = (0.2 * torch.randn(4, 5, 32) + 0.1).to(dtype).requires_grad_()
        grad = torch.randn(4, 5, 32)
        results = []
        for module in converted, original:
            output = module(x)
            results.append([output, *torch.autograd.grad(output, [x, module.weight], grad)])
        assert "NormBackward" in results[0][0].grad_fn.name()
        for actual, expected in zip(*results, strict=True):
            assert actual.dtype == expected.dtype
            assert error(actual, expected) <= 2 * max(TOLERANCE[dtype], TOLERANCE[weight_dtype])


def test_a_converted_class_keeps_its_name_and_survives_copying():
    kind = hugging_face("llama", "LlamaRMSNorm")
    module = randomized(kind(16))
    convert_norms(module)
    x = torch.randn(2, 16)
    for clone in copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert type(clone) is type(module)
        assert torch.equal(clone(hidden_states=x), module(x))
    assert isinstance(module, kind)
    assert repr(module).startswith("LlamaRMSNorm(")
    assert convert_norms(module) == []
    assert torch.equal(torch.compile(module, fullgraph=True, backend="eager")(x), module(x))


def test_a_stored_pickle_of_a_converted_norm_loads():
    stored = (
        b"cpumice.nn._convert\n_blank\n(ctransformers.models.llama.modeling_llama\nLlamaRMSNorm\n"
        b"cpumice.nn._recognize\nRecipe\n)\x81(Veps_name\nVvariance_epsilon\nVcentered\nI00\n"
        b"Vadds_one\nI00\nVoutput_like\nVpromoted\ndbtR."
    )
    module = randomized(hugging_face("llama", "LlamaRMSNorm")(16))
    convert_norms(module)
    assert type(pickle.loads(stored)) is type(module)


def test_a_converted_class_can_make_a_new_norm():
    kind, x = hugging_face("llama", "LlamaRMSNorm"), torch.randn(2, 16)
    module = kind(8)
    convert_norms(module)
    assert_accurate([type(module)(16)(x)], [kind(16)(x)])


def test_a_whole_llama_gives_the_same_loss_and_gradients():
    config = importlib.import_module("transformers").LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    original = hugging_face("llama", "LlamaForCausalLM")(config)
    converted = copy.deepcopy(original)
    assert len(convert_norms(converted)) == 5
    tokens = torch.randint(50, (2, 9))
    results = []
    for model in converted, original:
        loss = model(tokens, labels=tokens).loss
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    assert_accurate(*results, slack=4)


class Plain(nn.Module):
    def __init__(self, shape=(16,)):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(shape))
        self.eps = 1e-6

    def _norm(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return (self._norm(x.float()) * self.weight).type_as(x)


def variant(**methods):
    return type("RMSNorm", (Plain,), methods)()


def with_own_forward():
    module = nn.LayerNorm(16)
    module.forward = module.forward
    return module


class Subclass(nn.LayerNorm):
    def forward(self, x):
        return 2 * super().forward(x)


@torch.no_grad()
def constant_scale(module, x):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + module.eps)


ONE = torch.ones(())
LOOKALIKES = {
    "eps outside the root": lambda: variant(
        _norm=lambda self, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.eps)
    ),
    "fixed eps": lambda: variant(
        _norm=lambda self, x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    ),
    "second dimension": lambda: variant(
        _norm=lambda self, x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + self.eps)
    ),
    "third dimension": lambda: variant(
        _norm=lambda self, x: x * torch.rsqrt(x.pow(2).mean(2, keepdim=True) + self.eps)
    ),
    "detached": lambda: variant(
        _norm=lambda self, x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps).detach()
    ),
    "clamped": lambda: variant(
        forward=lambda self, x: (self._norm(x.float()) * self.weight).clamp(-99, 99).type_as(x)
    ),
    "by length": lambda: variant(
        forward=lambda self, x: Plain.forward(self, x if x.shape[-1] < 99 else -x)
    ),
    "by value": lambda: variant(
        forward=lambda self, x: Plain.forward(self, x if x.mean() < 1e9 else -x)
    ),
    "by mode": lambda: variant(
        forward=lambda self, x: Plain.forward(self, x if self.training else -x)
    ),
    "no_grad": lambda: variant(_norm=lambda self, x: x * constant_scale(self, x)),
    "another tensor": lambda: variant(_norm=lambda self, x: Plain._norm(self, x) * ONE),
    "float32 output": lambda: variant(forward=lambda self, x: self._norm(x.float()) * self.weight),
    "a weight for each head": lambda: Plain((4, 16)),
    "one weight for all": lambda: Plain((1,)),
    "gated": lambda: hugging_face("mamba2", "Mamba2RMSNormGated")(16, group_size=8),
    "float64": lambda: nn.LayerNorm(16, dtype=torch.float64),
    "subclass": lambda: Subclass(16),
    "own forward": with_own_forward,
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_are_left_alone(name):
    module = LOOKALIKES[name]()
    kind = type(module)
    assert convert_norms(module) == []
    assert type(module) is kind


def test_recognition_touches_neither_weights_nor_random_state():
    with torch.device("meta"), torch.autocast("cpu", BF16):
        module, state = Plain(), torch.get_rng_state()
        assert convert_norms(module) == [""]
    assert (module.weight.is_meta, module.weight.dtype, module.eps) == (True, F32, 1e-6)
    assert torch.equal(torch.get_rng_state(), state)
