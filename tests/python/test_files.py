"""`replacing` and `replacing_path` leave the old save or the new one, whatever happens."""

import errno
import itertools
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pumice import _files, replacing, replacing_path


def contents(folder):
    paths = sorted(folder.rglob("*"))
    return {str(p.relative_to(folder)): p.read_text() if p.is_file() else None for p in paths}


# Killed before its nth use of the file system, for every n. Forked, and without torch, for speed.
KILLED_WRITERS = """
import itertools, os, runpy, sys
from pathlib import Path
from types import SimpleNamespace

source, kind, root = sys.argv[1:]
files = SimpleNamespace(**runpy.run_path(source))
scope = files.remove_drafts.__globals__
scope["_sync"] = lambda path: None
if kind == "folder without exchange":
    scope["_exchange"] = lambda one, other: False

def save(folder, text):
    obsolete = ["old.data"] if kind == "group" and text == "new" else []
    with files.replacing_path(folder / "save", obsolete=obsolete) as new:
        if kind.startswith("folder"):
            new.mkdir()
            (new / "a").write_text(text)
            (new / "b").write_text(text)
        else:
            new.write_text(text)
        if kind == "group":
            new.with_name(f"{text}.data").write_text(text)

for limit in itertools.count():
    folder = Path(root, f"{limit:03}")
    folder.mkdir()
    save(folder, "old")
    if not (child := os.fork()):
        calls = itertools.count()
        def hook(event, arguments):
            if (event == "open" or event.startswith(("os.", "fcntl."))) and next(calls) == limit:
                os._exit(9)
        sys.addaudithook(hook)
        save(folder, "new")
        os._exit(0)
    if os.waitpid(child, 0)[1] == 0:
        break
"""


def saved(kind, text):
    if kind.startswith("folder"):
        return {"save": None, "save/a": text, "save/b": text}
    return {"save": text} | ({f"{text}.data": text} if kind == "group" else {})


@pytest.mark.parametrize("kind", ["file", "group", "folder", "folder without exchange"])
def test_a_kill_at_any_moment_leaves_one_whole_save(kind, tmp_path):
    command = [sys.executable, "-c", KILLED_WRITERS, _files.__file__, kind, tmp_path]
    subprocess.run(command, check=True, timeout=60)
    outcomes = []
    for folder in sorted(tmp_path.iterdir()):
        if kind != "folder without exchange":
            found = contents(folder).items()
            assert any(saved(kind, text).items() <= found for text in ("old", "new"))
        _files.remove_drafts(folder)
        outcomes.append(contents(folder))
    assert len(outcomes) > 10
    assert [each for each, _ in itertools.groupby(outcomes)] == [
        saved(kind, "old"),
        saved(kind, "new"),
    ]


def test_a_write_removes_dead_drafts_and_spares_live_ones(tmp_path):
    (tmp_path / ".pumice-draft-0" / "new").mkdir(parents=True)
    with replacing(tmp_path / "a") as first:
        first.write(b"first")
        with replacing(tmp_path / "a") as second:
            second.write(b"second")
    assert contents(tmp_path) == {"a": "first"}


def test_a_full_disk_is_an_oserror_that_names_the_file(tmp_path):
    path = tmp_path / "model.pt"
    path.write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, limits[1]))
    try:
        with pytest.raises(OSError, match=r"model\.pt") as caught, replacing(path) as file:
            torch.save(torch.zeros(1 << 16), file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    assert contents(tmp_path) == {"model.pt": "old"}


def test_data_reaches_the_disk_before_its_name_and_the_name_before_the_end(tmp_path, monkeypatch):
    synced = []

    def fsync(descriptor):
        name = Path(os.readlink(f"/proc/self/fd/{descriptor}")).name
        synced.append((name, (tmp_path / "save").exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    with replacing_path(tmp_path / "save") as new:
        new.mkdir()
        (new / "a").write_text("a")
    assert {("a", False), ("save", False)} <= set(synced)
    assert synced[-1] == (tmp_path.name, True)


def test_a_private_file_stays_private(tmp_path):
    (tmp_path / "a").touch(0o600)
    with replacing(tmp_path / "a") as file:
        file.write(b"new")
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("folder", Path.touch, "Is a directory"),
        ("file", Path.mkdir, "Not a directory"),
        ("pipe", Path.touch, "Not a regular file"),
        ("file", lambda new: None, "Nothing was written"),
        ("other", lambda new: (new.touch(), new.with_name("file").touch()), "file exists"),
        ("missing/file", Path.touch, r"No such file or directory: .*missing/file"),
    ],
)
def test_what_would_destroy_something_else_is_refused(name, write, message, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").write_text("old")
    os.mkfifo(tmp_path / "pipe")
    before = contents(tmp_path)
    with pytest.raises(OSError, match=message), replacing_path(tmp_path / name) as new:
        write(new)
    assert contents(tmp_path) == before
