from pumice.compat._msamp.nn.clip_grad import clip_grad_norm_
from pumice.compat._msamp.nn.linear import FP8Linear, LinearReplacer
from pumice.compat._msamp.nn.module import ScalingModule
from pumice.compat._msamp.nn.parameter import ScalingParameter

__all__ = ["FP8Linear", "LinearReplacer", "ScalingModule", "ScalingParameter", "clip_grad_norm_"]
