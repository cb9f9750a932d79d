"""A folder of shards with a manifest: a dataset, or an annotated corpus.

The shards are built in a hidden work folder that outlasts a kill, so that a rerun keeps the finished ones. The manifest
is published last, so a folder that has one is complete.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import pyarrow as pa

from quadmix.config.defaults import MANIFEST
from quadmix.dataset.formats import FORMATS
from quadmix.errors import QuadmixError
from quadmix.io.output import Output, check_version, read_outputs
from quadmix.io.record import ANNOTATED, DATASET, START, UNREADABLE, checksum
from quadmix.io.storage import locked, naming_full_disk, read_json, remove_partials, remove_tree, write_json

VERSION = 2
CONTAMINATED = "_contaminated.json"
_WORK = ".quadmix-work"
_DATA_SUFFIXES = tuple(suffix for format in FORMATS.values() for suffix in format.suffixes)

Manifest = dict[str, Any]


def check_folder(folder: Path, kind: str = DATASET) -> None:
    """Refuse a folder with files from elsewhere that would be overwritten, or that a trainer would read too."""
    if folder.exists() and not folder.is_dir():
        raise QuadmixError(f"{folder} is a file. Give -o a folder.")
    check_version(folder / MANIFEST, VERSION)
    if others := read_outputs(folder).keys() & {DATASET, ANNOTATED} - {kind}:
        raise QuadmixError(f"{folder} holds another command's {others.pop()}. Choose another output folder.")
    data = sorted(path.name for path in folder.glob("[!.]*") if path.name.endswith(_DATA_SUFFIXES))
    Output(folder, kind).check(MANIFEST, CONTAMINATED, *data)


def write_folder(folder: Path, kind: str, key: str, build: Callable[[Path], Manifest]) -> Manifest:
    """The manifest of the output named `key`. Unless the folder holds it, `build` writes its files in a work folder."""
    check_folder(folder, kind)
    with locked(folder):
        if (manifest := _current_manifest(folder, key)) is None:
            remove_partials(folder)
            resumed, work = (folder / _WORK).exists(), _work_folder(folder, key)
            try:
                manifest = build(work)
            except (pa.ArrowInvalid, pa.ArrowIOError, EOFError, BadZipFile) as error:
                if not resumed or isinstance(error, QuadmixError) or getattr(error, "errno", None):
                    raise
                raise QuadmixError(
                    f"The unfinished work in {work.parent} cannot be read ({error}). Delete that folder and run again."
                ) from error
            _publish(Output(folder, kind), work, manifest)
        with suppress(OSError):
            remove_tree(folder / _WORK)
    return manifest


def describe_file(path: Path) -> dict[str, Any]:
    return {"name": path.name, "bytes": path.stat().st_size, "sha256": checksum(path)["sha256"]}


def _current_manifest(folder: Path, key: str) -> Manifest | None:
    """The manifest, if it has this key and its files are unchanged. Only those that are newer than it are hashed."""

    def is_unchanged(entry: dict[str, Any]) -> bool:
        stat = (path := folder / entry["name"]).stat()
        return stat.st_size == entry["bytes"] and (
            stat.st_mtime_ns <= written or checksum(path)["sha256"] == entry["sha256"]
        )

    with suppress(*UNREADABLE):
        manifest, written = read_json(folder / MANIFEST), (folder / MANIFEST).stat().st_mtime_ns
        if manifest["key"] == key and all(map(is_unchanged, manifest["files"])):
            return manifest
    return None


def _work_folder(folder: Path, key: str) -> Path:
    """Keeps what an interrupted command finished of this output, and nothing of any other."""
    for other in (folder / _WORK).glob("*/"):
        if other.name != key:
            remove_tree(other)
    work = folder / _WORK / key
    with naming_full_disk(folder):
        work.mkdir(parents=True, exist_ok=True)
    for path in work.iterdir():
        if path.is_file() and (path.name.startswith(".") or _is_damaged(path)):
            path.unlink(missing_ok=True)  # every job does again what it finds missing
    return work


def _is_damaged(path: Path) -> bool:
    try:
        return not path.stat().st_size or (path.suffix == ".json" and read_json(path) is None)
    except QuadmixError:
        return True


def _publish(output: Output, work: Path, manifest: Manifest) -> None:
    check_folder(output.folder, output.kind)
    for entry in manifest["files"]:
        if (path := work / entry["name"]).stat().st_size != entry["bytes"]:
            path.unlink()
            raise QuadmixError(f"{path} was damaged after it was written. Run the command again to replace it.")
    write_json(work / MANIFEST, manifest)
    output.publish(work, {entry["name"]: START for entry in manifest["files"]} | {MANIFEST: START}, whole=True)
