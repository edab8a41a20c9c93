from pumice.compat._apex.optimizers.fused_adam import FusedAdam
from pumice.compat._apex.optimizers.fused_lamb import FusedLAMB
from pumice.compat._apex.optimizers.fused_sgd import FusedSGD

__all__ = ["FusedAdam", "FusedLAMB", "FusedSGD"]
