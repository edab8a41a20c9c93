"""Chooses the cases, runs them one at a time, and writes the report."""

import gc
import importlib
import json
import os
import pkgutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from pumice import _bench, _info
from pumice._bench import _report
from pumice._bench._case import Case, Count, Settings, UsageError
from pumice._bench._measure import bandwidth, matmul_rate, measure
from pumice._files import replacing


def run_benchmarks(
    families: Sequence[str],
    settings: Settings,
    only: str = "",
    threads: int | None = None,
    json_path: Path | None = None,
) -> bool:
    """Prints the table as it grows, and returns whether all of Pumice's results were right."""
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device cuda needs a GPU, and torch finds none")
    if json_path is not None:
        _require_writable(json_path)
    cases = _select(families, settings, only)
    if threads is not None:
        torch.set_num_threads(threads)

    environment: _report.Record = {**_info.describe(), "copy_bandwidth": bandwidth(settings)}
    if settings.device == "cuda":
        environment["gpu"] = torch.cuda.get_device_name()
    print(_report.format_header(environment), flush=True)

    records, counts = [], []
    for family, case in cases:
        torch.manual_seed(0)
        if isinstance(case, Count):
            counts.append({"family": family, "case": case.name, "table": case.table()})
            print(f"\n{_report.format_count(counts[-1])}", flush=True)
            continue
        outcomes = measure(case, settings)
        # The limits drift with the machine's other load, so each case has its own.
        streaming = bandwidth(settings, case.in_place)
        rate = matmul_rate(settings, case.dtype) if case.flops else None
        records.append(_report.summarize(family, case, outcomes, streaming, rate))
        print(f"\n{_report.format_case(records[-1])}", flush=True)
        gc.collect()  # optimizers and graphs hold their tensors in reference cycles
    _print_conclusions(records, settings)

    if json_path is not None:
        report = {
            "environment": environment,
            "settings": asdict(settings),
            "cases": records,
            "counts": counts,
        }
        with replacing(json_path) as file:
            file.write(json.dumps({"format": 1, **report}, indent=2).encode() + b"\n")
    return all(record["pumice"]["status"] == "ok" for record in records)


def _print_conclusions(records: Sequence[_report.Record], settings: Settings) -> None:
    for family in dict.fromkeys(record["family"] for record in records):
        module = importlib.import_module(f"{_bench.__name__}.{family}")
        own = [record for record in records if record["family"] == family]
        if hasattr(module, "conclusion") and (text := module.conclusion(own, settings)):
            print(f"\n{family}: {text}", flush=True)


def _require_writable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise UsageError(f"--json: {path} is not a regular file")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"--json: {path.parent} is not a folder that can be written to")


def _select(
    families: Sequence[str], settings: Settings, only: str
) -> list[tuple[str, Case | Count]]:
    known = sorted(m.name for m in pkgutil.iter_modules(_bench.__path__) if m.name[0] != "_")
    for family in families:
        if family not in known:
            raise UsageError(f"no family is called {family!r}; choose from: {', '.join(known)}")
    cases = [
        (family, case)
        for family in dict.fromkeys(families or known)
        for case in importlib.import_module(f"{_bench.__name__}.{family}").cases(settings)
    ]
    if not cases:
        raise UsageError("no case is left to run")
    chosen = [(family, case) for family, case in cases if only.lower() in case.name.lower()]
    if not chosen:
        names = "".join(f"\n  {family}: {case.name}" for family, case in cases)
        raise UsageError(f"no case's name contains {only!r}; the cases are:{names}")
    return chosen
