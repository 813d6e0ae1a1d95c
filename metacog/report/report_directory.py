"""Writing a report's files, so that none of them is left stale and no other file is lost."""

import base64
import hashlib
import html
import json
import re
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, StringConstraints, ValidationError

from metacog.storage.files import write_file
from metacog.storage.run_directory import MANIFEST, RunDirectory

INDEX_FILE, PAGE_FILE, COMPARISON_FILE, TRIALS_FILE = ".report.json", "report.html", "comparison.txt", "trials.csv"
PAGE_SIGNATURE = """content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">"""
UNKNOWN_TASK = ""

FileName = Annotated[
    str, StringConstraints(pattern=r"^((figures|tables)/[^/\\\x00]+\.(svg|md|tex)|\w+\.(csv|html|txt))$")
]
"""An index may come from someone else, so it can name only what a report writes."""


class FigureRecord(BaseModel):
    """A figure that a task drew from `network_count` networks."""

    file: FileName
    caption: str
    network_count: int | None = None


class Index(BaseModel):
    digests: dict[FileName, list[str]] = {}
    """The SHA-256 of each file that a report wrote: while a file is being replaced, of both versions."""
    figures: dict[str, list[FigureRecord]] = {}
    """The tasks' own figures, by class path."""


class ReportDirectory:
    """The directory that a report is written to. Its index tells the report's files from any others."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.notes: list[str] = []
        self._written: dict[str, list[str]] = {}
        try:
            self.index = Index.model_validate_json((path / INDEX_FILE).read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValidationError):
            self.index = infer_index(path)

    def check_comparison_output(self) -> None:
        """Refuse a path that is neither new, nor empty, nor the output of an earlier `lightning report`."""
        if COMPARISON_FILE not in self.index.digests:
            RunDirectory(self.path).check_empty()

    def read_own_file(self, name: str) -> bytes | None:
        """The content of the file `name`, if it is still what a report wrote."""
        if name not in self.index.digests or not (self.path / name).is_file():
            return None
        content = (self.path / name).read_bytes()
        return content if hash_content(content) in self.index.digests[name] else None

    def write_files(self, files: Mapping[str, str | bytes]) -> None:
        """Write contents by relative path. The index is written first, so that an interruption orphans no file."""
        contents = {name: text.encode() if isinstance(text, str) else text for name, text in files.items()}
        for name, content in contents.items():
            self._written[name] = [digest := hash_content(content)]
            self.index.digests[name] = sorted({*self.index.digests.get(name, ()), digest})
        self._write_index()
        for name, content in contents.items():
            if (self.path / name).exists() and self.read_own_file(name) is None:
                self._move_to_backup(self.path / name)
            write_file(self.path / name, content)

    def remove_stale_files(self) -> None:
        """Delete the unmodified files that an earlier report wrote and this one has not."""
        for name in self.index.digests.keys() - self._written.keys():
            if self.read_own_file(name) is not None:
                (self.path / name).unlink()
        self.index.digests = dict(self._written)
        self._write_index()

    def _write_index(self) -> None:
        write_file(self.path / INDEX_FILE, json.dumps(self.index.model_dump(), indent=1, sort_keys=True) + "\n")

    def _move_to_backup(self, path: Path) -> None:
        candidates = (path.with_stem(f"{path.stem}.backup-{number}") for number in count(1))
        backup = path.rename(next(candidate for candidate in candidates if not candidate.exists()))
        self.notes.append(f"{path} was not as a report had written it, so it is kept as {backup.name}.")


def hash_content(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def sanitize_file_stem(name: str) -> str:
    return re.sub(r"\W", "_", name)[:100] or "_"


def infer_index(path: Path) -> Index:
    """Reconstruct the index of a report that has none, such as one of format 1, from what its page shows."""
    index = Index()
    page = (path / PAGE_FILE).read_bytes().decode(errors="replace") if (path / PAGE_FILE).is_file() else ""
    if PAGE_SIGNATURE not in page:
        return index
    conditions = map(html.unescape, re.findall(r"<figcaption>(.*?): means over seeds ±", page))
    stems = ["results", "contrasts", "effects", *(sanitize_file_stem(f"{name}_results") for name in conditions)]
    tables = [f"tables/{stem}.{suffix}" for stem in stems for suffix in ("md", "tex")]
    names = [PAGE_FILE, TRIALS_FILE, "results.csv", "curves.csv", *tables]
    if not (path / MANIFEST).exists():
        names.append(COMPARISON_FILE)
    captions = {image: caption for caption, image in re.findall(r'<img alt="([^"]*)" src="[^",]*,([^"]*)">', page)}
    for file in sorted(filter(Path.is_file, path.glob("figures/*.svg"))):
        if (caption := captions.get(base64.b64encode(file.read_bytes()).decode())) is not None:
            record = FigureRecord(file=f"figures/{file.name}", caption=html.unescape(caption))
            index.figures.setdefault(UNKNOWN_TASK, []).append(record)
            names.append(record.file)
    for name in (name for name in names if (path / name).is_file()):
        content = (path / name).read_bytes()
        if name != TRIALS_FILE or b"Subject,condition," in content.partition(b"\n")[0]:
            index.digests[name] = [hash_content(content)]
    return index
