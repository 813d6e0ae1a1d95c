"""Writing a report, and printing its summary."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd
from rich.console import Console
from rich.text import Text

from metacog.errors import RecipeError
from metacog.storage.results import CellResults, Results
from metacog.storage.run_directory import RunDirectory, create_run_directory

from . import formats
from .grouping import RUN_KEY, list_keys
from .notes import describe_cells, describe_environment_changes
from .page import write_page
from .populations import combine_cells
from .report_directory import COMPARISON_FILE, PAGE_FILE, TRIALS_FILE, ReportDirectory, sanitize_file_stem
from .signatures import has_signatures, tabulate_signatures
from .tables import build_contrast_tables, build_result_tables, build_subject_tables, summarize_contrasts


def write_report(runs: Mapping[str, Results], output: Path, console: Console, trials: bool = False) -> None:
    """Report on one run, or compare several.

    Args:
        runs: The runs by name. The first is the reference.
        output: The directory to write to, whose lock the caller holds.
        console: Where the summary is printed.
        trials: Whether to write trials.csv. One that an earlier report wrote is updated in any case.
    """
    is_comparison, directory = len(runs) > 1, ReportDirectory(output)
    cells, pairing_notes = combine_cells(runs) if is_comparison else (next(iter(runs.values())).cells, [])
    frames = {"results.csv": [run.table for run in runs.values()]}
    if not all(run.subjects for run in runs.values()):
        frames["curves.csv"] = [run.curves for run in runs.values()]
    if trials or (TRIALS_FILE in directory.index.digests and (output / TRIALS_FILE).exists()):
        frames[TRIALS_FILE] = [run.trials() for run in runs.values()]
    files = {name: formats.render_csv(concatenate_runs(list(runs), parts, cells)) for name, parts in frames.items()}
    if signatures := tabulate_signatures(cells) if has_signatures(cells) else {}:
        files["signatures.csv"] = formats.render_csv(pd.concat(signatures, names=["cell"]).reset_index("cell"))
    if not any(output.resolve() == run.path.resolve() for run in runs.values()):
        files[COMPARISON_FILE] = "".join(f"{run.path}\n" for run in runs.values())

    results, contrasts = build_result_tables(cells), list(build_contrast_tables(cells))
    subjects = list(build_subject_tables(cells))
    for table in results + contrasts + subjects:
        stem = f"tables/{sanitize_file_stem(table.name)}"
        files |= {f"{stem}.md": formats.render_markdown(table), f"{stem}.tex": formats.render_latex(table)}
    directory.write_files(files)
    # A run's effects summarise its contrasts, unless they average over tasks. More tables would overflow the screen.
    shows_effects = not is_comparison and len({cell.task for cell in cells if not cell.subjects}) < 2
    for table in [*results[:1], *map(summarize_contrasts, contrasts[:1] if shows_effects else contrasts[-1:])]:
        console.print(Text(f"\n{formats.replace_control_characters(table.caption)}", style="italic"))
        for part in formats.render_terminal(table, console.width):
            console.print(part, "")

    notes = [
        f"{name}: {note}" if is_comparison else note
        for name, run in runs.items()
        for note in run.problems + describe_environment_changes(run.manifest["invocations"])
    ]
    notes += [*pairing_notes, *describe_cells(cells)]
    write_page(runs, cells, signatures, results, contrasts, subjects, notes, directory)
    directory.remove_stale_files()
    for note in notes + directory.notes:
        console.print(Text(formats.replace_control_characters(note), style="yellow"))
    console.print(Text(f"Report: {output / PAGE_FILE}"), soft_wrap=True)


def concatenate_runs(names: list[str], frames: list[pd.DataFrame], cells: Sequence[CellResults]) -> pd.DataFrame:
    """One frame for all runs. With several, its first column names the run."""
    if len(frames) == 1:
        return frames[0]
    keys = list_keys(cells)
    if any("subject" in frame for frame in frames) and any("seed" in frame for frame in frames):
        keys += ["subject", "seed"]
    joined = pd.concat(
        frame.astype({key: object for key in keys if key in frame}).assign(**{RUN_KEY: name})
        for name, frame in zip(names, frames, strict=True)
    )
    return joined[keys + [column for column in joined if column not in keys]]


def rebuild_report(paths: Sequence[Path], output: str | None, trials: bool) -> None:
    """Run `lightning report` on the run directories `paths`."""
    if len({path.resolve() for path in paths}) < len(paths):
        raise RecipeError("A run is named twice.")
    names = [path.resolve().name for path in paths]
    names = names if len(set(names)) == len(names) else list(map(str, paths))
    runs = dict(zip(names, map(Results, paths), strict=True))
    for run in runs.values():
        if not run.cells:
            raise RecipeError(f"{run.path} has no finished job yet. {' '.join(run.problems[:1])}")
    first = next(iter(runs.values()))
    directory = RunDirectory(output or (first.path if len(runs) == 1 else create_run_directory("comparison")))
    if len(runs) == 1 and directory.path.resolve() == first.path.resolve():
        runs = {first.manifest["name"]: first}
    else:
        ReportDirectory(directory.path).check_comparison_output()
    with directory.acquire_lock():
        write_report(runs, directory.path, Console(), trials)
