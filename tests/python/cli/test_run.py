"""`pumice run` is compared with `python` itself."""

import os
import signal
import subprocess
import sys
import zipapp

import pytest

from pumice._cli import main

INTROSPECTION = """
import atexit, pickle, sys

class Local: pass

print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, __package__)
atexit.register(lambda: print(pickle.dumps(Local)))
sys.exit(7)
"""

# Looking for a library imports neither it nor torch.
REPORT = """
import importlib.util

def report(who):
    specs = {name: importlib.util.find_spec(name) for name in ("apex", "popart", "spconv")}
    ours = [name for name, spec in specs.items() if spec and f"compat/_{name}" in spec.origin]
    print(who, *ours, flush=True)
"""

CHILDREN = """
import multiprocessing, os, subprocess, sys

if __name__ == "__main__":
    report(sys.argv[1])
    if sys.argv[1] == "parent":
        subprocess.run([sys.executable, __file__, "subprocess"])
        os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].partition(os.pathsep)[2]
        for method in ("spawn", "forkserver"):
            child = multiprocessing.get_context(method).Process(target=report, args=(method,))
            child.start()
            child.join()
"""


def python(folder, *arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stdout, done.stderr


def pumice_run(folder, *arguments, **environment):
    """Without the line that says what was replaced."""
    status, output, errors = python(folder, "-m", "pumice", "run", *arguments, **environment)
    line, _, errors = errors.partition("\n")
    assert line.startswith("pumice run: ")
    return status, output, errors


@pytest.mark.parametrize("program", ["job/__main__.py", "-m job", "job"])
@pytest.mark.parametrize(
    ("source", "status"),
    [(INTROSPECTION, 7), ("def f():\n    raise KeyError(1)\nf()\n", 1), ("x = (\n", 1)],
    ids=["introspection", "traceback", "syntax error"],
)
def test_a_program_runs_as_under_python(tmp_path, program, source, status):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/__main__.py").write_text(source)
    arguments = [*program.split(), "--", "--help", "--only", "-m", "two words"]
    expected = python(tmp_path, *arguments)
    assert expected[0] == status
    assert pumice_run(tmp_path, *arguments) == expected


def test_a_folder_a_zip_file_and_a_script_without_a_suffix_run(tmp_path):
    (tmp_path / "job").mkdir()
    for name in ("job/__main__.py", "train"):
        (tmp_path / name).write_text(REPORT + "report('main')")
    zipapp.create_archive(tmp_path / "job")
    for program in ("job", "job.pyz", "train"):
        assert pumice_run(tmp_path, program) == (0, "main apex popart spconv\n", "")


def test_a_command_runs_as_it_does_alone(tmp_path):
    (tmp_path / "train.py").write_text(REPORT + "import sys; report(sys.argv[1])")
    (tmp_path / "launch").write_text(f'#!/bin/sh\n"{sys.executable}" train.py "$1"\nkill -PIPE $$')
    (tmp_path / "launch").chmod(0o755)
    expected = (-signal.SIGPIPE, "two words apex popart spconv\n", "")
    assert pumice_run(tmp_path, "./launch", "two words") == expected
    (tmp_path / "sh").mkdir()  # a folder does not hide the command of its name
    assert pumice_run(tmp_path, "sh", "launch", "two words") == expected


def test_torch_is_imported_only_after_the_script_has_set_its_variables(tmp_path):
    (tmp_path / "train.py").write_text("import sys; print('torch' in sys.modules)")
    for program in (["train.py"], [sys.executable, "train.py"]):
        assert pumice_run(tmp_path, *program) == (0, "False\n", "")


def test_a_child_starts_as_under_python(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("VALUE = 5")
    child = ["-c", "import sitecustomize, sys; print(sitecustomize.VALUE, sys.path)"]
    path = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    expected = python(tmp_path, *child, PYTHONPATH=path)
    assert expected[1].startswith("5 ")
    assert pumice_run(tmp_path, sys.executable, *child, PYTHONPATH=path) == expected


@pytest.mark.parametrize(
    ("options", "adapters"),
    [
        ([], "apex popart spconv"),
        (["--only", "apex,msamp", "--only=spconv"], "apex spconv"),
        (["--except", "spconv"], "apex popart"),
        (["--only", "apex", sys.executable, "-m", "pumice", "run", "--only", "popart"], "popart"),
    ],
    ids=["all", "only", "except", "nested"],
)
def test_children_have_the_chosen_adapters_too(tmp_path, options, adapters):
    (tmp_path / "train.py").write_text(REPORT + CHILDREN)
    status, output, errors = pumice_run(tmp_path, *options, "train.py", "parent")
    assert (status, errors.count("\n")) == (0, options.count("run"))
    processes = ("parent", "subprocess", "spawn", "forkserver")
    assert output.splitlines() == [f"{who} {adapters}" for who in processes]


def test_one_line_says_what_was_replaced(tmp_path):
    (tmp_path / "msamp").mkdir()
    for name in ("train.py", "msamp/__init__.py"):
        (tmp_path / name).touch()
    options = ["--only", "popart,bitsandbytes,msamp,apex"]
    assert python(tmp_path, "-m", "pumice", "run", *options, "train.py")[2] == (
        "pumice run: replacing bitsandbytes.optim, msamp; "
        "standing in for apex, popart (not installed)\n"
    )


def test_the_programs_own_file_of_a_librarys_name_is_not_replaced(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "job/popart.py").write_text("print('own')")
    (tmp_path / "job/train.py").write_text("import popart")
    command = ["-m", "pumice", "run", "--only", "popart", "../job/train.py"]
    expected = (0, "own\n", "pumice run: replacing nothing\n")
    assert python(tmp_path / "elsewhere", *command) == expected


def test_a_missing_program_is_named(capsys):
    assert main(["run", "no_such_script.py"]) == 2
    assert "cannot open 'no_such_script.py'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "SCRIPT -m is required"),
        (["-m"], "expected one argument"),
        (["--only", "bnb", "train.py"], "no adapter for 'bnb'; choose from apex, bitsandbytes"),
        (["--only", "apex", "--except", "spconv", "train.py"], "not allowed with"),
        (["--offer-to", "megatron-core", "train.py"], "not a name that `import` takes"),
    ],
)
def test_bad_options_are_explained(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"]])
def test_help_lists_the_replaced_libraries(capsys, arguments):
    with pytest.raises(SystemExit, match="0"):
        main(arguments)
    assert "apex, bitsandbytes, msamp, popart, spconv" in " ".join(capsys.readouterr().out.split())
