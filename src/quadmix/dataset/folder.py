"""The output folder: whose files are in it, whether they are current, and swapping in new ones.

Work goes on in a hidden folder. The manifest is removed first and written last, so a folder with one is complete.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import pyarrow as pa

from quadmix.config.defaults import MANIFEST
from quadmix.config.options import FORMATS
from quadmix.dataset.formats import find_format
from quadmix.errors import QuadmixError
from quadmix.io.storage import locked, naming_full_disk, read_json, remove_tree, sync_folder, write_json

VERSION = 2
CONTAMINATED = "_contaminated.json"
_DATASET = "dataset"  # the kind of output, where a manifest names no other
_WORK = ".quadmix-work"
_JOURNAL = "journal.json"  # names the files that are ours while there is no manifest
_DATA_SUFFIXES = tuple({suffix for name in FORMATS for suffix in find_format(name).suffixes})


@contextmanager
def claimed(folder: Path, kind: str = _DATASET) -> Iterator[None]:
    """Hold the folder against other commands."""
    check_folder(folder, kind)
    with locked(folder):
        resumed = (folder / _WORK).exists()
        try:
            yield
        except (pa.ArrowInvalid, pa.ArrowIOError, EOFError, BadZipFile) as error:
            if not resumed or isinstance(error, QuadmixError) or getattr(error, "errno", None):
                raise
            raise QuadmixError(
                f"The unfinished work in {folder / _WORK} cannot be read ({error}). Delete that folder and run again."
            ) from error


def check_folder(folder: Path, kind: str = _DATASET) -> None:
    """Refuse a folder with files from elsewhere that would be overwritten, or that a trainer would read too."""
    if folder.exists() and not folder.is_dir():
        raise QuadmixError(f"{folder} is a file. Give -o a folder.")
    if (manifest := _manifest(folder)) and (held := manifest.get("kind", _DATASET)) != kind:
        raise QuadmixError(f"{folder} holds another command's {held}. Choose another output folder.")
    ours = _owned(folder)
    for path in sorted(folder.glob("[!.]*")):
        if path.name not in ours and (path.name == CONTAMINATED or path.name.endswith(_DATA_SUFFIXES)):
            raise QuadmixError(f"{path} is not part of a quadmix dataset. Move it, or choose another output folder.")


def current_manifest(folder: Path, key: str) -> dict[str, Any] | None:
    """The manifest, if the folder holds the output named `key`, whole and unchanged."""
    manifest = _manifest(folder)
    if manifest is None or manifest["key"] != key:
        return None
    written = (folder / MANIFEST).stat().st_mtime_ns
    for entry in manifest["files"]:
        path = folder / entry["name"]
        if not path.is_file() or path.stat().st_size != entry["bytes"]:
            return None
        if path.stat().st_mtime_ns > written and describe_file(path)["sha256"] != entry["sha256"]:
            return None
    with suppress(OSError):
        remove_tree(folder / _WORK)
    return manifest


def work_folder(folder: Path, key: str) -> Path:
    """Where the output named `key` is put together. What an interrupted command left of that output is kept."""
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


def describe_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"name": path.name, "bytes": path.stat().st_size, "sha256": digest}


def publish(folder: Path, work: Path, manifest: dict[str, Any]) -> None:
    """Replace the folder's dataset with the manifest's files, which lie in `work`."""
    check_folder(folder, manifest.get("kind", _DATASET))
    for entry in manifest["files"]:
        if (path := work / entry["name"]).stat().st_size != entry["bytes"]:
            path.unlink()
            raise QuadmixError(f"{path} was damaged after it was written. Run the command again to replace it.")
    old, new = _owned(folder), [entry["name"] for entry in manifest["files"]]
    write_json(work / MANIFEST, manifest)  # first, so that a full disk leaves the old dataset whole
    write_json(folder / _WORK / _JOURNAL, sorted({*old, *new}))
    sync_folder(folder / _WORK)
    (folder / MANIFEST).unlink(missing_ok=True)
    sync_folder(folder)
    for name in old:
        (folder / name).unlink(missing_ok=True)
    for name in new:
        (work / name).replace(folder / name)
    sync_folder(folder)
    (work / MANIFEST).replace(folder / MANIFEST)
    sync_folder(folder)
    remove_tree(folder / _WORK)


def _manifest(folder: Path) -> dict[str, Any] | None:
    path = folder / MANIFEST
    if not path.exists():
        return None
    try:
        manifest = read_json(path)
        if manifest["version"] > VERSION:
            raise QuadmixError(f"{path} was written by a newer quadmix. Upgrade it, or choose another output folder.")
        if manifest["key"] and all({"name", "bytes", "sha256"} <= entry.keys() for entry in manifest["files"]):
            return manifest
    except (KeyError, TypeError, AttributeError):
        pass
    raise QuadmixError(f"{path} is not a quadmix manifest. Move it, or choose another output folder.")


def _owned(folder: Path) -> set[str]:
    """The files in the folder that quadmix wrote."""
    manifest, journal = _manifest(folder), folder / _WORK / _JOURNAL
    listed = [entry["name"] for entry in manifest["files"]] if manifest else []
    listed += read_json(journal) if journal.exists() else []
    return {path.name for path in folder.glob("*")} & set(listed)
