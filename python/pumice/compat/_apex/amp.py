"""Importable but empty: wherever apex is installed, transformers 4 imports this at start-up."""

from typing import NoReturn


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"Pumice's adapter for apex does not provide 'apex.amp.{name}'; use torch.amp"
    )
