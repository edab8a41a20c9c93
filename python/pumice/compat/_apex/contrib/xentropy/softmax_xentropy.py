"""apex's cross entropy with label smoothing. It saves the logits, and no probabilities."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pumice import _C
from pumice._memory import FLOATING, empty
from pumice._op import Saved, Tensors, belongs_to_torch, define
from pumice._torch import assert_on_device
from pumice.compat._apex._norm import as_function_class

_OP = "SoftmaxCrossEntropyLoss"


def _softmax_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    smoothing: float = 0.0,
    padding_idx: int = 0,
    half_to_float: bool = False,
) -> Tensor:
    """Each row's loss, or 0 where its label is `padding_idx`.

    As in apex, the losses are float32 whatever `half_to_float` says.
    """
    if belongs_to_torch(logits, labels):
        return _formula(logits, labels, smoothing, padding_idx)
    if logits.dtype not in FLOATING or labels.dtype != torch.int64:
        raise TypeError(
            f"{_OP}: expected float32, bfloat16 or float16 logits and int64 labels, "
            f"got {logits.dtype} and {labels.dtype}"
        )
    if logits.dim() != 2 or labels.shape != logits.shape[:1] or logits.shape[1] == 0:
        raise ValueError(
            f"{_OP}: expected logits of shape [rows, classes] and labels of shape [rows], "
            f"got {list(logits.shape)} and {list(labels.shape)}"
        )
    losses: Tensor = _losses(logits, labels, float(smoothing), padding_idx)
    return losses


SoftmaxCrossEntropyLoss = as_function_class(_softmax_cross_entropy)


def _formula(logits: Tensor, labels: Tensor, smoothing: float, padding_idx: int) -> Tensor:
    return functional.cross_entropy(
        logits.float(),
        labels,
        ignore_index=padding_idx,
        reduction="none",
        label_smoothing=smoothing,
    )


def _forward(
    logits: Tensor, labels: Tensor, smoothing: float, padding_idx: int, *, run: bool = True
) -> tuple[Tensor, Tensor]:
    rows, classes = logits.shape
    statistics = empty(logits, (rows, 4), torch.float32)
    if not run:
        return empty(logits, (rows,), torch.float32), statistics
    padding = labels == padding_idx
    wrong = ((labels < 0) | (labels >= classes)) & ~padding
    expected = f"{_OP}: expected labels from 0 to {classes - 1}, or padding_idx ({padding_idx})"
    if not labels.is_cpu:
        assert_on_device(~wrong.any(), expected)
    elif wrong.any():
        raise IndexError(f"{expected}, got {int(labels[wrong][0])}")
    _C.cross_entropy_measure(logits.contiguous(), labels.contiguous(), None, statistics, 0, 1, 0)
    largest, exponentials, at_label, total = statistics.unbind(1)
    gaps = largest - at_label
    # Without smoothing, a logit of -inf must not give NaN.
    if smoothing:
        gaps = (1 - smoothing) * gaps + smoothing * (largest - total / classes)
    return (gaps + exponentials.log()).masked_fill_(padding, 0), statistics


def _save(
    needs: Sequence[bool], outputs: Tensors, logits: Tensor, labels: Tensor, *options: float
) -> Saved:
    return (logits, labels, outputs[1]), options


def _backward(
    grad: Tensor,
    logits: Tensor,
    labels: Tensor,
    statistics: Tensor,
    smoothing: float,
    padding_idx: int,
    *,
    run: bool = True,
) -> tuple[Tensor]:
    result = empty(logits)
    if run:
        weight = grad.masked_fill(labels == padding_idx, 0)
        spread = smoothing / logits.shape[1]
        factors = torch.stack([weight, weight * (1 - smoothing), weight * spread], 1)
        _C.cross_entropy_gradient(
            logits.contiguous(), labels.contiguous(), None, statistics.contiguous(), factors,
            result, 0, 1, 0,
        )  # fmt: skip
    return (result,)


_losses = define("softmax_cross_entropy", _forward, _save, _backward, _formula)
