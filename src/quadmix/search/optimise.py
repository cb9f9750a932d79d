"""A local search over candidates, for any cheap rating."""

from collections.abc import Callable

import numpy as np

from quadmix.search.space import Candidate, Space

_MOVES_PER_DOMAIN = 120


def improve(
    start: Candidate, space: Space, rate: Callable[[Candidate], float], luck: float, random: np.random.Generator
) -> Candidate:
    """Try small changes, bold ones first, and keep each that lowers the rating.

    Ranking a domain anew picks other documents of the sample, which may rate better by chance. So such a change must
    gain more than `luck`.
    """
    best, lowest = start, rate(start)
    for size in np.geomspace(1.0, 0.2, _MOVES_PER_DOMAIN * len(space.domains)):
        candidate = space.move(best, random, size)
        margin = luck if candidate.shares is best.shares else luck / 20
        if (rating := rate(candidate)) < lowest - margin:
            best, lowest = candidate, rating
    return best
