"""The figures of continual learning."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from metacog.metrics import interval
from metacog.report.number_format import format_compact
from metacog.report.plotting import COLOURS, Plot, shorten_label
from metacog.storage.results import CellResults, group_by_condition

from .transfer import DEFINITIONS, RANDOM, TRAINED

MAX_COLUMNS, MAX_PANELS, MIN_MIXTURE_COUNT = 3, 12, 6
LOSS_TERMS = ("task", "parameter", "feature")
GAME_METRICS = {"learned_return", "return", "random_return"}
CORNERS = np.array([[0.5, 0.75**0.5], [0, 0], [1, 0]])


def list_games(cell: CellResults) -> list[str]:
    """The games in order of training. A subclass's own metrics may have the suffixes of theirs."""
    game_count = int(cell.trials["evaluations/game"].max()) + 1
    conditions = group_by_condition(cell.metrics)
    return [name for name in conditions if name and conditions[name].keys() >= GAME_METRICS][:game_count]


def plot_panels(
    name: str, caption: str, cells: Sequence[CellResults], draw: Callable[[Axes, CellResults], None]
) -> Iterator[Plot]:
    """A panel for each cell. Games that were learned alone get none if there is a curriculum."""
    cells = [cell for cell in cells if len(list_games(cell)) > 1] or cells
    if not (shown := cells[:MAX_PANELS]):
        return
    row_count, column_count = -(-len(shown) // MAX_COLUMNS), min(len(shown), MAX_COLUMNS)
    figure = Figure(figsize=(3.5 * column_count + 1.5 * (column_count == 1), 2.9 * row_count), layout="constrained")
    for index, cell in enumerate(shown):
        draw(axes := figure.add_subplot(row_count, column_count, index + 1), cell)
        axes.set_title(shorten_label(cell.name))
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.get_legend_handles_labels()[0]}
    if lines:
        figure.legend(lines.values(), list(lines), loc="outside lower center", ncols=min(len(lines), 5))
    yield Plot(name, caption + f" Only the first {MAX_PANELS} cells are drawn." * (len(shown) < len(cells)), figure)


def plot_online_scores(cells: Sequence[CellResults]) -> Iterator[Plot]:
    """Every game's score against frames, with a panel for each cell."""
    gains: dict[str, float] = defaultdict(lambda: 1e-9)
    for cell in cells:
        for game in list_games(cell):
            gain = cell.metrics[f"{game}/learned_return"] - cell.metrics[f"{game}/random_return"]
            gains[game] = max(gains[game], interval(gain).mean)

    def draw_scores(axes: Axes, cell: CellResults) -> None:
        games = list_games(cell)
        frames, stages, means = (
            np.ma.masked_invalid(cell.trials[f"online/{name}"]).mean(0).filled(np.nan).reshape(-1, len(games)).T
            for name in ("frame", "stage", "return")
        )  # the seeds that a run of format 1 stored have none
        for game, returns in zip(games, means, strict=True):
            scores = (returns - cell.metrics[f"{game}/random_return"].mean()) / gains[game]
            colour = COLOURS[list(gains).index(game) % len(COLOURS)]
            axes.plot(frames[0], scores, ".-", color=colour, label=game.replace("_", " "))
        for frame in frames[0, np.flatnonzero(np.diff(stages[0]))]:
            axes.axvline(frame, color="grey", linewidth=0.5)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set(xlabel="frames", ylabel="score", xlim=(0, None), ylim=(-0.1, max(1.2, axes.get_ylim()[1])))

    caption = (
        "Every game's score during training, as means over seeds. Here 0 is random play, and 1 the best cell's return "
        "when it had just learned that game. Grey lines end the stages."
    )
    return plot_panels(
        "online_scores", caption, [cell for cell in cells if "online/return" in cell.trials], draw_scores
    )


def plot_return_matrices(cells: Sequence[CellResults]) -> Iterator[Plot]:
    """Each game's return after each stage, with a panel for each cell that has stages."""
    caption = (
        "Each game's return after each stage, as means over seeds. Shading runs from random play to the game's "
        f"return when just learned, which is boxed. {DEFINITIONS}"
    )
    return plot_panels("stages", caption, [cell for cell in cells if "retention" in cell.metrics], draw_return_matrix)


def draw_return_matrix(axes: Axes, cell: CellResults) -> None:
    games = [game.replace("_", " ") for game in list_games(cell)]
    means = cell.trials["evaluations/return"].mean(0).reshape(TRAINED + len(games), len(games))
    gains = means[TRAINED:].diagonal() - means[RANDOM]
    gains[gains <= 0] = np.nan  # a game that was not learned has no scale, and stays white
    shades = ((means - means[RANDOM]) / gains).clip(max=1.3)  # a darker cell would hide its black text
    axes.imshow(shades, cmap="Blues", vmin=0, vmax=2, aspect="auto")
    for (row, column), value in np.ndenumerate(means):
        box = {"facecolor": "none", "linewidth": 0.7} if row == TRAINED + column else None
        axes.text(column, row, format_compact(value, decimals=1), ha="center", va="center", bbox=box)
    axes.set_xticks(range(len(games)), games, rotation=30, ha="right")
    axes.set_yticks(range(len(means)), ["random play", "untrained", *(f"after {game}" for game in games)])


def plot_loss_weights(cells: Sequence[CellResults]) -> Iterator[Plot]:
    """Retention and return over the simplex, if the sweep varies the distiller's three weights and nothing else."""
    distillers = [cell.settings["model"].get("distiller") or {} for cell in cells]
    weights = np.array([[distiller.get(f"{term}_weight", np.nan) for term in LOSS_TERMS] for distiller in distillers])
    fractions = weights / weights.sum(1, keepdims=True)
    if np.isnan(fractions).any() or not MIN_MIXTURE_COUNT <= len(np.unique(fractions, axis=0)) == len(cells):
        return
    metrics = ["retention", f"{list_games(cells[0])[-1]}/return"]
    figure = Figure(figsize=(8.4, 3.7), layout="constrained")
    for axes, metric in zip(figure.subplots(1, 2), metrics, strict=True):
        means = [interval(cell.metrics[metric]).mean for cell in cells]
        axes.fill(*CORNERS.T, facecolor="none", edgecolor="grey", linewidth=0.8)
        points, maximum = fractions @ CORNERS, np.nanmax([1e-9, *means])
        axes.scatter(*points.T, c=means, s=620, cmap="Blues", vmax=1.6 * maximum, zorder=2)
        for (x, y), mean in zip(points, means, strict=True):
            label = format_compact(mean, decimals=2 if abs(mean) < 10 else 1)
            axes.text(x, y, label, ha="center", va="center", size=7.5)
        for term, (x, y) in zip(LOSS_TERMS, CORNERS, strict=True):
            axes.text(x, y + (0.11 if y else -0.11), f"{term} only", ha="center", va="center")
        axes.set(title=metric, aspect="equal", xlim=(-0.15, 1.15), ylim=(-0.17, 1.05))
        axes.set_axis_off()
    caption = "Retention, and the last game's return, for each mixture of the three loss weights. Means over seeds."
    yield Plot("ternary", caption, figure)
