"""`quadmix fit`: the regression and the search, on runs trained elsewhere."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from quadmix.errors import QuadmixError
from quadmix.mixtures.law import Floats, PooledLaw, fit_law
from quadmix.mixtures.optimum import best_mixture, distances, usual_distance
from quadmix.mixtures.sheet import to_csv
from quadmix.mixtures.tables import Runs, listed, read_candidates, read_runs
from quadmix.mixtures.validation import agreement, held_out_predictions
from quadmix.search.limits import NamedValues, ShareLimits, named_values
from quadmix.storage import atomic, read_json, write_json

_FORMAT, _VERSION = "quadmix-fit", 1
_SUMMARY = "fit.json"
_TABLES = ("mixture.csv", "cross_validation.csv", "predictions.csv")
_WEAK_R2 = 0.5
_SHARE_ROUNDING = 0.001  # RegMix's tables have three decimals
_HIGHER_IS_BETTER = re.compile(r"(?<![a-z])(acc|accuracy|f1|exact_match|pass@\d+)(?![a-z])", re.IGNORECASE)


def fit(
    mixtures: str | os.PathLike[str],
    losses: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str] | None = None,
    predict: str | os.PathLike[str] | None = None,
    min_share: NamedValues = None,
    max_share: NamedValues = None,
    task_weight: NamedValues = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Fit each loss to the runs' domain shares, and find the best mixture within the limits.

    With `output`, also write the result and the predictions for the mixtures in `predict` to that folder.
    """
    if predict is not None and output is None:
        raise QuadmixError("Predictions are written to a folder. Give `output` with `predict`.")
    notes: list[str] = []
    runs = read_runs(Path(mixtures), Path(losses), notes)
    candidates = None if predict is None else read_candidates(Path(predict), runs, notes)
    limits = _hold_unvaried(ShareLimits.parse(min_share, max_share, runs.domains), runs, notes)
    weights = named_values(task_weight, runs.tasks, 1.0, "--task-weight")
    if not weights.any():
        raise QuadmixError("--task-weight gives every loss a weight of 0. Give at least one a positive weight.")
    weights /= weights.sum()
    if not (np.nanmax(runs.losses, axis=0) > np.nanmin(runs.losses, axis=0))[weights > 0].any():
        raise QuadmixError(f"Every run in {losses} has the same losses, so no mixture is best. Check the table.")

    law = fit_law(runs.shares, runs.losses)
    held_out = held_out_predictions(runs.shares, runs.losses, seed)
    best = best_mixture(law, weights, limits)
    result = _summarise(runs, law, held_out, weights, limits, best)
    result["notes"] = notes + _cautions(result)

    if output is not None:
        tables = {
            "mixture.csv": to_csv([runs.id_column, *runs.domains], [["best", *best]]),
            "cross_validation.csv": _loss_table(runs.id_column, runs.ids, runs.tasks, held_out),
        }
        if candidates is not None:
            id_column, ids, shares = candidates
            tables["predictions.csv"] = _loss_table(id_column, ids, runs.tasks, law.predict(shares))
        result["files"] = _write(Path(output), result, tables)
    return result


def _hold_unvaried(limits: ShareLimits, runs: Runs, notes: list[str]) -> ShareLimits:
    """The runs say nothing about a domain whose share never changes, so it keeps that share if the limits allow."""
    unvaried = np.ptp(runs.shares, axis=0) < 1e-6 + 0.02 * runs.shares.mean(axis=0)  # rescaled rows differ a little
    if not unvaried.any() or unvaried.all():
        return limits
    share = runs.shares.mean(axis=0).clip(limits.low, limits.high)
    held = ShareLimits(np.where(unvaried, share, limits.low), np.where(unvaried, share, limits.high))
    possible = held.low.sum() <= 1 <= held.high.sum()
    names = listed(np.array(runs.domains)[unvaried].tolist())
    outcome = "They stay as near that share as the limits allow" if possible else "Their new shares are a guess"
    notes.append(f"Some domains have the same share in every run: {names}. {outcome}.")
    return held if possible else limits


def _summarise(
    runs: Runs, law: PooledLaw, held_out: Floats, weights: Floats, limits: ShareLimits, best: Floats
) -> dict[str, Any]:
    counted = weights > 0
    measured = runs.losses[:, counted] @ weights[counted]  # NaN for a run that lacks a counted loss
    fitted = law.predict(runs.shares)
    comparable = (
        measured if np.isfinite(measured).any() else np.where(np.isnan(runs.losses), fitted, runs.losses) @ weights
    )
    top = int(np.nanargmin(comparable))
    mean = runs.shares.mean(axis=0)
    at_best, at_mean = law.predict(np.stack([best, mean]))
    apart = distances(best, runs.shares)
    shares = {
        "share": best,
        "mean_share": mean,
        "best_run_share": runs.shares[top],
        "least_measured": runs.shares.min(axis=0),
        "most_measured": runs.shares.max(axis=0),
        "min_share": limits.low,
        "max_share": limits.high,
    }
    allowed = (limits.low - _SHARE_ROUNDING <= runs.shares[top]) & (runs.shares[top] <= limits.high + _SHARE_ROUNDING)
    return {
        "runs": len(runs.ids),
        "losses": {
            task: agreement(held_out[:, at], runs.losses[:, at])
            | {"weight": float(weights[at]), "predicted": float(at_best[at]), "predicted_at_mean": float(at_mean[at])}
            for at, task in enumerate(runs.tasks)
        },
        "objective": agreement(held_out[:, counted] @ weights[counted], measured)
        | {"predicted": float(at_best @ weights), "predicted_at_mean": float(at_mean @ weights)},
        "mixture": dict(zip(runs.domains, best.tolist(), strict=True)),
        "domains": {
            domain: {key: float(values[at]) for key, values in shares.items()} for at, domain in enumerate(runs.domains)
        },
        "best_run": {
            "id": runs.ids[top],
            "measured": float(measured[top]) if np.isfinite(measured[top]) else None,
            "predicted": float(fitted[top] @ weights),
            "within_limits": bool(allowed.all()),
        },
        "nearest_run": {
            "id": runs.ids[int(apart.argmin())],
            "distance": float(apart.min()),
            "usual_distance": usual_distance(runs.shares),
        },
    }


def _cautions(result: dict[str, Any]) -> list[str]:
    """Reasons to doubt the best mixture, gravest first."""
    cautions = []
    objective, best_run, domains = result["objective"], result["best_run"], result["domains"]
    counted = {task: figures for task, figures in result["losses"].items() if figures["weight"]}
    if scores := [task for task in counted if _HIGHER_IS_BETTER.search(task)]:
        cautions.append(
            f"Every column is minimised, but these look like scores: {listed(scores)}. Negate them, or set their "
            "--task-weight to 0."
        )
    if objective["r2"] is not None and objective["r2"] < _WEAK_R2:
        cautions.append(
            f"The fit predicts held-out runs poorly (R² {objective['r2']:.2f}), so do not rely on its best mixture. "
            "Add runs, or look for one that diverged."
        )
    elif weak := [task for task, figures in counted.items() if figures["r2"] is not None and figures["r2"] < _WEAK_R2]:
        cautions.append(f"Some losses are predicted poorly (held-out R² under {_WEAK_R2}): {listed(weak)}.")
    if result["runs"] < max(10, len(domains) + 1):
        cautions.append(
            f"{result['runs']} runs are few for {len(domains)} domains: the fit and its held-out figures are rough."
        )
    if beyond := [
        domain
        for domain, shares in domains.items()
        if not shares["least_measured"] - _SHARE_ROUNDING
        <= shares["share"]
        <= shares["most_measured"] + _SHARE_ROUNDING
    ]:
        cautions.append(
            f"Some shares lie outside the range that any run measured: {listed(beyond)}. Hold them inside it with "
            "--min-share and --max-share, or measure there."
        )
    if best_run["within_limits"] and best_run["predicted"] - objective["predicted"] < (objective["rmse"] or 0):
        cautions.append(f"The predicted gain over run {best_run['id']!r} is smaller than the fit's held-out error.")
    return cautions


def _loss_table(id_column: str, ids: list[str], tasks: list[str], losses: Floats) -> bytes:
    return to_csv([id_column, *tasks], ([run, *row] for run, row in zip(ids, losses.tolist(), strict=True)))


def _write(folder: Path, result: dict[str, Any], tables: dict[str, bytes]) -> dict[str, str]:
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
