"""A run after `prepare`: search, verdict, write, report. Each stage reuses the work that it finds in the folder."""

from quadmix.config.saving import SavedCommand
from quadmix.experiment.base_stages import forgetting_sets, untouched_arm, with_forgetting, with_learning_rate
from quadmix.experiment.effects import add_effects, effect_sets
from quadmix.experiment.prepare import PreparedRun, open_folder
from quadmix.experiment.report import report
from quadmix.experiment.search import Searched, search
from quadmix.experiment.shared_base import with_shared_base
from quadmix.experiment.verdict import Judged, verdict
from quadmix.experiment.write import write
from quadmix.results import RunResult


def run_stages(run: PreparedRun, saved: SavedCommand) -> RunResult:
    with open_folder(run, saved):
        run = with_shared_base(with_learning_rate(run))
        searched = search(run)
        judged = judge_run(run, searched)
        run = with_forgetting(run, judged.trials)
        written = write(judged.recipe, run)
        result = report(run, searched, judged, written, saved.lines)
        judged.discard_checkpoints()
        return result


def compare_stages(run: PreparedRun, saved: SavedCommand) -> RunResult:
    """The same without the search and the dataset."""
    with open_folder(run, saved):
        run = with_learning_rate(run)
        judged = judge_run(run, None)
        run = with_forgetting(run, judged.trials)
        result = report(run, None, judged, None, saved.lines)
        judged.discard_checkpoints()
        return result


def judge_run(run: PreparedRun, searched: Searched | None) -> Judged:
    sets = effect_sets(run)
    # Proxies that may keep no weights are scored as they are trained. Ours wait, so that stopped arms cost nothing.
    at_once = run.base or run.runner.engine.trainer
    also_scored = [*sets.keep_in(run.runner.folder), *forgetting_sets(run)] if at_once else []
    recipes, allows = (searched.recipes, searched.allows) if searched else ({}, lambda _: True)
    judged = verdict(recipes, run, untouched_arm(run), also_scored, allows)
    add_effects(run, sets, judged)
    return judged
