"""`quadmix report`."""

from pathlib import Path

from jinja2 import UndefinedError

from quadmix.config.commands import ReportConfig
from quadmix.config.model import command
from quadmix.errors import QuadmixError
from quadmix.experiment.folder import RESULT, RunFolder
from quadmix.io.storage import locked
from quadmix.reporting.page import EVIDENCE, PAGE, write_page
from quadmix.results import RunResult


@command(ReportConfig)
def report(config: ReportConfig) -> RunResult:
    """Write a finished run's `report.html` again, from its folder alone. Returns the result, with today's paths."""
    folder = RunFolder(Path(config.run).absolute())
    folder.read(RESULT)  # before the lock makes a folder of a wrong path
    with locked(folder.path):
        result, evidence = folder.read_finished(EVIDENCE)
        try:
            names = ("dataset", "recipe", "held_out_ids")
            paths = {name: str(folder.path / Path(result[name]).name) for name in names if name in result}
            with folder.writing(PAGE) as page:
                write_page(page, result, evidence)
        except (UndefinedError, KeyError, TypeError) as error:
            raise QuadmixError(
                f"{RESULT} or {EVIDENCE} in {config.run} is damaged ({error}). Repeat the run, which writes both."
            ) from None
    return RunResult(result | paths, report=str(folder.path / PAGE))
