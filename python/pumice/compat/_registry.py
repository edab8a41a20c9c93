"""The libraries that have an adapter. A new adapter joins with one line in ADAPTERS."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Adapter:
    """A private package whose modules are laid out as the replaced library's are.

    Attributes:
        package: The package's own import path.
        version: What `importlib.metadata.version` reports for the library.
        also: Submodules of the package that the library offers as top-level modules.
        overlays: If not empty, an installed copy of the real library stays in use, and only these
            submodules of it, such as "optim", are replaced. Once the real library is imported,
            `patch(library)` in the package's `_overlay` module makes any finer changes.
    """

    package: str
    version: str
    also: tuple[str, ...] = ()
    overlays: tuple[str, ...] = ()


ADAPTERS: dict[str, Adapter] = {
    "bitsandbytes": Adapter("pumice.compat._bitsandbytes", "0.50.2", overlays=("optim",)),
    "apex": Adapter("pumice.compat._apex", "0.1", also=("amp_C", "fast_layer_norm")),
    "spconv": Adapter("pumice.compat._spconv", "2.3.8", also=("cumm",)),
    "msamp": Adapter("pumice.compat._msamp", "0.4.0"),
    "popart": Adapter("pumice.compat._popart", "3.4.0"),
}
