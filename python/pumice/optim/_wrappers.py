"""torch's wrappers that show an optimizer a part of the model as if it were all of it."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from pumice.optim._base import NativeOptimizer

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"
_FSDP = "torch.distributed.fsdp"


@dataclass
class Peers:
    """Processes that each step other parameters of one model, and clip or skip together."""

    group: "dist.ProcessGroup"
    # The clip groups of all of them, in one order.
    clip_groups: Sequence[str]
    device_type: str


def callers(*modules: str) -> Iterator[Any]:
    """The `self`, or None, of each running function of these modules, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(modules):
            yield frame.f_locals.get("self")
        frame = frame.f_back


def redundancy_group() -> "dist.ProcessGroup | None":
    """The ranks among which a ZeroRedundancyOptimizer that is now being built deals the weights."""
    found = callers(_ZERO) if _ZERO in sys.modules else ()
    return next((each.process_group for each in found if hasattr(each, "process_group")), None)


def peers_of(optimizer: "NativeOptimizer") -> Peers | None:
    """Those that the step needs a norm from. Each has all the groups, though some may be empty."""
    group, groups = optimizer._redundancy_group, optimizer.param_groups
    if group is None:
        return None
    names = [each["clip_group"] for each in groups if each["max_grad_norm"] is not None]
    if not names and all(each["percentile_clipping"] == 100 for each in groups):
        return None
    return Peers(group, names, "cuda" if "nccl" in dist.get_backend(group) else "cpu")


def check_step(optimizer: "NativeOptimizer") -> None:
    if not _may_be_fsdp1():
        return
    for group in optimizer.param_groups:
        needs_whole_tensors = {
            "max_grad_norm": group["max_grad_norm"] is not None,
            "percentile_clipping": group["percentile_clipping"] < 100,
            "a trust ratio": "trust" in optimizer._rule_options(group),
        }
        if setting := next((name for name, used in needs_whole_tensors.items() if used), None):
            check_not_sliced(optimizer._name, setting, _parameters(optimizer))
            return


def check_not_sliced(op: str, what: str, parameters: Iterable[Tensor]) -> None:
    if _may_be_fsdp1() and _are_fsdp1_slices(parameters):
        raise ValueError(
            f"{op}: {what} needs whole tensors, but FullyShardedDataParallel (FSDP1) shows only "
            "slices of them; use fully_shard (FSDP2), or to clip, the model's clip_grad_norm_"
        )


def check_state_dict(optimizer: "NativeOptimizer") -> None:
    """One rank's own state dict is fine, but FSDP1 would take the scales for a slice of weights."""
    if (
        _may_be_fsdp1()
        and any(group["state_bits"] == 8 for group in optimizer.param_groups)
        and list(callers(_FSDP, "torch.distributed.checkpoint.state_dict"))
        and _are_fsdp1_slices(_parameters(optimizer))
    ):
        raise ValueError(
            f"{optimizer._name}: FullyShardedDataParallel (FSDP1) cannot gather 8-bit state; use "
            "fully_shard (FSDP2), pass state_bits=32, or save each rank's optimizer.state_dict()"
        )


def _parameters(optimizer: "NativeOptimizer") -> Iterator[Tensor]:
    return (each for group in optimizer.param_groups for each in group["params"])


def _may_be_fsdp1() -> bool:
    return _FSDP in sys.modules and dist.is_initialized() and dist.get_world_size() > 1


def _are_fsdp1_slices(parameters: Iterable[Tensor]) -> bool:
    managed = [each for each in parameters if getattr(each, "_fsdp_flattened", False)]
    # Under NO_SHARD, a flat parameter keeps its size and the original ones keep their shapes.
    return bool(managed) and all(
        each.ndim == 1 and each.shape != getattr(each, "_unpadded_unsharded_size", None)
        for each in managed
    )
