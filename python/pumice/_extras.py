"""Optional dependencies."""

import importlib


class MissingExtraError(ModuleNotFoundError):
    """Its message says what to install."""


def require(needed_by: str, extra: str, *modules: str) -> None:
    """Imports the modules that an extra installs."""
    try:
        for module in modules:
            importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name not in modules:
            raise
        raise MissingExtraError(
            f"{needed_by} needs {error.name}: pip install 'pumice[{extra}]'", name=error.name
        ) from None
