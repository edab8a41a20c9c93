"""Tracers see torch's operators, so their graphs would silently leave out a direct kernel call."""

from functools import partial

import torch
from torch._C import _get_dispatch_mode, _is_tracing
from torch.compiler import is_dynamo_compiling

_PROXY = torch._C._TorchDispatchModeKey.PROXY

# `make_fx(pre_dispatch=True)` keeps its mode off the dispatch stack.
is_pre_dispatch = partial(
    torch._C._dispatch_tls_is_dispatch_key_included, torch._C.DispatchKey.PreDispatch
)


def refuse_tracing(op: str) -> None:
    """torch.compile is let through: it breaks its graph at the kernel."""
    if not is_dynamo_compiling() and (
        _get_dispatch_mode(_PROXY) is not None or is_pre_dispatch() or _is_tracing()
    ):
        raise NotImplementedError(
            f"{op} cannot be traced by make_fx, torch.export or torch.jit.trace, whose graph would "
            "leave out its kernels; run it eagerly or under torch.compile"
        )
