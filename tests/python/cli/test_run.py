"""`pumice run` is compared with `python` itself."""

import subprocess
import sys

import pytest

from pumice._cli import main

INTROSPECTION = """
import atexit, pickle, sys
import sibling

class Local: pass

print(sys.argv, sys.path, __name__, __file__, __spec__, __package__, sibling.VALUE)
atexit.register(lambda: print(pickle.dumps(Local)))
sys.exit(7)
"""

CHILDREN = """
import multiprocessing
import apex

def report(who):
    print(who, apex.__name__.startswith("pumice."), flush=True)

if __name__ == "__main__":
    report("parent")
    for method in ("spawn", "forkserver"):
        child = multiprocessing.get_context(method).Process(target=report, args=(method,))
        child.start()
        child.join()
"""


def python(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(
    ("source", "status"),
    [(INTROSPECTION, 7), ("def f():\n    raise KeyError(1)\nf()\n", 1), ("x = (\n", 1)],
    ids=["introspection", "traceback", "syntax error"],
)
def test_a_script_runs_as_under_python(tmp_path, source, status):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/train.py").write_text(source)
    (tmp_path / "job/sibling.py").write_text("VALUE = 5")
    arguments = ["job/train.py", "--", "--help", "two words"]
    expected = python(tmp_path, *arguments)
    assert expected[0] == status
    assert python(tmp_path, "-m", "pumice", "run", *arguments) == expected


def test_a_missing_script_is_named(capsys):
    assert main(["run", "no_such_script.py"]) == 2
    assert "cannot open 'no_such_script.py'" in capsys.readouterr().err


def test_spawned_children_have_the_adapters_too(tmp_path):
    (tmp_path / "train.py").write_text(CHILDREN)
    status, output, errors = python(tmp_path, "-m", "pumice", "run", "train.py")
    assert (status, errors) == (0, "")
    assert output.splitlines() == [f"{who} True" for who in ("parent", "spawn", "forkserver")]
