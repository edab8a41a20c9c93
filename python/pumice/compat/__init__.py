"""Runs code written for other libraries on Pumice, unchanged."""

from collections.abc import Iterable

from pumice.compat import _importer, _registry

__all__ = ["install"]


def install(*names: str, offer_to: Iterable[str] = ()) -> None:
    """Makes the named libraries import as Pumice's adapters in this process.

    No name means every library that has an adapter. Nothing is imported until the program asks
    for it, and a second call changes nothing.

    Where a library is not installed, other libraries that only probe for it still find nothing,
    and so run as they do without Pumice. The packages in `offer_to` find the adapter.

    Raises:
        ValueError: A name has no adapter. Nothing is installed then.
    """
    adapters = _registry.ADAPTERS
    for name in names:
        if name not in adapters:
            raise ValueError(
                f"pumice.compat.install: Pumice has no adapter for {name!r}; "
                f"it has adapters for: {', '.join(sorted(adapters)) or 'nothing'}"
            )
    clients = [offer_to] if isinstance(offer_to, str) else list(offer_to)
    for name in names or adapters:
        _importer.activate(name, adapters[name], clients)
