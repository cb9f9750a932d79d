"""Telling a corpus from what quadmix has written inside its folder."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from quadmix.base.names import suffix
from quadmix.config import defaults
from quadmix.corpus.formats import FORMATS
from quadmix.errors import QuadmixError
from quadmix.io.storage import read_json

_JOURNAL = ".quadmix-work/journal.json"  # it stands in for the manifest while a dataset's files are swapped in
_FIT_FILES = ("fit.json", "mixture.csv", "cross_validation.csv", "predictions.csv")


def without_records(files: list[str]) -> list[str]:
    """Without the files of a run's folder, a fit or an exported validation set. A run's dataset stays."""
    start = cache(_start)

    def is_record(file: Path) -> bool:
        in_run = any(b'"quadmix_run"' in start(up / "run.json") for up in file.parents[:3])
        if in_run and (file.suffix == ".json" or suffix(file.name) not in FORMATS):
            return not start(file.with_name(defaults.MANIFEST))
        if file.name in _FIT_FILES and b'"quadmix-fit"' in start(file.with_name("fit.json")):
            return True
        card = start(file.with_name("README.md")) + start(file.with_name(f"{file.stem}.README.md"))
        return b"built by quadmix" in card and f"| {file.name} |".encode() in card

    return [file for file in files if not is_record(Path(file))]


def split_outputs(files: list[str]) -> tuple[list[str], list[str]]:
    """Of the data under one source: the least derived files, and the outputs that were made from other data.

    The least derived are the originals, else annotated copies, else datasets. An output that was made from documents
    that are read anyway is in neither list, since no document is lost with it.
    """

    @cache
    def derivation(folder: Path) -> tuple[int, bool]:
        """How many outputs the folder lies in, and whether it is a selection."""
        above = derivation(folder.parent)[0] if folder != folder.parent else 0
        manifest = _start(folder / defaults.MANIFEST)
        if not (b'"quadmix"' in manifest or _start(folder / _JOURNAL)):
            return above, False
        return above + 1, b'"annotated corpus"' not in manifest

    ranks = {file: derivation(Path(file).parent) for file in files}
    least = min(ranks.values(), default=None)
    kept = [file for file in files if ranks[file] == least]
    homes = {Path(file).parent for file in kept}
    for folder in homes:
        if _start(folder / _JOURNAL) and not _start(folder / defaults.MANIFEST):
            raise QuadmixError(f"{folder} is unfinished. Repeat the command that writes it.")
    origin = cache(_origin)
    covered = {os.path.realpath(file) for file in files}
    covered = covered.union(*(origin(folder)[0] for folder in homes if least == (1, False)))

    @cache
    def copies(folder: Path) -> set[str]:
        inputs, names = origin(folder)
        return names if inputs <= covered else set()

    return kept, [file for file in files if ranks[file] != least and Path(file).name not in copies(Path(file).parent)]


def _origin(folder: Path) -> tuple[set[str], set[str]]:
    """The real paths of an output's inputs, and the names of its files."""
    with suppress(QuadmixError, KeyError, TypeError):
        manifest = read_json(folder / defaults.MANIFEST)
        inputs = (entry if isinstance(entry, str) else entry["path"] for entry in manifest["inputs"])
        return set(map(os.path.realpath, inputs)), {entry["name"] for entry in manifest["files"]}
    return set(), set()


def _start(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(4096)
    return b""
