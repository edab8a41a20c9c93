"""Runs the real bitsandbytes on the jobs in FOLDER/jobs.pt, and writes FOLDER/results.pt.

A job trains from its checkpoint, if it has one, and saves just before its last step. Its result is
None if bitsandbytes refuses it. A job with "cuda" runs on the kernels of cuda_kernels.py.
"""

import copy
import inspect
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

# With this package, bitsandbytes would ask a model hub for a kernel.
sys.modules["kernels"] = None
import bitsandbytes as bnb  # noqa: E402
import cuda_kernels  # noqa: E402

MANAGER = bnb.optim.GlobalOptimManager.get_instance()


def run(job):
    weights, options = copy.deepcopy(job["weights"]), dict(job["options"])
    MANAGER.initialize()
    MANAGER.override_config(weights, key_value_dict=options.pop("override", None))
    if "args" in options:
        options["args"] = SimpleNamespace(**options["args"])
    group = {"params": weights, **options.pop("group", {})}
    optimizer = getattr(bnb.optim, job["class"])([group], **options)
    if "checkpoint" in job:
        optimizer.load_state_dict(job["checkpoint"])
    for gradients in job["gradients"]:
        if gradients is job["gradients"][-1]:
            saved = copy.deepcopy({"checkpoint": optimizer.state_dict(), "before": weights})
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient.clone()
        optimizer.step()
    return saved | {"after": weights}


def attempt(job):
    try:
        return run(job)
    except (ValueError, NotImplementedError, KeyError):
        return None


def signature(kind):
    parameters = inspect.signature(kind).parameters.values()
    return {p.name: "required" if p.default is p.empty else p.default for p in parameters}


def outline(kind):
    """Its arguments, the other classes that it derives from, and an instance's public names."""
    needed = {"lr": 0.1, "momentum": 0.9} if "momentum" in signature(kind) else {}
    name = ["adam"] if "State" in kind.__name__ else []
    instance = MANAGER if kind is type(MANAGER) else kind(*name, [torch.ones(1)], **needed)
    return {
        "arguments": signature(kind),
        "bases": [each.__name__ for each in kind.__mro__ if "bitsandbytes" in each.__module__],
        "names": [each for each in dir(instance) if not each.startswith("_")],
    }


folder = Path(sys.argv[1])
classes = vars(bnb.optim) | {
    name: getattr(bnb.optim.optimizer, name) for name in ("Optimizer1State", "Optimizer2State")
}
jobs = torch.load(folder / "jobs.pt")
results = {name: attempt(job) for name, job in jobs.items() if not job.get("cuda")}
cuda_kernels.install()
results |= {name: attempt(job) for name, job in jobs.items() if job.get("cuda")}
results["classes"] = {
    (kind.__module__, name): outline(kind)
    for name, kind in classes.items()
    if isinstance(kind, type)
}
results["tables"] = [bnb.functional.create_dynamic_map(signed) for signed in (False, True)]
torch.save(results, folder / "results.pt")
