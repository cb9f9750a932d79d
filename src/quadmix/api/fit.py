"""`quadmix fit`: the regression and the search, on runs trained elsewhere."""

from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from quadmix.base.arrays import Floats
from quadmix.base.messages import first_few
from quadmix.config.commands import FitConfig
from quadmix.config.model import command
from quadmix.config.named_values import parse_task_weights
from quadmix.errors import QuadmixError
from quadmix.io.spreadsheet import to_csv
from quadmix.mixtures.folder import write_fit
from quadmix.mixtures.law import fit_law, held_out_predictions
from quadmix.mixtures.optimum import best_mixture
from quadmix.mixtures.summary import cautions, summarise
from quadmix.mixtures.tables import Runs, read_candidates, read_runs
from quadmix.results import FitResult
from quadmix.search.limits import ShareLimits


@command(FitConfig)
def fit(config: FitConfig) -> FitResult:
    """Fit each loss to the runs' domain shares, and find the best mixture within the limits.

    With `output`, also write the result and the predictions for the mixtures in `predict` to that folder.
    """
    predict, output = config.predict, config.output
    if predict is not None and output is None:
        raise QuadmixError("Predictions are written to a folder. Give -o with --predict.")
    notes: list[str] = []
    runs = read_runs(Path(str(config.mixtures)), Path(str(config.losses)), notes)
    candidates = None if predict is None else read_candidates(Path(str(predict)), runs, notes)
    limits = _hold_unvaried(ShareLimits.parse(config.min_share, config.max_share, runs.domains), runs, notes)
    weights = parse_task_weights(config.task_weight, runs.tasks)
    if not weights.any():
        raise QuadmixError("--task-weight gives every loss a weight of 0. Give at least one a positive weight.")
    weights /= weights.sum()
    if not (np.nanmax(runs.losses, axis=0) > np.nanmin(runs.losses, axis=0))[weights > 0].any():
        raise QuadmixError(f"Every run in {config.losses} has the same losses, so no mixture is best. Check the table.")

    # The matrices are small: on a busy machine, BLAS threads that wait for each other cost ten times the work.
    with threadpool_limits(1, "blas"):
        law = fit_law(runs.shares, runs.losses)
        held_out = held_out_predictions(runs.shares, runs.losses, config.seed)
        best = best_mixture(law, weights, limits)
    result = summarise(runs, law, held_out, weights, limits, best)
    result["notes"] = notes + cautions(result)

    if output is not None:
        tables = {
            "mixture.csv": to_csv([runs.id_column, *runs.domains], [["best", *best]]),
            "cross_validation.csv": _loss_table(runs.id_column, runs.ids, runs.tasks, held_out),
        }
        if candidates is not None:
            id_column, ids, shares = candidates
            tables["predictions.csv"] = _loss_table(id_column, ids, runs.tasks, law.predict(shares))
        result["files"] = write_fit(Path(output), result, tables)
    return FitResult(result)


def _hold_unvaried(limits: ShareLimits, runs: Runs, notes: list[str]) -> ShareLimits:
    """The runs say nothing about a domain whose share never changes, so it keeps that share if the limits allow."""
    unvaried = np.ptp(runs.shares, axis=0) < 1e-6 + 0.02 * runs.shares.mean(axis=0)  # rescaled rows differ a little
    if not unvaried.any() or unvaried.all():
        return limits
    share = runs.shares.mean(axis=0).clip(limits.low, limits.high)
    held = ShareLimits(np.where(unvaried, share, limits.low), np.where(unvaried, share, limits.high))
    possible = held.low.sum() <= 1 <= held.high.sum()
    names = first_few(np.array(runs.domains)[unvaried].tolist())
    outcome = "They stay as near that share as the limits allow" if possible else "Their new shares are a guess"
    notes.append(f"Some domains have the same share in every run: {names}. {outcome}.")
    return held if possible else limits


def _loss_table(id_column: str, ids: list[str], tasks: list[str], losses: Floats) -> bytes:
    return to_csv([id_column, *tasks], ([run, *row] for run, row in zip(ids, losses.tolist(), strict=True)))
