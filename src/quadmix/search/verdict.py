"""The verdict's baselines and statistics: which arm to write, and whether it is ahead of the baselines.

Arms are compared by paired t intervals, which cover the noise of both the seeds and the held-out items.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from quadmix.base.arrays import Floats
from quadmix.base.progress import log
from quadmix.errors import QuadmixError
from quadmix.recipe.recipe import Recipe
from quadmix.search.space import Space
from quadmix.selection.in_memory import Documents
from quadmix.valset.losses import mean
from quadmix.valset.valset import ValSet
from quadmix.valset.variance import PassageSample, variance_of_sum

RECOMMENDED, BEST_MEASURED, RANDOM = "recommended", "best_measured", "random"
SEARCHED = (RECOMMENDED, BEST_MEASURED)
_SUBJECTS = {RECOMMENDED: "the recommended recipe", BEST_MEASURED: "the search's best measured recipe"}
_TAIL = 0.025  # on each side of a 95% interval
FEW_PASSAGES = 30  # with fewer, an interval is wide, and skewed losses make it miss too often


@dataclass(frozen=True)
class Gain:
    """A rival's loss minus an arm's, with its 95% interval. Above zero, the arm is ahead."""

    gain: float
    low: float
    high: float


def baselines(space: Space, documents: Documents) -> dict[str, Recipe]:
    """A random selection and the top by each criterion, within the limits. `documents` is a uniform sample."""
    arms = {RANDOM: space.recipe(space.natural())}
    for i, criterion in enumerate(space.criteria):
        # Sources that lack the score cannot be compared with the others, so they keep their share.
        absent = np.isnan(documents.percentiles[:, i])
        order = np.lexsort((documents.tie_break, -documents.percentiles[:, i]))[: np.count_nonzero(~absent)]
        wanted = documents.tokens[order].sum(dtype=np.int64) / space.supply.sum()
        rates = absent / max(space.supply.sum(), 1)
        rates[order[: np.searchsorted(np.cumsum(documents.tokens[order]), wanted) + 1]] = 1
        taken = np.bincount(documents.domain, documents.tokens * rates, len(space.domains))
        shares = space.supply * taken / np.maximum(documents.domain_tokens, 1)
        arms[f"top_{criterion}"] = space.recipe(space.plain(shares, np.eye(len(space.criteria))[i]))
    return arms


def check_held_out(valset: ValSet, weights: Floats) -> None:
    """Say, before anything is trained, if these held-out items and their `weights` are too few for a verdict."""
    remedy = "Add unrelated items, raise --num-samples-per-task, or spread --task-weight over more tasks."
    if len(np.unique(valset.passage[weights > 0])) < 2:
        raise QuadmixError(f"The target is too small for a verdict: all weight is on one held-out passage. {remedy}")
    if (passages := round(PassageSample(valset.task, valset.passage, weights).freedom) + 1) < FEW_PASSAGES:
        log.warning(
            "The target is too small for a firm verdict: as weighted, its held-out items count as %d passages. "
            "Expect wide intervals. %s",
            *(passages, remedy),
        )


def estimate_gain(differences: Floats, weights: Floats, sample: PassageSample, arms: int = 1, rivals: int = 1) -> Gain:
    """From paired `differences` [seeds, documents].

    Picking the best of several `arms` flatters the gain, and picking the best of several `rivals` does the opposite,
    so each moves its end of the interval out (Bonferroni).
    """
    by_seed, items = differences @ weights, sample.variance(differences.mean(0))
    gain, seeds = float(by_seed.mean()), len(by_seed)
    # Both parts hold the seed × item interaction. Subtracting it once would cost what it saves, in degrees of freedom.
    parts = np.array([by_seed.var(ddof=1) / seeds, items.value])
    variance, freedom = variance_of_sum(parts, np.array([seeds - 1, items.freedom]))
    below, above = stdtrit(freedom, 1 - _TAIL / np.array([arms, rivals])) * np.sqrt(variance)
    return Gain(gain, gain - float(below), gain + float(above))


def judge(
    losses: dict[str, Floats], valset: ValSet, weights: Floats, named: Sequence[str] = SEARCHED
) -> dict[str, Any]:
    """Each arm's `losses` is [seeds, documents], on the same seeds. `weights` [documents] has sum 1.

    Arms that are not `named` are baselines. The first named one is chosen, unless another is ahead beyond noise.
    """
    sample = PassageSample(valset.task, valset.passage, weights)
    gains = compare(losses, named[0], weights, sample)
    arms = {}
    for name, arm in losses.items():
        seeds, parts = arm @ weights, mean(valset, arm.mean(0))
        arms[name] = {"loss": float(seeds.mean()), "seeds": seeds.tolist()}
        arms[name] |= asdict(gains[name]) if name in gains else {}
        arms[name]["tasks"] = {task: estimate.value for task, estimate in parts.tasks.items()}
        arms[name]["categories"] = {category: estimate.value for category, estimate in parts.categories.items()}
    return decide(losses, weights, sample, named) | {"arms": arms}


def compare(
    losses: dict[str, Floats], arm: str, weights: Floats, sample: PassageSample, arms: int = 1, rivals: int = 1
) -> dict[str, Gain]:
    """The gain of `arm` over each of the others."""
    others = (name for name in losses if name != arm)
    return {name: estimate_gain(losses[name] - losses[arm], weights, sample, arms, rivals) for name in others}


def decide(
    losses: dict[str, Floats], weights: Floats, sample: PassageSample, named: Sequence[str] = SEARCHED
) -> dict[str, Any]:
    """Choose the arm to write, and judge it with an allowance for that choice."""
    gains = compare(losses, named[0], weights, sample)
    better = [name for name, gain in gains.items() if gain.high < 0]
    chosen = min(better, key=lambda name: gains[name].gain, default=named[0])
    baselines = [name for name in losses if name not in named]
    if chosen in baselines:
        gains = compare(losses, chosen, weights, sample, arms=len(losses) - 1)
        against, beats = named[0] if chosen == RANDOM else RANDOM, False
        summary = _baseline_summary(chosen, named[0], against, gains[against])
    else:
        # Only a named arm can claim a win. It must beat every baseline, so their number adds no false claims.
        gains = compare(losses, chosen, weights, sample, arms=len(losses) - len(baselines), rivals=len(baselines))
        against = min(baselines, key=lambda name: gains[name].gain)
        unbeaten = [name for name in baselines if gains[name].low <= 0]
        beats, summary = not unbeaten, _named_summary(chosen, named[0], against, gains[against], unbeaten)
    return {
        "summary": summary,
        "beats_baselines": beats,
        "chosen": chosen,
        "against": against,
        "comparisons": {name: asdict(gain) for name, gain in gains.items()},
    }


def _named_summary(chosen: str, first: str, against: str, gain: Gain, unbeaten: list[str]) -> str:
    subject = _SUBJECTS[chosen].capitalize() if chosen in _SUBJECTS else f"The recipe {chosen}"
    claim = "is not ahead of the baselines beyond noise" if unbeaten else "beats every baseline on held-out items"
    text = f"{subject} {claim}. Against the strongest baseline, {against}: {_figures(gain)}."
    if unbeaten and against not in unbeaten:
        text += f" It cannot be told apart from {' or '.join(unbeaten)}."
    if chosen != first:
        beaten = "the recommendation" if first == RECOMMENDED else first
        text += f" It did better than {beaten}, so the dataset is its selection."
    return text


def _baseline_summary(chosen: str, first: str, against: str, gain: Gain) -> str:
    claim, beaten = "ahead of" if gain.low > 0 else "not clearly ahead of", _SUBJECTS.get(first, first)
    return (
        f"The dataset is a baseline's selection, because {chosen} did better than {beaten}. "
        f"Allowing for that choice, it is {claim} {against}: {_figures(gain)}."
    )


def _figures(gain: Gain) -> str:
    return f"{gain.gain:+.3f} nats, 95% interval {gain.low:+.3f} to {gain.high:+.3f}"
