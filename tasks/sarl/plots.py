"""The figure of a study over several games."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure

from metacog.metrics import interval
from metacog.report.comparisons import align_seeds
from metacog.report.grouping import group_items
from metacog.report.plotting import COLOURS, MAX_SERIES, Plot, shorten_label
from metacog.storage.results import CellResults, describe_labels

GAME_KEY = "model.env"
CAPTION = (
    "Each variant's return minus that of {}, as a percentage of the latter's mean in each game, and averaged over "
    "the games. Means of the differences within seeds, with 95% intervals that are not corrected for their number."
)


def compute_relative_returns(cells: Sequence[CellResults]) -> tuple[list[str], list[str], np.ndarray] | None:
    """The variants, the games, and each return over the first variant's mean, as `(variant, game, seed)`.

    It is None unless the cells cross several games with several variants, and each of those means is positive.
    """

    def describe_variant(cell: CellResults) -> str:
        return describe_labels({key: value for key, value in cell.labels.items() if key != GAME_KEY})

    variants = group_items(cells, describe_variant)
    games, *others = ([str(cell.labels.get(GAME_KEY)) for cell in group] for group in variants.values())
    if len(games) < 2 or not others or any(other != games for other in others):
        return None
    returns = align_seeds([cell for group in variants.values() for cell in group], "return")
    returns = returns.reshape(len(variants), len(games), -1)
    scales = np.array([interval(row).mean for row in returns[0]])
    return (list(variants), games, returns / scales[:, None]) if (scales > 0).all() else None


def plot_relative_returns(cells: Sequence[CellResults]) -> Iterator[Plot]:
    """Every variant against the first, in each game and over all of them."""
    if (result := compute_relative_returns(cells)) is None or max(result[2].shape[:2]) > MAX_SERIES:
        return
    (reference, *variants), games, returns = result
    differences = 100 * (returns[1:] - returns[0])
    panels = dict(zip(games, differences.swapaxes(0, 1), strict=True)) | {"all games": differences.mean(1)}
    figure = Figure(figsize=(10.5, 1.1 + 0.3 * len(variants)), layout="constrained")
    for axes, (title, rows) in zip(figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True):
        _, mean, low, _ = np.array([interval(row) for row in rows]).T
        axes.axvline(0, color="grey", linewidth=0.8)
        axes.errorbar(mean, range(len(rows)), xerr=mean - low, fmt="o", markersize=4, color=COLOURS[0])
        axes.set_yticks(range(len(rows)), map(shorten_label, variants))
        axes.set(title=shorten_label(title), xlabel="difference, %", ylim=(len(rows) - 0.5, -0.5))
    yield Plot("relative_returns", CAPTION.format(reference), figure)
