"""Runs a test module's function on several real processes, which talk over loopback only.

    def total(value):
        tensor = torch.tensor(value * dist.get_rank(), device=ranks.device())
        dist.all_reduce(tensor)
        return tensor.item()

    assert ranks.run(total, 3, 10) == [30, 30, 30]

Ranks are forked from a server that has imported torch, so each starts clean, in milliseconds.
"""

import atexit
import datetime
import functools
import gc
import importlib
import importlib.util
import inspect
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

_ALWAYS_LOADED = (
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
)
# How long the others get to report an error of their own, once one rank has failed.
_GRACE_SECONDS = 1


class RankFailure(AssertionError):
    """`exit_codes` has one for each rank: negative for a signal."""

    def __init__(self, message, exit_codes):
        super().__init__(message)
        self.exit_codes = exit_codes


def run(function, world_size, *args, preload=(), cuda=False, timeout=240, **kwargs):
    """Each rank's `function(*args, **kwargs)`, called inside an initialized process group.

    `function` stands at a module's top level; arguments and results are pickled. `preload` names
    costly modules to import once for all tests. With `cuda`, rank r has card r and NCCL.
    """
    if cuda and torch.cuda.device_count() < world_size:
        importlib.import_module("pytest").skip(f"needs {world_size} NVIDIA GPUs")
    with tempfile.TemporaryDirectory(prefix="ranks") as name:
        folder = Path(name)
        job = {
            "module": function.__module__,
            "file": inspect.getfile(inspect.unwrap(function)),
            "function": function.__name__,
            "path": sys.path,
            "world_size": world_size,
            "cuda": cuda,
            "timeout": timeout,
        }
        (folder / "job").write_text(json.dumps(job))
        (folder / "arguments").write_bytes(pickle.dumps((args, kwargs)))
        # Importing DeepSpeed starts CUDA, which does not survive a fork.
        server = _server(() if cuda else tuple(preload), cuda)
        try:
            print(folder, file=server.stdin, flush=True)
            codes, timed_out = json.loads(server.stdout.readline())
        except BaseException:
            _server.cache_clear()
            server.terminate()
            raise
        logs = [(folder / f"{rank}.log").read_text(errors="replace") for rank in range(world_size)]
        if any(codes):
            parts = [f"timed out after {timeout} s"] if timed_out else []
            parts += [f"--- rank {r}, exit code {codes[r]}\n{log}" for r, log in enumerate(logs)]
            raise RankFailure("\n".join(parts), codes)
        print(*logs, sep="", end="")
        return [_load(folder / f"{rank}.result") for rank in range(world_size)]


def device():
    """This rank's device."""
    on_card = dist.is_initialized() and "nccl" in dist.get_backend()
    return torch.device("cuda", dist.get_rank()) if on_card else torch.device("cpu")


@functools.cache
def _server(preload, cuda):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    }
    if not cuda:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    server = subprocess.Popen(
        [sys.executable, "-c", "import ranks; ranks._serve()", *_ALWAYS_LOADED, *preload],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        text=True,
    )
    atexit.register(_stop, server)
    return server


def _stop(server):
    server.terminate()
    server.communicate()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        # pytest's names for test modules cannot always be imported.
        if module in sys.modules and "." not in name:
            return getattr(sys.modules[module], name)
        return super().find_class(module, name)


def _load(path):
    with path.open("rb") as file:
        return _Unpickler(file).load()


def _serve():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.freeze()
    running = {}

    def end(*_):
        for pid in running:
            os.kill(pid, signal.SIGKILL)
        os._exit(0)

    signal.signal(signal.SIGTERM, end)
    for line in sys.stdin:
        folder = Path(line.rstrip("\n"))
        job = json.loads((folder / "job").read_text())
        for rank in range(job["world_size"]):
            (folder / f"{rank}.log").touch()
            pid = os.fork()
            if pid == 0:
                replies.close()
                _be_rank(folder, job, rank)
            running[pid] = rank
        print(json.dumps(_wait(running, job["timeout"])), file=replies, flush=True)
    end()


def _wait(running, timeout):
    """Reaps all of `running`; returns their exit codes, and whether time ran out."""
    codes = [0] * len(running)
    deadline, timed_out = time.monotonic() + timeout, False
    while running:
        late = time.monotonic() > deadline
        timed_out |= late and not any(codes)
        for pid in list(running):
            if late:
                os.kill(pid, signal.SIGKILL)
            ended, status = os.waitpid(pid, 0 if late else os.WNOHANG)
            if ended:
                codes[running.pop(pid)] = os.waitstatus_to_exitcode(status)
        if any(codes):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        time.sleep(0.02)
    return codes, timed_out


def _be_rank(folder, job, rank):
    code = 1
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        result = _call(folder, job, rank)
        (folder / f"{rank}.result").write_bytes(pickle.dumps(result))
        # A rank that left early would break the connections that the others still read.
        while not all((folder / f"{r}.result").exists() for r in range(job["world_size"])):
            time.sleep(0.02)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


def _call(folder, job, rank):
    size = job["world_size"]
    sys.path[:] = job["path"]
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size)
    )
    module = sys.modules.get(job["module"])
    if module is None:
        spec = importlib.util.spec_from_file_location(job["module"], job["file"])
        module = sys.modules[job["module"]] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    if job["cuda"]:
        torch.cuda.set_device(rank)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if job["cuda"] else "gloo",
        store=dist.FileStore(str(folder / "store"), size),
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=job["timeout"]),
    )
    torch.manual_seed(0)
    args, kwargs = _load(folder / "arguments")
    return getattr(module, job["function"])(*args, **kwargs)
