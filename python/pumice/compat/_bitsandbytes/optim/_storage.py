"""Keeps parameters' state in the form that their settings ask for, and makes their slots."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pumice._engine import Batch, Slot
from pumice._engine.formats import State
from pumice._engine.slots import HISTORY_LENGTH
from pumice.optim.checkpoint import bitsandbytes_layout as layout

_SMALLEST_PAGED = 100_000
_BLOCK_SIZES = {None: layout.BLOCK_SIZE, True: layout.OLD_BLOCK_SIZE, False: layout.WHOLE_TENSOR}


def pages(is_paged: bool, parameter: Tensor) -> bool:
    return is_paged and parameter.is_cuda and parameter.numel() >= _SMALLEST_PAGED


def placed(key: str, tensor: Tensor, device: torch.device, paged: bool, copy: bool) -> Tensor:
    """A tensor of the state where the engine wants it. Only the moments themselves are paged."""
    if not (paged and key.startswith("state")):
        return tensor.to(device, copy=copy)
    if tensor.is_pinned() and not copy:
        return tensor
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(tensor)


class Storage:
    """For the parameters of one batch."""

    def __init__(
        self,
        op: str,
        batch: Batch,
        family: layout.Family,
        config: Mapping[str, Any],
        overrides: Mapping[str, Any],
        is_paged: bool,
    ) -> None:
        if batch.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            # The step number lives on the host, so every replay would use the same one.
            raise RuntimeError(f"{op}: a CUDA graph cannot capture this step; use pumice.optim")
        self.batch = batch
        self.uses_host_memory = False
        self._op = op
        self._is_paged = is_paged

        momentum = family.named_betas(config).get("momentum")
        has_extra = config["amsgrad"] if family is layout.ADAM else momentum
        self._moments = family.moments + family.extra if has_extra else family.moments
        # A scheduler may take SGD's momentum to zero, and its buffer then rests, as in torch.
        self._active = () if family is layout.SGD and not momentum else self._moments
        self._vectors = (
            {layout.NORM_HISTORY: HISTORY_LENGTH} if batch.clipping.percentile < 100 else {}
        )
        if config["max_unorm"]:
            self._vectors[layout.UPDATE_NORM] = 1

        self._smallest_coded = config["min_8bit_size"] if config["optim_bits"] == 8 else torch.inf
        self._block_size = _BLOCK_SIZES[config["block_wise"]]
        # State keeps the form that it has, as from a checkpoint. Widening it loses nothing, but
        # rounding it anew does, and takes an override.
        self._may_round = not {"optim_bits", "min_8bit_size", "block_wise"}.isdisjoint(overrides)

    def completed(self, parameter: Tensor, state: State) -> State:
        """`state` if it suits the settings, or else a new one. `state` is not changed."""
        device, paged = self.batch.device, pages(self._is_paged, parameter)
        wanted = self._block_size if parameter.numel() >= self._smallest_coded else None
        result, misplaced = state, False
        for moment in self._moments:
            values = state.get(moment.values)
            if values is None:
                result = result | moment.zeros(parameter.shape, wanted, device)
            elif (wanted is None or self._may_round) and moment.block_size(state) != wanted:
                result = {key: value for key, value in result.items() if key not in moment.keys}
                result |= moment.encoded(self._op, moment.decoded(self._op, state, device), wanted)
            else:
                misplaced |= not values.is_pinned() if paged else values.device != device
        for key, length in self._vectors.items():
            if key not in state:
                result = result | {key: torch.zeros(length, dtype=torch.float32, device=device)}
        if result is state and not misplaced:
            return state
        return {"step": 0} | {
            key: placed(key, value, device, paged, False) if key in layout.TENSOR_KEYS else value
            for key, value in result.items()
        }

    def add(self, parameter: Tensor, gradient: Tensor, noise_key: int, state: State) -> None:
        paged = pages(self._is_paged, parameter)
        self.uses_host_memory |= paged
        moments = [row for each in self._active for row in each.engine_moments(state, paged)]
        slot = Slot(parameter, noise_key, int(state["step"]) + 1, state, lambda _: moments)
        slot.norm_history = state.get(layout.NORM_HISTORY)
        slot.update_norm = (
            state[layout.UPDATE_NORM] if layout.UPDATE_NORM in self._vectors else None
        )
        self.batch.add(self._op, slot, gradient)
