"""Refuses the settings that would be silently wrong under DeepSpeed. See docs/deepspeed.md.

ZeRO hands the optimizer one flat slice of one group at a time. Element-wise rules do not notice.
"""

import sys
from typing import TYPE_CHECKING, Any

from pumice.optim._wrappers import callers

if TYPE_CHECKING:
    from pumice.optim._base import NativeOptimizer


def check_caller(optimizer: "NativeOptimizer") -> None:
    """Call at the start of a step. Does nothing unless DeepSpeed is taking it."""
    caller = _deepspeed_caller() if "deepspeed" in sys.modules else None
    if caller is None:
        return
    flattens = any(each.__name__ == "ZeROOptimizer" for each in type(caller).__mro__)
    has_experts = getattr(caller, "has_moe_layers", False)
    splits_model = has_experts or getattr(caller, "mpu", None) is not None
    splits_tensors = flattens or getattr(caller, "mp_world_size", 1) > 1
    op = optimizer._name
    for group in optimizer.param_groups:
        if splits_tensors and "trust" in optimizer._rule_options(group):
            raise ValueError(
                f"{op}: a trust ratio needs whole tensors, but DeepSpeed steps slices of them "
                "here; use ZeRO stage 0, DDP or FSDP2"
            )
        if splits_tensors and group["percentile_clipping"] < 100:
            raise ValueError(
                f"{op}: percentile_clipping needs whole tensors, but DeepSpeed steps slices of "
                "them here; use ZeRO stage 0, DDP or FSDP2"
            )
        if (splits_tensors or splits_model) and group["max_grad_norm"] is not None:
            raise ValueError(
                f"{op}: max_grad_norm needs every gradient, but DeepSpeed shows the optimizer only "
                "a part here; set gradient_clipping in DeepSpeed's configuration instead"
            )
        if group["state_bits"] == 8 and (option := _option_that_cuts_state(caller)):
            raise ValueError(
                f"{op}: DeepSpeed's {option} takes all state for floats in the weights' shape, "
                "which 8-bit state is not; turn it off or pass state_bits=32"
            )


def _deepspeed_caller() -> Any:
    """The engine or wrapper whose method is running. It leaves no mark on what it passes in."""
    return next(
        (each for each in callers("deepspeed.runtime.") if hasattr(each, "optimizer")), None
    )


def _option_that_cuts_state(caller: Any) -> str | None:
    if getattr(caller, "elastic_checkpoint", False):
        return "elastic_checkpoint"
    if getattr(caller, "swap_optimizer", False):
        return "NVMe offload"
    return None
