"""The figures of a fit, and the reasons to doubt it."""

import re
from typing import Any

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.base.messages import first_few
from quadmix.mixtures.law import PooledLaw
from quadmix.mixtures.optimum import distances, usual_distance
from quadmix.mixtures.tables import Runs
from quadmix.search.agreement import agreement
from quadmix.search.limits import ShareLimits

_WEAK_R2 = 0.5
_SHARE_ROUNDING = 0.001  # RegMix's tables have three decimals
_HIGHER_IS_BETTER = re.compile(r"(?<![a-z])(acc|accuracy|f1|exact_match|pass@\d+)(?![a-z])", re.IGNORECASE)


def objective_of(losses: Floats, weights: Floats) -> Floats:
    """[runs, tasks] -> [runs]. NaN for a run that lacks a counted loss."""
    return losses[:, weights > 0] @ weights[weights > 0]


def held_out_ranking(losses: Floats, held_out: Floats, weights: Floats) -> tuple[float | None, int]:
    """The objective's held-out Spearman, and its number of runs. A missing loss counts as its task's mean."""
    missing, means = np.isnan(losses), np.nanmean(losses, axis=0)
    scored = ~missing[:, weights > 0].all(axis=1)
    predicted, measured = (np.where(missing, means, values)[scored] @ weights for values in (held_out, losses))
    return agreement(predicted, measured)["spearman"], len(measured)


def by_domain(domains: list[str], columns: dict[str, Floats]) -> dict[str, dict[str, float]]:
    return {domain: {key: values[at].item() for key, values in columns.items()} for at, domain in enumerate(domains)}


def summarise(
    runs: Runs, law: PooledLaw, held_out: Floats, weights: Floats, limits: ShareLimits, best: Floats
) -> tuple[dict[str, Any], dict[str, Floats]]:
    """The result's entries on the fit and the runs, and its columns by domain."""
    measured, fitted = objective_of(runs.losses, weights), law.predict(runs.shares)
    comparable = (
        measured if np.isfinite(measured).any() else np.where(np.isnan(runs.losses), fitted, runs.losses) @ weights
    )
    top = int(np.nanargmin(comparable))
    mean = runs.shares.mean(axis=0)
    at_best, at_mean = law.predict(np.stack([best, mean]))
    apart = distances(best, runs.shares)
    shares = {
        "mean_share": mean,
        "best_run_share": runs.shares[top],
        "least_measured": runs.shares.min(axis=0),
        "most_measured": runs.shares.max(axis=0),
        "runs": (runs.shares > 0).sum(axis=0),
    }
    allowed = (limits.low - _SHARE_ROUNDING <= runs.shares[top]) & (runs.shares[top] <= limits.high + _SHARE_ROUNDING)
    entries = {
        "losses": {
            task: agreement(held_out[:, at], runs.losses[:, at])
            | {"weight": float(weights[at]), "predicted": float(at_best[at]), "predicted_at_mean": float(at_mean[at])}
            for at, task in enumerate(runs.tasks)
        },
        "objective": agreement(objective_of(held_out, weights), measured)
        | {"predicted": float(at_best @ weights), "predicted_at_mean": float(at_mean @ weights)},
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
    return entries, shares


def cautions(result: dict[str, Any]) -> list[str]:
    """Reasons to doubt the best mixture, gravest first."""
    doubts = []
    objective, best_run, domains = result["objective"], result["best_run"], result["domains"]
    counted = {task: figures for task, figures in result["losses"].items() if figures["weight"]}
    if scores := [task for task in counted if _HIGHER_IS_BETTER.search(task)]:
        doubts.append(
            f"Every column is minimised, but these look like scores: {first_few(scores)}. Negate them, or set their "
            "--task-weight to 0."
        )
    if objective["r2"] is not None and objective["r2"] < _WEAK_R2:
        doubts.append(
            f"The fit predicts held-out runs poorly (R² {objective['r2']:.2f}), so do not rely on its best mixture. "
            "Add runs, or look for one that diverged."
        )
    elif weak := [task for task, figures in counted.items() if figures["r2"] is not None and figures["r2"] < _WEAK_R2]:
        doubts.append(f"Some losses are predicted poorly (held-out R² under {_WEAK_R2}): {first_few(weak)}.")
    if result["runs"] < max(10, len(domains) + 1):
        doubts.append(
            f"{result['runs']} runs are few for {len(domains)} domains: the fit and its held-out figures are rough."
        )
    if pulled := [
        domain
        for domain, shares in domains.items()
        if abs(shares["share"] - shares["law_share"]) > max(0.01, abs(shares["share"] - shares["natural_share"]))
    ]:
        doubts.append(
            f"The runs say little about {first_few(pulled)}, so their shares stay near the natural ones. --propose "
            "gives the runs that would say more."
        )
    if beyond := [
        domain
        for domain, shares in domains.items()
        if not shares["least_measured"] - _SHARE_ROUNDING
        <= shares["share"]
        <= shares["most_measured"] + _SHARE_ROUNDING
    ]:
        doubts.append(
            f"Some shares lie outside the range that any run measured: {first_few(beyond)}. Hold them inside it with "
            "--min-share and --max-share, or measure there."
        )
    if best_run["within_limits"] and best_run["predicted"] - objective["predicted"] < (objective["rmse"] or 0):
        doubts.append(f"The predicted gain over run {best_run['id']!r} is smaller than the fit's held-out error.")
    return doubts
