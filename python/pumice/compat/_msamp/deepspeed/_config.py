"""Splits a DeepSpeed configuration into what the engine does and what the FP8Optimizer does."""

from dataclasses import dataclass
from typing import Any

import torch
from deepspeed.runtime.precision_config import get_bfloat16_config, get_float16_config
from deepspeed.runtime.zero.config import get_zero_config
from torch.optim.optimizer import ParamsT

from pumice.compat._msamp._initialize import MOMENT_DTYPES
from pumice.compat._msamp.optim import DSAdam, LBAdam, LBAdamW

OP = "msamp.deepspeed.initialize"

# Setting -> the values, besides None and False, that switch nothing on.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "msamp.use_te": (),
    "zero_optimization.offload_optimizer.device": ("none",),
    "zero_optimization.offload_param.device": ("none",),
    "zero_optimization.cpu_offload": (),
    "zero_optimization.cpu_offload_param": (),
    "zero_optimization.zenflow": (),
    "zero_optimization.reflow": (),
    "zero_optimization.zero_quantized_weights": (),
    "zero_optimization.zero_quantized_nontrainable_weights": (),
    "zero_optimization.zero_quantized_gradients": (),
    "zero_optimization.zero_hpz_partition_size": (1,),
    "fp16.fp16_master_weights_and_grads": (),
    "bf16.bf16_master_weights_and_grads": (),
    "bf16.bf16_optimizer_states": (),
    "amp.enabled": (),
    "data_types.param_dtype": (),
    "data_types.buffer_dtype": (),
    "data_types.grad_accum_dtype": (),
    "data_types.keep_in_fp32_modules": (),
    "communication_data_type": ("fp32",),
    "gradient_allreduce_op": ("mean",),
    "tensor_parallel.autotp_size": (1,),
    "sequence_parallel_size": (1,),
    "expert_parallel.enabled": (),
    "hybrid_engine.enabled": (),
    "compile.deepcompile": (),
    "checkpoint.load_universal": (),
    "checkpoint.writer.decoupled": (),
    "nebula.enabled": (),
    "datastates.enabled": (),
}


@dataclass(frozen=True)
class Settings:
    """`level` names the moments' types, and is None if the model is not to be converted."""

    level: str | None
    stage: int
    dtype: torch.dtype | None
    optimizer_arguments: dict[str, Any]
    engine_config: dict[str, Any]


def lookup(config: dict[str, Any], name: str) -> Any:
    value: Any = config
    for key in name.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def names_low_bit_optimizer(config: dict[str, Any]) -> bool:
    return str(lookup(config, "optimizer.type")).lower().startswith("msamp_")


def read(config: dict[str, Any]) -> Settings:
    for name, harmless in _UNSUPPORTED.items():
        if (value := lookup(config, name)) not in (None, False, *harmless):
            raise ValueError(f"{OP}: {name}={value!r} is not supported with FP8 weights")
    autocast_dtype = str(lookup(config, "torch_autocast.dtype"))
    if lookup(config, "torch_autocast.enabled") and "bf" not in autocast_dtype:
        raise ValueError(f"{OP}: expected torch_autocast.dtype to be bfloat16; or enable fp16")
    stage = int(get_zero_config(config).stage)
    if stage > 2:
        raise ValueError(f"{OP}: expected zero_optimization.stage to be 0, 1 or 2, got {stage}")
    fp16, bf16 = get_float16_config(config), get_bfloat16_config(config)
    if fp16.enabled and bf16.enabled:
        raise ValueError(f"{OP}: fp16 and bf16 cannot both be enabled")

    dynamic_arguments = fp16.dynamic_loss_scale_args()
    if lookup(config, "fp16.hysteresis") is None:
        dynamic_arguments["delayed_shift"] = 1
    optimizer_arguments = {
        "static_loss_scale": 1.0 if bf16.enabled else fp16.loss_scale,
        "dynamic_loss_scale": fp16.loss_scale == 0 and not bf16.enabled,
        "initial_dynamic_scale": fp16.initial_dynamic_scale(),
        "dynamic_loss_args": dynamic_arguments,
        "clip_grad": float(config["gradient_clipping"]),
    }
    taken = ("zero_optimization", "bf16", "bfloat16", "optimizer")
    engine_config = {key: value for key, value in config.items() if key not in taken}
    engine_config["fp16"] = {"enabled": False, "auto_cast": fp16.enabled and fp16.auto_cast}
    dtype = torch.float16 if fp16.enabled else torch.bfloat16 if bf16.enabled else None
    return Settings(_level(config), stage, dtype, optimizer_arguments, engine_config)


def _level(config: dict[str, Any]) -> str | None:
    section = config.get("msamp", {})
    if unknown := sorted(set(section) - {"enabled", "opt_level", "use_te"}):
        raise ValueError(f"{OP}: the msamp section has unknown keys {unknown}")
    if not section.get("enabled"):
        return None
    level = section.get("opt_level")
    if level not in ("O1", "O2", "O3"):
        raise ValueError(f"{OP}: expected msamp.opt_level to be 'O1', 'O2' or 'O3', got {level!r}")
    return "O1" if level == "O1" else "O2"


def build_optimizer(config: dict[str, Any], parameters: ParamsT, level: str | None) -> LBAdamW:
    """The low-bit form of the configuration's optimizer. DeepSpeed would compile its own first."""
    name = lookup(config, "optimizer.type")
    rule = str(name).lower().removeprefix("msamp_")
    if rule not in ("adam", "adamw"):
        raise ValueError(
            f"{OP}: expected an optimizer, or optimizer.type to be Adam or AdamW, got {name!r}"
        )
    arguments = dict(lookup(config, "optimizer.params") or {})
    if "max_grad_norm" in arguments:
        raise ValueError(f"{OP}: set gradient_clipping instead of optimizer.params.max_grad_norm")
    # DeepSpeed's "Adam" decouples its decay unless it is told not to.
    decoupled = arguments.pop("adam_w_mode", True) or rule == "adamw"
    arguments |= MOMENT_DTYPES[level or "O2"]
    if arguments.pop("torch_adam", False):
        return (LBAdamW if decoupled else LBAdam)(parameters, **arguments)
    return DSAdam(parameters, adam_w_mode=decoupled, **arguments)
