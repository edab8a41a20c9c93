"""Refuses the settings that would be silently wrong under DeepSpeed. See docs/deepspeed.md.

ZeRO hands the optimizer one flat slice of one group at a time. Element-wise rules do not notice.
"""

import sys
from typing import TYPE_CHECKING, Any

from pumice.optim._wrappers import callers

if TYPE_CHECKING:
    from pumice.optim._base import NativeOptimizer

_FLATTENING = ("ZeROOptimizer", "FP16_Optimizer")
# A wrapper's attribute -> the option that sets it.
_CUTTING_STATE = {"elastic_checkpoint": "elastic_checkpoint", "swap_optimizer": "NVMe offload"}


def check_caller(optimizer: "NativeOptimizer") -> None:
    """Call at the start of a step. Does nothing unless DeepSpeed is taking it."""
    around = _engine_and_wrappers() if "deepspeed" in sys.modules else []
    if not around:
        return

    def values_of(name: str) -> list[Any]:
        # An engine's getattr is slow, and goes on to its model.
        return [value for each in around if (value := vars(each).get(name))]

    flattens = any(kind.__name__ in _FLATTENING for each in around for kind in type(each).__mro__)
    splits_tensors = flattens or max(values_of("mp_world_size"), default=1) > 1
    splits_model = bool(values_of("has_moe_layers") or values_of("mpu"))
    cutting = [option for name, option in _CUTTING_STATE.items() if values_of(name)]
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
        if group["state_bits"] == 8 and cutting:
            # DeepSpeed reads an elastic checkpoint only if the groups hold the step count.
            other_way = "" if "elastic_checkpoint" in cutting else " or pass state_bits=32"
            raise ValueError(
                f"{op}: DeepSpeed's {cutting[0]} takes all state for floats in the weights' shape, "
                f"which 8-bit state is not; turn it off{other_way}"
            )


def _engine_and_wrappers() -> list[Any]:
    """They leave no mark on what they pass in, and each knows only some of the settings."""
    running = list(callers("deepspeed.runtime."))
    # A wrapper's own step may be a subclass's, from another package.
    wrapped = [getattr(each, "optimizer", None) for each in running]
    return [each for each in running + wrapped if hasattr(each, "__dict__")]
