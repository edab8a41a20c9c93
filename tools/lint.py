"""Checks the style of the whole tree, or of the files and folders given.

It takes ruff, mypy, import-linter, clang-format and clang-tidy from PATH, as `make lint` arranges.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import tidy

PYTHON_SUFFIXES = {".py", ".pyi"}
CPP_SUFFIXES = {".h", ".cuh", ".cpp", ".cu"}
SOURCE_FOLDERS = [
    "benchmarks",
    "bindings",
    "examples",
    "include",
    "python",
    "src",
    "tests",
    "tools",
]


def files_under(paths: list[Path], suffixes: set[str]) -> list[Path]:
    found = {file for path in paths for file in (path, *path.rglob("*"))}
    return sorted(file for file in found if file.suffix in suffixes and file.is_file())


def succeeds(command: str, files: list[Path]) -> bool:
    return not files or subprocess.run([*command.split(), *files], cwd=tidy.ROOT).returncode == 0


def imports_are_in_order() -> bool:
    """Checks the whole package, since a circle belongs to no one file."""
    environment = os.environ | {"PYTHONPATH": str(tidy.ROOT / "python")}
    command = ["lint-imports", "--no-cache"]
    result = subprocess.run(
        command, cwd=tidy.ROOT, env=environment, stdout=subprocess.PIPE, text=True
    )
    if result.returncode != 0:
        print(result.stdout)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path)
    parser.add_argument("--format", action="store_true", help="rewrite the files' layout instead")
    parser.add_argument(
        "--build", type=Path, default=tidy.ROOT / "build/dev", help="has compile_commands.json"
    )
    arguments = parser.parse_args()
    for path in arguments.paths:
        if not path.exists():
            parser.error(f"{path} does not exist")

    everything = [tidy.ROOT / folder for folder in SOURCE_FOLDERS]
    paths = [path.resolve() for path in arguments.paths] or everything
    python = files_under(paths, PYTHON_SUFFIXES)
    typed = [file for file in python if not file.is_relative_to(tidy.ROOT / "tests")]
    cpp = files_under(paths, CPP_SUFFIXES)

    steps: dict[str, Callable[[], bool]]
    if arguments.format:
        steps = {
            "ruff check": lambda: succeeds("ruff check --quiet --select I --fix", python),
            "ruff format": lambda: succeeds("ruff format --quiet", python),
            "clang-format": lambda: succeeds("clang-format -i", cpp),
        }
    else:
        steps = {
            "ruff check": lambda: succeeds("ruff check --quiet", python),
            "ruff format": lambda: succeeds("ruff format --quiet --diff", python),
            "clang-format": lambda: succeeds("clang-format --dry-run --Werror", cpp),
            "mypy": lambda: succeeds("mypy --no-error-summary", typed),
            "import-linter": lambda: not typed or imports_are_in_order(),
            "clang-tidy": lambda: not cpp or tidy.check(cpp, arguments.build),
        }
    all_passed = True
    for name, step in steps.items():
        start = time.monotonic()
        passed = step()
        print(
            f"{name}: {'ok' if passed else 'FAILED'} ({time.monotonic() - start:.0f} s)", flush=True
        )
        all_passed &= passed
    return 0 if all_passed else 1


if __name__ == "__main__":
    sys.exit(main())
