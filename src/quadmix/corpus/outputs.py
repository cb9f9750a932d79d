"""Keeping what quadmix has written inside a corpus's folder from being read as part of that corpus."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from quadmix.base.names import suffix
from quadmix.config.defaults import MANIFEST
from quadmix.errors import QuadmixError
from quadmix.io.output import read_outputs
from quadmix.io.record import ANNOTATED, DATASET, RUN, UNREADABLE
from quadmix.io.storage import read_json
from quadmix.io.tables import SHARD_FORMATS as FORMATS

_OF_DOCUMENTS = {DATASET, ANNOTATED}


def without_records(files: list[str]) -> list[str]:
    """Without the files of a run's folder, a fit or an exported validation set. A run's dataset stays."""
    outputs = cache(read_outputs)

    def is_record(file: Path) -> bool:
        here = outputs(file.parent)
        if any(file.name in here[kind].files for kind in here.keys() - _OF_DOCUMENTS):
            return True
        in_run = any(RUN in outputs(up) for up in file.parents[:3]) and not here.keys() & _OF_DOCUMENTS
        return in_run and (file.suffix == ".json" or suffix(file.name) not in FORMATS)

    return [file for file in files if not is_record(Path(file))]


def split_outputs(files: list[str]) -> tuple[list[str], list[str]]:
    """Of the data under one source: the least derived files, and the outputs that were made from other data.

    The least derived are the originals, else annotated copies, else datasets. An output that was made from documents
    that are read anyway is in neither list, since no document is lost with it.
    """
    outputs = cache(read_outputs)

    @cache
    def derivation(folder: Path) -> tuple[int, bool]:
        """How many outputs the folder lies in, and whether it is a selection."""
        above = derivation(folder.parent)[0] if folder != folder.parent else 0
        kinds = outputs(folder).keys() & _OF_DOCUMENTS
        return above + bool(kinds), DATASET in kinds

    def home(file: str) -> Path:
        """The folder of the file's output, which is the next one up for a domain's shard."""
        folder = Path(file).parent
        above = outputs(folder.parent).get(DATASET)
        return folder.parent if above and f"{folder.name}/{Path(file).name}" in above.files else folder

    ranks = {file: derivation(home(file)) for file in files}
    least = min(ranks.values(), default=None)
    kept = [file for file in files if ranks[file] == least]
    homes = set(map(home, kept))
    for folder in homes:
        if any(entry.unfinished for kind, entry in outputs(folder).items() if kind in _OF_DOCUMENTS):
            raise QuadmixError(f"{folder} is unfinished. Repeat the command that writes it.")
    origin = cache(_origin)
    covered = {os.path.realpath(file) for file in files}
    covered = covered.union(*(origin(folder)[0] for folder in homes if least == (1, False)))

    @cache
    def copies(folder: Path) -> set[Path]:
        inputs, names = origin(folder)
        return {folder / name for name in names} if inputs <= covered else set()

    return kept, [file for file in files if ranks[file] != least and Path(file) not in copies(home(file))]


def _origin(folder: Path) -> tuple[set[str], set[str]]:
    """The real paths of an output's inputs, and the names of its files."""
    with suppress(*UNREADABLE):
        manifest = read_json(folder / MANIFEST)
        inputs = (entry if isinstance(entry, str) else entry["path"] for entry in manifest["inputs"])
        return set(map(os.path.realpath, inputs)), {entry["name"] for entry in manifest["files"]}
    return set(), set()
