"""Sets the runs side by side, as a table and as a plot."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure

from checkpoint import History, Settings
from pumice import replacing


def table(histories: dict[str, History], settings: dict[str, Settings]) -> str:
    lines = [f"{'':<18}{'tokens a second':>16}{'peak memory':>14}{'validation loss':>20}"]
    rates, losses = {}, {}
    for name, history in histories.items():
        own = settings[name]
        rates[name] = own.batch_size * own.context / statistics.median(history.step_seconds)
        first, *_, losses[name] = history.validation_loss.values()
        peak = "unknown" if history.peak_bytes is None else f"{history.peak_bytes / 1e6:,.0f} MB"
        lines.append(
            f"{f'{name}, {own.dtype}':<18}{rates[name]:>16,.1f}{peak:>14}"
            f"{f'{first:.3f} -> {losses[name]:.4f}':>20}"
        )
    if len(histories) == 2:
        ours, theirs = histories["pumice"].peak_bytes, histories["torch"].peak_bytes
        memory = f"{ours / theirs:.1%}" if ours and theirs else ""
        loss = f"{losses['pumice'] / losses['torch'] - 1:+.2%}" if losses["torch"] else ""
        speed = f"{rates['pumice'] / rates['torch']:.2f}x"
        lines.append(f"{'pumice / torch':<18}{speed:>16}{memory:>14}{loss:>20}")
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
