"""Sets a prediction beside the labels, as a table and as a picture."""

import math

from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor

from lidar.cloud import CLASSES, IGNORED, Area

COLOURS = {"ground": "#d9c5a0", "vegetation": "#1b7837", "building": "#c8452d", "other": "#4477cc"}
MOST_POINTS_DRAWN = 400_000
SECTION = 4  # metres thick


def iou(classes: Tensor, predicted: Tensor) -> dict[str, float]:
    """Intersection over union, counting points, for each class that is among the labels."""
    predicted, classes = predicted[classes != IGNORED], classes[classes != IGNORED]
    scores = {}
    for number, name in enumerate(CLASSES):
        true, found = classes == number, predicted == number
        if true.any():
            scores[name] = int((true & found).sum()) / int((true | found).sum())
    return scores


def table(classes: Tensor, predicted: Tensor) -> str:
    scores = iou(classes, predicted)
    lines = [f"{'held out':<12}{'points':>12}{'IoU':>8}"]
    for number, name in enumerate(CLASSES):
        score = f"{scores[name]:.3f}" if name in scores else "-"
        lines.append(f"{name:<12}{int((classes == number).sum()):>12,}{score:>8}")
    scores.pop("other", None)
    if scores:
        lines.append(f"Mean IoU of {', '.join(scores)}: {sum(scores.values()) / len(scores):.3f}")
    return "\n".join(lines)


def picture(area: Area, predicted: Tensor, title: str) -> Figure:
    """From above, and in a section along the middle, with the area's longer side across."""
    extent = area.xyz.amax(0).clamp(min=1)
    across, up = (0, 1) if extent[0] >= extent[1] else (1, 0)
    drawn = area.xyz[:, 2].argsort()[:: math.ceil(len(predicted) / MOST_POINTS_DRAWN)]
    section = drawn[(area.xyz[drawn, up] - extent[up] / 2).abs() < SECTION / 2]
    heights = (extent[[up, 2]] / extent[across]).clamp(0.1, 1).tolist()

    figure = Figure(figsize=(14, 1.9 + 6.4 * sum(heights)), layout="constrained")
    grid = figure.subplots(2, 2, sharex=True, sharey="row", height_ratios=heights)
    colours = ListedColormap(["#bbbbbb", *(COLOURS[name] for name in CLASSES)])
    for column, (name, classes) in enumerate(
        {"labels": area.classes, "prediction": predicted}.items()
    ):
        for axes, rows, vertical in (grid[0, column], drawn, up), (grid[1, column], section, 2):
            axes.scatter(
                area.xyz[rows, across], area.xyz[rows, vertical], c=classes[rows], cmap=colours,
                vmin=IGNORED - 0.5, vmax=len(CLASSES) - 0.5, linewidths=0,
                s=min(max(3e5 / len(drawn), 1), 6),
            )  # fmt: skip
            axes.set(aspect="equal", ylabel="" if column else f"{'xyz'[vertical]} (m)")
        grid[0, column].axhline(float(extent[up]) / 2, color="black", lw=0.6, ls="--")
        grid[0, column].set_title(name)
        grid[1, column].set(title="section at the dashed line", xlabel=f"{'xyz'[across]} (m)")

    scores = iou(area.classes, predicted)
    legend = [
        Patch(color=colour, label=f"{name}: IoU {scores[name]:.2f}" if name in scores else name)
        for name, colour in COLOURS.items()
    ]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.suptitle(title, parse_math=False)
    return figure
