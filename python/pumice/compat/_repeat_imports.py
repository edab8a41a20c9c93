"""Keeps an adapter that the program has imported hidden from the libraries that only probe.

Python answers from `sys.modules` without asking a finder, so the three functions that look there
are wrapped. A program that imports no missing library never gets here.
"""

import builtins
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from pumice.compat._askers import Audience

_AUDIENCES: dict[str, Audience] = {}
# By such a file name, warnings know to look past a frame, and torch.compile not to trace it.
_AS_PART_OF_IMPORTLIB = "<frozen importlib._bootstrap, screened by pumice.compat>"


def screen(package: str, audience: Audience) -> None:
    """From now on, callers outside `audience` miss `package`, although it is in `sys.modules`."""
    if not _AUDIENCES:
        builtins.__import__ = _screened(builtins.__import__, raises=True)
        _replace_everywhere(importlib, "import_module", raises=True)
        _replace_everywhere(importlib.util, "find_spec", raises=False)
    _AUDIENCES[package] = audience


def _screened(plain: Callable[..., Any], *, raises: bool) -> Callable[..., Any]:
    def screened(name: str, *arguments: Any, **keywords: Any) -> Any:
        package = str(name).partition(".")[0]
        level = arguments[3] if len(arguments) > 3 else keywords.get("level", 0)
        try:
            if level == 0 and package in _AUDIENCES:
                # Even find_spec raises if a submodule's package is missing.
                refusal_raises = raises or package != name
                if not _AUDIENCES[package].admits_caller(refusal_raises=refusal_raises):
                    if refusal_raises:
                        raise ModuleNotFoundError(f"No module named {package!r}", name=package)
                    return None
            return plain(name, *arguments, **keywords)
        except BaseException as error:
            # Or this frame would stand between any two imports of a traceback.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    screened.__code__ = screened.__code__.replace(co_filename=_AS_PART_OF_IMPORTLIB)
    return functools.update_wrapper(screened, plain)


def _replace_everywhere(home: ModuleType, function: str, *, raises: bool) -> None:
    """Also in the modules that have done `from importlib.util import find_spec`."""
    plain = getattr(home, function)
    screened = _screened(plain, raises=raises)
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # `vars` would make a lazy module load.
            names = object.__getattribute__(module, "__dict__")
            if names.get(function) is plain:
                names[function] = screened
