"""Installs the adapters in this process, and in every Python that descends from it."""

import json
import os
from collections.abc import Callable, Sequence
from typing import Any

from pumice import compat
from pumice.compat._internal import deactivate_all

_STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_startup")


def install_here_and_in_children(libraries: Sequence[str], offer_to: Sequence[str]) -> None:
    deactivate_all()  # those of an outer `pumice run`
    request = os.environ["PUMICE_RUN"] = json.dumps([libraries, offer_to])
    inherited = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP_FOLDER, inherited]))
    _install_through_multiprocessing(request)


def install_as_parent_did(request: str) -> None:
    libraries, offer_to = json.loads(request)
    if libraries:
        compat.install(*libraries, offer_to=offer_to)


class _InstallsWhenUnpickled:
    def __init__(self, request: str) -> None:
        self._request = request

    def __reduce__(self) -> tuple[Callable[[str], None], tuple[str]]:
        return _install_through_multiprocessing, (self._request,)


def _install_through_multiprocessing(request: str) -> None:
    """Reaches spawned children even under `python -I`, or if the script overwrites PYTHONPATH.

    Such a child imports the script afresh, just after unpickling its preparation data.
    """
    import multiprocessing.spawn

    install_as_parent_did(request)
    plain_data = multiprocessing.spawn.get_preparation_data

    def preparation_data(name: str) -> dict[str, Any]:
        return {**plain_data(name), "pumice": _InstallsWhenUnpickled(request)}

    multiprocessing.spawn.get_preparation_data = preparation_data
    # The fork server gets no such data, so it must leave importing the script to its children.
    multiprocessing.set_forkserver_preload([])
