"""Puts a parameter's settings into the engine's terms, as bitsandbytes' CUDA kernels read them."""

import numbers
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from pumice import _C
from pumice._engine import rules
from pumice.optim.checkpoint import bitsandbytes_layout as layout
from pumice.optim.checkpoint.bitsandbytes_layout import ADAGRAD, ADAM, ADEMAMIX, LION, RMSPROP, SGD

# What an optimizer keeps in `args` rather than in its groups, and so does not save.
STORAGE_DEFAULTS: dict[str, Any] = {
    "optim_bits": 32,
    "min_8bit_size": 4096,
    "percentile_clipping": 100,
    "block_wise": None,
    "max_unorm": 0.0,
    "skip_zeros": False,
}
KNOWN = frozenset({"lr", "betas", "eps", "weight_decay", "maximize", *STORAGE_DEFAULTS}).union(
    *({**family.settings, **family.ignored} for family in layout.FAMILIES)
)
# By `optimizer_name`: the rule, and its class in pumice.optim.
RULES = {family.name.lower(): (family, family.name) for family in layout.FAMILIES} | {
    "adam": (ADAM, "AdamW"),
    "lamb": (ADAM, "LAMB"),
    "momentum": (SGD, "SGD"),
    "lars": (SGD, "LARS"),
}
# Where an ignored option works, unless that is the rule's own class.
_REMEDIES = {
    "amsgrad": "pumice.optim.AdamW honours it",
    "bias_correction": "pumice.optim.LAMB honours it",
    "adam_w_mode": "pumice.optim.Adam adds the decay to the gradient",
    "optim_bits": "pumice.optim.{} takes state_bits, also for a group and during a run",
    "max_unorm": "pumice.optim.LAMB and pumice.optim.LARS scale the updates of 8-bit state too",
    "skip_zeros": "pumice.optim.SGD and pumice.optim.Adagrad take sparse gradients",
    "register_module_override": "override_config takes effect at any step",
}


def warn_ignored(optimizer: object, native: str, option: str, value: Any, when: str = "") -> None:
    """Once for each optimizer and option."""
    if option not in (told := vars(optimizer).setdefault("_told", set())):
        told.add(option)
        remedy = _REMEDIES.get(option, "pumice.optim.{} honours it").format(native)
        warnings.warn(
            f"{type(optimizer).__name__}: {option}={value!r} has no effect{when}, "
            f"as in bitsandbytes; {remedy}",
            stacklevel=2,
        )


def ignored(family: layout.Family, config: Mapping[str, Any]) -> list[str]:
    """The options in `config` that ask for something which no kernel of the rule does."""
    inert = {"maximize": False, **family.ignored}
    if family in (SGD, RMSPROP):
        inert[family.betas[0]] = config["betas"][0]
    return [name for name, value in inert.items() if config.get(name, value) != value]


def ignored_for_state(
    family: layout.Family, config: Mapping[str, Any], block_size: int | None
) -> list[str]:
    """The options in `config` that only the kernels of other rules or forms of state read."""
    if block_size is None:
        clips = family in (ADAM, SGD, RMSPROP)
        # These kernels look for zeros after they have added the decay.
        skips = family in (ADAM, LION) or not (family is ADEMAMIX or config["weight_decay"])
    elif block_size == layout.WHOLE_TENSOR:
        clips, skips = family in (ADAM, SGD), False
    else:
        clips, skips = False, family not in (ADAM, ADEMAMIX)
    read = {"max_unorm": clips, "skip_zeros": skips}
    return [name for name, is_read in read.items() if config[name] and not is_read]


def check_storage(op: str, config: Mapping[str, Any]) -> None:
    def require(name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"{op}: expected {name} to be {expected}, got {config[name]!r}")

    def is_size(value: Any) -> bool:
        return isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) >= 0

    percentile = config["percentile_clipping"]
    require("optim_bits", config["optim_bits"] in (8, 32), "8 or 32")
    require("min_8bit_size", is_size(config["min_8bit_size"]), "a count")
    require(
        "percentile_clipping",
        is_size(percentile) and percentile in range(101),
        "an integer from 0 to 100",
    )
    require("block_wise", config["block_wise"] in (None, True, False), "True, False or None")
    require("max_unorm", is_size(config["max_unorm"]), "a number that is not negative")


def step_options(
    op: str, family: layout.Family, config: Mapping[str, Any], lr: float | Tensor
) -> _C.StepOptions:
    betas, count = config["betas"], max(len(family.betas), 2)
    if not hasattr(betas, "__len__") or len(betas) < count:
        raise ValueError(f"{op}: expected betas to be {count} numbers, got {betas!r}")
    for index, (name, beta) in enumerate(zip(family.betas, betas, strict=False)):
        if not isinstance(beta, numbers.Real | Tensor) or not 0 <= float(beta) < 1:
            raise ValueError(f"{op}: expected betas[{index}] ({name}) in [0, 1), got {beta!r}")

    settings = {name: config[name] for name in ("eps", "weight_decay", *family.settings)}
    settings.update(zip(family.betas[: 1 if family in (SGD, RMSPROP) else 3], betas, strict=False))
    has_blocks = bool(config.get("block_size"))
    return rules.step_options(
        op,
        family.name,
        settings,
        lr=lr,
        # Unlike torch's, bitsandbytes' Adam decays as AdamW does.
        decoupled_weight_decay=family in (ADAM, ADEMAMIX, LION),
        keeps_momentum=True,
        skip_zeros=bool(config["skip_zeros"]),
        skip_non_finite=has_blocks and family in (ADAM, ADEMAMIX),
        numerator_omits_decay=has_blocks and family in (RMSPROP, ADAGRAD),
        trust=_C.Trust.clip if config["max_unorm"] else _C.Trust.none,
        trust_coefficient=config["max_unorm"],
        norm_omits_decay=bool(config["max_unorm"] and config["weight_decay"]),
    )
