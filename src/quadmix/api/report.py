"""`quadmix report`."""

from pathlib import Path
from typing import Any

from jinja2 import UndefinedError

from quadmix.errors import QuadmixError
from quadmix.experiment.folder import RESULT, RunFolder
from quadmix.io.storage import locked
from quadmix.reporting.page import EVIDENCE, PAGE, write_page


def report(run: str | Path) -> dict[str, Any]:
    """Write a finished run's `report.html` again, from its folder alone. Returns the result, with today's paths."""
    folder = RunFolder(Path(run).absolute())
    folder.read(RESULT)  # before the lock makes a folder of a wrong path
    with locked(folder.path):
        result, evidence = folder.read_finished(EVIDENCE)
        folder.check_own(PAGE)
        try:
            names = ("dataset", "recipe", "held_out_ids")
            paths = {name: str(folder.path / Path(result[name]).name) for name in names}
            write_page(folder.path / PAGE, result, evidence)
        except (UndefinedError, KeyError, TypeError) as error:
            raise QuadmixError(
                f"{RESULT} or {EVIDENCE} in {run} is damaged ({error}). Repeat the run's command, which writes both."
            ) from None
    return result | paths | {"report": str(folder.path / PAGE)}
