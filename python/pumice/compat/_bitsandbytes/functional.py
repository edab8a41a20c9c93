"""bitsandbytes' 8-bit quantization functions and its percentile clipping."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pumice import _C
from pumice._engine import clipping
from pumice._engine.formats import block_count
from pumice._engine.slots import HISTORY_LENGTH
from pumice.optim.checkpoint.bitsandbytes_layout import WHOLE_TENSOR, dynamic_table
from pumice.optim.checkpoint.common import check_tensor

__all__ = [
    "QuantState",
    "create_dynamic_map",
    "dequantize",
    "dequantize_blockwise",
    "dequantize_no_absmax",
    "percentile_clipping",
    "quantize",
    "quantize_blockwise",
    "quantize_no_absmax",
]


@dataclass(eq=False)
class QuantState:
    """What `dequantize_blockwise` needs. If nested, `state2` decodes `absmax` less `offset`."""

    absmax: Tensor
    shape: torch.Size | None = None
    code: Tensor | None = None
    blocksize: int = 4096
    quant_type: str | None = None
    dtype: torch.dtype | None = None
    offset: Tensor | None = None
    state2: "QuantState | None" = None

    @property
    def nested(self) -> bool:
        return self.state2 is not None

    def to(self, device: torch.device | str) -> None:
        for name in ("absmax", "code", "offset"):
            if (tensor := getattr(self, name)) is not None:
                setattr(self, name, tensor.to(device))
        if self.state2 is not None:
            self.state2.to(device)


def create_dynamic_map(
    signed: bool = True, max_exponent_bits: int = 7, total_bits: int = 8
) -> Tensor:
    if (max_exponent_bits, total_bits) != (7, 8):
        raise NotImplementedError(
            "create_dynamic_map: expected max_exponent_bits=7 and total_bits=8, "
            f"got {max_exponent_bits} and {total_bits}"
        )
    return dynamic_table(bool(signed), torch.device("cpu")).clone()


def quantize_blockwise(
    A: Tensor,
    code: Tensor | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int = 4096,
    nested: bool = False,
) -> tuple[Tensor, QuantState]:
    """Each element's nearest level of `code`, once divided by its block's largest magnitude."""
    op = "quantize_blockwise"
    _check_blocksize(op, blocksize)
    table = _ascending_table(op, code, A.device)
    scales = A.new_empty(block_count(A.numel(), blocksize), dtype=torch.float32)
    if absmax is not None:
        dtype = torch.uint8 if nested else torch.float32
        check_tensor(op, "absmax", absmax, scales.shape, dtype)
    codes = _encode(op, _C.TableTask.measure_and_encode, A, scales, table, blocksize, out)
    state = QuantState(scales, code=table.clone(), blocksize=blocksize, dtype=A.dtype)
    if nested:
        state.offset = scales.mean()
        state.absmax, state.state2 = quantize_blockwise(scales - state.offset, blocksize=blocksize)
    if absmax is not None:
        state.absmax = absmax.copy_(state.absmax)
    return codes, state


def dequantize_blockwise(
    A: Tensor,
    quant_state: QuantState | tuple[Tensor, Tensor] | None = None,
    absmax: Tensor | None = None,
    code: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int = 4096,
    nested: bool = False,
) -> Tensor:
    """code[A[i]] * absmax[i // blocksize]. Old releases' `quant_state` is (absmax, code)."""
    op = "dequantize_blockwise"
    dtype = None
    if isinstance(quant_state, tuple | list):
        absmax, code = quant_state
    elif quant_state is not None:
        absmax, code = quant_state.absmax, quant_state.code
        blocksize, dtype = quant_state.blocksize, quant_state.dtype
        if quant_state.state2 is not None and quant_state.offset is not None:
            absmax = dequantize_blockwise(absmax, quant_state.state2) + quant_state.offset
    elif nested:
        raise ValueError(f"{op}: expected a quant_state with nested=True, got None")
    if absmax is None:
        raise ValueError(f"{op}: expected quant_state or absmax, got neither")
    _check_blocksize(op, blocksize)
    return _decode(op, A, absmax, code, blocksize, out, dtype or torch.float32)


def quantize(
    A: Tensor, code: Tensor | None = None, out: Tensor | None = None
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """As `quantize_blockwise` with one block; returns the codes and (absmax, code)."""
    table = _ascending_table("quantize", code, A.device)
    scale = A.new_zeros((), dtype=torch.float32)
    codes = _encode("quantize", _C.TableTask.measure_and_encode, A, scale, table, WHOLE_TENSOR, out)
    return codes, (scale, table.clone())


def dequantize(
    A: Tensor,
    state: tuple[Tensor, Tensor] | None = None,
    absmax: Tensor | None = None,
    code: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    if state is not None:
        absmax, code = state
    if absmax is None:
        raise ValueError("dequantize: expected state or absmax, got neither")
    return _decode("dequantize", A, absmax, code, WHOLE_TENSOR, out)


def quantize_no_absmax(A: Tensor, code: Tensor, out: Tensor | None = None) -> Tensor:
    op, one = "quantize_no_absmax", A.new_ones(1, dtype=torch.float32)
    table = _ascending_table(op, code, A.device)
    return _encode(op, _C.TableTask.encode, A, one, table, WHOLE_TENSOR, out)


def dequantize_no_absmax(A: Tensor, code: Tensor, out: Tensor | None = None) -> Tensor:
    one = A.new_ones(1, dtype=torch.float32)
    return _decode("dequantize_no_absmax", A, one, code, WHOLE_TENSOR, out)


@torch.no_grad()
def percentile_clipping(
    grad: Tensor, gnorm_vec: Tensor, step: int, percentile: int = 5
) -> tuple[Tensor, Tensor, Tensor]:
    """Records the squared norm, if finite; returns the norm, the threshold and the factor."""
    op = "percentile_clipping"
    check_tensor(op, "gnorm_vec", gnorm_vec, (HISTORY_LENGTH,), torch.float32)
    if not 0 <= percentile <= 100:
        raise ValueError(f"{op}: expected percentile to be from 0 to 100, got {percentile}")
    if step < 1:
        raise ValueError(f"{op}: expected step to be at least 1, got {step}")
    square = clipping.sum_squares(op, [grad.detach()]).to(gnorm_vec.device)
    finite = square[0].float().isfinite()
    if step == 1:
        gnorm_vec.masked_fill_(finite, 0)
    steps = torch.full((1,), step, device=gnorm_vec.device)
    threshold, factor = clipping.percentile_factors(
        square, [gnorm_vec], steps, min(percentile, 99), ~finite
    )
    if percentile == 100:
        threshold, factor = torch.full_like(threshold, torch.inf), torch.ones_like(factor)
    return square[0].float().sqrt(), threshold[0], factor[0]


def _check_blocksize(op: str, blocksize: int) -> None:
    if blocksize <= 0:
        raise ValueError(f"{op}: expected blocksize to be positive, got {blocksize}")


def _table(code: Tensor | None, device: torch.device) -> Tensor:
    if code is None:
        return dynamic_table(True, device)
    # A byte reaches no further, and some releases made longer tables.
    return code.detach().flatten()[:256].to(device, torch.float32).contiguous()


def _ascending_table(op: str, code: Tensor | None, device: torch.device) -> Tensor:
    if code is not None and not (code.flatten().diff() >= 0).all():
        raise ValueError(f"{op}: expected code to be in ascending order")
    return _table(code, device)


def _output(op: str, out: Tensor | None, like: Tensor, dtype: torch.dtype) -> Tensor:
    """Where the kernel writes: `out` itself, if it can."""
    if out is None:
        result = like.new_empty(like.shape, dtype=dtype)
        _C.advise_huge_pages(result)
        return result
    check_tensor(op, "out", out, like.shape, dtype if dtype == torch.uint8 else None)
    return out.detach().contiguous()


def _delivered(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    if not out.is_contiguous():
        out.detach().copy_(result)
    torch.autograd.graph.increment_version(out)
    return out


def _encode(
    op: str,
    task: _C.TableTask,
    values: Tensor,
    scales: Tensor,
    table: Tensor,
    block_size: int,
    out: Tensor | None,
) -> Tensor:
    codes = _output(op, out, values, torch.uint8)
    _C.run_table_task(op, task, values.detach().contiguous(), codes, scales, table, block_size)
    return _delivered(codes, out)


def _decode(
    op: str,
    codes: Tensor,
    scales: Tensor,
    code: Tensor | None,
    block_size: int,
    out: Tensor | None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    values = _output(op, out, codes, dtype)
    scales = scales.detach().to(codes.device, torch.float32).contiguous()
    table = _table(code, codes.device)
    _C.run_table_task(
        op, _C.TableTask.decode, values, codes.contiguous(), scales, table, block_size
    )
    return _delivered(values, out)
