"""The files of a run directory."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import ValidationError

from metacog.errors import RecipeError

from .files import PARTIAL, write_file
from .migration import FORMAT, migrate_manifest, rename_manifest_keys
from .schema import ImportSchema, ManifestSchema

MANIFEST, LOCK = "run.json", ".lock"
FOREIGN_FILES_MESSAGE = "output: {} holds other files, which could be overwritten. Name a new directory."
LOCK_TIMEOUT_SECONDS = 2  # a killed run's workers may still be exiting


def create_run_directory(name: str) -> Path:
    """A new directory under `runs/`, named after `name` and the time."""
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    for attempt in count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            return path
    raise AssertionError


def get_seeds(manifest: dict[str, Any]) -> range:
    """The seeds that the run was asked for, without those that pad its cohorts."""
    return range(manifest["seed"], manifest["seed"] + manifest["seeds"])


def list_cohorts(seeds: range, size: int) -> list[range]:
    """The aligned blocks of `size` seeds that contain `seeds`.

    Example:
        >>> list_cohorts(range(3, 6), 4)
        [range(0, 4), range(4, 8)]
    """
    return [range(first, first + size) for first in range(seeds.start - seeds.start % size, seeds.stop, size)]


def get_cohort(cell: dict[str, Any], seed: int) -> range:
    """The cohort that contains `seed`, in an item of the manifest's `cells`."""
    return list_cohorts(range(seed, seed + 1), cell["settings"]["cohort"])[0]


class RunDirectory:
    """The paths, the manifest and the lock of the run at `path`. A `cell` is an item of the manifest's `cells`."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()

    def get_job_path(self, cell: dict[str, Any], cohort: range) -> Path:
        """The path of a finished job. Its checkpoint, error and logs share the stem."""
        return self.path / "jobs" / f"cell-{int(cell['id'])}" / f"seeds-{cohort[0]}-{cohort[-1]}.pt"

    def list_finished_cohorts(self, cell: dict[str, Any]) -> list[range]:
        """The cohorts of `cell` that have a job file, in order."""
        size, paths = cell["settings"]["cohort"], set(self.get_job_path(cell, range(1)).parent.glob("*.pt"))
        starts = {int(match[1]) // size * size for path in paths if (match := re.match(r"seeds-(\d+)-", path.name))}
        cohorts = (range(start, start + size) for start in sorted(starts))
        return [cohort for cohort in cohorts if self.get_job_path(cell, cohort) in paths]

    def has_jobs(self) -> bool:
        return any(path.suffix in (".pt", ".ckpt") for path in self.path.glob("jobs/*/*"))

    def read_manifest(self, allow_import: bool = False) -> dict[str, Any]:
        """The content of run.json, validated and in the current format.

        Raises:
            RecipeError: If it is missing, damaged, another program's or of a newer format; and unless
                `allow_import`, if it is that of subjects' trials, which have no seeds or cells.
        """
        path = self.path / MANIFEST
        if not path.is_file():
            raise RecipeError(f"{self.path} is not a run directory: it has no {MANIFEST}.")
        try:
            manifest = json.loads(path.read_bytes())
        except OSError as error:
            raise RecipeError(f"{path} cannot be read: {error.strerror}.") from None
        except (ValueError, RecursionError):
            raise RecipeError(f"{path} is truncated or damaged, so the directory's content is unknown.") from None
        version = manifest.get("format") if isinstance(manifest, dict) else None
        if type(version) is not int or version < 1:
            raise RecipeError(f"{path} is damaged, or was not written by metacog: it has no valid `format`.")
        if version > FORMAT:
            raise RecipeError(f"{self.path} has format {version}, and this metacog reads up to {FORMAT}. Upgrade it.")
        manifest = rename_manifest_keys(manifest)
        try:
            (ImportSchema if "imported" in manifest else ManifestSchema).model_validate(manifest)
        except ValidationError as error:
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc'])) or 'seeds'!r:.80}: {first['msg']}"
            raise RecipeError(f"{path} is damaged, or was not written by metacog: {cause}.") from None
        if "imported" in manifest and not allow_import:
            raise RecipeError(f"{self.path} holds subjects' trials, and no trained network.")
        return migrate_manifest(manifest)

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        write_file(self.path / MANIFEST, json.dumps(manifest, indent=1) + "\n")

    def check_writable(self) -> None:
        """Raise RecipeError unless the directory is absent, empty, or has a valid manifest."""
        if self.path.exists() and not self.path.is_dir():
            raise RecipeError(f"output: {self.path} is a file, not a directory.")
        names = {entry.name for entry in self.path.glob("*")} - {LOCK, MANIFEST + PARTIAL}
        if names and MANIFEST not in names:
            raise RecipeError(FOREIGN_FILES_MESSAGE.format(self.path))
        if MANIFEST in names:
            try:
                self.read_manifest()
            except RecipeError as error:
                raise RecipeError(f"output: {error} Nothing was overwritten.") from None

    def check_empty(self) -> None:
        """Raise RecipeError unless the directory is absent or empty."""
        if self.path.is_file() or any(entry.name != LOCK for entry in self.path.glob("*")):
            raise RecipeError(FOREIGN_FILES_MESSAGE.format(self.path))

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory, and exclude other writers from it."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / LOCK).acquire(timeout=LOCK_TIMEOUT_SECONDS)
        except Timeout:
            raise RecipeError(f"output: another run is writing to {self.path}.") from None
        except OSError as error:
            raise RecipeError(f"output: cannot write to {self.path}: {error.strerror}.") from None
        with lock:
            yield
