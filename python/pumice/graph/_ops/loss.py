"""Classification losses."""

from torch import Tensor
from torch.nn import functional

from pumice.graph._ops.activation import log_softmax
from pumice.graph._ops.registry import Kernel, Op, operator

# With no ignore_index, no label may match.
_NO_LABEL = -(2**62)


@operator("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", fixed=(1, 2))
def likelihood_loss(op: Op) -> Kernel:
    reduction = op.choice("reduction", "mean", "sum", "none")
    ignored = op.get("ignore_index", _NO_LABEL)
    takes_scores = op.node.op_type == "SoftmaxCrossEntropyLoss"

    def run(x: Tensor, labels: Tensor, weight: Tensor | None = None) -> tuple[Tensor, Tensor]:
        x = log_softmax(x, 1) if takes_scores else x
        weight = None if weight is None else weight.detach()
        loss = functional.nll_loss(
            x, labels.long(), weight, ignore_index=ignored, reduction=reduction
        )
        return loss, x

    return run
