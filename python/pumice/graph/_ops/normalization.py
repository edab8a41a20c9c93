"""Normalizations. Those over the last dimensions run in Pumice's kernels."""

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

from pumice.graph._inputs import is_autocast
from pumice.graph._ops.layout import pad_with
from pumice.graph._ops.registry import FUSED, Kernel, Op, operator
from pumice.nn import functional as kernels


def _widened(op: Op, x: Tensor) -> Tensor:
    """Statistics are never computed in less than float32, whatever `stash_type` allows."""
    return x.double() if op.get("stash_type") == TensorProto.DOUBLE else x


@operator("LayerNormalization", "RMSNormalization", weights=(1, 2))
@operator("LayerNormalization", "RMSNormalization", domain=FUSED)
def layer_norm(op: Op) -> Kernel:
    axis, eps = op.get("axis", -1), op.get("epsilon", 1e-5)
    centered = op.node.op_type == "LayerNormalization"
    stash_type = op.dtype(op.get("stash_type", TensorProto.FLOAT))
    with_statistics = op.has_output(1) or op.has_output(2)

    def normalize(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
        # Pumice's kernels compute in float32.
        library = functional if x.dtype == torch.float64 else kernels
        function, affine = (
            (library.layer_norm, [scale, bias]) if centered else (library.rms_norm, [scale])
        )
        output: Tensor = function(x, x.shape[axis:], *affine, eps)
        return output

    def run(
        x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor | tuple[Tensor, ...]:
        wide = _widened(op, x)
        if all(
            each.shape == x.shape[axis:] and (each.dtype.itemsize == 8) == (wide.itemsize == 8)
            for each in (scale, bias)
            if each is not None
        ):
            output = normalize(wide, scale, bias)
        else:
            output = normalize(wide, None, None).to(x.dtype)
            output = output if scale is None else output * scale
            output = output if bias is None else output + bias
        # RMSNormalization's output has the type of its scale, unless autocast made them differ.
        if not centered and scale is not None and not is_autocast(x, scale.dtype):
            output = output.to(scale.dtype)
        if not with_statistics:
            return output
        wide = wide.to(torch.promote_types(wide.dtype, torch.float32))
        axes = list(range(axis % x.ndim, x.ndim))
        variance, mean = torch.var_mean(wide, axes, correction=0, keepdim=True)
        return output, mean.to(stash_type), (variance + eps).rsqrt().to(stash_type)

    return run


@operator("BatchNormalization", weights=(1, 2), fixed=(3, 4), folds=False)
def batch_norm(op: Op) -> Kernel:
    """The module's mode decides, not `training_mode`, since most files are saved for inference.

    Before opset 14 there are two more outputs: the mean and the variance that were used.
    """
    eps, momentum = op.get("epsilon", 1e-5), op.get("momentum", 0.9)
    op.choice("spatial", 1)
    updates = [name in op.target.statistics for name in op.node.inputs[3:]]

    def run(x: Tensor, scale: Tensor, bias: Tensor, *running: Tensor) -> tuple[Tensor, ...]:
        unchanged = (*running, *running)
        if x.ndim == 1:
            output, *statistics = run(x.unsqueeze(1), scale, bias, *running)
            return output.squeeze(1), *statistics
        if not op.target.training and any(each.requires_grad for each in running):
            # The graph computes these statistics, and torch's kernel gives them no gradient.
            gain, shift, mean, variance = (
                each.view(-1, *[1] * (x.ndim - 2)) for each in (scale, bias, *running)
            )
            return ((x - mean) * (variance + eps).rsqrt() * gain + shift).to(x.dtype), *unchanged
        mean, variance = (each.detach().to(scale.dtype) for each in running)
        if not op.target.training:
            return functional.batch_norm(
                x, mean, variance, scale, bias, False, 0.0, eps
            ), *unchanged
        mean, variance = torch.zeros_like(mean), torch.zeros_like(variance)
        output = functional.batch_norm(x, mean, variance, scale, bias, True, 1.0, eps)
        # ONNX keeps the biased variance, and torch the unbiased one.
        count = x.numel() // x.shape[1]
        if not count:
            return output, *unchanged
        batch = (mean, variance * ((count - 1) / count))
        with torch.no_grad():
            statistics = [
                old.lerp(new.to(old.dtype), 1 - momentum)
                for old, new in zip(running, batch, strict=True)
            ]
            for old, new, is_updated in zip(running, statistics, updates, strict=True):
                if is_updated:
                    old.copy_(new)
        return output, *statistics, *batch

    return run


@operator("InstanceNormalization", weights=(1, 2))
def instance_norm(op: Op) -> Kernel:
    eps = op.get("epsilon", 1e-5)
    return lambda x, scale, bias: torch.group_norm(x, x.shape[1], scale, bias, eps)


@operator("GroupNormalization", weights=(1, 2))
def group_norm(op: Op) -> Kernel:
    groups, eps = op["num_groups"], op.get("epsilon", 1e-5)

    def run(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        if op.opset < 21:
            scale, bias = (each.repeat_interleave(x.shape[1] // groups) for each in (scale, bias))
        if op.get("stash_type") != TensorProto.DOUBLE:
            return torch.group_norm(x, groups, scale, bias, eps)
        return torch.group_norm(x.double(), groups, scale.double(), bias.double(), eps).to(x.dtype)

    return run


@operator("LpNormalization")
def lp_norm(op: Op) -> Kernel:
    axis, p = op.get("axis", -1), op.choice("p", 2, 1)

    def run(x: Tensor) -> Tensor:
        norm: Tensor = torch.linalg.vector_norm(x, p, axis, keepdim=True)
        return x / norm.masked_fill(norm == 0, 1)

    return run


@operator("MeanVarianceNormalization")
def mean_variance_norm(op: Op) -> Kernel:
    axes, eps = op.get("axes", [0, 2, 3]), op.get("epsilon", 1e-9)

    def run(x: Tensor) -> Tensor:
        deviation, mean = torch.std_mean(x, axes, correction=0, keepdim=True)
        return (x - mean).div(deviation + eps)

    return run


@operator("LRN", folds=False)
def local_response_norm(op: Op) -> Kernel:
    size, alpha, beta = op["size"], op.get("alpha", 1e-4), op.get("beta", 0.75)
    bias = op.get("bias", 1.0)

    def run(x: Tensor) -> Tensor:
        # An even window reaches further ahead in ONNX, and further back in torch.
        others = [0] * (x.ndim - 2)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        squares = pad_with(wide * wide, [(size - 1) // 2, *others], [size // 2, *others])
        return wide.div((bias + alpha * squares.unfold(1, size, 1).mean(-1)).pow(beta)).to(x.dtype)

    return run
