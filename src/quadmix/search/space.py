"""The search space: recipes parameterised by each domain's share of the tokens and the shape of its sampling curve.

The curve's parameters are solved from the share, so every candidate meets the budget and the share limits.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.recipe.equations import sampling_curve
from quadmix.recipe.recipe import Recipe
from quadmix.recipe.shares import DEPTHS, curves_for_rates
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
        """A random selection."""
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

    def is_random(self, recipe: Recipe) -> bool:
        return bool(np.allclose(recipe.curves.T, self.curves(self.natural()), rtol=1e-6, atol=0))

    def rates(self, shares: Floats) -> Floats:
        """How many times each domain's tokens are taken."""
        return shares / np.maximum(self.supply, 1e-300)

    def curves(self, candidate: Candidate) -> Floats:
        """λ, ω, η and ε, [domains, 4]."""
        rates = self.rates(candidate.shares)
        floors = candidate.spread * rates
        return curves_for_rates(rates, floors, candidate.boost, candidate.sharpness, float(self.max_repeats))


def average(candidates: list[Candidate], parts: Floats | None = None) -> Candidate:
    """The mixture of the candidates, in equal `parts` by default. Within a domain, each counts by its tokens there."""
    parts = np.full(len(candidates), 1 / len(candidates)) if parts is None else parts
    shares = parts[:, None] * [candidate.shares for candidate in candidates]
    ranked = shares * [1 - candidate.spread for candidate in candidates]

    def mean(name: str, mass: Floats) -> Floats:
        values = np.array([getattr(candidate, name) for candidate in candidates])
        return np.einsum("cm,cm...->m...", (mass + 1e-12) / (mass + 1e-12).sum(0), values)

    ranking = {name: mean(name, ranked) for name in ("weights", "boost", "sharpness")}
    return Candidate(shares.sum(0), spread=mean("spread", shares), **ranking)
