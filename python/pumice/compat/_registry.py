"""The libraries that have an adapter. A new adapter joins with one entry in ADAPTERS."""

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
        clients: Modules and packages that only probe for the library, and are to find the adapter
            even if the library is not installed. Other libraries that probe find nothing.
        checks: Functions by which a module asks whether the library is installed, where the
            adapter is all that this module needs. They answer True, in that module alone.
    """

    package: str
    version: str
    also: tuple[str, ...] = ()
    overlays: tuple[str, ...] = ()
    clients: tuple[str, ...] = ()
    checks: tuple[str, ...] = ()


ADAPTERS: dict[str, Adapter] = {
    "bitsandbytes": Adapter(
        "pumice.compat._bitsandbytes",
        "0.50.2",
        overlays=("optim",),
        # It registers the optimizers that a configuration may name.
        clients=("mmengine.optim.optimizer.builder",),
        checks=(
            "transformers.trainer.is_bitsandbytes_available",
            "transformers.trainer_optimizer.is_bitsandbytes_available",
            # Otherwise it gives AdamW's place to an Adam whose weight decay is not decoupled.
            "accelerate.utils.deepspeed.is_bnb_available",
        ),
    ),
    "apex": Adapter(
        "pumice.compat._apex",
        "0.1",
        also=("amp_C", "fast_layer_norm"),
        # They recognize a FusedAdam that the program gives them.
        clients=("deepspeed.runtime.engine", "deepspeed.runtime.zero.utils"),
    ),
    "spconv": Adapter(
        "pumice.compat._spconv", "2.3.8", also=("cumm",), clients=("mmdet3d", "pcdet", "pointcept")
    ),
    "msamp": Adapter("pumice.compat._msamp", "0.4.0"),
    "popart": Adapter("pumice.compat._popart", "3.4.0"),
}
# People clone these to run the scripts that they hold. That does not make them the program's own.
CLONED_LIBRARIES = ("accelerate", "diffusers", "megatron", "peft", "timm", "transformers", "trl")
