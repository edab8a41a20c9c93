from pumice.compat._msamp.common.tensor.cast import TypeCast
from pumice.compat._msamp.common.tensor.meta import ScalingMeta
from pumice.compat._msamp.common.tensor.tensor import ScalingTensor

__all__ = ["ScalingMeta", "ScalingTensor", "TypeCast"]
