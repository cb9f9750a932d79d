"""The loss, linearised at one selection: what another candidate's tokens would be worth, domain by domain.

Worth is a fall in loss, in nats. Making it costs a pass over the sample's word counts. Using it costs a pass over the
documents that a candidate takes by rank, and a sort of them if the weights are new.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.search.problem import Problem
from quadmix.search.regression import feature_slopes
from quadmix.search.space import Candidate
from quadmix.search.unigram import Ranking, SelectionStats

_TRUSTED = 120  # with this many selected documents, a domain's own values count as much as their smooth fit
_REPEAT_MARGIN = 2.0  # standard errors by which a repeat must beat a new document


class Worth:
    def __init__(
        self, problem: Problem, token_weights: Floats, coefficients: Floats, selection: SelectionStats, copies: Floats
    ) -> None:
        """The loss is `token_weights` · the words' losses + `coefficients` · the regression's features."""
        self._space, self._unigram, smoother = problem.space, problem.unigram, problem.smoother
        domain, amounts, domains = self._unigram.documents.domain, self._unigram.amounts, len(selection.shares)
        by_share, by_quality, by_repeats = feature_slopes(selection, coefficients)
        counted, present = self._unigram.values(token_weights, selection, copies)
        fitted, residuals, deviations = smoother.fit(counted + present, -by_quality)

        # The residuals hold what the fit's form misses, but also noise, which only many selected documents average out.
        selected = smoother.documents * np.minimum(self._space.rates(selection.shares), 1)
        trust, errors = selected / (selected + _TRUSTED), deviations / np.sqrt(np.maximum(selected, 1))
        self.noise = errors * selection.shares  # [domains], how much other documents would change the worth by chance
        drawn = amounts * (fitted + trust[domain] * residuals - by_share[domain])
        # A ranked copy gives up a standard error of the fit, so that a score which tells nothing is not used.
        self._ranked = drawn - amounts * (deviations / np.sqrt(smoother.documents))[domain]
        self._repeat_cost = amounts * (present + by_repeats + _REPEAT_MARGIN * errors[domain])
        self._all_drawn, self._all_repeated = (
            np.bincount(domain, each, domains) for each in (drawn, self._repeat_cost)
        )

    def of(self, ranking: Ranking, curves: Floats) -> Floats:
        """[domains]. The ranking reaches down to the curves' ω."""
        documents, floors = ranking[0], curves[:, 3]
        extra, again = self._unigram.take(ranking, curves)
        ranked = extra * self._ranked[documents] - again * self._repeat_cost[documents]
        drawn = floors * self._all_drawn - np.maximum(floors - 1, 0) * self._all_repeated
        return drawn + np.bincount(self._unigram.documents.domain[documents], ranked, len(floors))

    def of_weights(self, candidate: Candidate) -> Callable[[Floats], Floats]:
        """The worth of other weights. Some tokens are ranked even where the candidate draws all, so that they show."""
        curves = self._space.curves(replace(candidate, spread=np.minimum(candidate.spread, 0.5)))
        rows = np.zeros_like(candidate.weights)
        return lambda weights: self.of(self._unigram.documents.rank_to(rows + weights, curves[:, 1]), curves)
