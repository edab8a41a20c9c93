"""Runs Python command lines in turn, each in a fork, so that they import torch only once.

The standard input lists the runs. None of the modules that they share looks for a replaced library.
"""

import gc
import importlib
import json
import os
import runpy
import sys
import sysconfig
import traceback

SHARED = ("torch", "torch._dynamo", "torch.distributed.tensor", "torchvision")


def be_python(arguments, folder, packages, first):
    """As `python *arguments` in `folder`, with other site-packages, and `first` on PYTHONPATH."""
    os.chdir(folder)
    log = os.open("log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.path[sys.path.index(sysconfig.get_path("purelib"))] = packages
    sys.path[1:1] = first
    if arguments[0] == "-m":
        sys.argv[:] = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:] = arguments
        runpy.run_path(arguments[0], run_name="__main__")


def status_of(run):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    status = 0
    try:
        be_python(**run)
    except SystemExit as error:
        status = int(bool(error.code))
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    os._exit(status)


# The runs are short, and collecting would take a fifth of their time.
gc.disable()
for name in SHARED:
    importlib.import_module(name)
assert "transformers" not in sys.modules, "each run must find its own version"
print(json.dumps([status_of(run) for run in json.load(sys.stdin)]))
