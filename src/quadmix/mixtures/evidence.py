"""What the runs say about each domain's best share: its range, and how far it may move from the natural mixture.

The law's own optimum trusts its priors where the runs are silent, and so gives any untried domain a fair share.
Shapes: M domains, D draws of the posterior.
"""

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.mixtures.posterior import Posterior
from quadmix.search.limits import ShareLimits

_STEP = 1e-4  # of a share, for the slopes
_AT_LIMIT = 1e-9
_SURE = 0.9  # the part of the draws that agree, times the skill
_NEGLIGIBLE = 1e-4  # smaller shares are all alike


def plausible_optima(posterior: Posterior, optimum: Floats, limits: ShareLimits) -> Floats:
    """Each draw's best mixture [D, M], from its slopes at the law's `optimum`.

    At an optimum, all domains that are inside their limits have one slope. A domain's slope falls as (x + ε)^(p − 1),
    which gives its share for any common slope. Bisection finds the one at which the shares add up to 1.
    """
    law = posterior.law
    terms = law.weight * (optimum + law.floor[:, None]) ** law.power
    by_task = (posterior.task_weights * law.slope / terms.sum(axis=1))[:, None] * terms * law.power
    by_task /= optimum + law.floor[:, None]
    slope = by_task.sum(axis=0)
    floor, falloff = law.floor @ by_task / slope, ((1 - law.power) * by_task).sum(axis=0) / slope
    base = optimum + floor
    deviations = posterior.deviations(np.vstack([optimum, optimum + np.diag(_STEP * base)]))
    log_slopes = np.log(slope) + (deviations[0] - deviations[1:]).T / (_STEP * base * slope)

    def shares_at(common: Floats) -> Floats:
        growth = np.exp(((log_slopes - common[:, None]) / falloff).clip(-50, 50))
        return (base * growth - floor).clip(limits.low, limits.high)

    low, high = log_slopes.min(axis=1) - 50, log_slopes.max(axis=1) + 50
    for _ in range(40):
        over = shares_at(middle := (low + high) / 2).sum(axis=1) > 1
        low, high = np.where(over, middle, low), np.where(over, high, middle)
    return shares_at(low)


def shrink(optimum: Floats, optima: Floats, natural: Floats, skill: float, limits: ShareLimits) -> Floats:
    """Keep the part 1 − 1/z² of each domain's move from `natural`, where the move is z standard errors long.

    That is the posterior mean under a normal prior around `natural` whose variance is the likeliest for that domain
    (the non-negative garrote). A share's error is skewed, so z is the smaller of those of the share and of its log.
    Every move is also scaled by `skill`. A share that is surely at one of its limits stays there.
    """
    at_limit = (optimum <= limits.low + _AT_LIMIT) | (optimum >= limits.high - _AT_LIMIT)
    stays = at_limit & ((np.abs(optima - optimum) <= _AT_LIMIT).mean(axis=0) * skill >= _SURE)
    limits = ShareLimits(np.where(stays, optimum, limits.low), np.where(stays, optimum, limits.high))
    pulls = [
        scale(optima).var(axis=0) / ((scale(optimum) - scale(natural)) ** 2 + 1e-30)
        for scale in (np.asarray, lambda shares: np.log(shares + _NEGLIGIBLE))
    ]
    return limits.project(natural + skill * (1 - np.maximum(*pulls)).clip(min=0) * (optimum - natural))


def ranking_skill(spearman: float | None, runs: int) -> float:
    """1 − 1/z² for the held-out rank correlation, so that a law which ranks no better than chance moves nothing."""
    if spearman is None or spearman <= 0 or runs < 3:
        return 0.0
    return max(0.0, 1 - (1 - spearman**2) / (spearman**2 * (runs - 2)))
