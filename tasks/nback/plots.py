"""N-back's figure."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes

from metacog.metrics import interval
from metacog.report.plots import label_cells, mark_published
from metacog.report.plotting import COLOURS, Plot, compute_bin_means, draw_band, plot_grid
from metacog.storage.results import CellResults

from .sequences import NOVEL


def plot_nback_effects(cells: Sequence[CellResults]) -> Iterator[Plot]:
    """The effects of set size, lures and proactive interference."""
    return plot_grid(
        "nback_effects",
        "Set size: accuracy, with the answer “seen before” dashed. Lures: accuracy on a probe after A B C, by how far "
        "back it was last seen; a star marks the match. Proactive interference: accuracy by trial, with the usual "
        "number of stimuli (solid) and with few (dashed). Means over seeds, with 95% intervals; red diamonds are "
        "published values.",
        cells,
        lambda _: [[draw_set_size, draw_lures, draw_interference]],
    )


def draw_estimate(axes: Axes, x: float, values: np.ndarray, series: int, marker: str = "o") -> None:
    _, mean, low, high = interval(values)
    axes.plot([x, x], [low, high], color=COLOURS[series])
    axes.plot(x, mean, marker, color=COLOURS[series], markersize=9 if marker == "*" else 4)


def draw_set_size(axes: Axes, family: list[CellResults]) -> None:
    for x, cell in enumerate(family):
        draw_estimate(axes, x, cell.metrics["accuracy"], x)
        axes.plot([x - 0.3, x + 0.3], [interval(cell.metrics["seen_before_accuracy"]).mean] * 2, "k--", linewidth=0.8)
        mark_published(axes, x + 0.2, cell, "accuracy")
    label_cells(axes, family)
    axes.set(title="set size" if axes.get_xlabel() == "n" else "overall", ylabel="accuracy")


def draw_lures(axes: Axes, family: list[CellResults]) -> None:
    max_lag = max(int(cell.trials["probes/lag"].max()) for cell in family)
    for series, cell in enumerate(family):
        n, shift = cell.settings["model"].get("n"), 0.6 * ((series + 0.5) / len(family) - 0.5)
        lags = np.arange(cell.trials["probes/lag"].max() + 1)
        means = compute_bin_means(
            cell.trials["probes/lag"], cell.trials["probes/correct"], np.append(lags, len(lags)) - 0.5
        )
        for lag in lags:
            draw_estimate(axes, lag + shift, means[:, lag], series, "*" if lag == n else "o")
        for metric, lag in {"novel": NOVEL, "match": n, "lure": n - 1}.items() if n else ():
            mark_published(axes, lag + shift + 0.15, cell, f"{metric}_accuracy")
    axes.set_xticks(range(max_lag + 1), ["novel", *map(str, range(1, max_lag + 1))])
    axes.set(title="lures", xlabel="probe's lag", ylabel="accuracy")


def draw_interference(axes: Axes, family: list[CellResults]) -> None:
    for series, cell in enumerate(family):
        for level, style in (("low", "-"), ("high", "--")):
            draw_band(axes, cell.trials["interference/trial"][0], cell.trials[f"interference/{level}"], series, style)
    axes.set(title="proactive interference", xlabel="trial", ylabel="accuracy")
