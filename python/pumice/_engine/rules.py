"""The rows of src/optim/rules/table.h, and how torch's settings become a step's options."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from pumice import _C

# Optimizers that step each group by one of several rules.
_MIXTURES = {"Muon": ("SGD", "AdamW")}


def row(rule: str) -> _C.UpdateRule:
    """Never kept in a global, since nanobind reports at exit whatever is still alive."""
    return _C.update_rules()[_MIXTURES.get(rule, (rule,))[0]]


class Moment(NamedTuple):
    """One running statistic of a rule. An unsigned one is a divisor, and is never negative."""

    name: str
    signed: bool
    # The divisor over whose square root a relative format stores this mean.
    divisor: "Moment | None" = None


def possible_moments(rule: str) -> tuple[Moment, ...]:
    return tuple(m for each in _MIXTURES.get(rule, (rule,)) for m in _moments(row(each).moments))


def active_moments(options: _C.StepOptions) -> tuple[Moment, ...]:
    """Those that a step with these options takes, in its order."""
    return _moments(_C.active_moments(options))


def _moments(kinds: Sequence[_C.MomentKind]) -> tuple[Moment, ...]:
    moments = [Moment(each.name, each.signed) for each in kinds]
    if moments and moments[0].signed:
        divisor = next((each for each in moments if not each.signed), None)
        moments[0] = moments[0]._replace(divisor=divisor)
    return tuple(moments)


def step_options(op: str, rule: str, settings: Mapping[str, Any], **fields: Any) -> _C.StepOptions:
    """The rule's checked options.

    Its own are read from `settings`, under torch's names, and keep their defaults if absent.
    `fields` then sets any field of `_C.StepOptions`, also one that the rule does not list.
    """
    found = row(rule)
    options, defaults = found.options(), found.defaults
    values = {
        name: bool(settings[name]) if isinstance(default, bool) else settings[name]
        for name, default in defaults.items()
        if name in settings
    }
    if (names := [name for name in defaults if name.startswith("beta")]) and "betas" in settings:
        betas = settings["betas"]
        if not hasattr(betas, "__len__") or len(betas) != len(names):
            raise ValueError(f"{op}: expected betas to be {len(names)} numbers, got {betas!r}")
        values.update(zip(sorted(names), betas, strict=True))
    for name, value in (values | fields).items():
        if value is None and name.startswith("t_"):  # No warm-up.
            continue
        try:
            setattr(options, name, value.item() if isinstance(value, Tensor) else value)
        except (TypeError, RuntimeError):
            kind = "True or False" if isinstance(getattr(options, name), bool) else "a number"
            raise ValueError(f"{op}: expected {name} to be {kind}, got {value!r}") from None
    _C.check_step_options(op, options)
    return options
