"""Refusing an override that has no effect on the test.

Whether a test condition is read depends on the other settings: ticks change nothing where every pass is the same. So
single networks are tested with and without each override, in the workers, and their records are compared.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from metacog.config import trees
from metacog.config.resolved import resolve_cells
from metacog.errors import RecipeError
from metacog.lesion import resolve_lesion
from metacog.runner.extension import serialize_settings
from metacog.runner.fingerprint import Fingerprint, compute_hash
from metacog.runner.pool import Pool
from metacog.storage.files import load_tensors

from .job import EvaluationJob
from .recipe import EvaluationCell

MAX_SEED_COUNT = 3

Probe = tuple[EvaluationCell, int]
"""One network's test: a cell and a seed."""


def revert_override(cell: EvaluationCell, key: str) -> EvaluationCell:
    """`cell` with the source's value at `key`."""
    trained = cell.source.settings
    if key == "lesion":
        return replace(cell, lesion=resolve_lesion(trained["lesion"]))
    (reverted,) = resolve_cells(trees.replace_value(cell.settings, key, trees.get_value(trained, key)), {})
    return replace(cell, model=reverted.model, trainer=reverted.trainer)


def run_probes(pairs: Sequence[tuple[Probe, Probe]], pool: Pool) -> list[bool]:
    """For each probe and its control, whether any trial or metric differs. Only a control may fail."""
    with TemporaryDirectory() as directory:

        def get_path(cell: EvaluationCell, seed: int) -> Path:
            return Path(directory, compute_hash(serialize_settings(cell.settings)), f"seed-{seed}.pt")

        def hash_results(cell: EvaluationCell, seed: int) -> str | None:
            if not (path := get_path(cell, seed)).exists():
                return None
            record = load_tensors(path)
            return compute_hash(
                [part.numpy().tobytes() for key in ("metrics", "trials") for part in record[key].values()]
            )

        probes, code = {get_path(*probe): probe for pair in pairs for probe in pair}, Fingerprint({}, {}, frozenset())
        jobs = [
            EvaluationJob(remove_loggers(cell), range(i, i + 1), path, None, code, [i])
            for path, (cell, i) in probes.items()
        ]
        required_paths = {get_path(*probe) for probe, _ in pairs}
        for job, failure in pool.run_jobs(jobs, Path(directory), lambda _: None):
            if job.path in required_paths:
                cause = failure.cause.removeprefix(f"{RecipeError.__name__}: ")
                raise RecipeError(cause if cause != failure.cause else f"The test of {job} fails: {cause}")
        return [hash_results(*probe) != hash_results(*control) for probe, control in pairs]


def check_effects(cells: Sequence[EvaluationCell], seeds: range, pool: Pool) -> None:
    """Raise `RecipeError` for an override, or a lesioned layer, that changes no result in any of `cells`."""
    seeds = seeds[:MAX_SEED_COUNT]
    candidates: dict[str, list[tuple[Probe, Probe]]] = defaultdict(list)
    for cell in reversed(cells):  # the last values of a sweep tend to be the strongest
        for key in cell.changed_keys:
            name = f"lesion of {cell.lesion.layer}" if key == "lesion" and cell.lesion else key
            control = revert_override(cell, key)
            candidates[name] += [((cell, seed), (control, seed)) for seed in seeds]
    for selection in (slice(1), slice(1, None)):  # the first candidate nearly always shows the effect
        names = [name for name in candidates for _ in candidates[name][selection]]
        pairs = [pair for name in candidates for pair in candidates[name][selection]]
        for name, has_effect in zip(names, run_probes(pairs, pool) if pairs else [], strict=True):
            if has_effect:
                candidates.pop(name, None)
    for name in candidates:
        raise RecipeError(
            f"{name}: has no effect on the test. With and without it, every trial and metric of "
            f"seed(s) {', '.join(map(str, seeds))} is identical."
        )


def remove_loggers(cell: EvaluationCell) -> EvaluationCell:
    return replace(cell, trainer=replace(cell.trainer, values=cell.trainer.values | {"logger": []}))
