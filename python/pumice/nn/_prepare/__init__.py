"""`pumice.prepare`. Each kind of layer has a file, which recognizes it and holds its `Change`."""

from pumice.nn._prepare._model import prepare

__all__ = ["prepare"]
