"""Checks a parameter's settings, and puts them into the engine's terms."""

import numbers
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from pumice import _C
from pumice._engine import rules
from pumice.optim.checkpoint import bitsandbytes_layout as layout

# What an optimizer keeps in `args` rather than in its groups, and so does not save.
STORAGE_DEFAULTS: dict[str, Any] = {
    "optim_bits": 32,
    "min_8bit_size": 4096,
    "percentile_clipping": 100,
    "block_wise": None,
    "max_unorm": 0.0,
    "skip_zeros": False,
}
OVERRIDABLE = frozenset({"lr", "betas", "eps", "weight_decay", *STORAGE_DEFAULTS}).union(
    *(family.settings for family in layout.FAMILIES)
)
# By `optimizer_name`.
FAMILIES = {family.name.lower(): family for family in layout.FAMILIES} | {
    "momentum": layout.SGD,
    "lars": layout.SGD,
    "lamb": layout.ADAM,
}
# Settings of torch's class of that name. For another rule, such a key is the user's own.
_UNSUPPORTED = {"RMSprop": ("centered",), "Adagrad": ("lr_decay", "initial_accumulator_value")}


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
    for name in ("differentiable", *_UNSUPPORTED.get(family.name, ())):
        if config.get(name):
            raise ValueError(f"{op}: a group's {name}={config[name]!r} is not supported")
    betas, count = config["betas"], max(len(family.betas), 2)
    if not hasattr(betas, "__len__") or len(betas) != count:
        raise ValueError(f"{op}: expected betas to be {count} numbers, got {betas!r}")
    for index, beta in enumerate(betas):
        if not isinstance(beta, numbers.Real | Tensor) or not 0 <= float(beta) < 1:
            meaning = f" ({family.betas[index]})" if family.betas else ""
            raise ValueError(f"{op}: expected betas[{index}]{meaning} in [0, 1), got {beta!r}")

    # Keys that bitsandbytes' rule does not have are the user's own.
    names = ("eps", "weight_decay", *family.settings)
    settings = {name: config[name] for name in names} | family.named_betas(config)
    # Unlike torch's, bitsandbytes' Adam decays as AdamW does.
    decouples = family in (layout.ADAM, layout.ADEMAMIX, layout.LION)
    return rules.step_options(
        op,
        family.name,
        settings,
        lr=lr,
        bias_correction=bool(settings.get("bias_correction", True)),
        decoupled_weight_decay=decouples and bool(config.get("adam_w_mode", True)),
        maximize=bool(config.get("maximize")),
        skip_zeros=bool(config["skip_zeros"]),
        trust=_C.Trust.clip if config["max_unorm"] else _C.Trust.none,
        trust_coefficient=config["max_unorm"],
    )
