"""Embeddings whose optimizer state stays in 32 bits, since their gradients vary so much."""

from typing import Any

import torch
from torch import Tensor

from pumice.compat._bitsandbytes.optim import GlobalOptimManager


class _FullStateEmbedding(torch.nn.Embedding):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            num_embeddings,
            embedding_dim,
            padding_idx,
            max_norm,
            norm_type,
            scale_grad_by_freq,
            sparse,
            _weight,
            device=device,
            dtype=dtype,
        )
        self._add_layers()
        self._ask_for_32_bits()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._ask_for_32_bits()

    def reset_parameters(self) -> None:
        torch.nn.init.xavier_uniform_(self.weight)
        self._fill_padding_idx_with_zero()

    def _add_layers(self) -> None:
        pass

    def _ask_for_32_bits(self) -> None:
        manager = GlobalOptimManager.get_instance()
        manager.register_module_override(self, "weight", {"optim_bits": 32})


class Embedding(_FullStateEmbedding):
    """`torch.nn.Embedding` with Xavier-uniform weights and 32-bit optimizer state."""


class StableEmbedding(_FullStateEmbedding):
    """`Embedding` followed by a LayerNorm, which runs in the default dtype."""

    def _add_layers(self) -> None:
        self.norm = torch.nn.LayerNorm(self.embedding_dim, device=self.weight.device)

    def forward(self, input: Tensor) -> Tensor:
        rows = super().forward(input).to(torch.get_default_dtype())
        normalized: Tensor = self.norm(rows)
        return normalized.to(self.weight.dtype)
