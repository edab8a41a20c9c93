"""Parses the command line. Each subcommand imports what it needs, so `run` loads little."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import pumice
from pumice._cli import _run
from pumice._cli._train import arguments as train_arguments
from pumice._cli._train.arguments import positive_integer as _positive
from pumice._extras import MissingExtraError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    script_arguments: list[str] = []
    if arguments[:1] == ["run"]:
        arguments, script_arguments = _run.split(arguments)
    options = _parser().parse_args(arguments, argparse.Namespace(script_arguments=script_arguments))
    status: int = options.command(options)
    return status


class _Version(argparse.Action):
    """argparse's own would need the version, and so torch, for every command."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"pumice {pumice.__version__}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pumice", description=pumice.__doc__)
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    info = commands.add_parser("info", help="print the version, back ends, threads and CUDA status")
    info.set_defaults(command=_info)

    bench = commands.add_parser("bench", help="time Pumice beside its peers")
    bench.set_defaults(command=_bench)
    add = bench.add_argument
    add("families", nargs="*", metavar="FAMILY", help="such as optim (default: all)")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--json", type=Path, metavar="FILE", help="also write the report here")
    add("--only", action="append", metavar="TEXT", help="run the cases whose name contains this")
    add("--threads", type=_positive, metavar="N", help="CPU threads (default: torch's choice)")
    add("--repeats", type=_positive, default=21, metavar="N", help="timings each (default: 21)")
    add("--scan", metavar="FILE", help="voxels for the sparse family (default: a generated street)")
    add("--skip-slow", action="store_true", help="leave out peers that are slow to start or run")
    add("--small", action="store_true", help="tiny sizes: checks results, but times mean little")
    add = bench.add_argument_group("the step family").add_argument
    add("--model", help="a causal model's name or folder (default: SmolLM2-135M-Instruct)")
    add("--side", action="append", metavar="NAME", help="run this side, such as pumice-bf16")
    add("--steps", type=_positive, metavar="N", help="steps of each side (default: 4)")
    add("--batch-size", type=_positive, metavar="N", help="rows a step (default: 2)")
    add("--length", type=_positive, metavar="N", help="tokens a row (default: 512)")

    run = commands.add_parser(
        "run",
        usage="pumice run [options] SCRIPT [ARGS ...]\n"
        "       pumice run [options] -m MODULE [ARGS ...]\n"
        "       pumice run [options] COMMAND [ARGS ...]",
        help=f"run a program with Pumice in place of {_run.LIBRARIES}",
        description=f"Runs a program, and the Python processes that it starts, with Pumice in "
        f"place of {_run.LIBRARIES}.",
        allow_abbrev=False,
    )
    run.set_defaults(command=_run_program)
    _run.add_arguments(run)

    train = commands.add_parser(
        "train",
        usage="pumice train MODEL.onnx --data FILE.npz --loss LOSS --out TUNED.onnx [options]\n"
        "       pumice train MODEL.onnx --list",
        help="fine-tune an ONNX model",
    )
    train.set_defaults(command=_train)
    train_arguments.add_to(train)

    to_torch = commands.add_parser("to-torch", help="convert a saved optimizer for torch.optim")
    to_torch.set_defaults(command=_to_torch)
    to_torch.add_argument("source", type=Path, metavar="FILE", help="such as optimizer.pt")
    to_torch.add_argument("destination", type=Path, metavar="OUT", help="may be the same file")
    return parser


def _info(options: argparse.Namespace) -> int:
    from pumice._cli._info import describe

    for key, value in describe().items():
        print(f"{key:<10} {value}")
    return 0


def _bench(options: argparse.Namespace) -> int:
    from pumice._cli._bench._internal import Settings, UsageError, run_benchmarks

    settings = Settings(
        options.device,
        options.small,
        options.skip_slow,
        options.repeats,
        options.scan,
        options.model,
        tuple(options.side or ()),
        options.steps,
        options.batch_size,
        options.length,
    )
    try:
        correct = run_benchmarks(
            options.families, settings, options.only or (), options.threads, options.json
        )
    except UsageError as error:
        return _refuse("bench", str(error))
    except KeyboardInterrupt:
        print("\npumice bench: interrupted", file=sys.stderr)
        return 130
    return 0 if correct else 1


def _run_program(options: argparse.Namespace) -> int:
    try:
        return _run.run(options)
    except _run.UsageError as error:
        return _refuse("run", str(error))


def _train(options: argparse.Namespace) -> int:
    try:
        from pumice._cli._train.command import train

        return train(options)
    except OSError as error:
        return _refuse("train", _described(error))
    except (MissingExtraError, ValueError) as error:
        return _refuse("train", str(error))
    except KeyboardInterrupt:
        print("\npumice train: interrupted", file=sys.stderr)
        return 130


def _to_torch(options: argparse.Namespace) -> int:
    from pumice._cli._to_torch import convert

    try:
        print(convert(options.source, options.destination))
    except OSError as error:
        return _refuse("to-torch", _described(error))
    except ValueError as error:
        return _refuse("to-torch", str(error))
    return 0


def _described(error: OSError) -> str:
    named = error.filename is not None and error.strerror
    return f"{error.filename}: {error.strerror}" if named else str(error)


def _refuse(command: str, reason: str) -> int:
    print(f"pumice {command}: {reason}", file=sys.stderr)
    return 2
