"""A recipe whose cells are resolved against their constructors."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, cast

from pydantic import Field

from metacog import randomness
from metacog.errors import RecipeError
from metacog.task import Task

from .classes import Slot
from .imports import import_from_working_directory
from .object_spec import ObjectSpec, resolve_arguments, resolve_slot
from .overrides import UnresolvedConfig
from .published import Publication, Published
from .sweep import MAX_COHORT_SIZE, MAX_NETWORK_COUNT, MAX_SEED, Sweep, expand_sweep, label_values
from .trainer import TrainerOptions
from .trees import Tree, get_value, merge_trees, replace_value, restore_init_args


class Header:
    """The top-level keys that name no class."""

    published: Published | None = None

    def __init__(
        self,
        description: str = "",
        cost: str = "",
        seed: Annotated[int, Field(ge=0, le=MAX_SEED)] = 0,
        seeds: Annotated[int, Field(ge=1, le=MAX_NETWORK_COUNT)] = 1,
        cohort: Annotated[int, Field(ge=1, le=MAX_COHORT_SIZE)] | None = None,
    ) -> None:
        self.description, self.seeds, self.cohort = description, range(seed, seed + seeds), cohort


@dataclass(frozen=True)
class Cell:
    """One combination of swept values."""

    labels: dict[str, Any]
    model: ObjectSpec
    trainer: ObjectSpec

    @property
    def settings(self) -> Tree:
        """Every argument of the model and the trainer, as plain data. Stored runs are matched by them."""
        return {"model": self.model.to_tree(), "trainer": self.trainer.serialize_values()}

    @property
    def rank_count(self) -> int:
        """How many devices share the training of each job. With "auto", each device takes jobs of its own."""
        devices = self.trainer.values["devices"]
        return devices if devices != "auto" and cast(type[Task], self.model.cls).supports_ddp else 1

    def build_for_validation(self) -> tuple[Task, TrainerOptions]:
        """Build the task and the trainer's options, since a constructor may refuse what its annotations allow."""
        with randomness.use_seed(0), import_from_working_directory():
            return build_checked(self.model, "model"), build_checked(self.trainer, "trainer")


def build_checked(spec: ObjectSpec, key: str) -> Any:
    """Build `spec`, and raise any exception of its constructor as a `RecipeError` that starts with `key`."""
    try:
        return spec.build()
    except Exception as error:
        name, colon, _ = str(error).partition(":")
        names_argument = isinstance(error, ValueError) and colon and name.isidentifier()
        raise RecipeError(f"{key}.{error}" if names_argument else f"{key}: {type(error).__name__}: {error}") from error


def resolve_cells(settings: Tree, sweep: Sweep) -> list[Cell]:
    """Expand `sweep`, and resolve the model and the trainer of each cell."""
    cells = []
    for labels, tree in expand_sweep(settings, sweep):
        model, trainer = tree.get("model"), tree.get("trainer")
        if not model or (isinstance(model, dict) and "class_path" not in model):
            raise RecipeError("model.class_path: is missing. Name a task, or extend a recipe with `extends: agl_low`.")
        if not isinstance(trainer, dict | None):
            raise RecipeError("trainer: must be a mapping, such as `precision: bf16-mixed`.")
        model = resolve_slot(Slot(Task), model, "model")
        cells.append(cell := Cell(labels, model, resolve_arguments(TrainerOptions, trainer or {}, "trainer")))
        resolved = cell.settings
        for key, axis in sweep.items():
            if isinstance(axis, list) and type(value := get_value(resolved, key)) in (int, float):
                labels[key] = value  # 5e5 and 500_000 get one label
    if len({repr(cell.labels) for cell in cells}) < len(cells):
        raise RecipeError("sweep: a value is listed twice.")
    return cells


def resolve_published(publications: tuple[Publication, ...], cells: list[Tree]) -> Published | None:
    """The published values for a run whose cells have the settings `cells`."""
    sources = dict.fromkeys(source for publication in publications for source in publication.source.split("; "))
    published = Published("; ".join(sources))
    for publication in publications:
        published_cells = cells
        with suppress(RecipeError):  # a base recipe may leave its model to the recipes that extend it
            published_cells = [cell.settings for cell in resolve_cells(publication.settings, publication.sweep)]
        published.add_rows(publication.rows, published_cells, cells)
    return published if any(map(published.select_rows, cells)) else None


class Recipe:
    """A recipe that has been checked against the constructors that it names.

    Args:
        config: The result of `read_config`.

    Example:
        >>> from metacog.config.overrides import read_config
        >>> [cell.labels for cell in Recipe(read_config("nback", {})).cells]
        [{'model.n': 1}, {'model.n': 2}, {'model.n': 3}]
    """

    def __init__(self, config: UnresolvedConfig) -> None:
        self.config = config
        given = {key: value for key, value in config.settings.items() if key not in ("model", "trainer")}
        self.header_spec = resolve_arguments(Header, given, "")
        self.header: Header = self.header_spec.build()
        self.cells = resolve_cells(config.settings, config.sweep)
        if len(self.cells) * len(self.header.seeds) > MAX_NETWORK_COUNT:
            raise RecipeError(
                f"sweep: {len(self.cells):,} cells of {len(self.header.seeds):,} seeds are too many. "
                f"A run may hold {MAX_NETWORK_COUNT:,} networks."
            )
        self.header.published = resolve_published(config.publications, [cell.settings for cell in self.cells])

    def to_tree(self) -> Tree:
        """The recipe with every default made explicit, in a form that gives the same cells and published values."""
        given, sweep, published = self.config.settings, dict(self.config.sweep), self.header.published
        content = self.header_spec.serialize_values() | self.get_unswept_settings(self.cells[0], given)
        if "model" in sweep:
            del content["model"]
            cells = {cell.labels["model"]: cell for cell in reversed(self.cells)}
            sweep["model"] = {
                label: self.get_unswept_settings(cells[label], merge_trees(given, {"model": value}))["model"]
                for label, value in label_values(sweep["model"]).items()
            }
        content["sweep"] = sweep or None
        content["published"] = published and published.to_tree([(cell.labels, cell.settings) for cell in self.cells])
        return restore_init_args(content)

    def get_unswept_settings(self, cell: Cell, given: Tree) -> Tree:
        """The settings of `cell`, with the `given` values at swept keys, since each class has its own defaults."""
        settings = cell.settings
        for key in self.config.sweep:
            settings = settings if key == "model" else replace_value(settings, key, get_value(given, key))
        return settings
