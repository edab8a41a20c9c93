"""The `pumice` command."""

from pumice._cli._main import main

__all__ = ["main"]
