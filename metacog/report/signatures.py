"""The figures of the behavioural signatures, in which people and networks stand side by side."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from metacog.metrics.signatures import DESIGN_SIGNATURES, compute_signatures
from metacog.metrics.trials import get_certainty
from metacog.storage.imported import TRIAL_COLUMNS
from metacog.storage.results import CellResults, group_by_condition

from .grouping import describe_units
from .plotting import COLOURS, MAX_COLUMNS, Plot, shorten_label

MAX_PANELS = 12


class FigureText(NamedTuple):
    xlabel: str
    ylabel: str
    caption: str
    is_proportion: bool = False


FIGURE_TEXTS = {
    "psychometric": FigureText(
        "signed strength",
        "P(response 1)",
        "The psychometric curve. Strength is negative for stimulus 0.",
        is_proportion=True,
    ),
    "confidence_by_strength": FigureText(
        "strength",
        "confidence",
        "Confidence against strength. In the folded X, it rises on correct trials and falls on errors.",
    ),
    "accuracy_by_confidence": FigureText(
        "confidence",
        "accuracy",
        "Accuracy against confidence, for each rating or each quintile of a continuous scale.",
        is_proportion=True,
    ),
    "chronometric": FigureText("strength", "median reaction time", "Reaction time against strength."),
    "reaction_time_quantiles": FigureText(
        "quantile", "reaction time", "Quantiles of reaction time, on correct trials and on errors."
    ),
    "speed_accuracy_tradeoff": FigureText(
        "mean reaction time",
        "accuracy",
        "Speed against accuracy: for each emphasis where the design varies it, and otherwise for each quintile of "
        "reaction time, which also reflects the trials' difficulty.",
        is_proportion=True,
    ),
    "positive_evidence_bias": FigureText(
        "positive evidence",
        "accuracy; rank of confidence",
        "In the positive-evidence bias, confidence (here its rank from 0 to 1) rises with positive evidence while "
        "accuracy does not.",
        is_proportion=True,
    ),
}


def tabulate_network_trials(columns: Mapping[str, np.ndarray]) -> pd.DataFrame | None:
    """One condition's trials in the columns of `read_trials`, or None unless they are choices between two stimuli."""
    if not {"stimulus", "response"} <= columns.keys():
        return None
    shape, certainty = columns["stimulus"].shape, get_certainty(columns)
    arrays = ({} if certainty is None else {"confidence": certainty}) | dict(columns)
    flat = {name: arrays[name].ravel() for name in TRIAL_COLUMNS if name in arrays and arrays[name].shape == shape}
    trials = pd.DataFrame(flat, dtype=float).assign(subject=np.arange(shape[0]).repeat(columns["stimulus"][0].size))
    trials = trials.replace([np.inf, -np.inf], np.nan)
    trials = trials.dropna(subset=trials.filter(["stimulus", "response", "confidence"]).columns)  # padding, divergence
    return trials if len(trials) and trials[["stimulus", "response"]].isin([0, 1]).all(axis=None) else None


def tabulate_signatures(cells: Sequence[CellResults]) -> dict[str, pd.DataFrame]:
    """`compute_signatures` of each cell and test condition, by the name of its panel.

    A network's condition that manipulates emphasis or positive evidence gives only that signature.
    """
    tables = {}
    for cell in cells:
        if cell.subject_trials is not None:
            tables[cell.name] = compute_signatures(cell.subject_trials)
        for condition, columns in group_by_condition(cell.trials).items():
            if (trials := tabulate_network_trials(columns)) is not None:
                table = compute_signatures(trials)
                if condition and (designs := [name for key, name in DESIGN_SIGNATURES.items() if key in trials]):
                    table = table[table["signature"].isin(designs)]
                tables[", ".join(filter(None, [cell.name, condition]))] = table
    return tables


def has_signatures(cells: Sequence[CellResults]) -> bool:
    """Whether a report shows signatures: it has people, or networks that choose between two graded stimuli."""
    return any(
        cell.subjects or ("strength" in cell.trials and tabulate_network_trials(cell.trials) is not None)
        for cell in cells
    )


def plot_signatures(cells: Sequence[CellResults]) -> Iterator[Plot]:
    """A figure for each signature that the trials of `cells` allow, with a panel for each cell and test condition."""
    return plot_signature_points(tabulate_signatures(cells), describe_units(cells))


def plot_signature_tables(tables: Mapping[str, pd.DataFrame]) -> Iterator[Plot]:
    """A figure for each signature, with a panel for each table of trials.

    Args:
        tables: Tables in the columns of `read_trials`, by the title of their panel.

    Example:
        >>> trials = pd.DataFrame({"subject": 1, "stimulus": [0, 1, 1], "response": 1, "confidence": [1, 1, 2]})
        >>> [plot.name for plot in plot_signature_tables({"people": trials})]
        ['accuracy_by_confidence']
    """
    return plot_signature_points({name: compute_signatures(trials) for name, trials in tables.items()}, "subjects")


def plot_signature_points(tables: Mapping[str, pd.DataFrame], units: str) -> Iterator[Plot]:
    """Draw results of `compute_signatures`. Panels have their own units, so only proportions share an axis."""
    for signature, text in FIGURE_TEXTS.items():
        panels = [
            (name, points) for name, table in tables.items() if len(points := table[table.signature == signature])
        ]
        if not panels:
            continue
        caption = f"{text.caption} Means over {units}, with 95% intervals."
        if len(panels) > MAX_PANELS:
            panels, caption = panels[:MAX_PANELS], f"{caption} Only the first {MAX_PANELS} panels are drawn."
        column_count, row_count = min(len(panels), MAX_COLUMNS), -(-len(panels) // MAX_COLUMNS)
        figure = Figure(figsize=(2.6 * column_count + 0.8, 2.45 * row_count), layout="constrained")
        for index, (name, points) in enumerate(panels, start=1):
            shared = figure.axes[0] if text.is_proportion and figure.axes else None
            axes = figure.add_subplot(row_count, column_count, index, sharey=shared)
            axes.set(title=shorten_label(name), xlabel=text.xlabel, ylabel=text.ylabel)
            draw_signature(axes, points, text.is_proportion)
        yield Plot(signature, caption, figure)


def draw_signature(axes: Axes, points: pd.DataFrame, is_proportion: bool) -> None:
    for colour, (series, curve) in zip(COLOURS, points.sort_values("x").groupby("series"), strict=False):
        bounds = curve[["low", "high"]].astype(float)
        axes.plot(curve["x"], curve["mean"], "o-", color=colour, markersize=3, label=series)
        low, high = (bounds.clip(0, 1) if is_proportion else bounds).to_numpy().T
        axes.fill_between(curve["x"], low, high, color=colour, alpha=0.2, linewidth=0)
    if points["series"].nunique() > 1:
        axes.legend()
    elif series:
        axes.set_xlabel(f"{axes.get_xlabel()}, {series}")
    labels = [shorten_label(level if isinstance(level, str) else f"{level:.3g}") for level in curve["level"]]
    if (curve["signature"] == DESIGN_SIGNATURES["positive_evidence"]).all():
        axes.set_xticks(curve["x"], labels)
    elif series == "by emphasis":
        for label, x, y in zip(labels, curve["x"], curve["mean"], strict=True):
            axes.annotate(label, (x, y), xytext=(3, -9), textcoords="offset points", fontsize=7)
