"""The classifier's figures."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from scipy.special import expit

from metacog.metrics import accuracy_by_coverage, speed_accuracy
from metacog.report.plots import draw_calibration, draw_type2_roc
from metacog.report.plotting import (
    DrawPanel,
    Plot,
    add_style_legend,
    draw_band,
    list_series_names,
    plot_grid,
    shorten_label,
    split_into_rows,
)
from metacog.storage.results import CellResults, group_by_condition

from .scores import BASELINE_METRICS, get_baseline, split_by_tick

COVERAGES = np.linspace(0.05, 1, 20)
CONFIDENCE_STYLES = {"log_odds": ("-", "wager"), "softmax": ("--", "softmax"), "temperature": ("-.", "scaled softmax")}
STOPPING_RULES = {
    "activation": ("on the strongest activation", np.linspace(0, 1, 41)),
    "log_odds": ("on the wager", np.append(np.linspace(-2, 8, 41), 1e9)),
}


def plot_risk_coverage(cells: Sequence[CellResults]) -> Iterator[Plot]:
    """A panel for each test condition, with a curve for the wager and for each baseline."""

    def list_panels(family: list[CellResults]) -> list[list[DrawPanel]]:
        conditions = [name.rpartition("/")[0] for name in family[0].trials if name.endswith("softmax_correct")]
        return split_into_rows([partial(draw_risk, condition) for condition in conditions])

    return plot_grid(
        "risk_coverage",
        "The error rate among the most confident trials, against the share of trials that are answered. Of cells that "
        "are compared, the first is drawn. Means over seeds, with 95% intervals.",
        cells,
        list_panels,
        legend=False,
    )


def draw_risk(condition: str, axes: Axes, family: list[CellResults]) -> None:
    trials = group_by_condition(family[0].trials).get(condition, {})
    judgements = {"wager": (trials["log_odds"], trials["correct"])} if "log_odds" in trials else {}
    judgements |= {name: get_baseline(trials, name) for name in BASELINE_METRICS if name in trials}
    for name, judgement in judgements.items():
        risks = [1 - accuracy_by_coverage(*seed, COVERAGES) for seed in zip(*judgement, strict=True)]
        draw_band(axes, COVERAGES, np.stack(risks), ["wager", *BASELINE_METRICS].index(name))
    if not condition:
        axes.legend(axes.lines, judgements, loc="upper left")
    axes.set(title=shorten_label(condition or "clean"), xlabel="coverage", ylabel="risk")


def plot_confidence_baselines(cells: Sequence[CellResults]) -> Iterator[Plot]:
    """The wager's confidence beside the softmax baselines."""
    panels: list[DrawPanel] = [
        partial(draw_confidences, draw_type2_roc, ["log_odds", "softmax"]),
        partial(draw_confidences, draw_calibration, list(CONFIDENCE_STYLES)),
        partial(draw_confidences, draw_coverage, ["log_odds", "softmax"]),
    ]
    scaled = ", also after temperature scaling (dash-dotted)" * any("temperature" in cell.trials for cell in cells)
    return plot_grid(
        "against_softmax",
        f"The wager (solid) and the bare network's largest softmax probability (dashed){scaled}, each judging its own "
        "answers. Means over seeds, with 95% intervals.",
        cells,
        lambda _: [panels],
    )


def draw_confidences(draw: Callable[..., None], columns: list[str], axes: Axes, family: list[CellResults]) -> None:
    legend = {}
    for series, cell in enumerate(family):
        for column in filter(cell.trials.__contains__, columns):
            style, legend[style] = CONFIDENCE_STYLES[column]
            if column == "log_odds":
                draw(axes, expit(cell.trials[column].astype(float)), cell.trials["correct"], series, style)
            else:
                draw(axes, cell.trials[column], cell.trials["softmax_correct"], series, style)
    if draw is draw_calibration:
        axes.set_ylabel("accuracy")
        add_style_legend(axes, legend)


def draw_coverage(axes: Axes, confidence: np.ndarray, correct: np.ndarray, series: int, style: str) -> None:
    curves = [accuracy_by_coverage(*seed, COVERAGES) for seed in zip(confidence, correct, strict=True)]
    draw_band(axes, COVERAGES, np.stack(curves), series, style)
    axes.set(title="selective accuracy", xlabel="fraction of trials answered", ylabel="accuracy")


def plot_speed_accuracy(cells: Sequence[CellResults]) -> Iterator[Plot]:
    """Accuracy against mean reaction time, with a panel for each cell that has a cascade."""

    def list_panels(family: list[CellResults]) -> list[list[DrawPanel]]:
        named = zip(family, list_series_names(family), strict=True)
        panels = [partial(draw_tradeoff, cell, name) for cell, name in named if "ticks/correct" in cell.trials]
        return split_into_rows([*panels])

    return plot_grid(
        "speed_accuracy",
        "Speed against accuracy, as each rule for stopping the cascade is made stricter. "
        "Means over seeds, with 95% intervals.",
        cells,
        list_panels,
        legend=False,
    )


def list_tick_traces(cell: CellResults, column: str) -> list[np.ndarray]:
    """For each seed, `column` with shape `(tick_count, trial_count)`."""
    return [
        split_by_tick({name: rows[i] for name, rows in cell.trials.items()}, column) for i in range(len(cell.seeds))
    ]


def draw_tradeoff(cell: CellResults, title: str, axes: Axes, _: list[CellResults]) -> None:
    correct, labels = list_tick_traces(cell, "correct"), ["at a deadline"]
    draw_band(axes, 1 + np.arange(len(correct[0])), np.mean(correct, axis=2), 0)
    for column, (label, thresholds) in STOPPING_RULES.items():
        if f"ticks/{column}" in cell.trials:
            pairs = zip(list_tick_traces(cell, column), correct, strict=True)
            ticks, accuracy = np.array([speed_accuracy(*pair, thresholds) for pair in pairs]).swapaxes(0, 1)
            draw_band(axes, ticks.mean(0), accuracy, len(labels))
            labels.append(label)
    axes.legend(axes.lines, labels, loc="lower right")
    axes.set(title=shorten_label(title), xlabel="mean reaction time, in ticks", ylabel="accuracy")
