"""The import machinery, on a made-up library called `granite` and its adapter."""

import importlib
import importlib.metadata
import importlib.util
import pickle
import sys

import pytest

from pumice import compat
from pumice.compat import _registry, _repeat_imports

ADAPTER = {
    "granite_adapter/__init__.py": "from . import optim",
    "granite_adapter/optim/__init__.py": "from .adam import Adam",
    "granite_adapter/optim/adam.py": "class Adam: pass",
    "granite_adapter/contrib/__init__.py": "",
    "granite_adapter/contrib/broken.py": "import a_missing_dependency",
    "granite_adapter/granite_fast.py": "SPEED = 3",
    "granite_adapter/_overlay.py": "def patch(library): library.patches += 1",
}
REAL = {
    "granite/__init__.py": "from . import nn\nfrom .optim import adam\npatches = 0",
    "granite/nn.py": "from granite.optim import Adam\nclass Linear4bit: pass",
    "granite/optim/__init__.py": "from .adam import Adam",
    "granite/optim/adam.py": "class Adam: pass",
    "granite-9.9.dist-info/METADATA": "Name: granite\nVersion: 9.9",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")
    importlib.invalidate_caches()


@pytest.fixture(autouse=True)
def _granite(tmp_path, monkeypatch):
    write(tmp_path, ADAPTER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    # It would outlast the test. test_probes.py covers it, in processes of its own.
    monkeypatch.setattr(_repeat_imports, "screen", lambda *_: None)
    adapter = _registry.Adapter("granite_adapter", "1.2", ("granite_fast",), ("optim",))
    monkeypatch.setattr(_registry, "ADAPTERS", {"granite": adapter})
    yield
    for name in [name for name in sys.modules if name.startswith("granite")]:
        del sys.modules[name]


def test_nothing_is_shadowed_before_install_or_imported_by_it():
    assert importlib.util.find_spec("granite") is None
    compat.install()
    assert importlib.util.find_spec("granite") is not None
    assert not [name for name in sys.modules if name.startswith("granite")]


def test_every_path_gives_the_adapters_own_module():
    compat.install("granite")
    import granite.optim.adam
    import granite_fast
    from granite import contrib
    from granite.optim.adam import Adam

    assert granite.optim.adam is sys.modules["granite_adapter.optim.adam"]
    assert granite.optim.adam.__spec__.name == "granite_adapter.optim.adam"
    assert contrib is importlib.import_module("granite.contrib")
    assert granite_fast is importlib.import_module("granite_adapter.granite_fast")
    assert Adam is granite.optim.Adam
    assert type(pickle.loads(pickle.dumps(Adam()))) is Adam
    assert pickle.loads(b"cgranite.optim.adam\nAdam\n.") is Adam


def test_the_library_looks_installed():
    compat.install("granite")
    assert importlib.metadata.version("granite") == "1.2"
    assert importlib.metadata.version("pytest") == pytest.__version__
    assert importlib.util.find_spec("granite.optim.adam").origin.endswith("adam.py")
    assert importlib.util.find_spec("granite") is not None
    assert importlib.util.find_spec("granite.amp") is None


def test_a_second_install_changes_nothing():
    compat.install("granite")
    import granite

    finders = list(sys.meta_path)
    compat.install("granite", "granite")
    assert sys.meta_path == finders
    assert sys.modules["granite"] is granite


def test_an_unknown_name_is_refused_before_anything_changes():
    with pytest.raises(ValueError, match=r"no adapter for 'basalt'.*granite"):
        compat.install("granite", "basalt")
    assert importlib.util.find_spec("granite") is None


@pytest.mark.parametrize(
    ("code", "error", "name"),
    [
        ("import granite.amp", ModuleNotFoundError, "granite.amp"),
        ("from granite import amp", ImportError, "granite.amp"),
        ("from granite.optim import Muon", ImportError, "granite.optim.Muon"),
        ("import granite; granite.optim.Muon", AttributeError, "granite.optim.Muon"),
        ("import granite_fast; granite_fast.slow", AttributeError, "granite_fast.slow"),
    ],
)
def test_what_an_adapter_lacks_is_named(code, error, name):
    compat.install("granite")
    with pytest.raises(error, match=f"Pumice's adapter for granite does not provide '{name}'"):
        exec(code)


def test_an_adapters_own_import_error_is_not_disguised():
    compat.install("granite")
    with pytest.raises(ModuleNotFoundError, match="a_missing_dependency"):
        importlib.import_module("granite.contrib.broken")
    assert "granite.contrib.broken" not in sys.modules


def test_an_overlay_keeps_the_rest_of_the_real_library(tmp_path):
    write(tmp_path, REAL)
    compat.install("granite")
    import granite

    assert granite.nn.Linear4bit.__module__ == "granite.nn"
    assert granite.optim.Adam.__module__ == "granite_adapter.optim.adam"
    assert granite.nn.Adam is granite.optim.Adam
    assert granite.patches == 1
    assert importlib.metadata.version("granite") == "9.9"


def test_an_overlay_reaches_a_library_that_is_already_imported(tmp_path):
    write(tmp_path, REAL)
    import granite

    with pytest.warns(UserWarning, match="granite.optim was imported before"):
        compat.install("granite")
    assert granite.optim.Adam.__module__ == "granite_adapter.optim.adam"
    assert importlib.import_module("granite.optim.adam").Adam is granite.optim.Adam
    assert granite.patches == 1


def test_a_bare_folder_is_not_the_real_library(tmp_path):
    write(tmp_path, {"granite/notes.txt": ""})
    compat.install("granite")
    assert importlib.import_module("granite") is sys.modules["granite_adapter"]


def test_without_an_overlay_the_real_library_is_replaced_whole(tmp_path):
    write(tmp_path, REAL)
    _registry.ADAPTERS["granite"] = _registry.Adapter("granite_adapter", "1.2")
    importlib.import_module("granite")
    with pytest.warns(UserWarning, match="granite was imported before"):
        compat.install("granite")
    assert importlib.import_module("granite") is sys.modules["granite_adapter"]
    assert importlib.metadata.version("granite") == "1.2"
