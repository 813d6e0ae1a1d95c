"""The cells of a test: each selected cell of the source run, under each combination of swept test conditions."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from metacog.config import trees
from metacog.config.files import read_yaml
from metacog.config.object_spec import resolve_arguments
from metacog.config.overrides import UnresolvedConfig, check_overrides, merge_layer, parse_layer
from metacog.config.resolved import Cell, Header, Recipe, resolve_cells
from metacog.config.sweep import MAX_CELL_COUNT, MAX_NETWORK_COUNT, Sweep, expand_sweep
from metacog.errors import RecipeError, suggest_choice
from metacog.lesion import Lesion, resolve_lesion
from metacog.runner.fingerprint import compute_hash
from metacog.runner.initial_weights import hash_tensors
from metacog.runner.loading import select_cells
from metacog.storage.run_directory import RunDirectory, get_seeds, list_cohorts
from metacog.storage.weights import read_cohort_weights

from .conditions import iter_changes, iter_condition_keys

KEYS = ("description", "seed", "seeds", "model", "trainer", "lesion", "sweep")


@dataclass(frozen=True)
class SourceCell:
    """One cell of the source run.

    Attributes:
        stored: Its item of the manifest's `cells`.
        weights_hash: A hash of its first seed's weights, so that tests of different trainings are never pooled.
    """

    directory: RunDirectory
    stored: dict[str, Any]
    weights_hash: str

    @property
    def settings(self) -> trees.Tree:
        """Those of training, but with one device for each job, and no logger, which would overwrite training's logs."""
        settings = self.stored["settings"]
        trainer = settings.get("trainer", {}) | {"devices": "auto", "logger": None}
        return {"model": settings["model"], "trainer": trainer, "lesion": settings.get("lesion")}


@dataclass(frozen=True)
class EvaluationCell(Cell):
    """A source cell under one combination of test conditions. `changed_keys` are those that differ from the source."""

    source: SourceCell
    lesion: Lesion | None
    changed_keys: tuple[str, ...]

    @property
    def settings(self) -> trees.Tree:
        source = {"cell": self.source.stored["id"], "weights": self.source.weights_hash}
        return super().settings | {"lesion": self.lesion and asdict(self.lesion), "source": source}

    @property
    def rank_count(self) -> int:
        return 1


def iter_cells(source: SourceCell, changes: trees.Tree, sweep: Sweep) -> Iterator[EvaluationCell]:
    """`source` with `changes`, under each combination of `sweep`. A change that needs retraining is refused."""
    (trained,), settings = resolve_cells(source.settings, {}), trees.merge_trees(source.settings, changes)
    for cell, (_, tree) in zip(resolve_cells(settings, sweep), expand_sweep(settings, sweep), strict=True):
        is_condition = dict(iter_changes(trained.model, cell.model, "model"))
        is_condition.update(iter_changes(trained.trainer, cell.trainer, "trainer"))
        for key in (key for key in is_condition if not is_condition[key]):
            conditions = ", ".join(iter_condition_keys(trained.model, "model"))
            advice = f"Its test conditions are: {conditions or 'none; a class lists them as `test_conditions`'}."
            advice = "To select cells, use --cell." if key in source.stored["labels"] else advice
            raise RecipeError(f"{key}: this change would need {trained.model.cls.__name__} to be retrained. {advice}")
        if (lesion := resolve_lesion(tree["lesion"])) != resolve_lesion(source.settings["lesion"]):
            is_condition["lesion"] = True
        labels = dict(source.stored["labels"])
        for key, value in cell.labels.items():
            while key in labels:  # the source swept it in training
                key += "_at_test"
            labels[key] = value
        yield EvaluationCell(labels, cell.model, cell.trainer, source, lesion, tuple(is_condition))


def open_source_cell(directory: RunDirectory, stored: dict[str, Any], seeds: range) -> SourceCell:
    """Raises `RecipeError` unless all of `seeds` have finished training."""
    finished = directory.list_finished_cohorts(stored)
    if missing := set(list_cohorts(seeds, stored["settings"]["cohort"])).difference(finished):
        raise RecipeError(
            f"seeds: {directory.get_job_path(stored, min(missing, key=min))} has not finished training. "
            "Finish that run, or select finished networks with --seed, --seeds and --cell."
        )
    (weights,) = read_cohort_weights(directory, stored, finished[0][:1])
    return SourceCell(directory, stored, compute_hash(hash_tensors(weights)))


def read_request(
    run: str | Path, overrides: Mapping[str, Any], labels: Mapping[str, Any]
) -> tuple[RunDirectory, UnresolvedConfig, Mapping[str, Any]]:
    """The source run, the merged overrides and the labels that select cells. `run` may be a test's recipe.yaml."""
    path, config = Path(run).expanduser(), UnresolvedConfig()
    content = read_yaml(path) if path.is_file() and path.suffix in (".yaml", ".yml") else {"test": str(run)}
    if not isinstance(source := content.pop("test", None), str):
        raise RecipeError(f"test: {run} names no run to be tested. Give a run directory.")
    stored_labels: Any = content.pop("cell", None) or {}
    for layer in (parse_layer(given, config, KEYS) for given in (content, overrides)):
        check_overrides(layer)
        config = merge_layer(config, layer, Path())
    return RunDirectory(source), config, labels or stored_labels


class EvaluationRecipe(Recipe):
    """The checked cells and seeds of a test, from the results of `read_request`."""

    cells: list[EvaluationCell]  # type: ignore[assignment]

    def __init__(self, directory: RunDirectory, config: UnresolvedConfig, labels: Mapping[str, Any]) -> None:
        self.directory, self.config, self.labels = directory, config, labels
        self.manifest = manifest = directory.read_manifest()
        if not (selected := select_cells(manifest, labels)):
            choices = [stored["labels"] for stored in manifest["cells"]]
            raise RecipeError(f"cell: {labels} matches no cell of {directory.path}. {suggest_choice(labels, choices)}")
        changes = {key: value for key, value in config.settings.items() if key in ("model", "trainer", "lesion")}
        given = {key: value for key, value in config.settings.items() if key not in changes}
        changed = ", ".join(f"{key}={value}" for key, value in trees.flatten_tree(changes).items())
        description = f"{manifest['name']}, tested again{f' with {changed}' if changed else ''}"
        defaults = {"seed": manifest["seed"], "description": description.replace(".class_path=", "=")}
        self.header = resolve_arguments(Header, defaults | given, "").build()
        first, stop = self.header.seeds.start, get_seeds(manifest).stop
        self.header.seeds = seeds = self.header.seeds if "seeds" in given else range(first, max(stop, first + 1))
        if first < manifest["seed"] or seeds.stop > stop:
            raise RecipeError(
                f"seeds: {directory.path} has seeds {manifest['seed']} to {stop - 1}, not {first} to {seeds[-1]}."
            )
        cell_count = len(selected) * len(expand_sweep({}, config.sweep))
        if cell_count > MAX_CELL_COUNT or cell_count * len(seeds) > MAX_NETWORK_COUNT:
            raise RecipeError(
                f"sweep: {cell_count:,} cells of {len(seeds):,} seeds are too many. "
                f"A run may hold {MAX_CELL_COUNT:,} cells and {MAX_NETWORK_COUNT:,} networks."
            )
        sources = [open_source_cell(directory, stored, seeds) for stored in selected]
        self.cells = [cell for source in sources for cell in iter_cells(source, changes, config.sweep)]

    def to_tree(self) -> trees.Tree:
        """The source run and the overrides, as `read_request` reads them."""
        source = {"test": str(self.directory.path.resolve()), "cell": dict(self.labels) or None}
        seeds = {"seed": self.header.seeds.start, "seeds": len(self.header.seeds)}
        settings = self.config.settings | {"sweep": self.config.sweep or None}
        if isinstance(lesion := settings.get("lesion"), dict):
            settings["lesion"] = {"layer" if key == "class_path" else key: value for key, value in lesion.items()}
        return source | seeds | settings
