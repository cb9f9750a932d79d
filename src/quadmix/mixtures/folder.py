"""The folder that a fit writes."""

import hashlib
from pathlib import Path
from typing import Any

from quadmix.errors import QuadmixError
from quadmix.storage import atomic, read_json, write_json

_FORMAT, _VERSION = "quadmix-fit", 1
_SUMMARY = "fit.json"
_TABLES = ("mixture.csv", "cross_validation.csv", "predictions.csv")


def write_fit(folder: Path, result: dict[str, Any], tables: dict[str, bytes]) -> dict[str, str]:
    """Replace an earlier fit's files and nothing else. The summary holds the hashes that tell them apart."""
    summary = folder / _SUMMARY
    earlier = read_json(summary) if summary.exists() else {"format": _FORMAT}
    if not isinstance(earlier, dict) or earlier.get("format") != _FORMAT:
        raise QuadmixError(f"{summary} was not written by quadmix fit. Move it, or choose another folder.")
    if earlier.get("version", _VERSION) > _VERSION:
        raise QuadmixError(f"{summary} was written by a newer quadmix. Upgrade, or choose another folder.")
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in tables.items()}
    replaced = []
    for path in (folder / name for name in _TABLES if (folder / name).exists()):
        if hashlib.sha256(path.read_bytes()).hexdigest() in (
            hashes.get(path.name),
            earlier.get("sha256", {}).get(path.name),
        ):
            replaced.append(path)
        elif path.name in tables:
            raise QuadmixError(f"{path} is not as quadmix fit left it. Move it, or choose another folder.")
    for path in (*replaced, summary):  # the summary comes back last, so a folder that has it is whole
        path.unlink(missing_ok=True)
    for name, content in tables.items():
        with atomic(folder / name) as partial:
            partial.write_bytes(content)
    write_json(summary, {"format": _FORMAT, "version": _VERSION, **result, "sha256": hashes})
    return {Path(name).stem: str(folder / name) for name in (_SUMMARY, *tables)}
