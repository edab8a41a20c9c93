import os
from collections.abc import Callable
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.runtime.tensor_parallel.init_utils import load_ds_config
from torch import Tensor, nn
from torch.optim import Optimizer

from pumice.compat._msamp._initialize import low_bit_optimizer, replace_linears, share_groups
from pumice.compat._msamp.deepspeed import _config, _group
from pumice.compat._msamp.deepspeed._config import OP
from pumice.compat._msamp.deepspeed.runtime.engine import MSAMPDeepSpeedEngine
from pumice.compat._msamp.deepspeed.runtime.fp8.fused_optimizer import FP8Optimizer
from pumice.compat._msamp.optim import LBAdamW
from pumice.distributed._internal import broadcast
from pumice.fp8 import ScaledTensor


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | Callable[..., Optimizer] | None = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Any = None,
    config: Any = None,
    config_params: Any = None,
) -> tuple[Any, Any, Any, Any]:
    """As `deepspeed.initialize`: returns the engine, optimizer, data loader and scheduler."""
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"{OP}: expected model to be a torch.nn.Module, got {type(model).__name__}"
        )
    config = _load_config(args, config, config_params)
    if callable(optimizer) or optimizer is None:
        model_parameters = list(
            model.parameters() if model_parameters is None else model_parameters
        )
        optimizer = optimizer(model_parameters) if optimizer else None
    shared = {"training_data": training_data, "lr_scheduler": lr_scheduler}
    shared |= {"collate_fn": collate_fn, "dist_init_required": dist_init_required}

    low_bit_named = optimizer is None and _config.names_low_bit_optimizer(config)
    if not (
        isinstance(optimizer, LBAdamW) or low_bit_named or _config.lookup(config, "msamp.enabled")
    ):
        if any(isinstance(each, ScaledTensor) for each in model.parameters()):
            raise ValueError(
                f"{OP}: a model with scaled weights needs LBAdam or LBAdamW as its optimizer, "
                "or msamp.enabled in the configuration"
            )
        _group.join(args, dist_init_required)
        stock: tuple[Any, Any, Any, Any] = deepspeed.initialize(
            None, model, optimizer, model_parameters, mpu=mpu, config=config, **shared
        )
        return stock

    settings = _config.read(config)
    _refuse_model_parallelism(model, mpu)
    if optimizer is None:
        optimizer = _config.build_optimizer(config, model_parameters, settings.level)
    if isinstance(optimizer, LBAdamW):
        low_bit = optimizer
    else:
        assert settings.level is not None
        low_bit = low_bit_optimizer(OP, optimizer, settings.level)
    device = _group.join(args, dist_init_required)
    # This checks the batch sizes, while the model is still as it came.
    engine_config = deepspeed.DeepSpeedConfig(settings.engine_config)

    model.to(device)
    if settings.level is not None:
        model = replace_linears(model, low_bit)
    if settings.dtype is not None:
        _cast_parameters(model, settings.dtype)
    broadcast(list(model.parameters()), 0, None)
    low_bit.param_groups[:] = [group for group in low_bit.param_groups if group["params"]]
    share_groups(optimizer, low_bit)
    shard_group = dist.group.WORLD if settings.stage else None
    engine = MSAMPDeepSpeedEngine(
        settings,
        args=args,
        model=model,
        optimizer=FP8Optimizer(low_bit, **settings.optimizer_arguments, shard_group=shard_group),
        config=config,
        config_class=engine_config,
        **shared,
    )
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


def _load_config(args: Any, *given: Any) -> dict[str, Any]:
    named = (getattr(args, name, None) for name in ("deepspeed_config", "deepscale_config"))
    sources = [each for each in (*given, *named) if each is not None]
    if len(sources) != 1:
        raise ValueError(
            f"{OP}: expected one of config, config_params and args.deepspeed_config, "
            f"got {len(sources)}"
        )
    source = sources[0]
    loaded = load_ds_config(os.fspath(source) if isinstance(source, os.PathLike) else source)
    # The DeepSpeed that MS-AMP ran on did not clip unless it was asked to.
    return {"gradient_clipping": 0.0, **loaded}


def _refuse_model_parallelism(model: nn.Module, mpu: Any) -> None:
    if mpu is not None:
        raise ValueError(f"{OP}: mpu (model parallelism) is not supported with FP8 weights")
    for module in model.modules():
        if isinstance(module, deepspeed.PipelineModule | MoE):
            raise ValueError(f"{OP}: {type(module).__name__} is not supported with FP8 weights")


def _cast_parameters(model: nn.Module, dtype: torch.dtype) -> None:
    """As in DeepSpeed, buffers keep their type."""

    def cast(tensor: Tensor) -> Tensor:
        wanted = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
        return tensor.to(dtype) if wanted else tensor

    model._apply(cast)
