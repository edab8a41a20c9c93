"""The modules whose class must not be exchanged, whatever they compute."""

import abc

import torch

from pumice._swap import original_class
from pumice.nn._prepare._conditions import loaded


def obstacle(module: torch.nn.Module) -> str | None:
    """Why `module` cannot be given another class, if it cannot."""
    kind = original_class(module)
    if isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):
        return "it is a recorded graph; prepare the model that it was made from"
    if isinstance(module, loaded("torch.distributed.fsdp", "FSDPModule") or ()):
        return "it is sharded already; call prepare before fully_shard"
    if "forward" in vars(module):
        return "its forward was replaced, as by Accelerate; call prepare before that"
    if torch.nn.utils.parametrize.is_parametrized(module):
        return "its weight is parametrized"
    if kind.__reduce_ex__ is not object.__reduce_ex__ or kind.__reduce__ is not object.__reduce__:
        return "it has its own way to be pickled"
    if type(kind) not in (type, abc.ABCMeta) or any(map(_watches_subclasses, kind.__mro__)):
        return "its class runs code for each subclass"
    return None


def _watches_subclasses(kind: type) -> bool:
    is_known = kind.__module__.partition(".")[0] in ("builtins", "typing", "torch", "transformers")
    return "__init_subclass__" in vars(kind) and not is_known
