"""What the rest of Pumice may use from this package, beyond its public names."""

from pumice.graph._ir import consumers, needed_for
from pumice.graph._load.roles import Kind
from pumice.graph._ops import Kernel, Op, operator
from pumice.graph._train.feeds import as_tensor, converted
from pumice.graph._train.losses import (
    BY_CLASS,
    IGNORED,
    as_names,
    check_target,
    class_axis,
    is_scored,
    log_of_probabilities,
    outputs_of,
    scored_labels,
)
from pumice.graph._train.optimizers import Optimizer
from pumice.graph._train.plan import GRADIENT
from pumice.graph._train.processes import launched_count
from pumice.graph._train.session_file import digest
from pumice.graph._train.stages import pinned_tensors
from pumice.graph._train.training import resolved_loss
