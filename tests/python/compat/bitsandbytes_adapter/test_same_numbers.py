"""Every class and option against the real bitsandbytes, which runs in a process of its own.

Each job runs there twice: on its CPU kernels, and on scripts/cuda_kernels.py. The adapter must
agree with the second always, and with the first wherever the two devices are not known to differ.
"""

import copy
import inspect
import warnings
from types import SimpleNamespace

import pytest
import torch

from accuracy import relative_error
from compat.bitsandbytes_adapter.support import flat, run_real, step_with
from pumice.compat._bitsandbytes import optim

CLASSES = [name for name in optim.__all__ if name != "GlobalOptimManager"]
FAMILIES = ["Adam", "AdEMAMix", "SGD", "RMSprop", "Adagrad", "Lion", "LAMB", "LARS"]
VALUES = {
    "lr": 0.03,
    "betas": (0.7, 0.8, 0.9),
    "eps": 0.1,
    "weight_decay": 0,
    "momentum": 0.5,
    "alpha": 0.7,
    "t_alpha": 8,
    "t_beta3": 8,
    "max_unorm": 0.1,
    "dampening": 0.5,
    "nesterov": True,
    "amsgrad": True,
    "centered": True,
    "bias_correction": False,
    "adam_w_mode": False,
    "lr_decay": 0.5,
    "initial_accumulator_value": 1.0,
    "optim_bits": 8,
    "min_8bit_size": 5,
    "is_paged": True,
    "args": {"optim_bits": 8, "min_8bit_size": 5, "max_unorm": 0.0, "skip_zeros": False},
}
# Options that are no arguments. A variant's name is its option, and then any remark.
BEYOND_ARGUMENTS = {
    "maximize": {"group": {"maximize": True}},
    "optim_bits in a group": {"group": {"optim_bits": 16}},
    "lr overridden": {"override": {"lr": 0.03}},
    "max_unorm overridden": {"override": {"max_unorm": 0.1}},
    "skip_zeros": {"override": {"skip_zeros": True}},
    "skip_zeros without decay": {"override": {"skip_zeros": True}, "weight_decay": 0},
}
# One tensor is large enough for 8 bits, and one holds zeros, as a bias may.
WEIGHTS = [torch.linspace(-1, 1, 4141).view(41, 101), torch.linspace(-1, 1, 8), torch.zeros(3)]
GRADIENTS = [
    [torch.randn(each.shape, generator=generator) for each in WEIGHTS]
    for generator in [torch.Generator().manual_seed(1)] * 50
]
for step in (2, 3):
    for gradient in GRADIENTS[step][:2]:
        gradient.view(-1)[step::4] = 0
STEPS = GRADIENTS[:4]
LONG_RUNS = {"LAMB8bit": {}, "RMSprop": {"momentum": 0.9}}


def variants(name):
    """The class's plain options, and those with each one changed."""
    arguments = set(inspect.signature(getattr(optim, name)).parameters)
    arguments -= {"is_paged"} if name.startswith("PagedAdamW") else set()
    plain = {"lr": 0.1, "weight_decay": 0.3}
    plain |= {"momentum": 0.8} if "SGD" in name or "LARS" in name else {}
    values = VALUES | ({} if "AdEMAMix" in name else {"betas": VALUES["betas"][:2]})
    changes = {
        key: {key: values[key]}
        for key in sorted(arguments - {"params", "percentile_clipping", "block_wise"})
    }
    if name.removesuffix("8bit") in FAMILIES:
        changes |= BEYOND_ARGUMENTS
    if name.startswith(("SGD", "RMSprop")):
        key = "momentum" if name.startswith("SGD") else "alpha"
        changes[f"{key} in a group"] = {"group": {key: 0.3}}
    return {"plain": plain} | {key: plain | change for key, change in changes.items()}


def trained(name, options, gradients, weights=WEIGHTS, checkpoint=None):
    weights, options = copy.deepcopy(weights), dict(options)
    if override := options.pop("override", None):
        optim.GlobalOptimManager.get_instance().override_config(weights, key_value_dict=override)
    if "args" in options:
        options["args"] = SimpleNamespace(**options["args"])
    if name.startswith("LARS"):
        # Its default is the one 8-bit LARS that CUDA has had, which test_step.py checks.
        options["block_wise"] = None
    group = {"params": weights, **options.pop("group", {})}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer = getattr(optim, name)([group], **options)
        if checkpoint:
            optimizer.load_state_dict(copy.deepcopy(checkpoint))
        for each in gradients:
            step_with(optimizer, *each)
    said = [str(each.message) for each in caught]
    return SimpleNamespace(after=weights, checkpoint=optimizer.state_dict(), warnings=said)


def is_refused_by_both(variant):
    return variant in ("centered", "lr_decay", "initial_accumulator_value")


def asks_nothing(name, variant):
    """Whether the variant may well give the same weights, although it is honoured."""
    return (
        variant in ("plain", "is_paged", "min_8bit_size", "args")
        or (variant == "optim_bits" and "8bit" in name)
        or (variant == "skip_zeros without decay" and "Adagrad" in name)
    )


def devices_differ(name, options, is_8bit):
    settings = options | options.get("override", {}) | options.get("args", {})
    clips = settings.get("max_unorm", name.startswith(("LAMB", "LARS"))) and not is_8bit
    if clips and name.startswith(("Adam", "LAMB")):
        return True  # The CPU takes the norm before the bias correction.
    if clips and name.startswith(("SGD", "LARS", "RMSprop")):
        return settings["weight_decay"] > 0  # CUDA takes the norm without the decay.
    return is_8bit and name.startswith(("RMSprop", "Adagrad")) and settings["weight_decay"] > 0


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    jobs = {}
    for name in CLASSES:
        for variant, options in variants(name).items():
            job = {"class": name, "options": options, "weights": WEIGHTS, "gradients": STEPS}
            jobs[name, variant, "cpu"], jobs[name, variant, "cuda"] = job, job | {"cuda": True}
            if not is_refused_by_both(variant):
                ours = trained(name, options, STEPS[:-1])
                resumed = {"weights": ours.after, "checkpoint": ours.checkpoint, "cuda": True}
                jobs[name, variant, "resumed"] = job | resumed | {"gradients": STEPS[-1:]}
    for name, options in LONG_RUNS.items():
        jobs[name] = {"class": name, "options": options, "weights": WEIGHTS, "gradients": GRADIENTS}
    return run_real(tmp_path_factory.mktemp("real"), jobs)


def errors(ours, theirs, start):
    return [relative_error(a - b, c - b) for a, b, c in zip(ours, start, theirs, strict=True)]


def same(first, second):
    return all(map(torch.equal, first["after"], second["after"]))


@pytest.mark.parametrize("name", CLASSES)
def test_every_class_and_option_gives_bitsandbytes_numbers(real, name):
    for variant, options in variants(name).items():
        cpu, cuda = real[name, variant, "cpu"], real[name, variant, "cuda"]
        if is_refused_by_both(variant):
            assert cpu is None
            with pytest.raises((ValueError, NotImplementedError), match=variant):
                trained(name, options, STEPS)
            continue
        option, ours = variant.split()[0], trained(name, options, STEPS)
        base = real[name, "weight_decay" if "without decay" in variant else "plain", "cuda"]
        if is_refused := cuda is None:
            # What earlier releases ignored, and an override on which AdEMAMix crashes.
            assert "8bit" in name or (name, option) == ("AdEMAMix", "max_unorm"), variant
            assert option in ("amsgrad", "optim_bits", "max_unorm"), variant
            cuda = real[name, "max_unorm overridden", "cuda"] if variant == "max_unorm" else base
        coded = [
            flat(state).get("state1", weight).dtype == torch.uint8
            for state, weight in zip(cuda["checkpoint"]["state"].values(), WEIGHTS, strict=True)
        ]

        # A run of its own, in which 8-bit moments are rounded differently.
        for error, is_8bit in zip(errors(ours.after, cuda["after"], WEIGHTS), coded, strict=True):
            assert error < ((0.15 if "Lion" in name else 0.05) if is_8bit else 1e-4), variant

        # One step from the other's checkpoint, in each direction.
        for device, theirs in (("cuda", cuda), ("cpu", cpu)):
            if theirs is None:
                assert is_refused or option == "skip_zeros", variant
                continue
            last = trained(name, options, STEPS[-1:], theirs["before"], theirs["checkpoint"])
            found = errors(last.after, theirs["after"], theirs["before"])
            for error, is_8bit in zip(found, coded, strict=True):
                differs = device == "cpu" and devices_differ(name, options, is_8bit)
                assert differs or error < 1e-4, (variant, device)
        if not is_refused:
            theirs = real[name, variant, "resumed"]
            assert max(errors(ours.after, theirs["after"], theirs["before"])) < 1e-4, variant

        # An option that changes nothing there gets one warning here, and no other option does.
        said = [each for each in ours.warnings if f": {option}=" in each]
        assert len(said) <= 1, variant
        assert all("pumice.optim." in each for each in said), variant
        if not asks_nothing(name, variant) and same(cuda, base):
            assert said, variant
        elif said:
            assert "-bit state" in said[0], variant
            assert any(coded), variant
        others = set(ours.warnings) - set(said)
        assert all(name.startswith(("LAMB", "LARS")) and "max_unorm" in each for each in others)


@pytest.mark.parametrize("name", LONG_RUNS)
def test_weights_travel_as_far_in_50_steps(real, name):
    ours = trained(name, LONG_RUNS[name], GRADIENTS)
    distances = [(run[0] - WEIGHTS[0]).norm().item() for run in (ours.after, real[name]["after"])]
    assert distances[0] == pytest.approx(distances[1], rel=0.02)
    (warning,) = ours.warnings
    assert f"pumice.optim.{name.removesuffix('8bit')}" in warning
