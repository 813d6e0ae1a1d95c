"""The figures that every task gets."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from scipy.special import expit

from metacog.metrics import interval
from metacog.metrics.confidence import EDGE_TOLERANCE
from metacog.storage.results import CellResults

from .grouping import describe_units, list_varying_keys
from .plotting import COLOURS, DrawPanel, Plot, compute_bin_means, draw_band, plot_grid, shorten_label, split_into_rows

MIN_VIOLIN_SEEDS, MAX_HORIZONTAL_TICK_CHARACTERS = 20, 24
FALSE_ALARM_RATES = np.linspace(0, 1, 21)
OUTCOME_LABELS = {"correct": ("incorrect", "correct"), "small_error": ("large error", "small error")}


def plot_distributions(cells: Sequence[CellResults]) -> Iterator[Plot]:
    for plot in plot_grid(
        "distributions",
        f"Distributions over {describe_units(cells)}, with each cell's mean and its 95% interval.",
        cells,
        lambda family: split_into_rows([partial(draw_distribution, metric) for metric in family[0].headline]),
        legend=False,
    ):
        add_figure_legend(plot.figure)
        yield plot


def plot_curves(cells: Sequence[CellResults]) -> Iterator[Plot]:
    def list_panels(family: list[CellResults]) -> list[list[DrawPanel]]:
        names = dict.fromkeys(name for cell in family for name in cell.curves)
        return split_into_rows([partial(draw_curve, name) for name in names])

    network_cells = [cell for cell in cells if not cell.subjects]
    return plot_grid("curves", "Learning curves: means over seeds, with 95% intervals.", network_cells, list_panels)


def plot_wagers(cells: Sequence[CellResults]) -> Iterator[Plot]:
    return plot_grid(
        "wagers",
        "Type-2 ROC: how often confidence exceeds a threshold on correct responses and on incorrect ones, or for an "
        "agent on small errors and large ones, as the threshold moves. Calibration: how often a high wager was "
        f"deserved, by the wager's probability. Means over {describe_units(cells)}, with 95% intervals.",
        cells,
        lambda family: [[draw_wager_roc, draw_wager_calibration] if any(map(has_wagers, family)) else []],
    )


COMMON_FIGURES = {"distributions": plot_distributions, "curves": plot_curves, "wagers": plot_wagers}


def draw_distribution(metric: str, axes: Axes, family: list[CellResults]) -> None:
    for x, cell in enumerate(family):
        values = cell.metrics.get(metric, np.empty(0))
        values = values[np.isfinite(values)]
        if len(values) >= MIN_VIOLIN_SEEDS and np.ptp(values) > 0:
            axes.violinplot(values, [x], widths=0.8, points=50, showextrema=False)
            axes.collections[-1].set(facecolor=COLOURS[x], alpha=0.45, label=f"density of {describe_units(family)}")
        else:
            offsets = np.linspace(-0.2, 0.2, len(values) + 2)[1:-1]
            axes.plot(x + offsets, values, ".", color=COLOURS[x], alpha=0.6, label=f"one {describe_units(family, '')}")
        _, mean, low, high = interval(values)
        axes.plot([x, x], [low, high], "k")
        axes.plot(x, mean, "ko-", markersize=3, label="mean, 95% interval")
        mark_published(axes, x + 0.22, cell, metric)
        baseline_metric = metric.removesuffix("accuracy") + "baseline"
        if metric.endswith("wager_accuracy") and baseline_metric in cell.metrics:
            baseline = interval(cell.metrics[baseline_metric]).mean
            axes.plot([x - 0.42, x + 0.42], [baseline] * 2, "k--", linewidth=0.8, label="best constant bet")
    label_cells(axes, family)
    axes.set_ylabel(metric)


def add_figure_legend(figure: Figure) -> None:
    """Add one legend above all panels, with the first artist of each label."""
    handles: dict[str, Any] = {}
    for axes in figure.axes:
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
            handles.setdefault(label, handle)
    column_count = 2 if figure.get_figwidth() < 7 else len(handles)
    figure.set_figheight(figure.get_figheight() + 0.35)
    figure.legend(handles.values(), handles.keys(), loc="outside upper center", ncols=column_count)


def mark_published(axes: Axes, x: float, cell: CellResults, metric: str) -> None:
    if metric in cell.published:
        axes.plot(x, cell.published[metric], "D", color="#C1121F", markersize=3.5, label="published")


def label_cells(axes: Axes, family: list[CellResults]) -> None:
    """Label the x axis of a panel that has cell `i` of `family` at `x = i`."""
    keys = list_varying_keys(family)
    names = (", ".join(str(cell.labels[key]) for key in keys if key in cell.labels) for cell in family)
    labels = list(map(shorten_label, names)) if keys else []
    rotation: dict[str, Any] = {}
    if sum(map(len, labels)) > MAX_HORIZONTAL_TICK_CHARACTERS:
        rotation = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(range(len(labels)), labels, **rotation)
    axes.set(xlim=(-0.7, len(family) - 0.3), xlabel=", ".join(key.removeprefix("model.") for key in keys))


def draw_curve(name: str, axes: Axes, family: list[CellResults]) -> None:
    for series, cell in enumerate(family):
        if name in cell.curves:
            steps = cell.curve_steps[name]
            draw_band(axes, steps, cell.curves[name], series, "-" if len(steps) > 1 else "o")
    axes.set(xlabel=family[0].step_unit, ylabel=name)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def has_wagers(cell: CellResults) -> bool:
    return {"log_odds", "deserved"} <= cell.trials.keys() and not cell.trials.keys().isdisjoint(OUTCOME_LABELS)


def draw_wager_roc(axes: Axes, family: list[CellResults]) -> None:
    """Draw the curve whose area is `type2_auroc`, or for a task without correct responses `error_auroc`."""
    for series, cell in enumerate(family):
        if cell.subject_trials is not None:
            groups = cell.subject_trials.groupby("subject")
            ratings, correct = ([row.to_numpy() for _, row in groups[name]] for name in ("confidence", "correct"))
            draw_type2_roc(axes, ratings, correct, series)
        elif has_wagers(cell):
            outcome = "correct" if "correct" in cell.trials else "small_error"
            confidence = "certainty" if outcome == "correct" and "certainty" in cell.trials else "log_odds"
            draw_type2_roc(axes, cell.trials[confidence], cell.trials[outcome], series, outcome=outcome)


def draw_wager_calibration(axes: Axes, family: list[CellResults]) -> None:
    for series, cell in enumerate(family):
        if has_wagers(cell):
            draw_calibration(axes, expit(cell.trials["log_odds"]), cell.trials["deserved"], series)


def compute_hit_rates(confidence: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """One seed's ROC at `FALSE_ALARM_RATES`. Trials whose `correct` is NaN are padding."""
    confidence, correct = confidence[~np.isnan(correct)], correct[~np.isnan(correct)].astype(bool)
    if correct.all() or not correct.any() or np.isnan(confidence).any():
        return np.full_like(FALSE_ALARM_RATES, np.nan)
    thresholds = np.append(np.inf, np.unique(confidence)[::-1])
    false_alarm_rates, hit_rates = (
        1 - np.sort(side).searchsorted(thresholds) / len(side) for side in (confidence[~correct], confidence[correct])
    )
    return np.interp(FALSE_ALARM_RATES, false_alarm_rates, hit_rates)


def draw_type2_roc(
    axes: Axes,
    confidence: Iterable[np.ndarray],
    correct: Iterable[np.ndarray],
    series: int,
    style: str = "-",
    outcome: str = "correct",
) -> None:
    """Draw the mean ROC of `confidence` against `correct`, each with a row of trials for each seed or subject."""
    draw_band(axes, FALSE_ALARM_RATES, np.stack(list(map(compute_hit_rates, confidence, correct))), series, style)
    draw_diagonal(axes, "type-2 ROC", *(f"P(confident | {label})" for label in OUTCOME_LABELS[outcome]))


def draw_calibration(axes: Axes, confidence: np.ndarray, deserved: np.ndarray, series: int, style: str = "-") -> None:
    """Draw the mean of `deserved` in ten bins of `confidence`, both of shape `(seed_count, trial_count)`."""
    edges = np.linspace(0, 1, 11)
    means = compute_bin_means(confidence + EDGE_TOLERANCE, deserved, edges)  # the bins of `calibration_error`
    draw_band(axes, (edges[1:] + edges[:-1]) / 2, means, series, f"o{style}")
    draw_diagonal(axes, "calibration", "confidence", "high wager deserved")


def draw_diagonal(axes: Axes, title: str, xlabel: str, ylabel: str) -> None:
    axes.plot([0, 1], [0, 1], ":", color="grey", linewidth=0.8)
    axes.set(title=title, xlabel=xlabel, ylabel=ylabel, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
