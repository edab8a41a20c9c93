"""Tracers see torch's operators, so their graphs would silently leave out a direct kernel call."""

from torch.compiler import is_dynamo_compiling

from pumice._torch import is_exporting, is_jit_tracing, is_making_fx


def refuse_tracing(op: str) -> None:
    """torch.compile is let through: it breaks its graph at the kernel."""
    if not is_dynamo_compiling() and (is_making_fx() or is_jit_tracing()):
        tracer = "torch.export" if is_exporting() else "make_fx or torch.jit.trace"
        raise NotImplementedError(
            f"{op} cannot be traced by {tracer}, whose graph would leave out its kernels; run it "
            "eagerly or under torch.compile"
        )
