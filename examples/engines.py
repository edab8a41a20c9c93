"""The ways to run the training loop: in one process, or on several that torchrun has started."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.rendezvous import rendezvous

import checkpoint
from checkpoint import History, Settings
from common import MAX_GRAD_NORM, InputError
from pumice.distributed import latest_checkpoint, new_checkpoint

OptimizerFactory = Callable[[list[nn.Parameter], float], torch.optim.Optimizer]


class Engine:
    """One process. `forward` is what to call in training."""

    # Engines of one kind read each other's checkpoints.
    kind: str | None = None
    forward: nn.Module

    def __init__(
        self, model: nn.Module, create_optimizer: OptimizerFactory, settings: Settings
    ) -> None:
        self.model, self.settings = model, settings
        self.device = next(model.parameters()).device
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if self.kind else (0, 1)
        self.optimizer = self._set_up(create_optimizer)

    def _set_up(self, create_optimizer: OptimizerFactory) -> torch.optim.Optimizer:
        self.forward = self._wrapped()
        return create_optimizer(list(self.model.parameters()), self.settings.lr)

    def _wrapped(self) -> nn.Module:
        return self.model

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self) -> None:
        self.optimizer.step()

    def mean(self, value: float) -> float:
        """Over the ranks."""
        if self.size == 1:
            return value
        total = torch.tensor(value, dtype=torch.float64, device=self.device)
        dist.all_reduce(total)
        return total.item() / self.size

    def save(self, path: Path, history: History) -> None:
        checkpoint.save(path, self.settings, self.model, self.optimizer, history)

    def restore(self, path: Path) -> History:
        return checkpoint.restore(path, self.settings, self.model, self.optimizer)

    @staticmethod
    def gathered(model: nn.Module, create_model: Callable[[], nn.Module]) -> nn.Module:
        """Every rank calls, and the first gets the weights in one piece."""
        return model


class _Parallel(Engine):
    """`path` is a folder of checkpoints, to which every rank writes its part."""

    kind = "ddp or fsdp"

    def save(self, path: Path, history: History) -> None:
        with new_checkpoint(path) as folder:
            self._write(folder)
            if self.rank == 0:
                checkpoint.save_record(folder, self.settings, history, self.kind, self.size)

    def restore(self, path: Path) -> History:
        folder = latest_checkpoint(path, verify=False)  # check_resumable has verified it
        if folder is None:
            return History()
        record = checkpoint.read(folder / checkpoint.RECORD, self.settings)
        self._read(folder)
        return History(**record["history"])

    def _state(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_state_dict

        weights, state = get_state_dict(self.model, self.optimizer)
        return {"model": weights, "optimizer": state}

    def _write(self, folder: Path) -> None:
        from torch.distributed.checkpoint.api import CheckpointException
        from torch.distributed.checkpoint.state_dict_saver import save

        try:
            save(self._state(), checkpoint_id=folder)
        except CheckpointException as error:
            raise InputError(f"cannot write {folder}: {_first_cause(error)}") from error

    def _read(self, folder: Path) -> None:
        from torch.distributed.checkpoint.api import CheckpointException
        from torch.distributed.checkpoint.state_dict import set_state_dict
        from torch.distributed.checkpoint.state_dict_loader import load

        state = self._state()
        try:
            load(state, checkpoint_id=folder)
        except CheckpointException as error:
            cause = _first_cause(error)
            raise InputError(f"{folder} is damaged ({cause}); {checkpoint.ADVICE}") from error
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )


def _first_cause(error: Any) -> str:
    return repr(next(iter(error.failures.values()))[0])


class DDP(_Parallel):
    def _wrapped(self) -> nn.Module:
        return nn.parallel.DistributedDataParallel(self.model)


class FSDP(_Parallel):
    def _wrapped(self) -> nn.Module:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(self.device.type, (self.size,))
        for module in (*_layers(self.model), self.model):
            # The root would otherwise stay gathered after validation, and could not be saved.
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        return self.model

    @staticmethod
    def gathered(model: nn.Module, create_model: Callable[[], nn.Module]) -> nn.Module:
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        weights = get_model_state_dict(model, options=options)
        if dist.get_rank() == 0:
            model = create_model()
            model.load_state_dict(weights)
        return model


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists, which in a transformer are its blocks."""
    for child in module.children():
        is_layer = isinstance(module, nn.ModuleList | nn.Sequential)
        yield from [child] if is_layer and not isinstance(child, nn.ModuleList) else _layers(child)


class DeepSpeed(_Parallel):
    """ZeRO stage 2. It shows the optimizer a slice of the gradients, so it clips them itself."""

    kind = "deepspeed"

    def _set_up(self, create_optimizer: OptimizerFactory) -> torch.optim.Optimizer:
        deepspeed = import_deepspeed(self.device)
        optimizer = create_optimizer(list(self.model.parameters()), self.settings.lr)
        bucket = min(sum(each.numel() for each in self.model.parameters()), 2**26)
        config = {
            "train_micro_batch_size_per_gpu": self.settings.batch_size // self.size,
            "gradient_clipping": MAX_GRAD_NORM,
            "bf16": {"enabled": self.settings.dtype == "bfloat16"},
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {
                "stage": 2,
                "reduce_bucket_size": bucket,
                "allgather_bucket_size": 2**26,
            },
        }
        self.zero: Any = deepspeed.initialize(model=self.model, optimizer=optimizer, config=config)[
            0
        ]
        self.forward = self.zero
        return optimizer

    def backward(self, loss: Tensor) -> None:
        self.zero.backward(loss)

    def step(self) -> None:
        self.zero.step()

    def _write(self, folder: Path) -> None:
        self.zero.save_checkpoint(str(folder), tag="zero", save_latest=False)

    def _read(self, folder: Path) -> None:
        if self.zero.load_checkpoint(str(folder), tag="zero")[0] is None:
            raise InputError(f"{folder} is damaged; {checkpoint.ADVICE}")


def import_deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    try:
        import deepspeed
    except ImportError as error:
        raise InputError('--parallel deepspeed needs `pip install "pumice[deepspeed]"`') from error
    # On a CPU it would otherwise compile an all-reduce of its own at start-up.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


PARALLEL: dict[str, type[Engine]] = {"ddp": DDP, "fsdp": FSDP, "deepspeed": DeepSpeed}


@contextmanager
def joined(device_type: str, meeting: str) -> Iterator[torch.device]:
    """Joins torchrun's other processes, and gives this one's device. Only the first prints.

    torchrun's store outlives its processes, so each `meeting` keeps its keys under its own name.
    """
    device = torch.device(device_type)
    if device_type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        if device.index >= torch.cuda.device_count():
            raise InputError(f"there is no {device}; start one process for each GPU")
        torch.cuda.set_device(device)
    is_ours = not dist.is_initialized()
    if is_ours:
        store, rank, size = next(rendezvous("env://"))
        backend = "nccl" if device_type == "cuda" else "gloo"
        store = dist.PrefixStore(meeting, store)  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    try:
        with redirect_stdout(None) if dist.get_rank() > 0 else nullcontext():
            yield device
    finally:
        if is_ours:
            dist.destroy_process_group()
