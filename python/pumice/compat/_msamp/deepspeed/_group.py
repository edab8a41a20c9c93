"""Joins the launcher's process group, or without a launcher starts a group of one process."""

import os
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore

# Each launcher that DeepSpeed knows, directly or through MPI, sets one of these.
_LAUNCHER_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")


def init_distributed(dist_backend: str | None = None, *args: Any, **options: Any) -> None:
    """As DeepSpeed's, but it needs no launcher."""
    launched = any(name in os.environ for name in _LAUNCHER_SIZES)
    launched |= int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    arranged = args or options.get("init_method") or options.get("world_size", -1) > 1
    declined = options.get("dist_init_required") is False
    if not (dist.is_initialized() or launched or arranged or declined):
        # Both would listen on the network. DeepSpeed makes more groups later, so this must last.
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        backend = dist_backend or deepspeed.get_accelerator().communication_backend_name()
        dist.init_process_group(backend, store=HashStore(), rank=0, world_size=1)
    deepspeed.init_distributed(dist_backend, *args, **options)


def join(args: Any, dist_init_required: bool | None) -> torch.device:
    """Returns this rank's device."""
    init_distributed(dist_init_required=dist_init_required)
    if "LOCAL_RANK" not in os.environ:
        local_rank = os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK", getattr(args, "local_rank", None))
        if local_rank in (None, -1):
            local_rank = torch.cuda.current_device() if torch.cuda.is_available() else 0
        os.environ["LOCAL_RANK"] = str(local_rank)
    index = getattr(args, "device_rank", int(os.environ["LOCAL_RANK"]))
    accelerator = deepspeed.get_accelerator()
    accelerator.set_device(index)
    return torch.device(accelerator.device_name(index))
