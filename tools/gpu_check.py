"""Builds Pumice, tests and times it on a GPU, and writes one report. It needs no network.

Each part is stopped before eight minutes. Parts can be run in separate calls, once `build` has.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

TOOLS = Path(__file__).resolve().parent
ROOT = TOOLS.parent
BUILD = ROOT / "build/gpu-check"
CARD_CHECK = BUILD / "tests/cpp/simt/pumice_card_check"
SCAN = Path(os.environ.get("PUMICE_TEST_DATA", ROOT.parent / "shared/data"), "spconv_scene.npz")
CONFORMANCE = Path(os.environ.get("CONFORMANCE", ROOT.parent / "shared/conformance"), "run")
PART_SECONDS = 470
# By its path, since this runs before Pumice is built.
replacing = runpy.run_path(str(ROOT / "python/pumice/_files.py"))["replacing"]
REPORTED_LINES = 80
# The tests of each folder of src/ with kernels. All the rest are run as the family `others`.
TESTS = {
    "fp8": ["tests/python/fp8", "tests/python/compat/msamp_adapter"],
    "ops": ["tests/python/nn", "tests/python/compat/apex_adapter"],
    "optim": ["tests/python/optim", "tests/python/compat/bitsandbytes_adapter"],
    "sparse": ["tests/python/sparse", "tests/python/compat/spconv_adapter"],
}
SUITE_NEEDS = {"msamp": "deepspeed", "popart": "onnx"}
FIND_CARD = """
import torch
from pumice import _C
print(f"torch {torch.__version__}; Pumice's CUDA: {_C.cuda_status()}")
if not torch.cuda.is_available() or "; cuda:0 " not in _C.cuda_status():
    raise SystemExit("torch and Pumice must both see a card")
"""


class PartFailedError(Exception):
    pass


class PartLeftOutError(Exception):
    """This machine lacks an optional package."""


@dataclass
class Part:
    """One part as it runs: its log, and the time that it has left."""

    name: str
    folder: Path
    rehearsal: bool
    scan: Path | None = None
    deadline: float = field(default_factory=lambda: time.monotonic() + PART_SECONDS)

    @property
    def marker(self) -> str:
        return "simt" if self.rehearsal else "cuda"

    def file(self, suffix: str) -> Path:
        return self.folder / f"{self.name}.{suffix}"

    def attempt(self, *command: str | Path, **variables: str) -> tuple[int, str]:
        """The command's exit status and output, which is logged as it comes."""
        paths = filter(None, [str(ROOT / "python"), str(TOOLS), os.environ.get("PYTHONPATH")])
        variables |= {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
        with self.file("log").open("a+", errors="replace") as log:
            shown = ("..." if word == FIND_CARD else str(word) for word in command)
            print("$", shlex.join(shown), file=log, flush=True)
            start = log.tell()
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=os.environ | variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                status = process.wait(self.deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                raise PartFailedError(f"stopped after {PART_SECONDS} s") from None
            finally:
                if process.returncode is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            log.seek(start)
            return status, log.read()

    def run(self, *command: str | Path, **variables: str) -> None:
        status, _ = self.attempt(*command, **variables)
        if status != 0:
            raise PartFailedError(f"{Path(command[0]).name} ended with status {status}")

    def require_card(self) -> None:
        if not CARD_CHECK.exists():
            raise PartFailedError("run the part `build` first")
        if not self.rehearsal and self.attempt(sys.executable, "-c", FIND_CARD)[0] != 0:
            raise PartFailedError("no card was found")


def build(part: Part) -> None:
    generator = ["-GNinja"] if shutil.which("ninja") and not BUILD.exists() else []
    options = ["-DPUMICE_CUDA=ON", "-DPUMICE_SIMT=ON", "-DPUMICE_PYTHON=ON"]
    part.run(
        "cmake", "-S.", "-B", BUILD, *generator, *options, f"-DPython_EXECUTABLE={sys.executable}"
    )
    part.run("cmake", "--build", BUILD, "--parallel", str(len(os.sched_getaffinity(0))))
    part.run(sys.executable, "-m", "pumice", "info")


def primitives(part: Part, prefix: tuple[str, ...] = ()) -> None:
    part.require_card()
    part.run(*prefix, CARD_CHECK, *(["--rehearse"] if part.rehearsal else []))


def pytest(part: Part, *options: str, prefix: tuple[str, ...] = (), **variables: str) -> None:
    """The quick tests for a card, unless `options` choose other marks."""
    part.require_card()
    results = part.file("xml")
    results.unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", "-q", "-rfE", "--tb=short", f"--junitxml={results}"]
    command += ["-p", "skip_missing", "--continue-on-collection-errors"]
    part.run(*prefix, *command, "-m", f"{part.marker} and not slow", *options, **variables)
    cases = ElementTree.parse(results).iter("testcase")
    if all(case.find("skipped") is not None for case in cases):
        raise PartFailedError("every test was skipped")


def quick_tests(part: Part, family: str, options: tuple[str, ...] = ()) -> None:
    others = [f"--ignore={folder}" for folders in TESTS.values() for folder in folders]
    pytest(part, *TESTS.get(family, others), *options)


def slow_tests(part: Part) -> None:
    pytest(part, "-k", "not 2_to_the", "-m", f"{part.marker} and slow")


def huge_tests(part: Part) -> None:
    """The tests of 64-bit sizes, which the executor is too slow for."""
    pytest(part, "-k", "2_to_the", "-m", "not cuda" if part.rehearsal else "cuda")


def sanitizer(part: Part, tool: str) -> tuple[str, ...]:
    """The words that put a command under compute-sanitizer, once it has found a planted fault."""
    if part.rehearsal:
        return ()
    part.require_card()
    command = ["compute-sanitizer", "--error-exitcode", "99", "--report-api-errors", "no"]
    command += ["--kernel-name", "kns=pumice", "--print-limit", "20"]
    _, output = part.attempt(*command, CARD_CHECK, "--plant-overrun")
    if "Invalid __global__ write" not in output:
        raise PartFailedError("compute-sanitizer missed a planted overrun; it cannot work here")
    return (*command, "--tool", tool)


def sanitize(part: Part, tool: str, family: str) -> None:
    prefix = sanitizer(part, tool)
    if family == "primitives":
        primitives(part, prefix)
        return
    # Torch's cache would hide overruns inside its own large blocks. Graphs cannot do without it,
    # and tests that a call does not wait cannot pass under a tool that waits for each kernel.
    # The sanitizer would also follow each rank into NCCL.
    options = [*TESTS[family], "-k", "not (test_card or graph or compile or test_ddp)"]
    pytest(part, *options, prefix=prefix, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


def bench(part: Part, family: str) -> None:
    part.require_card()
    where = ["--small", "--skip-slow"] if part.rehearsal else ["--device", "cuda"]
    if family == "sparse" and part.scan is not None:
        where += ["--scan", str(part.scan)]
    command = [sys.executable, "-m", "pumice", "bench", family, *where]
    try:
        part.run(*command, "--json", part.file("json"))
    except PartFailedError:
        log = part.file("log").read_text(errors="replace")
        if found := re.search(rf"The {family} family is left out: it (needs .*)\.", log):
            raise PartLeftOutError(found[1]) from None
        raise


def conformance(part: Part, suite: str) -> None:
    """A replaced library's own test file, which runs as written where there is a card."""
    part.require_card()
    if suite in SUITE_NEEDS and importlib.util.find_spec(SUITE_NEEDS[suite]) is None:
        raise PartLeftOutError(f"needs {SUITE_NEEDS[suite]}")
    part.run(sys.executable, CONFORMANCE, suite)


def all_parts() -> dict[str, Callable[[Part], None]]:
    parts: dict[str, Callable[[Part], None]] = {"build": build, "primitives": primitives}
    for name, options in ("tests", ()), ("side-stream", ("--side-stream",)):
        for family in (*TESTS, "others"):
            parts[f"{name}-{family}"] = partial(quick_tests, family=family, options=options)
    parts |= {"slow": slow_tests, "huge": huge_tests}
    for file in sorted(CONFORMANCE.parent.glob("upstream/*.py.txt")):
        suite = file.name.removesuffix(".py.txt")
        parts[f"conformance-{suite}"] = partial(conformance, suite=suite)
    for tool in ("memcheck", "racecheck"):
        for family in ("primitives", *TESTS):
            parts[f"{tool}-{family}"] = partial(sanitize, tool=tool, family=family)
    for file in sorted(ROOT.glob("python/pumice/_cli/_bench/[!_]*.py")):
        parts[f"bench-{file.stem}"] = partial(bench, family=file.stem)
    return parts


def write_whole(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def run_part(part: Part, body: Callable[[Part], None]) -> bool:
    print(f"{part.name}: ", end="", flush=True)
    part.file("log").write_text("")
    write_whole(part.file("result"), json.dumps({"verdict": "FAILED: interrupted", "seconds": ""}))
    start = time.monotonic()
    try:
        body(part)
        verdict = "rehearsed without a card" if part.rehearsal else "passed"
    except PartLeftOutError as error:
        verdict = f"left out: {error}"
    except (PartFailedError, OSError) as error:
        verdict = f"FAILED: {error}"
    seconds = round(time.monotonic() - start)
    write_whole(part.file("result"), json.dumps({"verdict": verdict, "seconds": seconds}))
    print(f"{verdict} ({seconds} s)", flush=True)
    return not verdict.startswith("FAILED")


def write_report(folder: Path, names: list[str]) -> None:
    table = ["# GPU check", "", "| Part | Result | Seconds |", "|---|---|---|"]
    logs = []
    left_out: dict[str, list[str]] = {}
    for name in names:
        if not (folder / f"{name}.result").exists():
            table.append(f"| {name} | not run | |")
            continue
        result = json.loads((folder / f"{name}.result").read_text())
        table.append(f"| {name} | {result['verdict']} | {result['seconds']} |")
        lines = (folder / f"{name}.log").read_text(errors="replace").splitlines()
        for line in lines:
            if line.startswith("left out: "):
                left_out.setdefault(line.removeprefix("left out: "), []).append(name)
        if len(lines) > 2 * REPORTED_LINES and not name.startswith("bench"):
            lines[REPORTED_LINES:-REPORTED_LINES] = [f"[{name}.log has the rest]"]
        logs += ["", f"## {name}", "", "```", *lines, "```"]
    if not CONFORMANCE.is_file():
        table.append(f"| conformance | left out: {CONFORMANCE} is missing; set CONFORMANCE | |")
    if left_out:
        table += ["", "## Tests left out", ""]
        table += [f"- {what} ({', '.join(where)})" for what, where in sorted(left_out.items())]
    write_whole(folder / "report.md", "\n".join(table + logs) + "\n")


def main() -> int:
    parts = all_parts()
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"parts: {', '.join(parts)}")
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="a part, or its first words (default: all)")
    add("--out", type=Path, default=ROOT / "build/gpu-report", help="for report.md and the logs")
    add("--rehearse", action="store_true", help="let the executor and the CPU stand in for a card")
    add("--scan", type=Path, help=f"for bench-sparse (default: {SCAN}, if it is there)")
    options = parser.parse_args()
    if options.scan is not None and not options.scan.is_file():
        parser.error(f"--scan: {options.scan} is not a file")
    scan = options.scan or (SCAN if SCAN.is_file() and not options.rehearse else None)
    matches = {word: [n for n in parts if f"{n}-".startswith(f"{word}-")] for word in options.parts}
    for word, names in matches.items():
        if not names:
            parser.error(f"no part is called {word!r}; choose from: {', '.join(parts)}")
    chosen = [name for name in parts if not matches or any(name in m for m in matches.values())]

    folder = options.out.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if "build" in chosen:  # Earlier results were of another build.
        for name in parts:
            (folder / f"{name}.result").unlink(missing_ok=True)
    all_passed = True
    for name in chosen:
        passed = run_part(
            Part(name, folder, options.rehearse, scan and scan.resolve()), parts[name]
        )
        write_report(folder, list(parts))
        all_passed &= passed
        if name == "build" and not passed:
            break
    print(f"The report is {folder / 'report.md'}")
    return 0 if all_passed else 1


if __name__ == "__main__":
    # A part's commands are in a session of their own, and are stopped as this unwinds.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
