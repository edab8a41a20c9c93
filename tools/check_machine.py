"""Says what to install, before a long download, if this machine cannot build Pumice."""

import importlib.util
import os
import shutil
import sys
import sysconfig


def missing() -> list[str]:
    header = os.path.join(sysconfig.get_path("include"), "Python.h")
    compiler = (os.environ.get("CXX") or "c++").split()[0]
    needs = {
        "Python 3.10 or later (choose one with PYTHON=)": sys.version_info >= (3, 10),
        "Python's venv module (Debian: python3-venv)": importlib.util.find_spec("ensurepip"),
        "Python's headers (Debian: python3-dev)": os.path.exists(header),
        "a C++20 compiler (Debian: g++)": shutil.which(compiler),
    }
    return [need for need, found in needs.items() if not found]


if __name__ == "__main__" and missing():
    sys.exit("Building Pumice needs " + ", and ".join(missing()) + ".")
