"""DeepSpeed's engine around an FP8Optimizer.

The engine itself runs at ZeRO stage 0 in float32: its own partitions flatten the weights, which
loses their scales. Division among the ranks, loss scaling and clipping are the optimizer's.
"""

import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from torch import Tensor

from pumice._files import replacing
from pumice.compat._msamp.deepspeed._config import Settings
from pumice.compat._msamp.deepspeed.runtime.fp8.fused_optimizer import FP8Optimizer
from pumice.distributed import _checksums, _replicas
from pumice.fp8._linear import Layer

_SHARD_COUNT = "pumice_shards"


class MSAMPDeepSpeedEngine(DeepSpeedEngine):  # type: ignore[misc]
    optimizer: FP8Optimizer
    # While it is built, the engine must not see a 16-bit type, or it wraps the optimizer.
    _model_dtype: torch.dtype | None = None

    def __init__(self, settings: Settings, **arguments: Any) -> None:
        super().__init__(**arguments, dont_change_device=True)
        self._model_dtype = settings.dtype
        self._divides_gradients = settings.stage == 2
        self.basic_optimizer = self.optimizer.optimizer

    def fp16_enabled(self) -> bool:
        return self._model_dtype is torch.float16

    def bfloat16_enabled(self) -> bool:
        return self._model_dtype is torch.bfloat16

    def _broadcast_model(self) -> None:
        """`initialize` has done it, before the masters were copied."""

    def clip_fp32_gradients(self) -> None:
        """The optimizer clips as it steps."""

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Any:
        if isinstance(loss, Tensor) and loss.requires_grad:
            # Scaling the gradient instead leaves the loss that is returned and logged unscaled.
            loss, scale = loss.to(torch.float32, copy=True), self.optimizer.cur_scale
            loss.register_hook(lambda gradient: gradient * scale)
        return super().backward(loss, retain_graph=retain_graph, scale_wrt_gas=scale_wrt_gas)

    def allreduce_gradients(self, bucket_size: int | None = None) -> None:
        masters = self.optimizer._masters
        at_boundary = self.is_gradient_accumulation_boundary()
        if at_boundary or self._divides_gradients:
            weights = [slot.weight for slot in masters.trained]
            _replicas.average_gradients(weights, self.data_parallel_group)
        if self._divides_gradients:
            masters.take_gradients()
        if at_boundary and self.dp_world_size > 1:
            self._share_histories()

    def zero_grad(self) -> None:
        super().zero_grad()
        self.optimizer.zero_grad()

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str],
        tag: Any = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> Any:
        client_state = dict(client_state or {})
        masters = self.optimizer._masters
        if masters.rank_count > 1 and save_dir:
            tag = f"global_step{self.global_steps}" if tag is None else tag
            # First the shards, since the engine ends by marking the checkpoint as the latest.
            path = _shard_path(Path(save_dir, str(tag)), masters.rank, masters.rank_count)
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                torch.save(self.optimizer.state_dict(), file)
            client_state["optimizer"] = {_SHARD_COUNT: masters.rank_count}
        return super().save_checkpoint(
            save_dir, tag, client_state, save_latest, exclude_frozen_parameters
        )

    def load_checkpoint(
        self,
        load_dir: str | os.PathLike[str],
        tag: Any = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Any = None,
    ) -> tuple[Any, Any]:
        _checksums.on_each_rank(lambda: self._check_files(Path(load_dir), tag, load_module_only))
        path, client_state = super().load_checkpoint(
            load_dir,
            tag,
            load_module_strict=load_module_strict,
            load_optimizer_states=False,
            load_lr_scheduler_states=False,
            load_module_only=load_module_only,
            custom_load_fn=custom_load_fn,
        )
        if path is None or load_module_only:
            return path, client_state
        shards = self._read_shards(Path(path).parent, client_state.pop("optimizer"))
        self.optimizer._load_shards(shards, load_optimizer_states)
        # After the optimizer, as in DeepSpeed: its schedulers may set the rate as they load.
        if load_lr_scheduler_states and self.lr_scheduler is not None:
            self.lr_scheduler.load_state_dict(client_state.pop("lr_scheduler"))
        return path, client_state

    def _check_files(self, root: Path, tag: Any, module_only: bool) -> None:
        """Those that this rank will read. DeepSpeed fills the model before the optimizer's turn."""
        if tag is None and not (root / "latest").is_file():
            return
        folder = root / str((root / "latest").read_text().strip() if tag is None else tag)
        for path in folder.glob("*_model_states.pt"):
            _checksums.check_archive("load_checkpoint", path)
            if not module_only:
                # Unrestricted, as in DeepSpeed: the client's state may hold any object.
                saved = torch.load(path, "cpu", weights_only=False, mmap=True).get("optimizer")
                for shard in self._shard_paths(folder, saved):
                    _checksums.check_archive("load_checkpoint", shard)
                self.optimizer._checked_masters(self._read_shards(folder, saved))

    def _shard_paths(self, folder: Path, saved: dict[str, Any] | None) -> list[Path]:
        masters, count = self.optimizer._masters, (saved or {}).get(_SHARD_COUNT, 0)
        ranks = [masters.rank] if count == masters.rank_count else range(count)
        return [_shard_path(folder, rank, count) for rank in ranks]

    def _read_shards(self, folder: Path, saved: dict[str, Any] | None) -> list[dict[str, Any]]:
        # Mapped, so that a rank holds only what it keeps.
        paths = self._shard_paths(folder, saved)
        shards = [torch.load(path, "cpu", weights_only=True, mmap=True) for path in paths]
        return shards or [saved or {}]

    @torch.no_grad()
    def _share_histories(self) -> None:
        """A checkpoint has only one rank's buffers, so delayed scaling must agree on all."""
        layers = [each for each in self.module.modules() if isinstance(each, Layer)]
        if histories := [each for layer in layers for each in layer.buffers(recurse=False)]:
            flat = torch.cat(histories)
            dist.all_reduce(flat, dist.ReduceOp.MAX, self.data_parallel_group)
            torch._foreach_copy_(histories, flat.split([len(each) for each in histories]))


def _shard_path(folder: Path, rank: int, count: int) -> Path:
    return folder / f"fp8_optimizer_{rank}_of_{count}.pt"
