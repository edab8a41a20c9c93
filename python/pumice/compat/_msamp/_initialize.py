"""Turns a model and its Adam optimizer into their low-bit forms."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pumice.compat._msamp.nn import LinearReplacer
from pumice.compat._msamp.optim import DSAdam, LBAdam, LBAdamW

MOMENT_DTYPES: dict[str, dict[str, Any]] = {
    "O1": {"exp_avg_dtype": torch.float32, "exp_avg_sq_dtype": torch.float32},
    "O2": {"exp_avg_dtype": torch.uint8, "exp_avg_sq_dtype": torch.float16},
}
opt_levels = list(MOMENT_DTYPES)

_SETTINGS = ("lr", "betas", "eps", "weight_decay", "amsgrad", "maximize", "bias_correction")


def initialize(
    model: nn.Module,
    optimizer: Optimizer | None = None,
    opt_level: str = "O1",
    use_te: bool = False,
) -> tuple[nn.Module, LBAdamW]:
    """Returns the model with FP8 linear layers, and a low-bit optimizer with the same groups."""
    op = "msamp.initialize"
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"{op}: expected model to be a torch.nn.Module, got {type(model).__name__}"
        )
    if opt_level not in opt_levels:
        raise ValueError(
            f"{op}: expected opt_level to be 'O1' or 'O2', got {opt_level!r} "
            "(O3 is set in the configuration of msamp.deepspeed.initialize)"
        )
    if use_te:
        raise ValueError(f"{op}: use_te is not supported; the linear layers are Pumice's own")
    if optimizer is None:
        optimizer = torch.optim.AdamW(model.parameters())
    low_bit = low_bit_optimizer(op, optimizer, opt_level)
    model = replace_linears(model, low_bit)
    share_groups(optimizer, low_bit)
    return model, low_bit


def low_bit_optimizer(op: str, optimizer: Optimizer, opt_level: str) -> LBAdamW:
    settings = {key: optimizer.defaults[key] for key in _SETTINGS if key in optimizer.defaults}
    if any(group.get("amsgrad") for group in optimizer.param_groups):
        raise ValueError(f"{op}: amsgrad=True is not supported, as in MS-AMP")
    kind: type[LBAdamW]
    if isinstance(optimizer, torch.optim.Adam):
        # AdamW is an Adam whose decay is decoupled.
        kind = LBAdamW if optimizer.defaults["decoupled_weight_decay"] else LBAdam
    elif any(each.__name__ == "FusedAdam" for each in type(optimizer).__mro__):
        kind = DSAdam
        settings["adam_w_mode"] = bool(vars(optimizer)["adam_w_mode"])
    else:
        raise ValueError(
            f"{op}: expected optimizer to be torch's Adam or AdamW, or a FusedAdam, got "
            f"{type(optimizer).__module__}.{type(optimizer).__name__}"
        )
    has_state = any(optimizer.state.values())
    if has_state and kind is DSAdam:
        raise ValueError(f"{op}: the FusedAdam already has state, which would be lost")
    groups = [group | {"params": list(group["params"])} for group in optimizer.param_groups]
    low_bit = kind(groups, **settings, **MOMENT_DTYPES[opt_level])
    if has_state:
        low_bit.load_state_dict(optimizer.state_dict())
    return low_bit


def replace_linears(model: nn.Module, optimizer: Optimizer) -> nn.Module:
    """Converts the model. A bare layer is copied, so the optimizer is pointed at the copy."""
    names: dict[Tensor, str] = {each: name for name, each in model.named_parameters()}
    model = LinearReplacer.replace(model)
    current = dict(model.named_parameters(remove_duplicate=False))
    for group in optimizer.param_groups:
        group["params"] = [current[names[p]] if p in names else p for p in group["params"]]
    for old in [parameter for parameter in optimizer.state if parameter in names]:
        optimizer.state[current[names[old]]] = optimizer.state.pop(old)
    return model


def share_groups(original: Optimizer, low_bit: Optimizer) -> None:
    """A scheduler that was built on the original optimizer goes on setting the new one's rates."""
    if original is not low_bit:
        original.param_groups = low_bit.param_groups
        # torch's schedulers would warn that the original has not been stepped.
        vars(original)["_opt_called"] = True
