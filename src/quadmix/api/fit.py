"""`quadmix fit`: the best mixture from runs trained elsewhere, and the mixtures to train next."""

import hashlib
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from quadmix.base.arrays import Floats
from quadmix.base.messages import first_few
from quadmix.config.commands import FitConfig
from quadmix.config.model import command
from quadmix.config.named_values import parse_task_weights
from quadmix.errors import QuadmixError
from quadmix.execution import LocalExecutor
from quadmix.io.spreadsheet import to_csv
from quadmix.mixtures.evidence import plausible_optima, ranking_skill, shrink
from quadmix.mixtures.folder import ALL_RUNS, PROPOSALS, PROPOSED, check_no_run_is_lost, write_fit
from quadmix.mixtures.law import fit_law, held_out_predictions
from quadmix.mixtures.optimum import best_mixture
from quadmix.mixtures.posterior import draw_posterior
from quadmix.mixtures.proposals import next_design, opening_design
from quadmix.mixtures.summary import by_domain, cautions, held_out_ranking, summarise
from quadmix.mixtures.supply import Supply, read_supply
from quadmix.mixtures.tables import MIN_MIXTURES, Runs, read_candidates, read_runs
from quadmix.results import FitResult
from quadmix.search.limits import ShareLimits

_MOST_THREADS = 4  # a good part of a fit holds the GIL
_RANGE = (0.05, 0.95)  # the quantiles of a share's range


class _Answer(NamedTuple):
    entries: dict[str, Any]  # of the result
    columns: dict[str, Floats]  # by domain
    tables: dict[str, bytes]
    proposals: Floats | None


@command(FitConfig)
def fit(config: FitConfig) -> FitResult:
    """Fit each loss to the runs' domain shares, and find the best mixture within the limits.

    With `propose`, also choose mixtures to train next. With `output`, write the result and its tables to that folder.
    """
    notes: list[str] = []
    runs, supply = _read(config, notes)
    if config.propose and config.output is not None:
        check_no_run_is_lost(Path(config.output), runs)
    if supply:
        limits, natural = supply.limits(config.min_share, config.max_share), supply.available
    else:
        limits = ShareLimits.parse(config.min_share, config.max_share, runs.domains)
        natural = (runs.shares if runs.ids else runs.pending).mean(axis=0)
    natural = natural / natural.sum()
    # The matrices are small: on a busy machine, BLAS threads that wait for each other cost ten times the work.
    with threadpool_limits(1, "blas"):
        entries, columns, tables, proposals = (_fitted if runs.ids else _opening)(config, runs, limits, natural, notes)

    best, columns["natural_share"] = columns["share"], natural
    result = {"mixture": _named(runs, best), "runs": len(runs.ids)} | entries
    if supply:
        columns |= {"tokens": supply.available, "repeats": supply.repeats(best)}
        result["supply"] = {"tokens": supply.tokens, "max_repeats": supply.max_repeats}
        result["max_repeats"] = math.ceil(supply.max_repeats)  # `sample` reads this, and counts whole copies
    result["domains"] = by_domain(runs.domains, columns)
    result["notes"] = notes + (cautions(result) if runs.ids else [])
    tables = {"mixture.csv": _table(runs.id_column, ["best"], runs.domains, best[None])} | tables
    if proposals is not None:
        ids = [_proposal_id(shares) for shares in proposals]
        result["proposals"] = {run: _named(runs, shares) for run, shares in zip(ids, proposals, strict=True)}
        tables |= _proposal_tables(runs, ids, proposals)
    if config.output is not None:
        result["files"] = write_fit(Path(config.output), result, tables)
    return FitResult(result)


def _read(config: FitConfig, notes: list[str]) -> tuple[Runs, Supply | None]:
    if config.predict is not None and config.output is None:
        raise QuadmixError("Predictions are written to a folder. Give -o with --predict.")
    if config.domain_tokens is None and config.given & {"tokens", "max_repeats"}:
        notes.append("Repeats are not capped: --tokens and --max-repeats need --domain-tokens.")
    if not config.mixtures:
        if config.losses or not config.propose:
            raise QuadmixError("--mixtures is needed. With no runs yet, give --propose and --domain-tokens instead.")
        if config.domain_tokens is None:
            raise QuadmixError("With no runs yet, --propose needs --domain-tokens, which names the domains.")
        supply = read_supply(config, None, notes)
        return Runs.untrained(supply.domains), supply
    mixtures, losses = Path(str(config.mixtures)), Path(str(config.losses)) if config.losses else None
    runs = read_runs(mixtures, losses, notes, may_be_untrained=bool(config.propose))
    return runs, None if config.domain_tokens is None else read_supply(config, runs.domains, notes)


def _opening(config: FitConfig, runs: Runs, limits: ShareLimits, natural: Floats, notes: list[str]) -> _Answer:
    if config.predict is not None:
        raise QuadmixError(f"--predict needs losses for at least {MIN_MIXTURES} mixtures. Train the proposals first.")
    notes.append(
        f"Fewer than {MIN_MIXTURES} mixtures have losses, so nothing was fitted: the mixture is the natural one."
    )
    start = limits.project(natural)
    proposals = opening_design(start, limits, runs.pending, config.propose or 0, config.seed)
    return _Answer({}, {"share": start, "min_share": limits.low, "max_share": limits.high}, {}, proposals)


def _fitted(config: FitConfig, runs: Runs, allowed: ShareLimits, natural: Floats, notes: list[str]) -> _Answer:
    candidates = None if config.predict is None else read_candidates(Path(str(config.predict)), runs, notes)
    limits, weights = _hold_unvaried(allowed, runs, notes), _task_weights(config, runs)
    in_threads = LocalExecutor(min(LocalExecutor().workers, _MOST_THREADS)).map
    law = fit_law(runs.shares, runs.losses, in_threads)
    held_out = held_out_predictions(runs.shares, runs.losses, 0, in_threads)
    skill = ranking_skill(*held_out_ranking(runs.losses, held_out, weights))
    if config.seed:  # it changes the reported figures, and never the mixture
        held_out = held_out_predictions(runs.shares, runs.losses, config.seed, in_threads)
    optimum, posterior = best_mixture(law, weights, limits), draw_posterior(law, runs.shares, runs.losses, weights)
    optima = plausible_optima(posterior, optimum, limits)
    best = shrink(optimum, optima, limits.project(natural), skill, limits)

    entries, measured = summarise(runs, law, held_out, weights, limits, best)
    low, high = np.quantile(optima, _RANGE, axis=0)
    columns = {"share": best, "low": np.minimum(low, best), "high": np.maximum(high, best), "law_share": optimum}
    columns |= measured | {"min_share": limits.low, "max_share": limits.high}
    tables = {"cross_validation.csv": _table(runs.id_column, runs.ids, runs.tasks, held_out)}
    if candidates is not None:
        id_column, ids, shares = candidates
        tables["predictions.csv"] = _table(id_column, ids, runs.tasks, law.predict(shares))
    if not config.propose:
        return _Answer(entries, columns, tables, None)
    rivals, earlier = np.vstack([best, optimum, optima]), (runs.shares, runs.pending)
    proposals = next_design(posterior, rivals, natural, allowed, earlier, config.propose, config.seed)
    return _Answer(entries, columns, tables, proposals)


def _task_weights(config: FitConfig, runs: Runs) -> Floats:
    weights = parse_task_weights(config.task_weight, runs.tasks)
    if not weights.any():
        raise QuadmixError("--task-weight gives every loss a weight of 0. Give at least one a positive weight.")
    if not (np.nanmax(runs.losses, axis=0) > np.nanmin(runs.losses, axis=0))[weights > 0].any():
        table = config.losses or config.mixtures
        raise QuadmixError(f"Every run in {table} has the same losses, so no mixture is best. Check the table.")
    return weights / weights.sum()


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


def _proposal_id(shares: Floats) -> str:
    """From the mixture itself, so that a loss is never joined to another round's proposal."""
    return PROPOSED + hashlib.sha256(shares.round(6).tobytes()).hexdigest()[:10]


def _proposal_tables(runs: Runs, ids: list[str], proposals: Floats) -> dict[str, bytes]:
    listed = runs.listed
    new = np.pad(proposals, [(0, 0), (0, len(listed.tasks))], constant_values=np.nan)
    rows = np.vstack([np.hstack([listed.shares, listed.losses]), new])
    return {
        PROPOSALS: _table(runs.id_column, ids, runs.domains, proposals),
        ALL_RUNS: _table(runs.id_column, listed.ids + ids, runs.domains + listed.tasks, rows, missing=""),
    }


def _named(runs: Runs, shares: Floats) -> dict[str, float]:
    return dict(zip(runs.domains, shares.tolist(), strict=True))


def _table(id_column: str, ids: list[str], names: list[str], values: Floats, missing: str = "nan") -> bytes:
    rows = ([missing if math.isnan(value) else value for value in row] for row in values.tolist())
    return to_csv([id_column, *names], ([run, *row] for run, row in zip(ids, rows, strict=True)))
