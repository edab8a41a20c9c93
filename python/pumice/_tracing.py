"""Tracers see torch's operators, so their graphs would silently leave out a direct kernel call."""

from torch.compiler import is_dynamo_compiling

from pumice._torch import is_jit_tracing, is_making_fx


def refuse_tracing(op: str) -> None:
    """torch.compile is let through: it breaks its graph at the kernel."""
    if not is_dynamo_compiling() and (is_making_fx() or is_jit_tracing()):
        raise NotImplementedError(
            f"{op} cannot be traced by make_fx, torch.export or torch.jit.trace, whose graph would "
            "leave out its kernels; run it eagerly or under torch.compile"
        )
