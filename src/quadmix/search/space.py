"""The search space: recipes parameterised by each domain's share of the tokens and the shape of its sampling curve.

The curve's parameters are solved from the share, so every candidate meets the budget and the share limits.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.recipe.equations import sampling_curve
from quadmix.recipe.recipe import Recipe
from quadmix.recipe.shares import DEPTHS, curve_for_rate
from quadmix.search.limits import ShareLimits

_SLACK = 1e-4  # in a share


@dataclass(frozen=True)
class Candidate:
    """Each field has one row per domain."""

    shares: Floats  # of the budget
    weights: Floats  # α [domains, criteria], each row with sum 1
    spread: Floats  # the part of the domain's share that ε draws regardless of quality, 0 to 1
    boost: Floats  # η as a share of its largest value, 0 to 1
    sharpness: Floats  # log λω within its range, 0 to 1


@dataclass(frozen=True)
class Space:
    domains: tuple[str, ...]
    criteria: tuple[str, ...]
    supply: Floats  # [domains], each one's tokens as a share of the budget
    limits: ShareLimits
    max_repeats: float

    @cached_property
    def natural_shares(self) -> Floats:
        return self.supply / self.supply.sum()

    def plain(self, shares: Floats, weights: Floats | float, spread: float = 0.0) -> Candidate:
        """The best documents of each domain, repeated only where its share demands it."""
        zeros = np.zeros(len(self.domains))
        rows = np.zeros((len(self.domains), len(self.criteria))) + weights
        return Candidate(self.limits.project(shares), rows, zeros + spread, zeros, zeros)

    def natural(self) -> Candidate:
        """A random selection, from which every other candidate is a few moves away."""
        return self.plain(self.natural_shares, 1 / max(1, len(self.criteria)), spread=1.0)

    def recipe(self, candidate: Candidate) -> Recipe:
        steepness, threshold, boost, floor = self.curves(candidate).T
        parameters = (candidate.weights, steepness, threshold, boost, floor)
        return Recipe(self.domains, self.criteria, *parameters, max_repeats=self.max_repeats, scale_floor=True)

    def allows(self, recipe: Recipe) -> bool:
        """Whether a recipe of this space keeps to the limits. A domain's rate is the area under its curve."""
        steepness, threshold, boost, floor = recipe.curves[:, :, None]
        copies = sampling_curve(DEPTHS * threshold, steepness, threshold, boost, floor, self.max_repeats)
        taken = self.supply * (floor + threshold * (copies - floor)).mean(1)
        shares = taken / taken.sum()
        return bool(((self.limits.low - _SLACK <= shares) & (shares <= self.limits.high + _SLACK)).all())

    def curves(self, candidate: Candidate) -> Floats:
        """λ, ω, η and ε, [domains, 4]."""
        rates = candidate.shares / np.maximum(self.supply, 1e-300)
        rows = np.stack([rates, candidate.spread * rates, candidate.boost, candidate.sharpness], axis=1).tolist()
        return np.array([curve_for_rate(*row, self.max_repeats) for row in rows])

    def move(self, candidate: Candidate, random: np.random.Generator, size: float) -> Candidate:
        """Change one thing about one domain. `size` 1 is a bold step."""
        domain, other = random.integers(len(self.domains), size=2)
        if random.random() < 0.7:  # larger domains matter more
            domain = np.searchsorted(np.cumsum(candidate.shares[:-1]), random.random())
        name = ("shares", "weights", "spread", "boost", "sharpness")[np.searchsorted(_MOVES, random.random())]
        values = getattr(candidate, name).copy()
        if name == "shares":  # a transfer between two domains leaves the others' ratings valid
            low, high, pair = self.limits.low, self.limits.high, values[domain] + values[other]
            least, most = max(low[domain], pair - high[other]), min(high[domain], pair - low[other])
            step = size * random.normal() * (np.sqrt(values[domain] * values[other]) / 2 + 0.02 * pair)
            if domain != other:
                values[domain] = max(min(values[domain] + step, most), least)
                values[other] = max(pair - values[domain], 0.0)
        elif name == "weights":
            row = np.maximum(values[domain] + size * random.normal(size=len(self.criteria)) / 2, 0)
            values[domain] = row / row.sum() if row.any() else values[domain]
            if candidate.spread[domain] > 0.9:  # new weights would not show
                spread = candidate.spread.copy()
                spread[domain] = random.uniform(0.3, 0.9)
                candidate = replace(candidate, spread=spread)
        else:
            values[domain] = min(max(values[domain] + size * random.normal() / 2, 0.0), 1.0)
        return replace(candidate, **{name: values})


_MOVES = np.cumsum([0.4, 0.3, 0.2, 0.07])  # how often each field of a candidate moves; the last takes the rest


def average(candidates: list[Candidate]) -> Candidate:
    """The mixture of the candidates: within a domain, each counts by the tokens that it takes there."""
    shares = np.array([candidate.shares for candidate in candidates])
    ranked = shares * [1 - candidate.spread for candidate in candidates]

    def mean(name: str, mass: Floats) -> Floats:
        values = np.array([getattr(candidate, name) for candidate in candidates])
        return np.einsum("cm,cm...->m...", (mass + 1e-12) / (mass + 1e-12).sum(0), values)

    ranking = {name: mean(name, ranked) for name in ("weights", "boost", "sharpness")}
    return Candidate(shares.mean(0), spread=mean("spread", shares), **ranking)
