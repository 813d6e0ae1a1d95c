"""Comparing curricula on the scale of each game learned alone."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure

from metacog.metrics import interval
from metacog.report.comparisons import align_seeds
from metacog.report.grouping import group_items
from metacog.report.plotting import COLOURS, Plot, shorten_label
from metacog.storage.results import CellResults

from .plots import list_games

MAX_CELL_COUNT, SETTING_KEY = 40, "model.setting"
CAPTION = (
    "The mean over games of (return − random) / (return when learned alone − random). The difference is within seeds, "
    "from the first cell with the same order of games; in a sweep of settings, from the first setting. The 95% "
    "intervals are not corrected for their number."
)


def compute_relative_scores(cells: Sequence[CellResults]) -> tuple[list[CellResults], np.ndarray]:
    """The curricula whose games all have a cell of their own with as many frames, and their scores.

    The scores have the shape `(curriculum_count, 2, seed_count)`: when a game was just learned, and at the end.
    """

    def compute_gains(game: str) -> np.ndarray:
        returns = np.stack([align_seeds(cells, f"{game}/{name}") for name in ("learned_return", "return")], axis=1)
        return returns - align_seeds(cells, f"{game}/random_return")[:, None]

    keys = [[(game, cell.settings["model"].get("frames")) for game in list_games(cell)] for cell in cells]
    alone = group_items((row for row in range(len(cells)) if len(keys[row]) == 1), lambda row: keys[row][0])
    scales = {key: interval(compute_gains(key[0])[rows, -1].flatten()).mean for key, rows in alone.items()}
    scores = {key: compute_gains(key[0]) / scale for key, scale in scales.items() if scale > 0}
    rows = [row for row, games in enumerate(keys) if len(games) > 1 and scores.keys() >= set(games)][:MAX_CELL_COUNT]
    return [cells[row] for row in rows], np.array([np.mean([scores[key][row] for key in keys[row]], 0) for row in rows])


def get_comparison_group(cell: CellResults) -> object:
    """Equal for cells that are compared with each other."""
    return cell.labels | {SETTING_KEY: None} if SETTING_KEY in cell.labels else list_games(cell)


def plot_relative_scores(cells: Sequence[CellResults]) -> Iterator[Plot]:
    """Each curriculum's mean score when its games were just learned and at the end, if they were learned alone too."""
    curricula, scores = compute_relative_scores(cells)
    if not curricula:
        return
    groups, final = list(map(get_comparison_group, curricula)), scores[:, -1]
    panels = {"when just learned": scores[:, 0], "at the end": final}
    panels["at the end, difference"] = final - final[list(map(groups.index, groups))]
    figure = Figure(figsize=(10.5, 1 + 0.36 * len(curricula)), layout="constrained")
    for axes, (title, rows) in zip(figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True):
        axes.axvline(0, color="grey", linewidth=0.8)
        for index, (_, mean, low, _) in enumerate(map(interval, rows)):
            if rows[index].any():
                axes.errorbar(mean, index, xerr=mean - low, fmt="o", markersize=4, color=COLOURS[0])
                label = f"{mean:z.2f} ± {mean - low:.2f}"
                axes.annotate(label, (mean, index), (0, 4), textcoords="offset points", ha="center", size=7)
        axes.set_yticks(range(len(rows)), [shorten_label(cell.name) for cell in curricula])
        axes.set(title=title, xlabel="score, relative to alone", ylim=(len(rows) - 0.5, -0.8))
        axes.margins(x=0.12)
    yield Plot("relative_scores", CAPTION, figure)
