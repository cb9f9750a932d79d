"""The folder that a fit writes: its tables, and `fit.json` once they are all in place."""

from pathlib import Path
from typing import Any

from quadmix.base.messages import first_few
from quadmix.errors import QuadmixError
from quadmix.io.output import Output, check_version
from quadmix.io.record import ALL, FIT, START, checksum
from quadmix.io.storage import atomic, locked, write_json
from quadmix.mixtures.tables import Runs, Sheet

_VERSION, _SUMMARY = 2, "fit.json"
PROPOSALS, ALL_RUNS = "proposals.csv", "runs.csv"
PROPOSED = "mix-"  # the start of a proposal's id


def write_fit(folder: Path, result: dict[str, Any], tables: dict[str, bytes]) -> dict[str, str]:
    """Replace an earlier fit's files and nothing else. Returns the paths, by their names without the suffix.

    Earlier proposals stay until new ones come, since they may be the only record of what was trained.
    """
    output = Output(folder, FIT)
    with locked(folder), output.staging() as stage:
        check_version(folder / _SUMMARY, _VERSION)
        earlier = [name for name in (PROPOSALS, ALL_RUNS) if name in output.files() and (folder / name).is_file()]
        tables = tables | {
            name: (folder / name).read_bytes() for name in earlier if name not in tables and output.may_replace(name)
        }
        for name, content in tables.items():
            with atomic(stage / name) as partial:
                partial.write_bytes(content)
        hashes = {name: checksum(stage / name)["sha256"] for name in tables}
        write_json(stage / _SUMMARY, {"format": "quadmix-fit", "version": _VERSION} | result | {"sha256": hashes})
        output.publish(stage, dict.fromkeys(tables, ALL) | {_SUMMARY: START}, whole=True)
    return {Path(name).stem: str(folder / name) for name in (_SUMMARY, *tables)}


def check_no_run_is_lost(folder: Path, runs: Runs) -> None:
    """New proposals replace the folder's list of runs. Only the last ones may drop out, and only if never trained."""
    if not all((folder / name).is_file() for name in (PROPOSALS, ALL_RUNS)):
        return
    Output(folder, FIT).check(PROPOSALS, ALL_RUNS)
    last, every = (Sheet.read(folder / name).column(0) for name in (PROPOSALS, ALL_RUNS))
    spare = set(last) - set(runs.unlisted)
    if lost := sorted({run for run in every if run.startswith(PROPOSED)} - spare - set(runs.listed.ids)):
        raise QuadmixError(
            f"{folder / ALL_RUNS} has earlier proposals that would be lost: {first_few(lost)}. Give it as --mixtures, "
            "or choose another output folder."
        )
