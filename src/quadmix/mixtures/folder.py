"""The folder that a fit writes: its tables, and `fit.json` once they are all in place."""

from pathlib import Path
from typing import Any

from quadmix.io.output import Output, check_version
from quadmix.io.record import ALL, FIT, START, checksum
from quadmix.io.storage import atomic, locked, write_json

_VERSION, _SUMMARY = 1, "fit.json"


def write_fit(folder: Path, result: dict[str, Any], tables: dict[str, bytes]) -> dict[str, str]:
    """Replace an earlier fit's files and nothing else. Returns the paths, by their names without the suffix."""
    output = Output(folder, FIT)
    with locked(folder), output.staging() as stage:
        check_version(folder / _SUMMARY, _VERSION)
        for name, content in tables.items():
            with atomic(stage / name) as partial:
                partial.write_bytes(content)
        hashes = {name: checksum(stage / name)["sha256"] for name in tables}
        write_json(stage / _SUMMARY, {"format": "quadmix-fit", "version": _VERSION} | result | {"sha256": hashes})
        output.publish(stage, dict.fromkeys(tables, ALL) | {_SUMMARY: START}, whole=True)
    return {Path(name).stem: str(folder / name) for name in (_SUMMARY, *tables)}
