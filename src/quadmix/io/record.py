"""What a folder's record says of each output, and the same for folders that have no record.

Those were written before there were records, or were copied without their hidden files. Their entries are worked out
from the summaries that lie in them: a manifest, `run.json`, `fit.json` or a dataset card.
"""

import hashlib
import html
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from quadmix.config.defaults import MANIFEST
from quadmix.errors import QuadmixError
from quadmix.io.storage import fingerprint, read_json

DATASET, ANNOTATED, RUN, FIT = "dataset", "annotated corpus", "run", "fit"
VALSET = "validation set {}"  # by name, since a folder may hold several

# How many of a file's bytes must be unchanged for it to be replaced. A file that users edit needs ALL. Any other needs
# only its START, so that it is written again if it is cut short.
ALL, START = None, 256
UNREADABLE = (QuadmixError, OSError, KeyError, TypeError, AttributeError)  # absent, damaged or someone else's


class Checksum(TypedDict):
    length: int | None
    sha256: str


@dataclass
class Entry:
    files: dict[str, list[Checksum]]  # while a file is being replaced, it has the old checksum and the new
    unfinished: bool = False  # the folder may hold old and new files together


def checksum(path: Path, length: int | None = ALL) -> Checksum:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256") if length is None else hashlib.sha256(file.read(length))
    return Checksum(length=length, sha256=digest.hexdigest())


def infer_entries(folder: Path) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for infer in (_shards, _run, _fit, _cards):
        with suppress(*UNREADABLE):
            entries.update(infer(folder))
    return entries


def _shards(folder: Path) -> Iterator[tuple[str, Entry]]:
    """Any change to a shard that the manifest lists is damage. A journal listed them while there was no manifest."""
    journal = folder / ".quadmix-work" / "journal.json"
    any_bytes = [Checksum(length=0, sha256=hashlib.sha256().hexdigest())]
    files = dict.fromkeys(read_json(journal) if journal.exists() else [], any_bytes)
    if not (folder / MANIFEST).exists():
        yield ANNOTATED if "part-00000.parquet" in files else DATASET, Entry(files, unfinished=True)
    elif (manifest := read_json(folder / MANIFEST))["quadmix"] and manifest["key"]:
        files |= {entry["name"]: any_bytes for entry in manifest["files"]}
        yield manifest.get("kind", DATASET), Entry(files | {MANIFEST: [checksum(folder / MANIFEST, START)]})


def _run(folder: Path) -> Iterator[tuple[str, Entry]]:
    """A recipe or a list of ids was marked by a step that is named after its content."""
    if not read_json(folder / "run.json")["quadmix_run"]:
        return
    files = {}
    for name in ("run.json", "result.json", "report.json", "recipe.json", "held_out_ids.json"):
        with suppress(*UNREADABLE):
            content = read_json(folder / name)
            if (folder / "steps" / f"{fingerprint(name, content)}.json").exists():
                files[name] = [checksum(folder / name)]
            elif content["quadmix_run"]:
                files[name] = [checksum(folder / name, START)]
    if (page := folder / "report.html").is_file() and b"<title>quadmix report" in page.read_bytes():
        files[page.name] = [checksum(page, START)]
    yield RUN, Entry(files)


def _fit(folder: Path) -> Iterator[tuple[str, Entry]]:
    if (summary := read_json(folder / "fit.json"))["format"] == "quadmix-fit":
        files = {"fit.json": [checksum(folder / "fit.json", START)]}
        for name, digest in [*summary.get("sha256", {}).items(), *summary.get("replacing", {}).items()]:
            files.setdefault(name, []).append(Checksum(length=ALL, sha256=digest))
        yield FIT, Entry(files)


def _cards(folder: Path) -> Iterator[tuple[str, Entry]]:
    """A card ended with its set's name and its own fingerprint. It names the set's files, but has no checksums."""
    for path in folder.glob("*README.md") if (folder / "README.md").exists() else []:
        text = path.read_text(encoding="utf-8", errors="replace")
        if mark := re.search(r"\n\n<!-- quadmix_valset: (.*) (\w+) -->\n", text):
            names = re.findall(r"(?m)^\| (.+?\.(?:valset|pt|parquet)) \|", text)
            unedited = mark.end() == len(text) and mark[2] == fingerprint(text[: mark.start()])
            files: dict[str, list[Checksum]] = {html.unescape(name): [] for name in names}
            files[path.name] = [checksum(path)] if unedited else []
            yield VALSET.format(html.unescape(mark[1])), Entry(files)
