"""Decides who is shown the adapter of a library that is not installed.

Many libraries look for apex or bitsandbytes, and on finding one switch to code that needs all of
it, or that fails with the real one too. They work without it, so they must not find it. Code that
cannot go on without the library must. The import system is told only a name, so the difference is
read from the call stack, here and nowhere else.
"""

import ast
import functools
import inspect
import itertools
import linecache
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType

# These look for a module on behalf of their caller.
_GO_BETWEENS = sys.stdlib_module_names | {"importlib_metadata", "pumice"}
_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError", "PackageNotFoundError"}
_ALL_ERRORS = {"Exception", "BaseException"}
# A child of multiprocessing runs the script under the second name.
_MAINS = ("__main__", "__mp_main__")
_PROJECT_FILES = ("pyproject.toml", "setup.py")


class Audience:
    """The program's own code, the named clients, and libraries that would fail otherwise."""

    def __init__(self, top_level_names: Iterable[str]) -> None:
        self.clients: set[str] = set()
        self._names = frozenset(top_level_names)
        self._start_folder = Path(os.path.realpath(os.curdir))

    def admits_caller(self, *, refusal_raises: bool) -> bool:
        """`refusal_raises` is false for a search that may find nothing, such as `find_spec`."""
        callers = list(itertools.takewhile(lambda frame: not self._is_own(frame), _callers()))
        if not callers:
            return True
        # Frames before the asker's are helpers, which import whatever name they are given.
        asker = next((f for f in callers if _mentions(f.f_code.co_filename, self._names)), None)
        for frame in callers[0], asker or callers[0]:
            if any(f"{_module_name(frame)}.".startswith(f"{each}.") for each in self.clients):
                return True
        if not refusal_raises:
            return False
        if asker is None:  # the name came from the program, such as a class in its configuration
            return True
        if self._has_fallback(callers, asker):
            return False
        # Its later searches must agree with this one. What a package needs while it is being
        # imported, it needs throughout.
        module = _module_name(asker)
        self.clients.add(module.partition(".")[0] if _is_module_body(asker) else module)
        return True

    def _has_fallback(self, callers: list[FrameType], asker: FrameType) -> bool:
        # Beyond the imports that led here, `except Exception` guards a whole job, not this import.
        reach = callers.index(asker)
        while reach < len(callers) and _is_module_body(callers[reach]):
            reach += 1
        for depth, frame in enumerate(callers):
            near = depth <= reach or frame.f_globals is asker.f_globals
            errors = _IMPORT_ERRORS | _ALL_ERRORS if near else _IMPORT_ERRORS
            for guard in _guards(frame.f_code.co_filename):
                if frame.f_lineno in guard.lines and guard.survives(errors, self._names):
                    return True
        return False

    def _is_own(self, frame: FrameType) -> bool:
        file, spec = frame.f_globals.get("__file__"), frame.f_globals.get("__spec__")
        if file is None or spec is None:  # a script, a notebook's cell or a string
            return True
        mains = (getattr(sys.modules.get(name), "__file__", None) for name in _MAINS)
        return _belongs_to_program(file, spec.name, self._start_folder, *filter(None, mains))


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if _module_name(frame).partition(".")[0] not in _GO_BETWEENS:
            yield frame
        frame = frame.f_back


def _module_name(frame: FrameType) -> str:
    spec = frame.f_globals.get("__spec__")
    return str(spec.name if spec is not None else frame.f_globals.get("__name__"))


def _is_module_body(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>"


@functools.cache
def _mentions(file: str, names: frozenset[str]) -> bool:
    source = "".join(linecache.getlines(file)).lower()
    return any(name.lower() in source for name in names)


@functools.cache
def _belongs_to_program(file: str, module: str, start_folder: Path, *scripts: str) -> bool:
    """Whether a module is of the project that was started, and not of one that it uses."""
    path = Path(os.path.abspath(file))
    depth = min(module.count(".") + (path.stem == "__init__"), len(path.parents) - 1)
    root = path.parents[depth].resolve()
    if root.name in ("site-packages", "dist-packages") or any(root.glob("*.dist-info")):
        return False
    homes = [start_folder, *(Path(script).resolve().parent for script in scripts)]
    for folder in (root, *root.parents):
        if folder in homes or any(os.path.exists(folder / name) for name in _PROJECT_FILES):
            root = folder
            break
    return any(home.is_relative_to(root) for home in homes)


class _Guard:
    """An `except` clause or a `with suppress(...)`, and the lines that it protects."""

    def __init__(
        self, body: list[ast.stmt], caught: list[ast.expr], handler: list[ast.stmt]
    ) -> None:
        self.lines = range(body[0].lineno, (body[-1].end_lineno or body[-1].lineno) + 1)
        self._caught = {_last_name(node) for each in caught for node in ast.walk(each)}
        self._gives_up = any(map(_ends_the_program, handler))
        self._imports = {name.partition(".")[0] for each in handler for name in _imported(each)}

    def survives(self, errors: set[str], missing: frozenset[str]) -> bool:
        """Whether it catches one of `errors`, and goes on without the `missing` packages."""
        return bool(self._caught & errors) and not self._gives_up and not self._imports & missing


@functools.cache
def _guards(file: str) -> list[_Guard]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has already given those of this source
            tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return []
    guards = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Try):
            for clause in node.handlers:
                caught = clause.type or ast.Name("BaseException")
                guards.append(_Guard(node.body, [caught], clause.body))
        elif isinstance(node, ast.With):
            for call in (item.context_expr for item in node.items):
                if isinstance(call, ast.Call) and _last_name(call.func) == "suppress":
                    guards.append(_Guard(node.body, call.args, []))
    return guards


def _last_name(node: ast.AST) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _ends_the_program(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return _last_name(statement.value.func) == "exit"
    return isinstance(statement, ast.Raise)


def _imported(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.ImportFrom) and statement.level == 0:
        return [statement.module or ""]
    return [alias.name for alias in statement.names] if isinstance(statement, ast.Import) else []
