"""Connects the kernels to autograd.

Whatever records or wraps tensors, such as torch.compile, gets the registered operators. Eager calls
on plain tensors skip the dispatcher, and the commonest of them skip every avoidable Python call: at
64 x 768 the kernels take a fifth of the time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, empty_like, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_exporting
from torch.jit._trace import is_tracing
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from pumice import _C
from pumice._tracing import is_pre_dispatch
from pumice.nn import _formulas, _ops

_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})


def belongs_to_torch(input: Tensor, weight: Tensor | None) -> bool:
    """Whether the call needs torch's own operator: an exported graph must run without Pumice, and
    nested and sharded tensors have rules only for the operators that they know."""
    if type(input) not in _PLAIN or type(weight) not in _PLAIN:
        for each in input, weight:
            if isinstance(each, torch.fx.Proxy) or is_traceable_wrapper_subclass(each):
                return True
    # torch 2.10's compiler folds every `is_exporting()` to True, but leaves the flag alone.
    exporting = is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)
    return input.is_nested or exporting or is_tracing()


def normalize(
    input: Tensor,
    residual: Tensor | None,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    dtype: torch.dtype,
    memory_efficient: bool = False,
    round_each_step: bool = False,
    weight_floor: float = 0.0,
) -> Any:
    """Returns the output; with a residual, the sum and the output."""
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    rank = len(shape)
    if (
        rank == 0
        or input.shape[-rank:] != shape
        or (weight is not None and weight.shape != shape)
        or (bias is not None and bias.shape != shape)
        or (residual is not None and residual.shape != input.shape)
    ):
        raise _shape_error(centered, shape, input, residual, weight, bias)
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        x = input if residual is None else input + residual
        output = _formulas.forward(x, weight, bias, rank, eps, centered, dtype)
        return output if residual is None else (x, output)

    direct = not (
        is_compiling() or _len_torch_dispatch_stack() or is_pre_dispatch() or input.is_meta
    ) and _PLAIN.issuperset((type(input), type(residual), type(weight), type(bias)))
    if direct and residual is None and rank == 1 and not memory_efficient and shape[0]:
        input = input.contiguous()
        weight = None if weight is None else weight.contiguous()
        bias = None if bias is None else bias.contiguous()
        if is_grad_enabled():
            options = (shape[0], eps, centered, dtype, round_each_step)
            return _NormalizeLastDimension.apply(input, weight, bias, options)
        output = empty_like(input, dtype=dtype)
        _C.norm_forward(
            input, None, weight, bias, output, None, None, shape[0], eps, centered, round_each_step
        )
        return output

    run = _Normalize.apply if direct else torch.ops.pumice.norm_forward.default
    output, total, _ = run(
        *_ops.contiguous((input, residual, weight, bias)),
        *(rank, eps, centered, dtype, memory_efficient, round_each_step, weight_floor),
    )
    return output if residual is None else (total, output)


def _shape_error(
    centered: bool,
    shape: tuple[int, ...],
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
) -> ValueError:
    if not shape:
        problem = "normalized_shape to be of at least one dimension, got []"
    elif input.shape[-len(shape) :] != shape:
        problem = f"input to be of a shape ending in {list(shape)}, got {list(input.shape)}"
    else:
        operands = [("weight", weight, shape), ("bias", bias, shape)]
        problem = next(
            f"{name} to be of shape {list(expected)}, got {list(tensor.shape)}"
            for name, tensor, expected in [*operands, ("residual", residual, input.shape)]
            if tensor is not None and tensor.shape != expected
        )
    return ValueError(f"{'layer_norm' if centered else 'rms_norm'}: expected {problem}")


def _needs_formulas(grad_output: Tensor) -> bool:
    return (
        is_grad_enabled()
        or _are_functorch_transforms_active()
        or is_legacy_batchedtensor(grad_output)
    )


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    input, residual, weight, bias, rank, _, centered, _, memory_efficient, _, weight_floor = inputs
    normalized, total, statistics = output
    x = input if residual is None else total
    if memory_efficient:
        ctx.save_for_backward(normalized, statistics, weight, bias)
    else:
        ctx.save_for_backward(x, statistics, weight, None)
    ctx.options = (rank, centered, memory_efficient, weight_floor)
    ctx.details = (residual is not None, x.dtype, None if bias is None else bias.dtype)
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, grad_output: Tensor | None, grad_sum: Tensor | None, grad_statistics: Tensor | None
) -> tuple[Tensor | None, ...]:
    """The operator's backward pass. Autograd casts each gradient to its input's dtype."""
    for_input, for_residual, for_weight, for_bias = ctx.needs_input_grad[:4]
    has_residual, x_dtype, bias_dtype = ctx.details
    saved = ctx.saved_tensors
    for_x = for_input or for_residual
    if not (has_residual and for_x):
        grad_sum = None

    if grad_output is None and grad_statistics is None:
        grad_x, grad_weight, grad_bias = grad_sum, None, None
    elif grad_output is None or grad_statistics is not None or _needs_formulas(grad_output):
        arguments: Any = (grad_output, grad_sum, grad_statistics, *saved, *ctx.options)
        grad_x, grad_weight, grad_bias = _formulas.backward(*arguments)
    else:
        tensors = (grad_output, grad_sum, *saved)
        direct = not (_len_torch_dispatch_stack() or is_pre_dispatch() or grad_output.is_meta)
        direct = direct and _PLAIN.issuperset(map(type, tensors))
        run: Any = _ops.backward if direct else torch.ops.pumice.norm_backward.default
        grad_x, grad_weight, grad_bias = run(
            *_ops.contiguous(tensors),
            *ctx.options,
            x_dtype if for_x else None,
            saved[2].dtype if for_weight else None,
            bias_dtype if for_bias else None,
        )
    return (
        grad_x if for_input else None,
        grad_x if for_residual else None,
        grad_weight if for_weight else None,
        grad_bias if for_bias else None,
        *[None] * 7,
    )


torch.library.register_autograd(
    "pumice::norm_forward", _differentiate, setup_context=_save, lib=_ops.LIBRARY
)


class _Normalize(torch.autograd.Function):
    """The operator without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor | None, ...]:
        results = _ops.forward(*inputs)
        _save(ctx, inputs, results)
        return results

    backward = staticmethod(_differentiate)


class _NormalizeLastDimension(torch.autograd.Function):
    """The usual case, with one output."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        options: tuple[int, float, bool, torch.dtype, bool],
    ) -> Tensor:
        width, eps, centered, dtype, round_each_step = options
        output = empty_like(input) if dtype is input.dtype else empty_like(input, dtype=dtype)
        statistics = input.new_empty((1 + centered, input.numel() // width), dtype=torch.float32)
        _C.norm_forward(
            input, None, weight, bias, output, None, statistics,
            width, eps, centered, round_each_step,
        )  # fmt: skip
        # As `_save` has them: checkpointing may recompute by the other route.
        ctx.save_for_backward(input, statistics, weight)
        ctx.details = (None if bias is None else bias.dtype, width, eps, centered)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, statistics, weight = ctx.saved_tensors
        bias_dtype, width, eps, centered = ctx.details
        for_input, for_weight, for_bias, _ = ctx.needs_input_grad
        if _needs_formulas(grad_output):
            statistics = _formulas.statistics_of(input.reshape(-1, width).float(), eps, centered)
            grads = _formulas.backward(
                grad_output, None, None, input, statistics, weight, None, 1, centered, False, 0.0
            )
        elif _len_torch_dispatch_stack() or is_pre_dispatch() or type(grad_output) is not Tensor:
            grads = torch.ops.pumice.norm_backward.default(
                grad_output, None, input, statistics, weight, None, 1, centered, False, 0.0,
                input.dtype, weight.dtype if for_weight else None, bias_dtype,
            )  # fmt: skip
        else:
            # Hooks on saved tensors may hand back other strides.
            input = input.contiguous()
            grad_input = empty_like(input) if for_input else None
            grad_weight = empty_like(weight) if for_weight else None
            grad_bias = input.new_empty(width, dtype=bias_dtype) if for_bias else None
            _C.norm_backward(
                grad_output.contiguous(), None, input, statistics, weight, None,
                grad_input, grad_weight, grad_bias, width, centered, False, 0.0,
            )  # fmt: skip
            return grad_input, grad_weight, grad_bias, None
        wanted = (for_input, for_weight, for_bias)
        return *(grad if each else None for grad, each in zip(grads, wanted, strict=True)), None
