"""Runs the real bitsandbytes on the jobs in FOLDER/jobs.pt, and writes FOLDER/results.pt.

A job trains from its checkpoint, if it has one, and saves just before its last step.
"""

import copy
import inspect
import sys
from pathlib import Path

import bitsandbytes as bnb
import torch


def run(job):
    weights = job["weights"]
    optimizer = getattr(bnb.optim, job["class"])(weights, **job["options"])
    if "checkpoint" in job:
        optimizer.load_state_dict(job["checkpoint"])
    for gradients in job["gradients"]:
        saved = copy.deepcopy({"checkpoint": optimizer.state_dict(), "before": weights})
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient.clone()
        optimizer.step()
    return saved | {"after": weights}


def signature(kind):
    parameters = inspect.signature(kind).parameters.values()
    return {p.name: "required" if p.default is p.empty else p.default for p in parameters}


folder = Path(sys.argv[1])
classes = vars(bnb.optim) | {
    name: getattr(bnb.optim.optimizer, name) for name in ("Optimizer1State", "Optimizer2State")
}
results = {name: run(job) for name, job in torch.load(folder / "jobs.pt").items()}
results["signatures"] = {
    (kind.__module__, name): signature(kind)
    for name, kind in classes.items()
    if isinstance(kind, type)
}
results["tables"] = [bnb.functional.create_dynamic_map(signed) for signed in (False, True)]
torch.save(results, folder / "results.pt")
