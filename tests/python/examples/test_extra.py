import importlib
import sys

import pytest


@pytest.mark.parametrize(
    ("program", "package"), [("finetune_lm", "tqdm"), ("segment_lidar", "numpy")]
)
def test_a_missing_extra_is_named(program, package, monkeypatch):
    for name in (program, "report", "training"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModuleNotFoundError, match=r"needs \w+: pip install 'pumice\[examples\]'"):
        importlib.import_module(program)
