"""The settings that an optimizer takes from the transformers `Trainer` that is building it.

Trainer gives the class in `optimizer_cls_and_kwargs` only the weight decay. Left at that, a run
would go at the class's default rate whatever `learning_rate` says.
"""

from typing import Any

from pumice.optim import wrappers
from pumice.optim.base import Group


def with_arguments(optimizer: type, defaults: Group) -> Group:
    """`defaults`, with the `TrainingArguments` in place of what the keywords do not set."""
    if (trainer := wrappers.trainer_building(optimizer)) is None:
        return defaults
    op, arguments, given = optimizer.__name__, trainer.args, trainer.optimizer_cls_and_kwargs[1]

    def chosen(setting: str, own: Any, name: str) -> Any:
        value = getattr(arguments, name)
        if setting not in given:
            return value
        if value not in (own, getattr(type(arguments), name)):
            raise ValueError(
                f"{op}: optimizer_cls_and_kwargs has {setting}={given[setting]}, but the training "
                f"arguments have {name}={value}; give only one of them"
            )
        return own

    taken = {"lr": chosen("lr", defaults["lr"], "learning_rate")}
    prefix = "adamw_" if "adamw_betas" in defaults else ""
    if (betas := f"{prefix}betas") in defaults:
        taken[betas] = tuple(
            chosen(betas, own, f"adam_beta{number}") if number < 3 else own
            for number, own in enumerate(defaults[betas], 1)
        )
        if (eps := f"{prefix}eps") in defaults:
            taken[eps] = chosen(eps, defaults[eps], "adam_epsilon")
    if given.get("weight_decay", arguments.weight_decay) != arguments.weight_decay:
        raise ValueError(
            f"{op}: Trainer sets each group's weight decay from its arguments, so weight_decay="
            f"{given['weight_decay']} would have no effect; move it to the training arguments"
        )
    return defaults | taken
