"""The verdict's baselines and statistics: which arm to write, and whether it is ahead of the baselines.

Arms are compared by paired t intervals, which cover the noise of both the seeds and the held-out items. An arm that is
plainly behind after a few seeds is stopped; those early looks and the last one share the 5% of error (Bonferroni).
"""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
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
from quadmix.valset.variance import PassageSample, Variance, variance_of_sum

RECOMMENDED, BEST_MEASURED, RANDOM, EQUAL_SHARES = "recommended", "best_measured", "random", "equal_shares"
SEARCHED = (RECOMMENDED, BEST_MEASURED)
_SUBJECTS = {RECOMMENDED: "the recommended recipe", BEST_MEASURED: "the search's best measured recipe"}
_TAIL = 0.025  # on each side of a 95% interval
_EARLY = 0.3  # the part of that which the early looks share
_BORROWED_ARMS = 6  # arms differ in noise, so more than these add no degrees of freedom
FEW_PASSAGES = 30  # with fewer, an interval is wide, and skewed losses make it miss too often


@dataclass(frozen=True)
class Gain:
    """A rival's loss minus an arm's, with its 95% interval. Above zero, the arm is ahead."""

    gain: float
    low: float
    high: float

    def reversed(self) -> "Gain":
        return Gain(-self.gain, -self.high, -self.low)

    def __str__(self) -> str:
        return f"{self.gain:+.3f} nats, 95% interval {self.low:+.3f} to {self.high:+.3f}"


def controls(space: Space) -> dict[str, Recipe]:
    """A random selection, and one with equal shares of the domains as far as their sizes and the limits allow."""
    arms = {RANDOM: space.natural()}
    if len(space.domains) > 1:
        arms[EQUAL_SHARES] = space.plain(np.ones(len(space.domains)), 1 / max(1, len(space.criteria)), spread=1.0)
    return {name: space.recipe(candidate) for name, candidate in arms.items()}


def baselines(space: Space, documents: Documents) -> dict[str, Recipe]:
    """The controls and the top by each criterion, within the limits. `documents` is a uniform sample."""
    arms = controls(space)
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


def estimate_gain(
    differences: Floats,
    weights: Floats,
    sample: PassageSample,
    arms: float = 1,
    rivals: float = 1,
    noise: Variance | None = None,
) -> Gain:
    """From paired `differences` [seeds, documents].

    Picking the best of several `arms` flatters the gain, and picking the best of several `rivals` does the opposite,
    so each moves its end of the interval out (Bonferroni). Two or three seeds say little of their own variance: with
    `noise`, that of like differences, the larger of the two is used.
    """
    by_seed, items = differences @ weights, sample.variance(differences.mean(0))
    gain, seeds = float(by_seed.mean()), Variance(float(by_seed.var(ddof=1)), len(by_seed) - 1)
    if noise:
        seeds = Variance(max(seeds.value, noise.value), max(seeds.freedom, noise.freedom))
    # Both parts hold the seed × item interaction. Subtracting it once would cost what it saves, in degrees of freedom.
    parts = np.array([seeds.value / len(by_seed), items.value])
    variance, freedom = variance_of_sum(parts, np.array([seeds.freedom, items.freedom]))
    below, above = stdtrit(freedom, 1 - _TAIL / np.array([arms, rivals])) * np.sqrt(variance)
    return Gain(gain, gain - float(below), gain + float(above))


def early_looks(seeds: int) -> list[int]:
    """The numbers of seeds after which an arm may be stopped."""
    return sorted({2, max(2, (seeds + 1) // 2)} - {seeds})


@dataclass(frozen=True)
class ArmLosses:
    """The arms' held-out losses with one proxy. Arms that are not `named` are baselines, which a win must beat."""

    losses: dict[str, Floats]  # [its seeds, documents]; an arm with fewer than `seeds` has the first ones
    weights: Floats  # [documents], with sum 1
    sample: PassageSample
    seeds: int
    named: Sequence[str] = SEARCHED  # also those that only a smaller proxy measured, since they could have been chosen
    stoppable: Collection[str] = ()

    @cached_property
    def baselines(self) -> list[str]:
        return [name for name in self.losses if name not in self.named]

    def loss(self, arm: str) -> float:
        return float(self.losses[arm].mean(0) @ self.weights)

    def is_stopped(self, arm: str) -> bool:
        return len(self.losses[arm]) < self.seeds

    def gain(self, arm: str, rival: str, arms: float = 1, rivals: float = 1) -> Gain:
        """On the seeds that both have, with the error that this look may spend."""
        seeds = min(len(self.losses[arm]), len(self.losses[rival]))
        if early := seeds < self.seeds:
            spent = _EARLY / len(early_looks(self.seeds))
        else:
            spent = 1 - _EARLY * (arm in self.stoppable or rival in self.stoppable)
        differences, noise = self.losses[rival][:seeds] - self.losses[arm][:seeds], self.noise(seeds) if early else None
        return estimate_gain(differences, self.weights, self.sample, arms / spent, rivals / spent, noise)

    def pair(self, arm: str, rival: str) -> Gain:
        """`gain`, allowing for all the comparisons of its kind that a reader could pick from."""
        named = len(self.named)
        if arm in self.named and rival in self.named:
            return self.gain(arm, rival, *[named * (named - 1) / 2] * 2)
        if arm in self.named:  # a win takes every baseline, so their number adds no false claims
            return self.gain(arm, rival, named, len(self.baselines))
        if rival in self.named:
            return self.pair(rival, arm).reversed()
        return self.gain(arm, rival, *[len(self.losses) - 1] * 2)

    def noise(self, seeds: int) -> Variance | None:
        """The variance across seeds of a difference of two arms, pooled over the arms that have so many seeds."""
        rows = np.unique([arm[:seeds] @ self.weights for arm in self.losses.values() if len(arm) >= seeds], axis=0)
        if len(rows := rows[np.ptp(rows, axis=1) > 0]) < 2:  # an untrained arm has no noise
            return None
        residuals = rows - rows.mean(0) - rows.mean(1, keepdims=True) + rows.mean()
        value = 2 * (residuals**2).sum() / ((len(rows) - 1) * (seeds - 1))
        return Variance(float(value), (min(len(rows), _BORROWED_ARMS) - 1) * (seeds - 1))

    def to_stop(self, running: Sequence[str]) -> list[str]:
        """At an early look: the baselines that are beaten already, and the named arms that show no lead on the first.

        The strongest baseline goes on, since the headline quotes the gain over it.
        """
        leaders = [name for name in running if name in self.named and name not in self.stoppable]
        leader, rivals = min(leaders, key=self.loss), [name for name in running if name not in self.named]
        strongest, stopped = min(rivals, key=self.loss), []
        for name in (name for name in running if name in self.stoppable and name != strongest):
            gain = self.pair(leader, name)
            # A named arm that stops is never chosen, so no claim can come of it. The lead is about a standard error.
            if gain.low > 0 or (name in self.named and gain.gain >= (gain.low - gain.gain) / 4):
                stopped.append(name)
        return stopped


def describe_arms(arms: ArmLosses, valset: ValSet) -> dict[str, dict[str, Any]]:
    """Each arm's loss, by seed, task and category, and the first named arm's gain over it."""
    described = {}
    for name, losses in arms.losses.items():
        seeds, parts = losses @ arms.weights, mean(valset, losses.mean(0))
        described[name] = {"loss": float(seeds.mean()), "seeds": seeds.tolist(), "stopped": arms.is_stopped(name)}
        described[name] |= {} if name == arms.named[0] else asdict(arms.gain(arms.named[0], name))
        described[name]["tasks"] = {task: estimate.value for task, estimate in parts.tasks.items()}
        described[name]["categories"] = {category: estimate.value for category, estimate in parts.categories.items()}
    return described


def choose(arms: ArmLosses, incumbent: str, barred: Collection[str] = ()) -> str:
    """The arm to write: `incumbent`, unless others are ahead of it beyond noise; then the best of those."""
    others = [name for name in arms.losses if name != incumbent and name not in barred and not arms.is_stopped(name)]
    return min((name for name in others if arms.gain(incumbent, name).high < 0), key=arms.loss, default=incumbent)


def decide(arms: ArmLosses, chosen: str, size: str = "", all_baselines: bool = True) -> dict[str, Any]:
    """Judge the `chosen` arm, with an allowance for that choice. `size` is a phrase that names the proxy."""
    first, others = arms.named[0], [name for name in arms.losses if name != chosen]
    if chosen in arms.baselines:
        gains = {name: arms.gain(chosen, name, arms=len(others)) for name in others}
        against, beats = first if chosen == RANDOM else RANDOM, False
        claim = "ahead of" if gains[against].low > 0 else "not clearly ahead of"
        there, here = (size, "") if arms.gain(first, chosen).high < 0 else (" with smaller proxies", size)
        summary = (
            f"The dataset is a baseline's selection, because {chosen} did better than {subject(first)}{there}. "
            f"Allowing for that choice, it is {claim} {against}{here}: {gains[against]}."
        )
    else:
        gains = {name: arms.pair(chosen, name) for name in others}
        against = min(arms.baselines, key=lambda name: (arms.is_stopped(name), gains[name].gain))
        unbeaten = [name for name in arms.baselines if gains[name].low <= 0]
        beaten = "every baseline" if all_baselines else _joined(arms.baselines, "and")
        claim = "is not ahead of the baselines beyond noise" if unbeaten else f"beats {beaten} on held-out items"
        claim = f"is behind {against}" if gains[against].high < 0 else claim
        beats, name = not unbeaten, subject(chosen)
        summary = f"{name[0].upper()}{name[1:]} {claim}{size}. "
        summary += f"Against the strongest baseline, {against}: {gains[against]}."
        if unbeaten and against not in unbeaten:
            summary += f" It cannot be told apart from {_joined(unbeaten, 'or')}."
    return {
        "summary": summary,
        "beats_baselines": beats,
        "chosen": chosen,
        "against": against,
        "comparisons": {name: asdict(gain) for name, gain in gains.items()},
        "tied": [name for name in others if name in arms.named and gains[name].low <= 0 <= gains[name].high],
    }


def ranking(arms: ArmLosses, best: str, size: str) -> str:
    """For a comparison of several recipes: sentences on which of them `best` ties with, and which it is ahead of."""
    rivals = sorted((name for name in arms.named if name != best), key=arms.loss)
    gains = {name: arms.pair(best, name) for name in rivals}
    same = [name for name in rivals if np.array_equal(arms.losses[name], arms.losses[best])]
    tied = [name for name in rivals if gains[name].low <= 0 and name not in same]
    behind = [name for name in rivals if gains[name].low > 0]
    text = f"A tie: {_joined([best, *same], 'and')} are the same recipe. " * bool(same)
    if tied:
        text += f"A tie: {best} cannot be told apart from {_joined(tied, 'or')}{size}. "
        text += f"Against {tied[0]}: {gains[tied[0]]}. "
    if behind:
        text += f"The recipe {best} is ahead of {_joined(behind, 'and')}{'' if tied else size}. "
        text += f"Against {behind[0]}: {gains[behind[0]]}. "
    return text


def subject(arm: str) -> str:
    return _SUBJECTS.get(arm, f"the recipe {arm}")


def _joined(names: Sequence[str], last: str) -> str:
    """As in "a, b and c"."""
    return f"{', '.join(names[:-1])} {last} {names[-1]}" if names[1:] else names[0]
