"""Attention, on torch's fused kernels wherever they apply, and rotary embeddings."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pumice.graph._ops.random import dropped, next_seed
from pumice.graph._ops.registry import FUSED, Kernel, Op, narrow_finitely, operator


def _fits_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """MatMul and Add broadcast in more ways than torch's attention."""
    if query.ndim not in (3, 4) or not query.shape[:-2] == key.shape[:-2] == value.shape[:-2]:
        return False
    scores = (*query.shape[:-1], value.shape[-2])
    return mask is None or (
        mask.ndim <= query.ndim
        and all(
            size in (1, full) for size, full in zip(mask.shape[::-1], scores[::-1], strict=False)
        )
    )


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, **options: Any
) -> Tensor:
    """torch's attention on four dimensions, with an additive mask."""
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)]
        # A row that is masked everywhere by a huge finite number loses its scores to rounding, and
        # attends evenly. The fused backward pass would take each of its probabilities for 1.
        if mask.numel() and (torch.is_grad_enabled() or mask.dtype != query.dtype):
            top = mask.detach().amax(-1, keepdim=True)
            precision = torch.finfo(torch.promote_types(mask.dtype, torch.float32)).eps
            swamped = (top < -4 / precision) & top.isfinite()
            if not mask.is_cpu or swamped.any():
                query, mask = torch.where(swamped, 0, query), mask - torch.where(swamped, top, 0)
        if mask.dtype != query.dtype:
            mask = narrow_finitely(mask, query.dtype)
    # The fast kernels need the last dimension to be dense.
    query, key, value = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
    return functional.scaled_dot_product_attention(query, key, value, mask, scale=scale, **options)


@contextlib.contextmanager
def _seeded_card(device: torch.device, seed: int) -> Iterator[None]:
    generator = torch.cuda.default_generators[device.index]
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)


@operator("Attention", domain=FUSED, folds=False)
def fused_attention(op: Op) -> Kernel:
    scale, ratio = op["scale"], op["dropout"] if op.target.training else 0.0
    dropout = next((each for each in op.node.fused if each.is_a("Dropout")), op.node)

    def select(condition: Tensor, scores: Tensor) -> Tensor:
        # The model may have been converted to a narrower type than the file's.
        fill = op["fill"]
        fill = fill if math.isinf(fill) else max(fill, torch.finfo(scores.dtype).min)
        return torch.where(condition if op["condition_keeps"] else ~condition, scores, fill)

    def run(
        query: Tensor,
        transposed_key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        condition: Tensor | None,
    ) -> Tensor:
        # torch's attention takes no generator. On a CPU, it spells dropout out too.
        seed = next_seed(dropout) if ratio else None
        fits = all(_fits_kernel(query, transposed_key, value, each) for each in (mask, condition))
        if fits and (seed is None or query.is_cuda):
            if condition is not None:
                wide = torch.promote_types(query.dtype, torch.float32)
                blocked = select(condition, query.new_zeros((), dtype=wide))
                mask = blocked if mask is None else blocked + mask
            heads = [x if x.ndim == 4 else x[None] for x in (query, transposed_key.mT, value)]
            with contextlib.nullcontext() if seed is None else _seeded_card(query.device, seed):
                output = _attend(heads[0], heads[1], heads[2], mask, scale, dropout_p=ratio)
            return output if query.ndim == 4 else output[0]
        scores = query * scale @ transposed_key
        scores = scores if condition is None else select(condition, scores)
        scores = scores if mask is None else scores + mask
        # As in torch's kernel, a row that is masked everywhere by -inf gives zeros.
        hidden = scores.detach().amax(-1, keepdim=True).isneginf() if scores.numel() else None
        if hidden is None or (scores.is_cpu and not hidden.any()):
            weights = scores.softmax(-1)
        else:
            weights = scores.masked_fill(hidden, 0).softmax(-1).masked_fill(hidden, 0)
        return (dropped(weights, ratio, seed)[0] if ratio else weights) @ value

    return run


def _split_heads(x: Tensor, heads: int) -> Tensor:
    return x if x.ndim == 4 else x.unflatten(-1, (heads, -1)).transpose(1, 2)


def _bias(
    op: Op, query: Tensor, length: int, mask: Tensor | None, past: int, filled: Tensor | None
) -> Tensor | None:
    """The sum of all of the node's masks. `filled` is the number of keys in each sample."""
    conditions = []
    if mask is not None:
        blocked = False if mask.dtype == torch.bool else -math.inf
        if mask.shape[-1] < length:
            mask = functional.pad(mask, [0, length - mask.shape[-1]], value=blocked)
        if mask.dtype == torch.bool:
            conditions, mask = [mask], None
    keys = torch.arange(length, device=query.device)
    positions = torch.arange(query.shape[2], device=query.device).unsqueeze(1) + past
    if filled is not None:
        filled = filled.view(-1, 1, 1, 1)
        positions = positions + filled - query.shape[2]
        conditions.append(keys < filled)
    if op.get("is_causal"):
        conditions.append(keys <= positions)
    if op.get("left_window_size", -1) >= 0:
        conditions.append(keys >= positions - op["left_window_size"])
    if op.get("right_window_size", -1) >= 0:
        conditions.append(keys <= positions + op["right_window_size"])
    for allowed in conditions:
        mask = torch.where(allowed, query.new_zeros(()) if mask is None else mask, -math.inf)
    return mask


@operator("Attention", fixed=(6,), folds=False)
def attention(op: Op) -> Kernel:
    softcap, shown = op.get("softcap", 0.0), op.choice("qk_matmul_output_mode", 0, 1, 2, 3)
    precision = op.dtype(op["softmax_precision"]) if op.get("softmax_precision") else None
    # torch's kernels take the softmax in float32 at least.
    needs_scores = softcap > 0 or op.has_output(3) or precision == torch.float64
    has_window = max(op.get("left_window_size", -1), op.get("right_window_size", -1)) >= 0
    only_causal = op.get("is_causal") and not has_window and not any(op.node.inputs[3:])

    def spelled_out(
        query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor]:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        root = torch.tensor(math.sqrt(scale), dtype=query.dtype, device="cpu")
        raw = (query * root) @ (key * root).mT
        capped = softcap * (raw / softcap).tanh() if softcap > 0 else raw
        scores = capped if bias is None else capped + bias
        wide = scores.to(precision or scores.dtype)
        # A row that is masked everywhere gets weights of 0.
        top = wide.detach().amax(-1, keepdim=True)
        powers = (wide - top.masked_fill(top.isneginf(), 0)).exp()
        weights = (powers / powers.sum(-1, keepdim=True).clamp(min=0.5)).to(query.dtype)
        return weights.to(value.dtype) @ value, (raw, capped, scores, weights)[shown]

    def run(
        x: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        past_key: Tensor | None = None,
        past_value: Tensor | None = None,
        filled: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        query = _split_heads(x, op.get("q_num_heads"))
        key, value = (_split_heads(each, op.get("kv_num_heads")) for each in (key, value))
        past, scale = 0, op.get("scale", query.shape[-1] ** -0.5)
        if past_key is not None and past_value is not None:
            past = past_key.shape[2]
            key, value = torch.cat([past_key, key], 2), torch.cat([past_value, value], 2)
        scores, grouped = None, query.shape[1] != key.shape[1]
        # In float16 the order of rounding shows, and a CPU gains little from the fused kernel.
        if needs_scores or (query.is_cpu and query.dtype == torch.float16):
            bias = _bias(op, query, key.shape[2], mask, past, filled)
            output, scores = spelled_out(query, key, value, bias, scale)
        else:
            bias = None if only_causal else _bias(op, query, key.shape[2], mask, past, filled)
            options = {"is_causal": bool(only_causal), "enable_gqa": grouped}
            output = _attend(query, key, value.to(query.dtype), bias, scale, **options)
        output = output if x.ndim == 4 else output.transpose(1, 2).flatten(2)
        return output.to(x.dtype), key, value, scores

    return run


@operator("RotaryEmbedding", fixed=(1, 2, 3))
def rotary_embedding(op: Op) -> Kernel:
    interleaved = op.get("interleaved", 0)

    def run(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None) -> Tensor:
        heads = _split_heads(x, op.get("num_heads"))
        width = op.get("rotary_embedding_dim") or heads.shape[-1]
        cos, sin = (
            (table if positions is None else table[positions]).detach().unsqueeze(1)
            for table in (cos, sin)
        )
        turned, rest = heads.split_with_sizes([width, heads.shape[-1] - width], -1)
        axis, pairs = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
        real, imaginary = turned.unflatten(-1, pairs).unbind(axis)
        parts = [cos * real - sin * imaginary, sin * real + cos * imaginary]
        output = torch.stack(parts, axis).flatten(-2)
        output = torch.cat([output, rest], -1) if rest.shape[-1] else output
        return output if x.ndim == 4 else output.transpose(1, 2).flatten(2)

    return run
