"""Attention in torch's own operations, for the derivatives that the kernels do not give."""

import torch
from torch import Tensor


def formula(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    scale: float,
    causal: bool,
    window: int,
    dropout: float,
) -> Tensor:
    wide = torch.promote_types(query.dtype, torch.float32)
    group = query.shape[1] // max(key.shape[1], 1)
    key, value = (each.to(wide).repeat_interleave(group, 1) for each in (key, value))
    with torch.autocast("cpu", enabled=False):
        scores = (query.to(wide) * scale) @ key.mT
        if causal or window:
            mask = with_positions_hidden(mask, query, key, causal, window)
        if mask is None:
            weights = scores.softmax(-1)
        else:
            scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
            blind = scores.isneginf().all(-1, keepdim=True)
            weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
        if seed is not None:
            kept = _noise(seed, weights.shape) >= int(dropout * 2**24)
            weights = weights * kept * (1 / (1 - dropout) if dropout < 1 else 0)
        return (weights @ value).to(query.dtype)


def with_positions_hidden(
    mask: Tensor | None, query: Tensor, key: Tensor, causal: bool, window: int
) -> Tensor:
    """A mask that also hides what `causal` and a positive `window` do."""
    shown = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device)
    if causal or window:
        shown = shown.tril(0 if causal else window - 1)
    if window:
        shown = shown.triu(1 - window)
    if mask is None:
        return shown
    return mask & shown if mask.dtype == torch.bool else mask.where(shown, -torch.inf)


def _noise(seed: Tensor, shape: torch.Size) -> Tensor:
    """The 24 bits from which the kernel decides each weight's dropout."""
    batches, heads, queries, keys = shape
    head = torch.arange(batches * heads, device=seed.device).view(batches, heads, 1, 1)
    of_query = _mix(_mix(head ^ seed) + torch.arange(queries, device=seed.device)[:, None])
    of_key = _mix(_mix(head ^ (seed >> 32)) + torch.arange(keys, device=seed.device))
    return _mix(of_query + of_key) >> 8


def _mix(x: Tensor) -> Tensor:
    low = 0xFFFFFFFF
    x = x & low
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & low
    x = ((x ^ (x >> 15)) * 0x735A2D97) & low
    return x ^ (x >> 15)
