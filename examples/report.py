"""Sets the runs side by side, as a table and as a plot."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure

from checkpoint import History
from common import replacing


def table(histories: dict[str, History]) -> str:
    lines = [f"{'AdamW':<8}{'validation loss':>20}{'optimizer state':>18}{'clip and step':>16}"]
    for name, history in histories.items():
        first, *_, last = history.validation_loss.values()
        lines.append(
            f"{name:<8}{f'{first:.3f} -> {last:.4f}':>20}{history.state_bytes / 1e6:>15.2f} MB"
            f"{statistics.median(history.step_seconds) * 1e3:>13.2f} ms"
        )
    return "\n".join(lines)


def plot(histories: dict[str, History], title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="step", ylabel="loss (nats a token)")
    axes.grid(alpha=0.3)
    # The curves all but coincide, so the second is drawn in a way that leaves the first visible.
    styles = [("C0", "-", "o"), ("C1", "--", "x")]
    for (name, history), (color, line, marker) in zip(histories.items(), styles, strict=False):
        training, validation = history.training_loss, history.validation_loss
        steps = range(1, len(training) + 1)
        axes.plot(steps, training, line, color=color, alpha=0.6, lw=0.8, label=f"{name}, training")
        points = list(validation), list(validation.values())
        axes.plot(*points, marker, color=color, mew=2, ms=8, label=f"{name}, validation", zorder=3)
    axes.legend()
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=120)
