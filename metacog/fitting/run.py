"""`lightning fit`: fit every model to each subject, and write a run directory with the network's simulated trials."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from rich.console import Console
from rich.text import Text

from metacog import randomness
from metacog.errors import RecipeError
from metacog.metrics import interval
from metacog.people.importing import read_imported_trials, score_cells, write_subject_run
from metacog.runner.loading import load
from metacog.storage.results import Results, describe_labels
from metacog.storage.run_directory import RunDirectory

from .counts import Counts, count_trials, index_trials
from .detection import NoisySignalDetection, SignalDetection
from .likelihood import Model, Parameters, fit_model, score_held_out
from .readout import Observer, Readout

OBSERVER = "observer"
MIN_TRIAL_COUNT, MAX_ROW_COUNT, MAX_TICK_COUNT = 20, 2000, 500
TIME_PARAMETERS = ("threshold", "non_decision_time", "reaction_time_noise")
CONTROL_NAMES = {
    "sdt": "signal detection theory",
    "sdt_noise": "that theory with metacognitive noise",
    "sdt_visibility": "that theory with metacognitive noise and visibility",
    "ideal": "the ideal observer under the same readout",
}


def fit_run(
    run: str | Path,
    to: str | Path,
    output: str | Path | None = None,
    seed: int | None = None,
    cell: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> Results:
    """Fit the readout of one trained network to each subject in each condition, and test it on held-out trials.

    Args:
        run: A run directory of `Discrimination` with a wager.
        to: A directory that `lightning import` wrote.
        output: A new or empty directory; by default a new one under `runs/`.
        seed: Selects the network, as in `metacog.load`.
        cell: The same.
        quiet: Print no tables and no notes.

    Returns:
        The people's cells, and for each a cell of the fitted network that has simulated the same trials. It has the
        metrics `held_out/MODEL`, `gain_over/MODEL`, `parameter_count/MODEL` and `fitted/PARAMETER`.

    Raises:
        RecipeError: If the network or the trials cannot be fitted, or `output` has files, before anything is written.
    """
    if output is not None:
        RunDirectory(output).check_empty()
    task, trials = load_observer(run, seed, cell), select_trials(to)
    keys, indexed = [*trials.attrs["conditions"], "subject"], index_trials(trials)
    training, held_out, everything = (
        count_trials(indexed, trials.attrs["levels"], is_counted)
        for is_counted in (~indexed["is_held_out"], indexed["is_held_out"], None)
    )
    Console(quiet=quiet).print(Text(f"Fitting {trials['subject'].nunique():,} subject(s)."))
    with randomness.use_seed(0):
        network = Readout(task, training)
        models = {
            "network": network,
            "sdt": SignalDetection(training),
            "sdt_noise": NoisySignalDetection(training),
            "sdt_visibility": NoisySignalDetection(training, has_visibility=True),
            "ideal": Readout(task, training, is_ideal=True),
        }
        parameters = fit_model(network, everything)
        combined = combine_trials(trials, network.simulate_trials(parameters, indexed))
    fitted = flatten_parameters(mask_unobserved(parameters, everything))
    scores = compare_models(models, training, held_out) | {f"fitted/{name}": values for name, values in fitted.items()}
    table = pd.DataFrame(
        {name: values.tolist() for name, values in scores.items()},
        pd.MultiIndex.from_frame(trials[keys].drop_duplicates()),
    )
    cells = score_cells(combined)
    for scored in cells:
        if (labels := dict(scored.labels)).pop(OBSERVER) == "network":
            cell_scores = table.loc[[(*labels.values(), subject) for subject in scored.subjects]]
            scored.metrics |= cell_scores.to_dict("list")
            combined.attrs["notes"] += describe_gains(cell_scores, describe_labels(labels))
    cells.sort(key=lambda scored: scored.labels[OBSERVER] == "network")  # the people are the contrasts' reference
    seed = RunDirectory(run).read_manifest()["seed"] if seed is None else seed
    selection = describe_labels({"seed": seed} | dict(cell or {}))
    description = f"The network of {run} ({selection}), fitted to each subject of {to} and simulating its trials."
    return write_subject_run(combined, cells, output, "fit", description, quiet)


def load_observer(run: str | Path, seed: int | None, cell: Mapping[str, Any] | None) -> Observer:
    """`metacog.load`, which refuses a network that cannot be fitted."""
    task = load(run, seed, cell)
    if not isinstance(task, Observer):
        raise RecipeError(f"{run} is a run of {type(task).__name__}. A fit needs one of the recipe `discrimination`.")
    if task.wager is None:
        raise RecipeError(f"{run} has model.wager=null, so its network has no confidence to fit.")
    if task.tick_count > MAX_TICK_COUNT:
        raise RecipeError(f"{run} has model.cascade.ticks={task.tick_count}; a fit allows at most {MAX_TICK_COUNT}.")
    if task.find_diverged_seeds()[0]:
        raise RecipeError(f"seed: this network of {run} diverged in training. Choose another.")
    return task


def select_trials(directory: str | Path) -> pd.DataFrame:
    """The imported trials, without any subject that has too few in a condition, or only one stimulus."""
    trials = read_imported_trials(directory)
    if OBSERVER in trials.attrs["conditions"]:
        raise RecipeError(f"--to: {directory} has the condition {OBSERVER!r}, as a fit's output does. Name an import.")
    if trials["rating"].nunique() < 2:
        raise RecipeError(f"--to: every trial of {directory} has the same confidence, so there are no ratings to fit.")
    groups = trials.groupby([*trials.attrs["conditions"], "subject"])["stimulus"]
    if groups.ngroups > MAX_ROW_COUNT:
        raise RecipeError(
            f"--to: {directory} has {groups.ngroups:,} subjects × conditions; a fit allows at most {MAX_ROW_COUNT:,}. "
            "Import fewer, with --where."
        )
    is_usable = (groups.transform("size") >= MIN_TRIAL_COUNT) & (groups.transform("nunique") == 2)
    requirement = f"{MIN_TRIAL_COUNT} trials and both stimuli in a condition"
    if not is_usable.any():
        raise RecipeError(f"--to: no subject of {directory} has the {requirement} that a fit needs.")
    if not is_usable.all():
        omitted = trials.loc[~is_usable, "subject"]
        trials.attrs["notes"] += [
            f"{len(omitted):,} trial(s) of {omitted.nunique():,} subject(s) are left out: a fit needs {requirement}."
        ]
    return trials[is_usable].reset_index(drop=True)


def combine_trials(trials: pd.DataFrame, simulated: pd.DataFrame) -> pd.DataFrame:
    """The people's trials and their simulation, told apart by the condition `OBSERVER`.

    A simulated rating gets the subject's mean confidence at that rating, or else the mean over all subjects.
    """
    design = [name for name in ("subject", "stimulus", "strength", *trials.attrs["conditions"]) if name in trials]
    simulated = trials[design].join(simulated)
    own = simulated.join(trials.groupby(["subject", "rating"])["confidence"].mean(), on=["subject", "rating"])
    pooled = trials.groupby("rating")["confidence"].mean()
    simulated = own.assign(
        confidence=own["confidence"].fillna(pd.Series(np.interp(own["rating"], pooled.index, pooled))),
        correct=(own["stimulus"] == own["response"]).astype(int),
    )
    parts = trials.assign(**{OBSERVER: "people"}), simulated.assign(**{OBSERVER: "network"})
    combined = pd.concat(parts, ignore_index=True)
    combined.attrs = trials.attrs | {"conditions": [*trials.attrs["conditions"], OBSERVER]}
    return combined


def compare_models(models: Mapping[str, Model], training: Counts, held_out: Counts) -> dict[str, torch.Tensor]:
    """Each model's held-out score and size, and the network's gain over each control, with shape `(row_count,)`."""
    scores = {name: score_held_out(model, training, held_out) for name, model in models.items()}
    metrics = {f"held_out/{name}": values for name, values in scores.items()}
    metrics |= {f"gain_over/{name}": scores["network"] - scores[name] for name in CONTROL_NAMES}
    ones = torch.ones_like(scores["network"])
    return metrics | {f"parameter_count/{name}": ones * model.parameter_count for name, model in models.items()}


def mask_unobserved(parameters: Parameters, counts: Counts) -> Parameters:
    """Replace with NaN the strengths and time parameters for which a row has no trials, and so only the prior."""
    masks = dict.fromkeys(TIME_PARAMETERS, counts.times.flatten(1).any(1)) | {"strengths": counts.has_level}
    return {name: value.where(masks[name], np.nan) if name in masks else value for name, value in parameters.items()}


def flatten_parameters(parameters: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """One tensor of shape `(row_count,)` for each number, such as `strength_1` and `criterion_RESPONSE_1`."""
    flat = {name: values for name, values in parameters.items() if values.dim() == 1}
    if len(strengths := parameters["strengths"].T) > 1:
        flat |= {f"strength_{level}": values for level, values in enumerate(strengths, 1)}
    for response, criteria in enumerate(parameters["criteria"].permute(1, 2, 0)):
        flat |= {f"criterion_{response}_{rating}": values for rating, values in enumerate(criteria, 1)}
    return flat


def describe_gains(scores: pd.DataFrame, cell_name: str) -> Iterator[str]:
    """A sentence for each control, on the subjects whose held-out trials the network predicts better."""
    sizes = scores.iloc[0]
    for name, description in CONTROL_NAMES.items():
        gains = scores[f"gain_over/{name}"].dropna().to_numpy()
        count, mean, low, high = interval(gains)
        yield (
            f"{cell_name + ': ' if cell_name else ''}The network ({sizes['parameter_count/network']:.0f} parameters) "
            f"predicts held-out choices and ratings better than {description} ({sizes[f'parameter_count/{name}']:.0f}) "
            f"for {(gains > 0).sum()} of {count} subject(s): {mean:+.3f} nats a trial"
            + (f" ({low:+.3f} to {high:+.3f})." if count > 1 else ".")
        )
