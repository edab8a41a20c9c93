"""Trains a language model with Pumice's 8-bit AdamW and norms, then with torch's, on the same data.

With no arguments, a small GPT learns the language reference that ships with Python. With
--model distilbert/distilgpt2 --text FILE, a Hugging Face model is fine-tuned on your text.
Ctrl-C saves, and the same command resumes. To use several processes, start it with torchrun and
give --parallel.
"""

import argparse
import hashlib
import math
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import checkpoint
import engines
import pumice.nn
import pumice.optim
from common import MAX_GRAD_NORM, InputError, from_the_extra
from corpus import Corpus, python_reference, read_text
from models import ByteModel, PretrainedModel

with from_the_extra():
    import report
    from training import train


def with_pumice_norms(create_model: Callable[[], nn.Module]) -> nn.Module:
    model = create_model()
    pumice.nn.convert_norms(model)
    return model


def pumice_adamw(
    parameters: list[nn.Parameter], lr: float, max_norm: float | None = MAX_GRAD_NORM
) -> torch.optim.Optimizer:
    return pumice.optim.AdamW(parameters, lr=lr, max_grad_norm=max_norm)


def torch_adamw(
    parameters: list[nn.Parameter], lr: float, max_norm: float | None = MAX_GRAD_NORM
) -> torch.optim.Optimizer:
    def clip(*_: object) -> None:
        if max_norm is not None:
            nn.utils.clip_grad_norm_(parameters, max_norm)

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
    add(
        "--parallel", choices=list(engines.PARALLEL), help="how torchrun's processes share the work"
    )

    options = parser.parse_args(argv)
    options.ranks = ranks_for(options.parallel, parser)
    if options.batch_size is not None and 0 < options.batch_size < options.ranks:
        parser.error(f"--batch-size counts all ranks' rows, so it must be at least {options.ranks}")
    for name, default in (PRETRAINED_DEFAULTS if options.model else SMALL_GPT_DEFAULTS).items():
        if getattr(options, name) is None:
            setattr(options, name, default)
        elif not 0 < getattr(options, name) < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be positive and finite")
    options.batch_size = max(options.batch_size, options.ranks)
    if not 0 <= options.seed < 2**32:
        parser.error("--seed must be from 0 to 4294967295")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch finds none")
    name = Path(options.model or "small-gpt").resolve().name
    name += f"-{options.parallel}" if options.parallel else ""
    options.out = options.out or Path("runs", name)
    if options.model and Path(options.model).resolve() == (options.out / "model").resolve():
        parser.error("the tuned model would overwrite --model; choose another --out")
    return options


def ranks_for(parallel: str | None, parser: argparse.ArgumentParser) -> int:
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if parallel and not {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys():
        parser.error("--parallel needs a launcher, as in torchrun --standalone --nproc-per-node 2")
    if not parallel and ranks > 1 and "TORCHELASTIC_RUN_ID" in os.environ:
        parser.error("torchrun's processes would overwrite each other's files; give --parallel")
    return ranks if parallel else 1


def run(options: argparse.Namespace, device: torch.device) -> None:
    engine_type = engines.PARALLEL.get(options.parallel, engines.Engine)
    max_norm: float | None = MAX_GRAD_NORM
    if engine_type is engines.DeepSpeed:
        engines.import_deepspeed(device)
        max_norm = None
    is_first = not options.parallel or dist.get_rank() == 0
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
    for name in OPTIMIZERS:  # a refusal should come before any training
        if not options.restart:
            checkpoint.check_resumable(options.out, name, settings, engine_type.kind, options.ranks)
        elif is_first:
            checkpoint.discard(options.out, name)
    options.out.mkdir(parents=True, exist_ok=True)
    if options.parallel:
        dist.barrier()

    title = f"{settings.model} on {options.text.name if options.text else 'the Python reference'}"
    print(f"Training {title}, {settings.batch_size * settings.context} tokens a step")
    if options.parallel:
        print(f"Ranks: {options.ranks}, under {options.parallel}. State and times are the first's.")
    histories = {}
    for name in [options.only] if options.only else OPTIMIZERS:
        create = partial(with_pumice_norms, source.create) if name == "pumice" else source.create
        create_optimizer = partial(OPTIMIZERS[name], max_norm=max_norm)
        path = checkpoint.path_of(options.out, name, bool(options.parallel))
        model, histories[name] = train(
            name, create, create_optimizer, corpus, settings, device, path, engine_type
        )
        if name == "pumice" and isinstance(source, PretrainedModel):
            model = engine_type.gathered(model, create)
            if is_first:
                source.export(model, options.out / "model")
            print(f"The tuned model is in {options.out / 'model'}")
        del model
    if not is_first:
        return

    print(f"\n{report.table(histories)}\n")
    report.plot(histories, title, options.out / "loss.png")
    print(f"The loss plot is {options.out / 'loss.png'}")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        options = parse_arguments(argv)
        alone = nullcontext(torch.device(options.device))
        with engines.joined(options.device) if options.parallel else alone as device:
            run(options, device)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. Run the command again, without --restart, to resume.", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
