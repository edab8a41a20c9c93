"""Decides who is shown the adapter of a library that is not installed.

Many libraries look for apex or bitsandbytes, and on finding one switch to code that needs all of
it, or that fails with the real one too. They work without it, so they must not find it. Code that
cannot go on without the library must. The import system is told only a name, so the difference is
read from the call stack, here and nowhere else.
"""

import functools
import inspect
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType

from pumice.compat import _registry, _source
from pumice.compat._source import ALL_ERRORS, IMPORT_ERRORS

# These look for a module on behalf of their caller.
_GO_BETWEENS = sys.stdlib_module_names | {"importlib_metadata", "pumice"}
# A child of multiprocessing runs the script under the second name.
_MAINS = ("__main__", "__mp_main__")
_PROJECT_FILES = ("pyproject.toml", "setup.py")
_START_FOLDER = Path(os.path.realpath(os.curdir))


class Audience:
    """The program's own code, the named clients, and libraries that would fail otherwise."""

    def __init__(self, top_level_names: Iterable[str], provides: Callable[[str], bool]) -> None:
        self.clients: set[str] = set()
        self._names = frozenset(top_level_names)
        self._provides = provides
        self._serves = functools.cache(self._has_all_that_it_uses)

    def admits_caller(self, *, refusal_raises: bool) -> bool:
        """`refusal_raises` is false for a search that may find nothing, such as `find_spec`."""
        callers = list(itertools.takewhile(lambda frame: not _is_own(frame), _callers()))
        if not callers:
            own = next(_callers(), None)
            return own is None or self._admits_program(own, refusal_raises)
        # Frames before the asker's are helpers, which import whatever name they are given.
        named = (f for f in callers if _source.mentions(f.f_code.co_filename, self._names))
        asker = next(named, None)
        if self._is_client(callers[0]) or self._is_client(asker or callers[0]):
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

    def _is_client(self, frame: FrameType) -> bool:
        return any(f"{_module_name(frame)}.".startswith(f"{each}.") for each in self.clients)

    def _admits_program(self, frame: FrameType, refusal_raises: bool) -> bool:
        """Unless it only probes, and would then reach for what the adapter lacks."""
        file = frame.f_code.co_filename
        raises = refusal_raises or frame.f_lineno in _source.asserted_lines(file)
        needs_it = raises and not self._has_fallback([frame], frame)
        return needs_it or self._is_client(frame) or self._serves(file)

    def _has_all_that_it_uses(self, file: str) -> bool:
        for readings in _source.optional_uses(file, self._names):
            if not any(map(self._provides, readings)):
                library = readings[0].partition(".")[0]
                print(
                    f"pumice: {file} uses {readings[0]}, which Pumice lacks, so its probes find "
                    f"no {library}. To get the adapter anyway, put `import {library}` at its top.",
                    file=sys.stderr,
                )
                return False
        return True

    def _has_fallback(self, callers: list[FrameType], asker: FrameType) -> bool:
        # Beyond the imports that led here, `except Exception` guards a whole job, not this import.
        reach = callers.index(asker)
        while reach < len(callers) and _is_module_body(callers[reach]):
            reach += 1
        for depth, frame in enumerate(callers):
            near = depth <= reach or frame.f_globals is asker.f_globals
            errors = IMPORT_ERRORS | ALL_ERRORS if near else IMPORT_ERRORS
            for guard in _source.guards_around(frame.f_code.co_filename, frame.f_lineno):
                if guard.survives(errors, self._names):
                    return True
        return False


def belongs_to_program(file: str, module: str) -> bool:
    """Whether a module is of the project that was started, and not of one that it uses."""
    mains = [getattr(sys.modules.get(name), "__file__", None) for name in _MAINS]
    return _is_near(file, module, *filter(None, mains + sys.argv[:1]))


def _is_own(frame: FrameType) -> bool:
    file, spec = frame.f_globals.get("__file__"), frame.f_globals.get("__spec__")
    # A script, a notebook's cell or a string lacks one of them.
    return file is None or spec is None or belongs_to_program(file, spec.name)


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
def _is_near(file: str, module: str, *scripts: str) -> bool:
    if module.partition(".")[0] in _registry.CLONED_LIBRARIES:
        return False
    path = Path(os.path.abspath(file))
    depth = min(module.count(".") + (path.stem == "__init__"), len(path.parents) - 1)
    root = path.parents[depth].resolve()
    if root.name in ("site-packages", "dist-packages") or any(root.glob("*.dist-info")):
        return False
    homes = [_START_FOLDER, *(Path(script).resolve().parent for script in scripts)]
    for folder in (root, *root.parents):
        if folder in homes or any(os.path.exists(folder / name) for name in _PROJECT_FILES):
            root = folder
            break
    return any(home.is_relative_to(root) for home in homes)
