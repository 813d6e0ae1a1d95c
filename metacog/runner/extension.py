"""Which changes a later command may make to a run directory: it may only add seeds and sweep values."""

import json
import shlex
from collections.abc import Iterator
from typing import Any

from metacog.config import trees
from metacog.errors import RecipeError
from metacog.storage.run_directory import RunDirectory, get_cohort, get_seeds

from .fingerprint import ENVIRONMENT_PREFIX

Manifest = dict[str, Any]
StoredCell = dict[str, Any]

RESULT_FILES = ("results.csv", "curves.csv", "trials.csv", "report.html")
UNVERIFIABLE_CODE = "it was written in format 1, whose hashes cannot show whether {name} has been edited since"
FORMAT_1_CHUNK_SIZE = 512  # of the search for novel entries
CHANGED_SINCE_FORMAT_1 = ("StochasticWeightAveraging", "GradientAccumulationScheduler", "16-mixed")


def has_results(directory: RunDirectory) -> bool:
    """Whether `directory` holds anything that another experiment must not replace.

    Raises:
        RecipeError: If it has results whose jobs are gone, which no run could reproduce or extend.
    """
    results = [name for name in RESULT_FILES if (directory.path / name).exists()]
    has_jobs = directory.has_jobs()
    if results and not (has_jobs or any(directory.path.glob("jobs/*/*.pt.*"))):
        raise RecipeError(
            f"output: {directory.path} has {results[0]} but no jobs, so its results would be overwritten. "
            "Use another --output."
        )
    return has_jobs or bool(results)


def serialize_settings(settings: trees.Tree) -> str:
    return json.dumps(settings, sort_keys=True)


def assign_cell_ids(cells: list[StoredCell], ids: dict[str, int]) -> list[StoredCell]:
    """Cells with equal settings share an id, and so their jobs. `ids` has those taken, by serialised settings."""
    keys = [serialize_settings(cell["settings"]) for cell in cells]
    return [
        cell | {"id": ids.setdefault(key, max(ids.values(), default=-1) + 1)}
        for cell, key in zip(cells, keys, strict=True)
    ]


def drop_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: drop_none(item) for key, item in value.items() if item is not None}
    return list(map(drop_none, value)) if isinstance(value, list | tuple) else value


def flatten_settings(cell: StoredCell) -> trees.Tree:
    """The settings that a later command must repeat. None counts as absent, and the accelerator does not count."""
    settings = trees.flatten_tree(drop_none(cell["settings"]))
    settings.pop("trainer.accelerator", None)
    return settings | ({"trainer.devices": 1} if settings.get("trainer.devices") == "auto" else {})


def list_differences(old: trees.Tree, new: trees.Tree) -> list[str]:
    return [
        f"{key} was {old.get(key, 'unset')} and is now {new.get(key, 'unset')}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]


def iter_changes(old: StoredCell, new: StoredCell) -> Iterator[str]:
    """Why jobs of `old` and `new`, which have equal settings, must not be pooled."""
    if old.get("data") != new["data"]:
        yield "its data, or weights that it reads, have changed since it was run"
    if "code" in old:
        for name in sorted(old["code"] | new["code"]):
            if old["code"].get(name) != new["code"].get(name):
                yield f"the code of {name} has changed since it was run"
        if old["algorithm"] != new["algorithm"]:
            yield "the same settings trained another algorithm when it was run"
        return
    for name in new["code"]:
        if not name.startswith(ENVIRONMENT_PREFIX):
            yield UNVERIFIABLE_CODE.format(name=name)
    model = old["settings"]["model"]
    store = model.get("store") or {}
    if model.get("keep") == "novel" and (store.get("capacity") or 0) // len(model["envs"]) <= FORMAT_1_CHUNK_SIZE:
        yield "it was written in format 1, by a version in which `keep: novel` chose at random for so small a store"
    for name in CHANGED_SINCE_FORMAT_1:
        if any(f'{prefix}{name}"' in serialize_settings(old["settings"]["trainer"]) for prefix in '."'):
            yield f"it was written in format 1, by a version that trained differently with {name}"


def extend_manifest(old: Manifest, new: Manifest, directory: RunDirectory) -> Manifest:
    """`new` as the continuation of `old`, whose cells and seeds it must contain unchanged."""

    def build_error(cause: str, advice: str = "") -> RecipeError:
        return RecipeError(
            f"{directory.path} cannot be extended: {cause}.\n"
            f"A run can only gain seeds or sweep values. Use another --output.{advice}"
        )

    ids, new_settings = {}, list(map(flatten_settings, new["cells"]))
    for old_cell in old["cells"]:
        settings = flatten_settings(old_cell)
        matches = [cell for cell, other in zip(new["cells"], new_settings, strict=True) if other == settings]
        class_path = old_cell["settings"]["model"]["class_path"]
        if not (matches or "code" in old_cell or class_path.startswith("metacog.")):
            raise build_error(UNVERIFIABLE_CODE.format(name=class_path.rpartition(".")[0]))
        if not matches:
            differences = min((list_differences(settings, other) for other in new_settings), key=len)
            name, path = "test" if "source" in old_cell["settings"] else "run", directory.path
            command = shlex.join(["lightning", name, str(path / "recipe.yaml"), "--output", str(path)])
            raise build_error("; ".join(differences[:3]), f" To continue it as it was, run `{command}`.")
        old_key = serialize_settings(old_cell["settings"])
        match = min(matches, key=lambda cell: serialize_settings(cell["settings"]) != old_key)
        if change := next(iter_changes(old_cell, match), None):
            raise build_error(change)
        ids[serialize_settings(match["settings"])] = old_cell["id"]
    first, last = get_seeds(old)[0], get_seeds(old)[-1]
    if first not in get_seeds(new) or last not in get_seeds(new):
        raise build_error(f"it has seeds {first} to {last}, and some of them are no longer requested")
    return new | {"name": old["name"], "cells": assign_cell_ids(new["cells"], ids), "invocations": old["invocations"]}


def supersede_padded_jobs(old: Manifest, new: Manifest, directory: RunDirectory) -> None:
    """Set aside the jobs in which a seed that is now requested was padding without weights in `model.init_from`.

    The padding of the other jobs stays recorded in `new`.
    """
    seeds, padding = get_seeds(new), {}
    for cell in old["cells"]:
        padding[cell["id"]] = set(cell.get("seeds_without_source", ()))
        for seed in [seed for seed in padding[cell["id"]] if seed in seeds]:
            cohort = get_cohort(cell, seed)
            padding[cell["id"]] -= set(cohort)
            for path in (job_path := directory.get_job_path(cell, cohort), job_path.with_suffix(".ckpt")):
                if path.exists():
                    path.replace(path.with_name(f"{path.name}.superseded"))
    for cell in new["cells"]:
        cell["seeds_without_source"] = sorted(padding.get(cell["id"], set()).union(cell["seeds_without_source"]))
