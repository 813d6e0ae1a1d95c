"""Collecting a report's figures as SVG, without importing any code that a run directory names."""

import importlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path

import matplotlib.style
import pandas as pd

from metacog.storage.results import CellResults, Results
from metacog.task import Task

from .grouping import RUN_KEY, describe_units, group_items
from .plots import COMMON_FIGURES
from .plotting import STYLE, Plot
from .report_directory import UNKNOWN_TASK, FigureRecord, ReportDirectory, sanitize_file_stem
from .signatures import plot_signature_points

SHIPPED_TASKS_PACKAGE = "metacog.tasks"


def find_task_class(class_path: str) -> type[Task] | None:
    """The task at `class_path` if it is shipped, or if its module has been imported already."""
    module_name, _, name = class_path.rpartition(".")
    if class_path.startswith(f"{SHIPPED_TASKS_PACKAGE}."):
        package = importlib.import_module(SHIPPED_TASKS_PACKAGE)
        found = getattr(package, name, None)  # an older run may name a module that has been renamed since
    else:
        found = getattr(sys.modules.get(module_name), "__dict__", {}).get(name)  # a module's __getattr__ may import
    return found if isinstance(found, type) and issubclass(found, Task) else None


class FigureCollector:
    """Gathers `figures` as (caption, SVG) by file name, the tasks' `records` for the index, and `notes`."""

    def __init__(
        self, runs: Mapping[str, Results], cells: Sequence[CellResults], signatures: Mapping[str, pd.DataFrame]
    ) -> None:
        self.figures: dict[str, tuple[str, bytes]] = {}
        self.records: dict[str, list[FigureRecord]] = {}
        self.notes: list[str] = []
        network_cells = [cell for cell in cells if not cell.subjects]
        with matplotlib.style.context(["default", STYLE]):
            for name, create_plots in COMMON_FIGURES.items():
                self._render_plots(name, create_plots, cells)
            self._render_plots(
                "the signatures", lambda _: plot_signature_points(signatures, describe_units(cells)), cells
            )
            for class_path, task_cells in group_items(network_cells, lambda cell: cell.task).items():
                if task := find_task_class(class_path):
                    self.records[class_path] = self._render_plots(class_path, task.plots, task_cells)
                    continue
                for run_name, run_cells in group_items(task_cells, lambda cell: cell.labels.get(RUN_KEY)).items():
                    run = runs[run_name] if run_name else next(iter(runs.values()))
                    self._reuse_stored_figures(class_path, ReportDirectory(run.path), run_name, run_cells)

    def _add_figure(self, name: str, caption: str, svg: bytes) -> str:
        """Return the figure's file name. A repeated `name` is numbered, since a task and its subclass share names."""
        files = (f"figures/{sanitize_file_stem(name)}{number if number > 1 else ''}.svg" for number in count(1))
        file = next(file for file in files if file not in self.figures)
        self.figures[file] = caption, svg
        return file

    def _render_plots(
        self, source: str, create_plots: Callable[[Sequence[CellResults]], Iterable[Plot]], cells: Sequence[CellResults]
    ) -> list[FigureRecord]:
        records = []
        try:
            for plot in create_plots(cells):
                file = self._add_figure(plot.name, plot.caption, plot.render_svg())
                records.append(FigureRecord(file=file, caption=plot.caption, network_count=count_networks(cells)))
        except Exception as error:  # a user's `plots` may raise anything, and the rest of the report is still valid
            self.notes.append(f"A figure of {source} failed and is left out: {type(error).__name__}: {error}")
        return records

    def _reuse_stored_figures(
        self, class_path: str, directory: ReportDirectory, run_name: str | None, cells: Sequence[CellResults]
    ) -> None:
        stored = directory.index.figures.get(class_path, directory.index.figures.get(UNKNOWN_TASK))
        if stored is None:
            self.notes.append(
                f"Any figures of {class_path} are missing, since a report imports no user code. "
                "Repeat the run's command to draw them."
            )
            return
        records = self.records.setdefault(class_path, [])
        for record in stored:
            name = Path(record.file).stem
            if class_path not in directory.index.figures and name in COMMON_FIGURES:
                continue
            if (svg := directory.read_own_file(record.file)) is None:
                self.notes.append(f"{directory.path / record.file} has been changed or deleted, and is left out.")
                continue
            caption = f"{run_name}: {record.caption}" if run_name else record.caption
            if record.network_count not in (None, network_count := count_networks(cells)):
                caption += f" Drawn when the run had {record.network_count} of its {network_count} networks."
            records.append(record.model_copy(update={"file": self._add_figure(name, caption, svg)}))


def count_networks(cells: Sequence[CellResults]) -> int:
    return sum(len(cell.seeds) for cell in cells)
