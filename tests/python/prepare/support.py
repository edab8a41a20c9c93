"""Tiny transformers models, and comparisons of a prepared one with its unprepared twin."""

import copy
import math
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
import transformers

import pumice
from accuracy import relative_error
from pumice.nn import functional

WORDS = 83
OPERATORS = ("linear", "lora_linear", "linear_cross_entropy", "swiglu", "rope", "attention")

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ENCODER = _SIZES | _TEXT | {"intermediate_size": 48, "max_position_embeddings": 64}
_DECODER = _ENCODER | {"num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = _DECODER | {"num_experts_per_tok": 2, "output_router_logits": True}
_BART = {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}

MODELS = {
    "llama": ("LlamaForCausalLM", _DECODER | {"tie_word_embeddings": True}),
    "mistral": ("MistralForCausalLM", _DECODER | {"sliding_window": 4}),
    "qwen3": ("Qwen3ForCausalLM", _DECODER),
    "gemma2": (
        "Gemma2ForCausalLM",
        _DECODER | {"final_logit_softcapping": 0.5, "attn_logit_softcapping": 0.5},
    ),
    "phi3": ("Phi3ForCausalLM", _DECODER | {"partial_rotary_factor": 0.5}),
    "cohere": ("CohereForCausalLM", _DECODER | {"logit_scale": 3.0}),
    "glm": ("GlmForCausalLM", _DECODER),
    "granite": ("GraniteForCausalLM", _DECODER | {"logits_scaling": 0.25}),
    "gpt2": ("GPT2LMHeadModel", _SIZES | _TEXT | {"n_positions": 64}),
    "bloom": ("BloomForCausalLM", _SIZES | _TEXT),
    "mixtral": ("MixtralForCausalLM", _EXPERTS | {"num_local_experts": 4}),
    "gpt_oss": ("GptOssForCausalLM", _EXPERTS | {"num_local_experts": 4}),
    "bert": ("BertForMaskedLM", _ENCODER),
    "t5": ("T5ForConditionalGeneration", _T5 | _TEXT | {"decoder_start_token_id": 0}),
    "bart": ("BartForConditionalGeneration", _BART | _TEXT | {"d_model": 32}),
    "vit": (
        "ViTForImageClassification",
        _SIZES | {"intermediate_size": 48, "image_size": 8, "patch_size": 4, "num_labels": 5},
    ),
}


def build(family="llama", **settings):
    """A model in training mode without dropout, none of whose weights is zero or one."""
    name, defaults = MODELS[family]
    kind = getattr(transformers, name)
    config = kind.config_class(**(defaults | settings))
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float) and key not in settings:
            setattr(config, key, 0.0)
    model = kind(config)
    with torch.no_grad():
        for each in model.parameters():
            each.add_(0.1 * torch.randn_like(each))
        if family == "bart":
            model.final_logits_bias.normal_()
    return model.train()


def prepared_copy(model):
    return pumice.prepare(copy.deepcopy(model), verbose=False)


def twins(family="llama", **settings):
    model = build(family, **settings)
    return prepared_copy(model), model


def batch(family="llama", padding=None):
    if family == "vit":
        return {"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.tensor([1, 4])}
    tokens = torch.randint(3, WORDS, (2, 12))
    if padding is None:
        return {"input_ids": tokens, "labels": tokens.clone()}
    mask = torch.ones_like(tokens)
    mask[0, slice(None, 4) if padding == "left" else slice(-4, None)] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    if padding == "left":
        labels[0, 4] = -100  # it would be predicted from padding
    return {"input_ids": tokens * mask, "attention_mask": mask, "labels": labels}


def gradients(model):
    found = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    model.zero_grad()
    return torch.cat(found)


def step(model, inputs):
    """The loss, and all gradients as one vector."""
    loss = model(**inputs).loss
    loss.backward()
    return loss.detach(), gradients(model)


def assert_close(actual, expected, tolerance=2e-5):
    actual, expected = ([x] if isinstance(x, torch.Tensor) else x for x in (actual, expected))
    for found, wanted in zip(actual, expected, strict=True):
        assert found.dtype == wanted.dtype
        assert relative_error(found, wanted) <= tolerance


@contextmanager
def counting():
    """Counts the calls of each of Pumice's operators; `logits` counts products with the head."""
    calls = Counter()

    def counted(name, operator):
        def call(*args, **kwargs):
            calls["logits" if name == "linear" and len(args[1]) == WORDS else name] += 1
            return operator(*args, **kwargs)

        return call

    replacements = {name: counted(name, getattr(functional, name)) for name in OPERATORS}
    with mock.patch.multiple(functional, **replacements):
        yield calls


@contextmanager
def narrow_products(larger_than=-1):
    """Lists the products that torch computes in bfloat16, by their largest operand's elements."""
    found = []
    with torch.profiler.profile(record_shapes=True) as profile:
        yield found
    names = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "_grouped_mm", "_convolution")
    names += ("_scaled_dot_product_flash_attention_for_cpu",)
    for event in profile.profiler.kineto_results.events():
        if (
            event.name().removeprefix("aten::") in names
            and "c10::BFloat16" in event.dtypes()
            and max(map(math.prod, event.shapes())) > larger_than
        ):
            found.append(event.name())
