"""Writing report.html and the figures that it embeds."""

import base64
from collections.abc import Mapping, Sequence
from importlib.resources import files

import jinja2
import pandas as pd

from metacog.storage.results import CellResults, Results

from .figures import FigureCollector
from .grouping import describe_units
from .report_directory import PAGE_FILE, ReportDirectory
from .tables import Table


def write_page(
    runs: Mapping[str, Results],
    cells: Sequence[CellResults],
    signatures: Mapping[str, pd.DataFrame],
    results: list[Table],
    contrasts: list[Table],
    subjects: list[Table],
    notes: list[str],
    directory: ReportDirectory,
) -> None:
    """Write the page and figures/, and extend `notes` with any figure that is missing.

    Figures are embedded as `<img>` data, in which a browser runs no script and fetches nothing.
    """
    collector = FigureCollector(runs, cells, signatures)
    notes += collector.notes
    template = files("metacog.report").joinpath("page.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        title=" against ".join(runs),
        descriptions=dict.fromkeys(run.manifest["description"] for run in runs.values()),
        sources=dict.fromkeys(run.manifest["source"] for run in runs.values() if run.manifest["source"]),
        runs=[
            (name, run.manifest, (run.path / "recipe.yaml").read_text(encoding="utf-8"))
            for name, run in runs.items()
            if not run.subjects
        ],
        imports={name: run.manifest["imported"] for name, run in runs.items() if run.subjects},
        unit=describe_units(cells, suffix=""),
        subjects=subjects,
        results=results,
        contrasts=contrasts,
        notes=notes,
        figures=[(caption, base64.b64encode(svg).decode()) for caption, svg in collector.figures.values()],
    )
    directory.index.figures = collector.records
    directory.write_files({name: svg for name, (_, svg) in collector.figures.items()} | {PAGE_FILE: page})
