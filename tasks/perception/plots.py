"""The figures of blindsight and of the artificial grammar."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from metacog.report.plotting import COLOURS, DrawPanel, Plot, add_style_legend, compute_bin_means, draw_band, plot_grid
from metacog.storage.results import CellResults, group_by_condition

COLUMN_LABELS = {"correct": "accuracy", "high_wager": "high wagers", "reaction_time": "reaction time, in ticks"}
MAX_CENSORED_FRACTION = 0.5


def plot_stimulus_strength(cells: Sequence[CellResults]) -> Iterator[Plot]:
    """Blindsight's accuracy, wagers and reaction times against the strength of the stimulus."""

    def list_panels(family: list[CellResults]) -> list[list[DrawPanel]]:
        columns = [column for column in COLUMN_LABELS if any(column in cell.trials for cell in family)]
        conditions = [name for name, trials in group_by_condition(family[0].trials).items() if "strength" in trials]
        return [[partial(draw_by_strength, column, condition) for condition in conditions] for column in columns]

    return plot_grid(
        "stimulus_strength",
        "Blindsight against the strength of the stimulus, in each test. Reaction times need a first-order cascade, and "
        "are those of trials with a response. A triangle marks a bin in which most trials are censored: the cascade "
        "ended without a response. Means over seeds, with 95% intervals.",
        cells,
        list_panels,
    )


def draw_by_strength(column: str, condition: str, axes: Axes, family: list[CellResults]) -> None:
    for series, cell in enumerate(family):
        if column not in (trials := group_by_condition(cell.trials).get(condition, {})):
            continue
        edges = np.linspace(0, np.nanmax(trials["strength"]), 11)
        centres = (edges[1:] + edges[:-1]) / 2
        if column == "reaction_time":
            draw_reaction_times(axes, trials, trials["censored"] != 0, edges, centres, series)
        else:
            draw_band(axes, centres, compute_bin_means(trials["strength"], trials[column], edges), series, "o-")
    top = max(float(np.nanmax(cell.trials[column], initial=1)) for cell in family if column in cell.trials)
    axes.set(title=condition or "suprathreshold", xlabel="stimulus strength", ylabel=COLUMN_LABELS[column])
    axes.set_ylim(
        -0.03 * top, (1.17 if column == "reaction_time" else 1.03) * top
    )  # censored bins go above the last tick


def draw_reaction_times(
    axes: Axes, trials: dict[str, np.ndarray], censored: np.ndarray, edges: np.ndarray, x: np.ndarray, series: int
) -> None:
    strength = trials["strength"]
    means = compute_bin_means(np.where(censored, np.nan, strength), trials["reaction_time"], edges)
    is_censored = compute_bin_means(strength.reshape(1, -1), censored.reshape(1, -1), edges)[0] > MAX_CENSORED_FRACTION
    draw_band(axes, x, np.where(is_censored, np.nan, means), series, "o-")
    if is_censored.any():
        offset = 0.08 * series * (x[1] - x[0])
        heights = np.full(is_censored.sum(), 0.96)  # a fraction of the panel, and not a time
        (markers,) = axes.plot(
            x[is_censored] + offset, heights, "^", markersize=4, transform=axes.get_xaxis_transform()
        )
        markers.set(color=COLOURS[series], markerfacecolor="none")
        axes.add_artist(axes.legend([markers], ["censored"], loc="lower left", handletextpad=0))


def plot_string_length(cells: Sequence[CellResults]) -> Iterator[Plot]:
    """The grammar's reconstructions and wagers against the length of the string."""
    labels = {"response": "reconstructed", "high_wager": "high wagers"}
    return plot_grid(
        "string_length",
        "Grammar: reconstruction and wagering against a string's length, for the trained grammar (solid) and "
        "the foil (dashed). Means over seeds, with 95% intervals.",
        cells,
        lambda _: [[partial(draw_by_length, column, label) for column, label in labels.items()]],
    )


def draw_by_length(column: str, label: str, axes: Axes, family: list[CellResults]) -> None:
    for series, cell in enumerate(family):
        length, grammatical = cell.trials["length"], cell.trials["stimulus"]
        lengths = np.arange(length.min(), length.max() + 1)
        edges = np.append(lengths, lengths[-1] + 1) - 0.5
        for is_selected, style in ((grammatical, "o-"), (~grammatical, "--")):
            means = compute_bin_means(np.where(is_selected, length, np.nan), cell.trials[column], edges)
            draw_band(axes, lengths, means, series, style)
    if column == "response":
        add_style_legend(axes, {"-": "trained grammar", "--": "foil"})
    axes.set(xlabel="letters in the string", ylabel=label, ylim=(-0.03, 1.03))
