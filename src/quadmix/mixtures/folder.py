"""The folder that a fit writes."""

import hashlib
from pathlib import Path
from typing import Any

from quadmix.errors import QuadmixError
from quadmix.io.storage import atomic, locked, read_json, sync_folder, write_json

_FORMAT, _VERSION = "quadmix-fit", 1
_SUMMARY = "fit.json"
_TABLES = ("mixture.csv", "cross_validation.csv", "predictions.csv")


def write_fit(folder: Path, result: dict[str, Any], tables: dict[str, bytes]) -> dict[str, str]:
    """Replace an earlier fit's files and nothing else. The summary holds the hashes that tell them apart."""
    with locked(folder):
        _replace(folder, result, tables)
    return {Path(name).stem: str(folder / name) for name in (_SUMMARY, *tables)}


def _replace(folder: Path, result: dict[str, Any], tables: dict[str, bytes]) -> None:
    summary = folder / _SUMMARY
    earlier = read_json(summary) if summary.exists() else {"format": _FORMAT}
    if not isinstance(earlier, dict) or earlier.get("format") != _FORMAT:
        raise QuadmixError(f"{summary} was not written by quadmix fit. Move it, or choose another folder.")
    if earlier.get("version", _VERSION) > _VERSION:
        raise QuadmixError(f"{summary} was written by a newer quadmix. Upgrade, or choose another folder.")
    hashes = {name: _digest(content) for name, content in tables.items()}
    known = [hashes, earlier.get("sha256", {}), earlier.get("replacing", {})]
    replaced = []
    for path in (folder / name for name in _TABLES if (folder / name).exists()):
        if _digest(path.read_bytes()) in [listed.get(path.name) for listed in known]:
            replaced.append(path)
        elif path.name in tables:
            raise QuadmixError(f"{path} is not as quadmix fit left it. Move it, or choose another folder.")
    # Until its tables are in place, the summary holds no result, and only says which files are ours.
    header = {"format": _FORMAT, "version": _VERSION}
    old = {path.name: _digest(path.read_bytes()) for path in replaced}
    write_json(summary, header | {"unfinished": True, "sha256": hashes, "replacing": old})
    sync_folder(folder)
    for path in replaced:
        path.unlink()
    for name, content in tables.items():
        with atomic(folder / name) as partial:
            partial.write_bytes(content)
    sync_folder(folder)
    write_json(summary, header | result | {"sha256": hashes})


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
