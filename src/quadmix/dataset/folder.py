"""A folder of shards with a manifest: a dataset, or an annotated corpus.

The shards are built in a hidden work folder that outlasts a kill, so that a rerun keeps the finished ones. The manifest
is published last, so a folder that has one is complete.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import pyarrow as pa

from quadmix.config.defaults import MANIFEST
from quadmix.dataset.blend import blend_files
from quadmix.dataset.formats import FORMATS
from quadmix.errors import QuadmixError
from quadmix.io.output import Output, check_version, read_outputs, staged
from quadmix.io.record import ALL, ANNOTATED, DATASET, START, UNREADABLE, checksum
from quadmix.io.storage import atomic, locked, naming_full_disk, read_json, remove_partials, remove_tree, write_json

VERSION = 2
CONTAMINATED = "_contaminated.json"
_WORK = ".quadmix-work"
_DATA_SUFFIXES = tuple(suffix for format in FORMATS.values() for suffix in format.suffixes)

Manifest = dict[str, Any]


def check_folder(folder: Path, kind: str = DATASET, subfolders: Sequence[str] = ()) -> None:
    """Refuse a folder with files from elsewhere that would be overwritten, or that a trainer would read too."""
    if folder.exists() and not folder.is_dir():
        raise QuadmixError(f"{folder} is a file. Give -o a folder.")
    check_version(folder / MANIFEST, VERSION)
    if others := read_outputs(folder).keys() & {DATASET, ANNOTATED} - {kind}:
        raise QuadmixError(f"{folder} holds another command's {others.pop()}. Choose another output folder.")
    paths = [path for name in ("", *subfolders) for path in (folder / name).glob("[!.]*")]
    taken = [path for path in paths if path.name.endswith(_DATA_SUFFIXES) or path.stem == "_blend"]
    taken += [folder / name for name in subfolders if (folder / name).is_file()]
    names = sorted(path.relative_to(folder).as_posix() for path in taken)
    Output(folder, kind).check(MANIFEST, CONTAMINATED, *names)


def write_folder(folder: Path, kind: str, key: str, build: Callable[[Path], Manifest]) -> Manifest:
    """The manifest of the output named `key`. Unless the folder holds it, `build` writes its files in a work folder."""
    check_folder(folder, kind)
    output = Output(folder, kind)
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
            _publish(output, work, manifest)
        elif not all(_holds(folder / name, text) for name, text in blend_files(folder, manifest).items()):
            with output.staging() as stage:  # the dataset has been moved
                output.publish(stage, _stage_blend(folder, stage, manifest))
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
    subfolders = {entry["name"].rpartition("/")[0] for entry in manifest["files"]} - {""}
    check_folder(output.folder, output.kind, sorted(subfolders))
    for entry in manifest["files"]:
        if (path := staged(work, entry["name"])).stat().st_size != entry["bytes"]:
            path.unlink()
            raise QuadmixError(f"{path} was damaged after it was written. Run the command again to replace it.")
    write_json(work / MANIFEST, manifest)
    shards = {entry["name"]: START for entry in manifest["files"]}
    output.publish(work, shards | _stage_blend(output.folder, work, manifest) | {MANIFEST: START}, whole=True)


def _stage_blend(folder: Path, stage: Path, manifest: Manifest) -> dict[str, int | None]:
    for name, content in (files := blend_files(folder, manifest)).items():
        with atomic(stage / name) as partial:
            partial.write_bytes(content)
    return dict.fromkeys(files, ALL)


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content
