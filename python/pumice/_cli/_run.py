"""`pumice run`: runs a script as `python SCRIPT` would, with every adapter installed."""

import builtins
import multiprocessing
import multiprocessing.spawn
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from pumice import compat


def run_script(script: str, arguments: Sequence[str]) -> int:
    """Returns the exit status, unless the script raises SystemExit."""
    _install_here_and_in_children()
    sys.argv[:] = [script, *arguments]
    # Python put the launcher's folder first, unless -P or -I told it not to.
    adds_script_folder = not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))
    if adds_script_folder:
        del sys.path[0]
    try:
        if pkgutil.get_importer(script) is not None:  # a folder or zip file with a __main__.py
            runpy.run_path(script, run_name="__main__")
        else:
            if adds_script_folder:
                sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
            _run_as_main(os.path.abspath(script))
    except Exception as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0


def _run_as_main(path: str) -> None:
    # runpy would restore __main__ on return, while the script's threads and exit handlers need it.
    main = ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    sys.modules["__main__"] = main
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


class _InstallsWhenUnpickled:
    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return _install_here_and_in_children, ()


def _install_here_and_in_children() -> None:
    """A spawned child imports the script afresh, just after unpickling its preparation data."""
    compat.install()
    plain_data = multiprocessing.spawn.get_preparation_data

    def preparation_data(name: str) -> dict[str, Any]:
        return {**plain_data(name), "pumice": _InstallsWhenUnpickled()}

    multiprocessing.spawn.get_preparation_data = preparation_data
    # The fork server gets no such data, so it must leave importing the script to its children.
    multiprocessing.set_forkserver_preload([])
