"""A run after `prepare`: search, verdict, write, report. Each stage reuses the work that it finds in the folder."""

from quadmix.config.saving import SavedCommand
from quadmix.experiment.prepare import PreparedRun, open_folder
from quadmix.experiment.report import report
from quadmix.experiment.search import search
from quadmix.experiment.verdict import verdict
from quadmix.experiment.write import write
from quadmix.results import RunResult


def run_stages(run: PreparedRun, saved: SavedCommand) -> RunResult:
    with open_folder(run, saved):
        searched = search(run)
        judged = verdict(searched.recipes, run.runner, run.plan, run.space, run.target)
        written = write(judged.recipe, run)
        return report(run, searched, judged, written, saved.lines)
