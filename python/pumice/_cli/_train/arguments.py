"""The command's options. Imports nothing heavy, so that `--help` is quick."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

Number = TypeVar("Number", int, float)


def _ranged(
    kind: type[Number], expected: str, holds: Callable[[Number], bool]
) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        try:
            if holds(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")

    return parse


positive_integer = _ranged(int, "a positive integer", lambda value: value > 0)
_count = _ranged(int, "an integer from 0 on", lambda value: value >= 0)
_positive = _ranged(float, "a positive number", lambda value: 0 < value < math.inf)
_amount = _ranged(float, "a number from 0 on", lambda value: 0 <= value < math.inf)
_fraction = _ranged(float, "a number from 0 to below 1", lambda value: 0 <= value < 1)


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.onnx")
    add("--data", type=Path, metavar="FILE.npz", help="an array for each input, and the targets")
    add(
        "--loss",
        help="cross_entropy, causal_lm, binary_cross_entropy, mse, l1, or a tensor of the model",
    )
    add("--out", type=Path, metavar="TUNED.onnx", help="where the trained model goes")

    group = parser.add_argument_group("data")
    add = group.add_argument
    add("--output", metavar="TENSOR", help="what the loss applies to (default: the only output)")
    add("--target", metavar="ARRAY", help="the array of targets (default: labels, or what is left)")
    add("--class-axis", type=int, metavar="N", help="for cross_entropy, where shapes leave a doubt")
    either = argparse.BooleanOptionalAction
    add("--from-logits", action=either, help="whether the output holds scores, where in doubt")
    add("--validate-every", type=positive_integer, metavar="STEPS", help="(default: an epoch)")
    add = group.add_mutually_exclusive_group().add_argument
    add("--validation", type=Path, metavar="FILE.npz", help="examples to validate on")
    add("--holdout", type=_fraction, default=0.1, metavar="X", help="or this share (default: 0.1)")

    group = parser.add_argument_group("what trains")
    add = group.add_argument
    add("--list", action="store_true", help="print the inputs, outputs and weights, and stop")
    add("--train", nargs="+", action="extend", metavar="PATTERN", help="only these weights")
    add("--freeze", nargs="+", action="extend", default=[], metavar="PATTERN", help="not these")
    add("--eval-mode", action="store_true", help="no dropout, and BatchNorm's stored statistics")
    add = group.add_mutually_exclusive_group().add_argument
    add("--split-aliases", action=either, help="whether a tensor of several layers was merged")
    add("--split", nargs="*", metavar="PATTERN", help="or: part exactly these tensors")

    group = parser.add_argument_group("training")
    add = group.add_mutually_exclusive_group().add_argument
    add("--epochs", type=positive_integer, default=3, metavar="N", help="(default: 3)")
    add("--steps", type=positive_integer, metavar="N", help="updates, instead of epochs")
    add = group.add_argument
    add("--batch-size", type=positive_integer, metavar="N", help="examples an update (default: 32)")
    add("--accumulation", type=positive_integer, metavar="N", help="micro-batches in a batch")
    add("--optimizer", choices=["adamw", "adam", "lamb", "sgd"], default="adamw")
    add("--lr", type=_positive, default=1e-4, metavar="X", help="learning rate (default: 1e-4)")
    add("--schedule", choices=["linear", "constant"], default="linear", help="(default: linear)")
    add("--weight-decay", type=_amount, default=0.0, metavar="X", help="(default: 0)")
    add("--momentum", type=_fraction, metavar="X", help="of sgd (default: 0.9)")
    add("--max-grad-norm", type=_amount, default=1.0, metavar="X", help="(default: 1; 0: none)")
    add("--loss-scale", type=_positive, default=1.0, metavar="X", help="for float16 models")
    add("--state-bits", type=int, default=32, metavar="N", help="of the optimizer (default: 32)")
    add("--seed", type=_count, default=0, metavar="N", help="of the order of examples, and dropout")
    add("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    add("--stages", type=positive_integer, metavar="N", help="pipeline stages (default: processes)")

    group = parser.add_argument_group("resuming")
    add = group.add_argument
    add("--checkpoint", type=Path, metavar="FILE", help="(default: TUNED.onnx.checkpoint)")
    add("--save-every", type=_amount, default=60.0, metavar="SECONDS", help="(default: 60)")
    add = group.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="fail if there is no checkpoint to go on from")
    add("--restart", action="store_true", help="do not go on from the checkpoint")
