"""Telling a corpus from what quadmix has written inside its folder."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from quadmix import defaults
from quadmix.errors import QuadmixError

_JOURNAL = ".quadmix-work/journal.json"  # it stands in for the manifest while a dataset's files are swapped in
_FIT_FILES = ("fit.json", "mixture.csv", "cross_validation.csv", "predictions.csv")


def without_outputs(files: list[str]) -> list[str]:
    """Of the files found under one source, those least derived: originals, else annotated copies, else datasets."""
    start = cache(_start)

    @cache
    def derivation(folder: Path) -> tuple[int, bool]:
        """How many outputs the folder lies in, and whether it is a selection."""
        above = derivation(folder.parent)[0] if folder != folder.parent else 0
        if not (start(folder / defaults.MANIFEST) or start(folder / _JOURNAL)):
            return above, False
        return above + 1, b'"annotated corpus"' not in start(folder / defaults.MANIFEST)

    def is_record(file: Path) -> bool:
        """Part of a run's folder, a fit or an exported validation set."""
        if file.suffix == ".json" and any(b'"quadmix_run"' in start(up / "run.json") for up in file.parents[:3]):
            return True
        if file.name in _FIT_FILES and b'"quadmix-fit"' in start(file.with_name("fit.json")):
            return True
        card = start(file.with_name("README.md")) + start(file.with_name(f"{file.stem}.README.md"))
        return b"built by quadmix" in card and f"| {file.name} |".encode() in card

    ranks = {file: derivation(Path(file).parent) for file in files if not is_record(Path(file))}
    least = min(ranks.values(), default=None)
    kept = [file for file, rank in ranks.items() if rank == least]
    for folder in {Path(file).parent for file in kept}:
        if start(folder / _JOURNAL) and not start(folder / defaults.MANIFEST):
            raise QuadmixError(f"{folder} is unfinished. Repeat the command that writes it.")
    return kept


def _start(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(4096)
    return b""
