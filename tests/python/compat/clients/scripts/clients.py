"""A user's script, which knows nothing of Pumice. It runs the clients that its arguments name."""

import contextlib
import importlib.util
import sys
import traceback
from unittest import mock

import torch

# As in a script that prefers these where it finds them. From here on they are in sys.modules,
# which makes them hardest to hide from the clients.
with contextlib.suppress(ImportError):
    import apex.normalization
with contextlib.suppress(ImportError):
    import amp_C  # noqa: F401
with contextlib.suppress(ImportError):
    import bitsandbytes

TOKENS = torch.arange(32).view(4, 8)


def flat(tensors):
    return torch.cat([tensor.detach().float().flatten() for tensor in tensors])


def loss_and_gradients(model, loss):
    loss.backward()
    return flat([loss, *(p.grad for p in model.parameters() if p.grad is not None)])


def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes))


def own_imports():
    return {"apex": apex.normalization.__name__, "bitsandbytes": bitsandbytes.optim.__name__}


def compiled_probe():
    @torch.compile(backend="eager", fullgraph=True)
    def double(x):
        return x if importlib.util.find_spec("basalt") else 2 * x

    return {"doubled": double(torch.ones(1))}


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(64, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    config.decoder_start_token_id = 0
    T5ForConditionalGeneration(config).save_pretrained("t5")
    # Loading keeps some layers in float32, so the norms get inputs of both types.
    model = T5ForConditionalGeneration.from_pretrained("t5", dtype=torch.float16)
    return {"float16": loss_and_gradients(model, model(TOKENS, labels=TOKENS).loss)}


def trainer():
    from transformers import Trainer, TrainingArguments

    def distance_travelled(optim):
        model = tiny_llama()
        start = flat(model.parameters())
        arguments = TrainingArguments(
            "trainer", optim=optim, max_steps=3, use_cpu=True, report_to=[], save_strategy="no"
        )
        rows = [{"input_ids": row, "labels": row} for row in TOKENS]
        Trainer(model, arguments, train_dataset=rows).train()
        return flat(model.parameters()) - start

    results = {"adamw_torch": distance_travelled("adamw_torch")}
    if importlib.util.find_spec("bitsandbytes"):
        results["adamw_bnb_8bit"] = distance_travelled("adamw_bnb_8bit")
    return results


def answers():
    """What other libraries, which go on to use the 4-bit layers, are told by these."""
    import accelerate.utils
    import transformers.utils

    checks = transformers.utils.is_bitsandbytes_available, accelerate.utils.is_bnb_available
    return {"has bitsandbytes": torch.tensor([bool(check()) for check in checks])}


def peft_tuners():
    import peft

    layers = {"target_modules": ["q_proj", "v_proj"]}
    configs = {
        "lora": peft.LoraConfig(**layers),
        "dora": peft.LoraConfig(use_dora=True, **layers),
        "adalora": peft.AdaLoraConfig(total_step=4, **layers),
        "ia3": peft.IA3Config(feedforward_modules=[], **layers),
        "oft": peft.OFTConfig(oft_block_size=8, **layers),
        "vera": peft.VeraConfig(r=4, **layers),
        "loha": peft.LoHaConfig(**layers),
        "randlora": peft.RandLoraConfig(**layers),
        "road": peft.RoadConfig(**layers),
    }
    results = {}
    for name, config in configs.items():
        model = peft.get_peft_model(tiny_llama(), config)
        results[name] = loss_and_gradients(model, model(TOKENS, labels=TOKENS).loss)
    return results


def timm_norms():
    import timm

    timm.layers.set_fast_norm()
    results = {}
    for norm in ("layernorm", "rmsnorm"):
        sizes = {"img_size": 16, "embed_dim": 24, "depth": 1, "num_classes": 2}
        model = timm.create_model("vit_tiny_patch16_224", norm_layer=norm, **sizes)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(torch.randn(2, 3, 16, 16)).sum()
        results[norm] = loss_and_gradients(model, loss)
    return results


def timm_optimizers():
    import timm.optim

    names = ["sgd", "adam", "adamw", "lamb"]
    if importlib.util.find_spec("apex"):
        names += [f"fused{name}" for name in names]
    if importlib.util.find_spec("bitsandbytes"):
        names += timm.optim.list_optimizers("bnb*")
    results = {}
    for name in names:
        torch.manual_seed(0)
        model = torch.nn.Linear(64, 64)
        start = flat(model.parameters())
        # timm refuses both libraries without a GPU, although their optimizers need none here.
        with mock.patch("torch.cuda.is_available", return_value=True):
            optimizer = timm.optim.create_optimizer_v2(model, name, lr=0.01, weight_decay=0.1)
        for batch in torch.randn(3, 32, 64):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        results[name] = flat(model.parameters()) - start
    return results


class WithoutGpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        moved = {"device": "cpu"} if keywords.get("device") == "cuda" else {}
        return function(*arguments, **keywords | moved)


def import_megatron():
    # Its last release for Python 3.11 reads this name, which torch has dropped, and never uses it.
    with mock.patch("torch.jit.script", create=True):
        importlib.import_module("megatron.core")


def megatron_gpt(normalizations=("LayerNorm", "RMSNorm")):
    import_megatron()
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.optimizer import clip_grads
    from megatron.core.transformer import TransformerConfig

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    parallel_state.initialize_model_parallel()
    results = {}
    # Megatron takes its scratch memory and its random numbers from the current GPU.
    with (
        WithoutGpu(),
        torch.compiler.set_stance("force_eager"),
        mock.patch("torch.cuda.current_device", return_value="cpu"),
        mock.patch.object(tensor_parallel, "get_cuda_rng_tracker"),
    ):
        for normalization in normalizations:
            torch.manual_seed(0)
            config = TransformerConfig(
                num_layers=1,
                hidden_size=16,
                num_attention_heads=2,
                normalization=normalization,
                use_cpu_initialization=True,
            )
            spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization=normalization)
            model = GPTModel(config, spec, vocab_size=64, max_sequence_length=8)
            future = torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1)
            losses = model(TOKENS, TOKENS % 8, future, labels=TOKENS)
            results[normalization] = loss_and_gradients(model, losses.mean())
            weights = list(model.parameters())
            gradients = [weight.grad for weight in weights]
            for weight in weights:
                weight.decoupled_grad = weight.grad
            norm = clip_grads.get_grad_norm_fp32(gradients)
            clip_grads.clip_grad_by_total_norm_fp32(weights, 0.1, norm, use_decoupled_grad=True)
            results[f"{normalization}, clipped"] = flat(gradients)
    parallel_state.destroy_model_parallel()
    torch.distributed.destroy_process_group()
    return results | {
        "last norm": type(model.decoder.final_layernorm).__name__,
        "gradient norm": clip_grads.l2_norm_impl.__module__,
    }


def megatron_on_apex():
    import_megatron()
    from megatron.core.fusions.fused_layer_norm import FusedLayerNorm
    from megatron.core.transformer import TransformerConfig

    # Only wide layers use apex.contrib.
    options = {"persist_layer_norm": True, "memory_efficient_layer_norm": True}
    wide = FusedLayerNorm(TransformerConfig(num_layers=1, num_attention_heads=1, **options), 1024)
    assert wide.persist_layer_norm
    x = torch.randn(2, 1024)
    torch.testing.assert_close(wide(x), torch.nn.functional.layer_norm(x, [1024]))
    return megatron_gpt(["LayerNorm"])


def trl_sft():
    import runpy

    with open("sft_arguments") as file:
        sys.argv[1:] = file.read().split()
    runpy.run_module("trl.scripts.sft", run_name="__main__", alter_sys=True)
    from safetensors.torch import load_file

    return load_file("sft/adapter_model.safetensors")


def deepspeed_recognizes():
    from accelerate.utils.deepspeed import map_pytorch_optim_to_deepspeed
    from deepspeed.runtime.zero.utils import ZERO_SUPPORTED_OPTIMIZERS

    weights = [torch.zeros(1, requires_grad=True)]
    with mock.patch("deepspeed.ops.adam.DeepSpeedCPUAdam") as offloaded:  # needs compiling
        map_pytorch_optim_to_deepspeed(bitsandbytes.optim.AdamW(weights))
    return {
        "FusedAdam": apex.optimizers.FusedAdam in ZERO_SUPPORTED_OPTIMIZERS,
        "AdamW": offloaded.call_args.kwargs["adamw_mode"],
    }


report = {}
for client in sys.argv[1:]:
    torch.manual_seed(0)
    try:
        report[client] = globals()[client]()
    except Exception:
        report[client] = traceback.format_exc()
torch.save(report, "out.pt")
