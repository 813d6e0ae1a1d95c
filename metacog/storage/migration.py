"""Converts what an earlier format stored, in memory and on reading. No file is rewritten.

A manifest, each job's record and each checkpoint state their own format, so an extended run may have files of both.
A record is recognised by its trial columns, since a user's subclass has another class path.

| in format 1 | in format 2 |
|---|---|
| a manifest had `sittings`, and a cell its `clock` | they are `invocations` and `step_unit` |
| `wager.cascade: null` under a `setting` was a default `Cascade` | it is no cascade |
| the grammar's `correct` was its `response` | it is `stimulus == response`, for `type2_auroc` and `meta_d` too |
| a confidence on a bin edge, or of 1, was in the wrong bin | `calibration_error` has it in the right one |
| blindsight's `stimulus` and `response` were about strength | they are locations; those are `strong` and `detected` |
| agents had `correct` and `type2_auroc` | they are `small_error` and `error_auroc` |
| a checkpoint held pickled environments | it has none |
| a replay buffer had a successor in every slot | it is the next state, so the step after a truncation is lost |
| agents and `Classifier` had other defaults, and fewer arguments | `defaults_of_format: 1` selects those algorithms |
| `Continual` had no `online_returns` | they are zero, which means not recorded |
"""

import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import expit
from torchmetrics.functional.classification import binary_calibration_error

from metacog.config.format1_defaults import DEFAULTS_KEY
from metacog.metrics import Undefined, calibration_error, score_trials, type2_auroc

FORMAT = 2
DEFAULT_CASCADE = {"class_path": "metacog.components.Cascade", "ticks": 50, "rate": None, "start": "first"}
AGENT_COLUMNS = {"episodes/greedy_return_capped", "episodes/player", "evaluations/stage"}
UNCHANGED_TASKS = {f"metacog.tasks.{name}" for name in ("ArtificialGrammar", "Blindsight", "NBack", "SelfModel")}
"""They have the defaults of format 1. Their runs keep their settings, and so their commands."""

Record = dict[str, Any]


def rename_manifest_keys(manifest: dict[str, Any]) -> dict[str, Any]:
    """The content of run.json with the current names of its keys. It has not been validated yet."""
    if manifest["format"] != 1 or not isinstance(cells := manifest.get("cells"), list):
        return manifest
    cells = [rename_keys(cell, {"clock": "step_unit"}) if isinstance(cell, dict) else cell for cell in cells]
    return rename_keys(manifest, {"sittings": "invocations"}) | {"cells": cells}


def migrate_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """The content of run.json in the current format."""
    if manifest["format"] == 1:
        for cell in manifest["cells"]:
            migrate_model(cell["settings"]["model"])
    return manifest | {"format": FORMAT}


def migrate_recipe(path: Path, recipe: dict[str, Any]) -> dict[str, Any]:
    """`recipe`, the content of the file `path`, migrated if a run of format 1 stored it."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        manifest = json.loads(path.with_name("run.json").read_bytes())
        if path.name == "recipe.yaml" and manifest["format"] == 1:
            sweep = recipe.get("sweep") or {}
            for model in sweep["model"].values() if "model" in sweep else [recipe["model"]]:
                migrate_model(model, "model.setting" in sweep)
    return recipe


def migrate_tensors(content: Record) -> Record:
    """A job's record or a checkpoint in the current format."""
    if content.get("format", 1) != 1:
        return content
    for state in content.get("live_states", ()):
        state.pop("world", None)
        state.get("actor", {}).pop("live", None)
        if replay := state.get("actor", {}).get("replay"):
            columns, slots = replay["columns"], (~replay["columns"]["terminated"]).nonzero()[:, 0]
            replay |= {"successor_slots": slots, "successors": columns.pop("successor")[slots][None]}
            replay["columns"] = {name: column[None] for name, column in columns.items()}
    weights = content.get("weights") or content.get("state_dict") or {}
    if {"returns", "played", "q.encoder.weight"} <= weights.keys():
        *seed_shape, _, game_count, _ = weights["played"].shape
        weights["online_returns"] = torch.zeros(*seed_shape, 2 * game_count, game_count, 2)
    if "trials" in content:
        for migrate in (migrate_grammar, migrate_blindsight, migrate_nback, migrate_classifier, migrate_agent):
            migrate(content)
        content["notes"] = []
    return content | {"format": FORMAT}


def migrate_model(model: dict[str, Any], is_setting_swept: bool = False) -> None:
    """A recipe has a class's arguments under `init_args`, and a manifest has them beside its `class_path`."""
    arguments = model.get("init_args", model)
    if model.get("class_path") not in UNCHANGED_TASKS:
        arguments[DEFAULTS_KEY] = 1
    if (is_setting_swept or "setting" in arguments) and isinstance(wager := arguments.get("wager"), dict):
        wager_arguments = wager.get("init_args", wager)
        if isinstance(wager_arguments, dict) and wager_arguments.get("cascade", True) is None:
            wager_arguments["cascade"] = dict(DEFAULT_CASCADE)


def migrate_grammar(record: Record) -> None:
    trials = record["trials"]
    if not {"slots_right", "stimulus", "response", "correct", "certainty", "log_odds"} <= trials.keys():
        return
    if not torch.equal(trials["correct"], trials["response"]):  # a subclass has its own definition
        return
    trials["correct"] = trials["stimulus"] == trials["response"]
    if "type2_auroc" not in record["metrics"]:
        return
    seeds = split_seeds(record, "stimulus", "response", "correct", "certainty")
    scores, diverged = list(map(score_trials, seeds)), find_diverged_seeds(record)
    for name in ("meta_d", "m_ratio"):
        if name not in record["metrics"] and name in scores[0]:
            set_metric(record, name, [diverged.get(row, seed[name]) for row, seed in enumerate(scores)])
    if is_computed_by(record, "type2_auroc", type2_auroc, "log_odds", "response"):
        set_metric(record, "type2_auroc", [diverged.get(row, seed["type2_auroc"]) for row, seed in enumerate(scores)])


def migrate_blindsight(record: Record) -> None:
    """The locations were not stored. A reaction time at the last tick may or may not be censored, and is NaN."""
    trials = record["trials"]
    if not {"subthreshold/strength", "low_vision/strength", "low_vision/high_wager"} <= trials.keys():
        return
    times = {name: column for name, column in trials.items() if name.rpartition("/")[2] == "reaction_time"}
    for prefix in [name.removesuffix("strength") for name in trials if name.rpartition("/")[2] == "strength"]:
        trials.pop(f"{prefix}certainty", None)
        trials = rename_keys(trials, {f"{prefix}stimulus": f"{prefix}strong", f"{prefix}response": f"{prefix}detected"})
    for name, column in times.items():
        is_before_last_tick = column < max(other.max() for other in times.values())
        trials[name.removesuffix("reaction_time") + "censored"] = torch.where(is_before_last_tick, 0.0, torch.nan)
    record["trials"] = trials


def migrate_nback(record: Record) -> None:
    """`certainty` was a copy of `log_odds`, which is now its default."""
    trials = record["trials"]
    is_nback = {"memories_read", "probes/lag", "certainty", "log_odds"} <= trials.keys()
    if is_nback and torch.allclose(trials["certainty"], trials["log_odds"], rtol=0, atol=0, equal_nan=True):
        del trials["certainty"]


def migrate_classifier(record: Record) -> None:
    if not {"label", "answer", "softmax", "softmax_correct"} <= record["trials"].keys():
        return
    recompute_calibration(record, "softmax_calibration_error", "softmax", "softmax_correct", np.asarray)
    recompute_calibration(record, "calibration_error", "log_odds", "correct", expit)


def migrate_agent(record: Record) -> None:
    if AGENT_COLUMNS & record["trials"].keys() and "log_odds" in record["trials"]:
        record["trials"] = rename_keys(record["trials"], {"correct": "small_error"})
        if is_computed_by(record, "type2_auroc", type2_auroc, "log_odds", "small_error"):
            for part in ("metrics", "reasons"):
                record[part] = rename_keys(record[part], {"type2_auroc": "error_auroc"})


def recompute_calibration(record: Record, name: str, column: str, labels: str, to_probability: Callable) -> None:
    def compute_format1(values: np.ndarray, outcomes: np.ndarray) -> float:
        forecasts = torch.from_numpy(np.stack([to_probability(values.astype(float)), outcomes]))
        return float(binary_calibration_error(forecasts[0], forecasts[1], 10, validate_args=False))

    if is_computed_by(record, name, compute_format1, column, labels):
        seeds, diverged = split_seeds(record, column, labels), find_diverged_seeds(record)
        errors = [calibration_error(to_probability(seed[column].astype(float)), seed[labels]) for seed in seeds]
        set_metric(record, name, [diverged.get(row, error) for row, error in enumerate(errors)])


def is_computed_by(record: Record, name: str, function: Callable[..., float], *columns: str) -> bool:
    """Whether each defined value of the metric `name` is `function` of `columns`. If not, it is a subclass's own."""
    if name not in record["metrics"] or not set(columns) <= record["trials"].keys():
        return False
    return all(
        math.isnan(stored) or math.isclose(stored, function(*seed.values()), abs_tol=1e-9)
        for stored, seed in zip(record["metrics"][name].tolist(), split_seeds(record, *columns), strict=True)
    )


def split_seeds(record: Record, *names: str) -> list[dict[str, np.ndarray]]:
    """The trial columns `names` of each seed."""
    columns = [record["trials"][name].numpy() for name in names]
    return [dict(zip(names, seed, strict=True)) for seed in zip(*columns, strict=True)]


def find_diverged_seeds(record: Record) -> dict[int, float]:
    """The value of every metric of each diverged seed, by its row."""
    reasons = next(iter(record["reasons"].values()))
    return {row: Undefined(reason) for row, reason in enumerate(reasons) if reason == "training diverged"}


def set_metric(record: Record, name: str, values: list[float]) -> None:
    """Store each seed's value of the metric `name`, and the reason of each that is undefined."""
    record["metrics"][name] = torch.tensor(list(map(float, values)), dtype=torch.float64)
    record["reasons"][name] = [getattr(value, "reason", None) for value in values]


def rename_keys[Value](table: Mapping[str, Value], names: Mapping[str, str]) -> dict[str, Value]:
    return {names.get(name, name): value for name, value in table.items()}
