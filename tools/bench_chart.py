"""Draws each family's main case, and the same at ten times the size, from a `pumice bench` report.

Usage: bench_chart.py REPORT.json CHART.svg
"""

import json
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pumice._files import replacing

Record = dict[str, Any]

# Each family's label, and its main case.
MAIN_CASES = {
    "layers": ("Attention, both passes", "attention, bf16, causal, 2 x 9/3 x 512 x 64"),
    "optim": ("AdamW step", "AdamW, 16M fp32 weights"),
    "norm": ("LayerNorm, both passes", "LayerNorm, fp32, 4096 x 4096"),
    "fp8": ("Cast to FP8", "scale and cast, fp32, per tensor, 4096 x 4096"),
    "sparse": ("Sparse network, forward", "network, fp32, forward"),
    "graph": ("ONNX ResNet-18 step", "ResNet-18, BatchNorm folded, 8 x 224 x 224"),
}
# The tenfold case's name says "ten times". Where several do, this text tells it apart.
TENFOLD = {"layers": "bf16, causal, ten times"}
SIZES = {"Usual size": "#1f5f8b", "Ten times the size": "#8fbcd9"}
BAR = 0.38


def pair_of(report: Record, family: str) -> list[Record]:
    name = MAIN_CASES[family][1]
    timed = [each for each in report["cases"] if each["family"] == family and each["speedup"]]
    pair = [each for each in timed if each["case"] == name]
    pair += [each for each in timed if TENFOLD.get(family, "ten times") in each["case"]]
    if len(pair) != 2:
        sys.exit(f"The report needs {name!r} and its tenfold case, with a peer: run `make bench`")
    return pair


def against_peer(record: Record) -> tuple[float, str]:
    return record["speedup"], f"{record['speedup']:.2f}x {record['best_peer']}"


def against_limit(record: Record) -> tuple[float, str]:
    limit = "matmul rate" if record["matmul_share"] else "bandwidth"
    share = record["matmul_share"] or record["bandwidth_share"]
    return share, f"{share:.0%} of {limit}"


def draw(axes: Axes, title: str, rows: list[list[tuple[float, str]]]) -> None:
    axes.axvline(1, color="#999999", linewidth=1, zorder=0)
    for index, (size, colour) in enumerate(SIZES.items()):
        places = [row + (index - 0.5) * BAR for row in range(len(rows))]
        bars = axes.barh(places, [row[index][0] for row in rows], BAR, color=colour, label=size)
        backing = {"facecolor": "white", "linewidth": 0, "pad": 0}
        axes.bar_label(bars, [row[index][1] for row in rows], padding=3, bbox=backing)
    axes.set_title(title, loc="left")
    axes.set_xlim(0, 1.55 * max(value for row in rows for value, _ in row))
    axes.set_xticks([1])
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def chart(report: Record) -> Figure:
    pairs = [pair_of(report, family) for family in MAIN_CASES]
    figure = Figure(figsize=(9.5, 4.4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    draw(left, "Speed over the best peer's", [list(map(against_peer, pair)) for pair in pairs])
    draw(right, "Share of the limit", [list(map(against_limit, pair)) for pair in pairs])
    left.set_yticks(range(len(pairs)), [label for label, _ in MAIN_CASES.values()])
    left.invert_yaxis()
    left.set_xticklabels(["the peer"])
    right.set_xticklabels(["the limit"])
    figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


if __name__ == "__main__":
    if len(sys.argv) != 3 or not Path(sys.argv[1]).is_file():
        sys.exit(f"{__doc__}\n`make bench` writes the report.")
    # The same report then gives the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "pumice", "font.size": 9})
    drawn = chart(json.loads(Path(sys.argv[1]).read_text()))
    with replacing(Path(sys.argv[2])) as file:
        drawn.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
