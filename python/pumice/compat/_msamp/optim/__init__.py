from pumice.compat._msamp.optim.adam import DSAdam, LBAdam
from pumice.compat._msamp.optim.adamw import LBAdamW

# MS-AMP's base classes, which callers use to recognize its optimizers.
LBOptimizer = LBAdamWBase = LBAdamW

__all__ = ["DSAdam", "LBAdam", "LBAdamW", "LBAdamWBase", "LBOptimizer"]
