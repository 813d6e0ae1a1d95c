"""The self model's figure."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Circle

from metacog.report.plotting import COLOURS, DrawPanel, Plot, plot_grid, shorten_label
from metacog.storage.results import CellResults

from .crossroads import KIND_COUNT, SITE_RADIUS, SITES
from .protocol import PROBE_COUNT
from .scores import compute_preferences

MAX_CELLS, MAX_AGENTS = 4, 4

type Trials = dict[str, np.ndarray]
"""One seed's columns."""


def plot_portraits(cells: Sequence[CellResults]) -> Iterator[Plot]:
    """The traits, routes, categories and memory weights of each cell's first seed."""

    def list_panels(family: list[CellResults]) -> list[list[DrawPanel]]:
        return [
            [partial(draw_first_seed, title, cell) for title, (column, _) in PANELS.items() if column in cell.trials]
            for cell in family[:MAX_CELLS]
        ]

    return plot_grid(
        "portraits",
        f"The first seed of up to {MAX_CELLS} cells. Traits: each agent's leaning in each kind of situation, from "
        f"site B (blue) to site A (red). Routes: {MAX_AGENTS} agents, a colour each, in the kind where they differ "
        "most; circles are the sites. Categories: the first agent's records, a colour a category, in the plane where "
        "their states vary most. Weights: the same records' weights (grey), and those times trust (blue).",
        cells,
        list_panels,
        legend=False,
    )


def draw_first_seed(title: str, cell: CellResults, axes: Axes, _: list[CellResults]) -> None:
    PANELS[title][1](axes, {name: column[0] for name, column in cell.trials.items()})
    axes.set_title(": ".join(filter(None, [shorten_label(cell.name), title])))


def compute_profiles(trials: Trials) -> np.ndarray:
    """Each agent's mean preference for site A, with shape `(agent_count, KIND_COUNT)`."""
    return compute_preferences(trials["probes/choice"].reshape(-1, KIND_COUNT, PROBE_COUNT)).mean(2)


def draw_traits(axes: Axes, trials: Trials) -> None:
    profile = compute_profiles(trials)
    axes.pcolormesh(np.arange(len(profile)), np.arange(KIND_COUNT), profile.T, cmap="RdBu_r", vmin=-1, vmax=1)
    axes.set(xlabel="agent", ylabel="kind", yticks=range(KIND_COUNT))


def draw_routes(axes: Axes, trials: Trials) -> None:
    kind = compute_profiles(trials)[:MAX_AGENTS].var(0).argmax()
    for site in SITES:
        axes.add_patch(Circle(site, SITE_RADIUS, color="0.9"))
    for agent in range(MAX_AGENTS):
        is_selected = (trials["probes/agent"] == agent) & (trials["probes/kind"] == kind)
        x, y = (np.stack([trials[f"probes/{axis}{step}"][is_selected] for step in range(3)]) for axis in "xy")
        axes.plot(x, y, color=COLOURS[agent], linewidth=0.7)
        axes.plot(x[-1], y[-1], ".", color=COLOURS[agent])
    axes.set(aspect="equal", xticks=[], yticks=[])
    axes.spines[:].set_visible(False)


def draw_categories(axes: Axes, trials: Trials) -> None:
    x, y, category = (trials[f"memories/{name}"] for name in ("x", "y", "category"))
    axes.scatter(x, y, s=4, c=category % 20, cmap="tab20", vmin=0, vmax=19, linewidths=0)
    axes.set(xlabel="first component", ylabel="second component")


def draw_weights(axes: Axes, trials: Trials) -> None:
    event, weight, trust = (trials[f"memories/{name}"] for name in ("event", "weight", "trust"))
    axes.plot(event, weight, ".", color="0.7", markersize=2)
    axes.plot(event, weight * trust, ".", color=COLOURS[0], markersize=2)
    axes.set(xlabel="event", ylabel="weight", ylim=(-0.03, 1.03))


PANELS = {
    "traits": ("probes/choice", draw_traits),
    "routes": ("probes/choice", draw_routes),
    "categories": ("memories/category", draw_categories),
    "weights": ("memories/weight", draw_weights),
}
"""By title: a column that the panel needs, and the function that draws it."""
