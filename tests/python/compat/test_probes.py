"""Who finds `granite`, a made-up library that has an adapter and is not installed."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

PREAMBLE = """
import contextlib, importlib, importlib.metadata, importlib.util, pkgutil, sys
from importlib.util import find_spec
found = False
"""


def guarded(statement, caught="ImportError", handler="pass"):
    return f"try:\n    {statement}\n    found = True\nexcept {caught}:\n    {handler}\n"


LAZY = "def load():\n    import granite\n"
# Each works without granite.
PROBES = {
    "import": guarded("import granite"),
    "from": guarded("from granite.optim import Adam", "(OSError, ModuleNotFoundError) as e"),
    "bare_except": guarded("import granite.optim", ""),
    "extension": guarded("import granite_fast", "Exception"),
    "suppress": "with contextlib.suppress(ImportError):\n    import granite\n    found = True",
    "picky": guarded("import granite", "ImportError as e", "if e.name != 'granite': raise"),
    "import_module": guarded("importlib.import_module('granite')"),
    "dunder": guarded("__import__('granite')"),
    "resolve_name": guarded("pkgutil.resolve_name('granite.optim:Adam')"),
    "helper": LAZY + guarded("load()", "Exception"),
    "shared_helper": "import resolver\nfound = resolver.resolve('granite') is not None",
    "optional_part": guarded("from . import part", "Exception"),
    "find_spec": "found = importlib.util.find_spec('granite') is not None",
    "find_spec_by_name": "found = find_spec('granite') is not None",
    "find_submodule": guarded("find_spec('granite.optim')"),
    "version": guarded(
        "importlib.metadata.version('granite')", "importlib.metadata.PackageNotFoundError"
    ),
    "listing": "found = any(each.name == 'granite' for each in importlib.metadata.distributions())",
}
# Each fails without it.
NEEDS = {
    "plain": "import granite\nfound = True",
    "lazy": LAZY + "load()\nfound = True",
    "explains": guarded("import granite", handler="raise ValueError('install granite')"),
    "exits": guarded("import granite", handler="sys.exit('install granite')"),
    "other_error": guarded("import granite", "KeyError"),
    "two_layouts": guarded("import granite.optim", handler="import granite"),
    "fallback": guarded("import basalt", handler="import granite; found = True"),
    "then_probes": "import granite\n" + guarded("from . import part") + "found = part.found",
    "needs_version": "found = importlib.metadata.version('granite') == '1.2'",
    "job": "from . import part\n" + guarded("part.load()", "Exception"),
}
PARTS = {"optional_part": "import granite", "then_probes": PROBES["find_spec"], "job": LAZY}
RESOLVER = """
def resolve(name):
    with contextlib.suppress(Exception):
        return importlib.import_module(name)
"""
PROGRAM = """
import importlib, json, sys
from pumice import compat
from pumice.compat import _registry

_registry.ADAPTERS = {"granite": _registry.Adapter(
    "granite_adapter", "1.2", also=("granite_fast",), clients=("friend.part",),
    checks=("trainer.is_available",),
)}
compat.install(offer_to=["invited"])

def found(*names):
    return {name: importlib.import_module(name).found for name in names}
"""
IMPORTS_IT = "import granite.optim, granite_fast\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(PREAMBLE + text + "\n")


@pytest.fixture
def project(tmp_path):
    """The folder of a program, whose libraries are installed in a folder inside it."""
    adapter = {"__init__": "", "optim": "class Adam: pass", "granite_fast": ""}
    files = {f"granite_adapter/{name}.py": text for name, text in adapter.items()}
    files |= {f"lib_{name}/__init__.py": text for name, text in (PROBES | NEEDS).items()}
    files |= {f"lib_{name}/part.py": text for name, text in PARTS.items()}
    write(tmp_path / "project/installed", files | {"resolver.py": RESOLVER})
    (tmp_path / "project/installed/lib-1.dist-info").mkdir()
    (tmp_path / "project/installed/lib-1.dist-info/METADATA").write_text("Name: lib\nVersion: 1")
    return tmp_path / "project"


def start(project, code, folders=()):
    (project / "main.py").write_text(PROGRAM + textwrap.dedent(code))
    folders = [project / "installed", *folders, *sys.path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    command = [sys.executable, "main.py"]
    return subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)


def found(project, names, first="", folders=()):
    done = start(project, f"{first}print(json.dumps(found(*{list(names)})))", folders)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("first", ["", IMPORTS_IT], ids=["not yet imported", "imported"])
def test_a_library_finds_it_only_if_it_would_fail_otherwise(project, first):
    expected = {f"lib_{name}": name in NEEDS for name in PROBES | NEEDS}
    assert found(project, expected, first) == expected


@pytest.mark.parametrize("name", NEEDS)
def test_a_library_that_needs_it_may_be_the_first_to_ask(project, name):
    assert found(project, [f"lib_{name}"]) == {f"lib_{name}": True}


def test_a_function_that_was_taken_earlier_is_screened_too(project):
    write(project / "installed", {"late.py": "def look():\n    return find_spec('granite')"})
    assert start(project, f"import late\n{IMPORTS_IT}print(late.look())").stdout == "None\n"


def test_a_name_that_the_program_hands_to_a_library_is_found_for_it_alone(project):
    first = "import resolver\nassert resolver.resolve('granite.optim').Adam\n"
    assert found(project, ["lib_shared_helper"], first) == {"lib_shared_helper": False}


def test_every_probe_finds_a_library_that_is_installed(project):
    write(project / "installed", {"granite.py": "", "granite_fast.py": ""})
    expected = {f"lib_{name}": True for name in PROBES}
    assert found(project, expected, IMPORTS_IT) == expected


def test_the_programs_own_probes_find_it(project):
    write(project, {f"own_{name}/__init__.py": text for name, text in PROBES.items()})
    write(project, {"own_optional_part/part.py": PARTS["optional_part"]})
    expected = {f"own_{name}": True for name in PROBES}
    assert found(project, expected) == expected


@pytest.mark.parametrize("first", ["", IMPORTS_IT], ids=["not yet imported", "imported"])
def test_the_programs_probes_are_not_led_to_a_name_that_it_lacks(project, first):
    def later(statement):
        return f"\ndef later():\n{textwrap.indent(statement, '    ')}"

    misled = {
        "attribute": guarded("import granite as g") + later("g.optim.Muon"),
        "module": guarded("from granite import optim") + later("optim.Muon()"),
        "in_the_guard": guarded("import granite; granite.amp.register()"),
        "late_import": PROBES["import"] + later("from granite.parallel import Wrapper"),
        "searches": PROBES["find_spec"] + later("import granite_fast\ngranite_fast.slow"),
    }
    served = {
        "provided": PROBES["import"] + later("granite.optim.Adam(granite.optim.Adam.__name__)"),
        "import_guarded": PROBES["import"] + later(guarded("from granite import parallel")),
        "use_guarded": PROBES["import"] + later(guarded("granite.amp", "AttributeError")),
        "assigns": PROBES["import"] + later("granite.note = 1"),
        "two_readings": guarded("import granite, granite.optim as granite") + later("granite.Adam"),
        "insists": PROBES["find_spec"] + "\nimport granite" + later("granite.amp"),
        "asserts": "assert (found := bool(find_spec('granite')))" + later("import granite.amp"),
        "needs": NEEDS["lazy"] + later("granite.amp"),
    }
    write(project, {f"{name}.py": text for name, text in (misled | served).items()})
    done = start(project, f"{first}print(json.dumps(found(*{[*misled, *served]})))")
    assert json.loads(done.stdout) == {name: name in served for name in misled | served}
    assert done.stderr.count("which Pumice lacks") == len(misled)
    assert "attribute.py uses granite.optim.Muon" in done.stderr


def test_where_the_program_ends(project):
    places = {
        "in_src": (project / "src", True),
        "megatron": (project, False),
        "above": (project.parent, True),
        "cloned": (project / "third_party/cloned", False),
        "elsewhere": (project.parent / "elsewhere", False),
        "in_venv": (project / "venv/site-packages", False),
    }
    for name, (folder, _) in places.items():
        write(folder, {f"{name}/__init__.py": PROBES["import"]})
    (project / "third_party/cloned/pyproject.toml").touch()
    folders = [folder for folder, _ in places.values()]
    assert found(project, places, folders=folders) == {k: own for k, (_, own) in places.items()}


def test_named_clients_find_it(project):
    expected = {"invited": True, "invited_not": False, "friend": False, "friend.part": True}
    files = ["invited.py", "invited_not.py", "friend/__init__.py", "friend/part.py"]
    write(project / "installed", dict.fromkeys(files, PROBES["find_spec"]))
    assert found(project, expected) == expected


def test_a_check_passes_in_the_named_module_alone(project):
    files = {
        "checks.py": "def is_available(): return find_spec('granite') is not None",
        "trainer.py": "from checks import is_available",
    }
    write(project / "installed", files)
    code = "import checks, trainer\nprint(checks.is_available(), trainer.is_available())"
    assert start(project, code).stdout == "False True\n"


def test_other_imports_fail_and_succeed_as_before(project):
    files = {"nest/__init__.py": "from .granite import x", "nest/granite.py": "import basalt"}
    write(project / "installed", files)
    before, after = (start(project, f"{first}import nest") for first in ("\n", IMPORTS_IT))
    assert "No module named 'basalt'" in before.stderr
    assert after.stderr == before.stderr
