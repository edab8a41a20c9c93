from pumice.compat._apex.optimizers.fused_adagrad import FusedAdagrad
from pumice.compat._apex.optimizers.fused_adam import FusedAdam
from pumice.compat._apex.optimizers.fused_lamb import FusedLAMB
from pumice.compat._apex.optimizers.fused_sgd import FusedSGD

__all__ = ["FusedAdagrad", "FusedAdam", "FusedLAMB", "FusedSGD"]
