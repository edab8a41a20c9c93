"""Gives the adapters to each Python that a program under `pumice run` starts.

`pumice run` puts this folder on PYTHONPATH, and Python imports a module of this name at start-up.
"""

import importlib.util
import os
import sys

sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
try:
    # The environment may have a module of this name too. If not, Python expects the ImportError.
    del sys.modules["sitecustomize"]
    importlib.import_module("sitecustomize")
finally:
    # A Python of another environment, such as a system tool's, may have no Pumice.
    if "PUMICE_RUN" in os.environ and importlib.util.find_spec("pumice") is not None:
        from pumice._cli._children import install_as_parent_did

        install_as_parent_did(os.environ["PUMICE_RUN"])
