"""Optimizers with 8-bit state and fused gradient clipping. See docs/optimizers.md."""

from pumice.optim._adam import LAMB, Adam, AdamW, AdEMAMix
from pumice.optim._adaptive import Adagrad, RMSprop
from pumice.optim._clip_grad_norm import clip_grad_norm_
from pumice.optim._momentum import LARS, SGD, Lion

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "AdEMAMix",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lion",
    "RMSprop",
    "clip_grad_norm_",
]

# Pickles then name the public module, which leaves the private ones free to move.
for _name in __all__:
    globals()[_name].__module__ = __name__
