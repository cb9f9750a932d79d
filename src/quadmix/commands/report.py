"""`quadmix report`."""

from pathlib import Path
from typing import Any

from jinja2 import UndefinedError

from quadmix.errors import QuadmixError
from quadmix.experiment.folder import RESULT, RunFolder
from quadmix.reporting.page import EVIDENCE, PAGE, write_page


def report(run: str | Path) -> dict[str, Any]:
    """Write a finished run's `report.html` again, from its folder alone. Returns the result, with today's paths."""
    folder = RunFolder(Path(run).absolute())
    result, evidence = folder.read(RESULT), folder.read(EVIDENCE)
    try:
        paths = {name: str(folder.path / Path(result[name]).name) for name in ("dataset", "recipe", "held_out_ids")}
        write_page(folder.path / PAGE, result, evidence)
    except (UndefinedError, KeyError, TypeError) as error:
        raise QuadmixError(
            f"{RESULT} or {EVIDENCE} in {run} is damaged ({error}). Repeat the run's command, which writes both again."
        ) from None
    return result | paths | {"report": str(folder.path / PAGE)}
