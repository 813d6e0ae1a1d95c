"""`Plot`, and the layout and drawing functions that all figures share."""

import io
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.rcsetup import cycler

from metacog.metrics import interval
from metacog.storage.results import CellResults, describe_labels

from .grouping import find_compared_key, group_families, group_items, list_varying_keys

MAX_ROWS, MAX_SERIES, MAX_COLUMNS, LABEL_WIDTH, Y_LABEL_WIDTH = 8, 10, 4, 28, 24
TICK_CHARACTER_INCHES = 0.035  # the height that one character of a rotated label adds
COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#555555", "#8C6BB1", "#A6761D", "#999933"]
STYLE: Any = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 9,
    "font.size": 8.5,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "svg.fonttype": "none",
    "svg.hashsalt": "metacog",  # equal results give equal files
    "text.parse_math": False,  # a $ in a label is literal
    "text.usetex": False,
}

type DrawPanel = Callable[[Axes, list[CellResults]], None]
"""Draws one family of cells on one panel."""


@dataclass(frozen=True)
class Plot:
    """A figure for the report, as a task's class method `plots` yields it.

    Args:
        name: The stem of its file in figures/.
        caption: The plain text under it in report.html.
        figure: A Matplotlib figure.

    Example:
        >>> figure = Figure()
        >>> lines = figure.subplots().plot([0, 1], [0.5, 0.9])
        >>> b"<svg" in Plot("learning", "Accuracy before and after training.", figure).render_svg()
        True
    """

    name: str
    caption: str
    figure: Figure

    def render_svg(self) -> bytes:
        if engine := self.figure.get_layout_engine():  # else `savefig` would draw the figure twice to run it
            FigureCanvasSVG(self.figure)
            engine.execute(self.figure)
            self.figure.set_layout_engine(None)
        buffer = io.BytesIO()
        self.figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
        return buffer.getvalue()


def plot_grid(
    name: str,
    caption: str,
    cells: Sequence[CellResults],
    list_panels: Callable[[list[CellResults]], list[list[DrawPanel]]],
    legend: bool = True,
) -> Iterator[Plot]:
    """Yield one figure with rows of panels for each family of cells, or none if there is no panel.

    Args:
        name: As for `Plot`.
        caption: As for `Plot`.
        cells: The cells to draw. Those that differ only in the compared key form a family.
        list_panels: Gives a family's rows of panels. Those with equal axis labels and `model.env` share their axes.
        legend: Whether each row gets a legend of its family's colours.
    """
    key, families = find_compared_key(cells), group_families(cells)
    rows = [(family[:MAX_SERIES], row) for family in families for row in list_panels(family[:MAX_SERIES]) if row]
    if not rows:
        return
    if len(rows) > MAX_ROWS or max(map(len, families)) > MAX_SERIES:
        caption += f" Only the first {MAX_ROWS} rows and {MAX_SERIES} cells per panel are drawn."
    rows, column_count = rows[:MAX_ROWS], max(len(row) for _, row in rows)
    figure = Figure(figsize=(min(10.5, 3.1 * column_count + 0.9), 2.35 * len(rows)), layout="constrained")
    slots = figure.add_gridspec(len(rows), column_count)
    panels = defaultdict(list)  # by environment, since their returns and lengths are on unrelated scales
    for row_index, (family, row) in enumerate(rows):
        family_name = describe_labels({name: value for name, value in family[0].labels.items() if name != key})
        for column_index, draw_panel in enumerate(row):
            axes = figure.add_subplot(slots[row_index, column_index])
            draw_panel(axes, family)
            panels[str(family[0].settings.get("model", {}).get("env"))].append((axes, axes.get_title()))
            axes.set_title(": ".join(filter(None, [shorten_label(family_name), axes.get_title()])))
        if legend and len(family) > 1:
            handles = [Line2D([], [], color=colour) for colour in COLOURS[: len(family)]]
            labels = list(map(shorten_label, list_series_names(family)))
            axes.legend(handles, labels, loc="center left", bbox_to_anchor=(1, 0.5))
    fit_labels(figure, len(rows))
    for group in panels.values():
        share_axes([(axes, title) for axes, title in group if axes.get_ylabel()])
    yield Plot(name, caption, figure)


def fit_labels(figure: Figure, row_count: int) -> None:
    """Wrap long y labels and add the height that rotated tick labels take, since the layout shrinks panels instead."""
    label_length = 0
    for axes in figure.axes:
        if len(label := axes.get_ylabel()) > Y_LABEL_WIDTH:
            axes.set_ylabel(textwrap.fill(re.sub(r"[/_]", r"\g<0> ", label), Y_LABEL_WIDTH).replace("_ ", "_"))
        if axes.xaxis.majorTicks[0].label1.get_rotation():
            label_length = max(label_length, *(len(tick.get_text()) for tick in axes.get_xticklabels()))
    figure.set_figheight(figure.get_figheight() + row_count * min(label_length, LABEL_WIDTH) * TICK_CHARACTER_INCHES)


def share_axes(panels: list[tuple[Axes, str]]) -> None:
    """Give panels with equal axis labels one y axis, and those with equal titles too the same x limits."""
    for group in group_items(panels, lambda panel: (panel[0].get_xlabel(), panel[0].get_ylabel())).values():
        if len(group) < 2:
            continue
        first, *others = (axes for axes, _ in group)
        y_limits = [axes.get_ylim() for axes, _ in group]
        for axes in others:
            axes.sharey(first)
        first.set_ybound(np.min(y_limits), np.max(y_limits))
        for titled in group_items(group, lambda panel: panel[1]).values():
            x_limits = [axes.get_xlim() for axes, _ in titled]
            for axes, _ in titled:
                axes.set_xbound(np.min(x_limits), np.max(x_limits))


def split_into_rows(panels: list[DrawPanel]) -> list[list[DrawPanel]]:
    width = 3 if len(panels) in (5, 6) else MAX_COLUMNS
    return [panels[start : start + width] for start in range(0, len(panels), width)]


def shorten_label(label: str) -> str:
    """Wrap and truncate `label` to two lines. The tables have the full text."""
    label = re.sub(r"\b(model|metacog\.components)\.", "", label)
    return textwrap.fill(label, LABEL_WIDTH, max_lines=2, placeholder="…")


def list_series_names(family: list[CellResults]) -> list[str]:
    """Name each cell by the labels that vary within `family`."""
    keys = list_varying_keys(family)
    return [describe_labels({key: cell.labels[key] for key in keys if key in cell.labels}) for cell in family]


def draw_band(axes: Axes, x: np.ndarray, values: np.ndarray, series: int, style: str = "-") -> None:
    """Draw the mean of `values`, of shape `(seed_count, len(x))`, and its 95% interval in `COLOURS[series]`."""
    _, mean, low, high = np.array([interval(column) for column in values.T]).T
    axes.plot(x, mean, style, color=COLOURS[series], markersize=3)
    axes.fill_between(x, low, high, color=COLOURS[series], alpha=0.2, linewidth=0)


def add_style_legend(axes: Axes, labels: dict[Any, str]) -> None:
    """Add a legend of line styles, which the legend of colours does not replace."""
    handles = [Line2D([], [], color="grey", linestyle=style) for style in labels]
    axes.add_artist(Legend(axes, handles, labels.values()))


def compute_bin_means(x: np.ndarray, y: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Each seed's mean of `y` in each bin of `x`, with shape `(seed_count, bin_count)`; NaN for an empty bin.

    `x` and `y` have shape `(seed_count, trial_count)`. Trials whose `x` is NaN are left out.
    """
    is_in_bin = np.digitize(x, edges[1:-1])[..., None] == np.arange(len(edges) - 1)
    is_in_bin &= ~np.isnan(x)[..., None]
    with np.errstate(invalid="ignore"):
        return np.where(is_in_bin, y[..., None], 0).sum(1) / is_in_bin.sum(1)
