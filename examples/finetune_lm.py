"""Trains a language model with Pumice's 8-bit AdamW and norms, then with torch's, on the same data.

With no arguments, a small GPT learns the language reference that ships with Python. With
--model distilbert/distilgpt2 --text FILE, a Hugging Face model is fine-tuned on your text.
Ctrl-C saves, and the same command resumes.
"""

import argparse
import hashlib
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import nn

import checkpoint
import pumice.nn
import pumice.optim
import report
from common import InputError
from corpus import Corpus, python_reference, read_text
from models import ByteModel, PretrainedModel
from training import MAX_GRAD_NORM, train


def with_pumice_norms(create_model: Callable[[], nn.Module]) -> nn.Module:
    model = create_model()
    pumice.nn.convert_norms(model)
    return model


def pumice_adamw(parameters: list[nn.Parameter], lr: float) -> torch.optim.Optimizer:
    return pumice.optim.AdamW(parameters, lr=lr, max_grad_norm=MAX_GRAD_NORM)


def torch_adamw(parameters: list[nn.Parameter], lr: float) -> torch.optim.Optimizer:
    def clip(*_: object) -> None:
        nn.utils.clip_grad_norm_(parameters, MAX_GRAD_NORM)

    optimizer = torch.optim.AdamW(parameters, lr=lr, fused=True)
    optimizer.register_step_pre_hook(clip)
    return optimizer


OPTIMIZERS = {"pumice": pumice_adamw, "torch": torch_adamw}
SMALL_GPT_DEFAULTS = {"steps": 600, "batch_size": 16, "context": 64, "lr": 5e-3}
PRETRAINED_DEFAULTS = {"steps": 200, "batch_size": 1, "context": 128, "lr": 1e-4}


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", help="a causal model's name on the Hugging Face hub, or its folder")
    add("--text", type=Path, metavar="FILE", help="plain text to train on")
    add("--encoding", default="utf-8", help="of the text (default: utf-8)")
    for name, small in SMALL_GPT_DEFAULTS.items():
        defaults = f"default: {small}, or {PRETRAINED_DEFAULTS[name]} with --model"
        add(f"--{name.replace('_', '-')}", type=type(small), help=defaults)
    add("--seed", type=int, default=0)
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--only", choices=list(OPTIMIZERS), help="train with this optimizer alone")
    add("--out", type=Path, metavar="FOLDER", help="default: runs/ and the model's name")
    add("--restart", action="store_true", help="discard the checkpoints in that folder")

    options = parser.parse_args(argv)
    for name, default in (PRETRAINED_DEFAULTS if options.model else SMALL_GPT_DEFAULTS).items():
        if getattr(options, name) is None:
            setattr(options, name, default)
        elif not 0 < getattr(options, name) < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be positive and finite")
    if not 0 <= options.seed < 2**32:
        parser.error("--seed must be from 0 to 4294967295")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch finds none")
    options.out = options.out or Path("runs", Path(options.model or "small-gpt").resolve().name)
    if options.model and Path(options.model).resolve() == (options.out / "model").resolve():
        parser.error("the tuned model would overwrite --model; choose another --out")
    return options


def run(options: argparse.Namespace) -> None:
    text = read_text(options.text, options.encoding) if options.text else python_reference()
    source = (
        PretrainedModel(options.model, options.context)
        if options.model
        else ByteModel(options.context)
    )
    corpus = Corpus(source.tokenize(text), options.context)
    settings = checkpoint.Settings(
        model=options.model or "small GPT",
        text=hashlib.sha256(text.encode()).hexdigest()[:16],
        seed=options.seed,
        **{name: getattr(options, name) for name in SMALL_GPT_DEFAULTS},
    )
    paths = {name: options.out / f"{name}.pt" for name in OPTIMIZERS}
    for path in paths.values():
        if options.restart:
            path.unlink(missing_ok=True)
        elif path.exists():
            checkpoint.read(path, settings, mmap=True)  # a refusal should come before any training
    options.out.mkdir(parents=True, exist_ok=True)

    device = torch.device(options.device)
    title = f"{settings.model} on {options.text.name if options.text else 'the Python reference'}"
    print(f"Training {title}, {settings.batch_size * settings.context} tokens a step")
    histories = {}
    for name in [options.only] if options.only else OPTIMIZERS:
        create = partial(with_pumice_norms, source.create) if name == "pumice" else source.create
        model, histories[name] = train(
            name, create, OPTIMIZERS[name], corpus, settings, device, paths[name]
        )
        if name == "pumice" and isinstance(source, PretrainedModel):
            source.export(model, options.out / "model")
            print(f"The tuned model is in {options.out / 'model'}")
        del model

    print(f"\n{report.table(histories)}\n")
    report.plot(histories, title, options.out / "loss.png")
    print(f"The loss plot is {options.out / 'loss.png'}")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        run(parse_arguments(argv))
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. Run the command again, without --restart, to resume.", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
