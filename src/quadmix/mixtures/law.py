"""The pooled law, loss = c − b·log Σⱼ wⱼ·(xⱼ + ε)^pⱼ on domain shares x, and its fit.

Domains feed one pool of useful data, each with diminishing returns (0 < p < 1). With b and w positive, the law is
convex in x. Shapes: N runs, M domains, K losses.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from quadmix.base.arrays import Floats

FOLDS = 5  # of the cross-validation

# A loss's parameters are c, log b, log(M·ε) and a shared logit p, then each domain's log w and offset to logit p.
_OFFSET, _SLOPE, _FLOOR, _POWER, _SHARED = range(5)
# Priors as (mean, standard deviation), for losses scaled to a spread of 1.
_SHARED_PRIORS = ((0.0, 1e4), (0.0, 0.35), (-6.5, 1.0), (0.2, 1.5))
_WEIGHT_SPREAD = 1.5
_POWER_SPREAD = 0.3
_WEIGHT_TAILS = 2.0  # Student's t: most domains count alike, and a few count far more
_NOISE_TAILS = 4.0  # Student's t: a run that diverged does not bend the law
_NOISE_PRIOR = 0.01  # one imagined run with this squared error stops a few runs from being fitted exactly

_FIRST_WEIGHT = 4.0  # the first guess at log w, for a domain that explains the whole loss
_MAX_STEPS = 60
_SETTLED = 0.1  # a step that gains less log posterior than this ends the fit
_BLOCK_VALUES = 200_000  # Jacobian entries worked on at once, to stay in cache


@dataclass(frozen=True)
class PooledLaw:
    """One law for each of K losses."""

    offset: Floats  # c [K]
    slope: Floats  # b [K]
    floor: Floats  # ε [K]: keeps the first token of an absent domain from being infinitely useful
    weight: Floats  # w [K, M]
    power: Floats  # p [K, M]

    def predict(self, shares: Floats) -> Floats:
        """[N, M] -> [N, K]"""
        pools = [(shares + e) ** p @ w for e, p, w in zip(self.floor, self.power, self.weight, strict=True)]
        return self.offset - self.slope * np.log(np.column_stack(pools))

    def objective(self, shares: Floats, task_weights: Floats) -> tuple[float, Floats]:
        """The weighted sum of the losses at one mixture, and its gradient [M]."""
        base = shares + self.floor[:, None]
        terms = self.weight * base**self.power
        pools = terms.sum(axis=1)
        value = task_weights @ (self.offset - self.slope * np.log(pools))
        return float(value), -(task_weights * self.slope / pools) @ (terms * self.power / base)


@dataclass(frozen=True)
class FittedLaw(PooledLaw):
    """With what the posterior around it needs. The fit works on losses in units of their `spread`."""

    theta: Floats  # [K, parameters]
    noise: Floats  # [K], the squared scale of the errors, in those units
    spread: Floats  # [K]

    def jacobian(self, task: int, shares: Floats) -> Floats:
        """[N, M] -> [parameters, N], in those units."""
        return _linearise(self.theta[task, None], np.ascontiguousarray(shares.shape[1] * shares.T))[1][0]

    def precisions(self, errors: Floats) -> tuple[Floats, Floats]:
        """Of each run [K, N], given its error in those units, and of each parameter's prior [K, parameters].

        The fit's weights overstate what Student's t knows, so they are scaled to its Fisher information.
        """
        of_runs, of_priors = _trust(errors, self.noise) / self.noise[:, None], _prior_precision(self.theta)
        of_priors[:, _SHARED : -self.weight.shape[1]] *= (_WEIGHT_TAILS + 1) / (_WEIGHT_TAILS + 3)
        return of_runs * (_NOISE_TAILS + 1) / (_NOISE_TAILS + 3), of_priors

    @property
    def log_weight(self) -> Floats:
        """[K, M], whose prior mean is 0."""
        return _per_domain(self.theta)[0]


def fit_law(shares: Floats, losses: Floats, map_blocks: Callable[..., Iterable[Any]] = map) -> FittedLaw:
    """Fit each column of `losses` [N, K] by itself, on the runs where it is not NaN. `map_blocks` may use threads."""
    runs, domains = shares.shape
    low, centre, high = np.nanquantile(losses, [0.1, 0.5, 0.9], axis=0)
    spread = np.where(high > low, (high - low) / 2.56, np.nanstd(losses - centre, axis=0))  # 2.56 σ, if normal
    targets = ((losses - centre) / np.where(spread > 0, spread, 1.0)).T
    relative = np.ascontiguousarray(domains * shares.T)
    size = max(1, _BLOCK_VALUES // (runs * (_SHARED + 2 * domains)))
    blocks = map_blocks(partial(_most_probable, relative), np.split(targets, range(size, len(targets), size)))
    theta, noise = map(np.concatenate, zip(*blocks, strict=True))
    log_weight, power = _per_domain(theta)
    return FittedLaw(
        offset=centre + spread * theta[:, _OFFSET],
        slope=spread * np.exp(theta[:, _SLOPE]),
        floor=np.exp(theta[:, _FLOOR]) / domains,
        weight=np.exp(log_weight) * domains**power,
        power=power,
        theta=theta,
        noise=noise,
        spread=spread,
    )


def _per_domain(theta: Floats) -> tuple[Floats, Floats]:
    log_weight, power_offset = np.split(theta[:, _SHARED:], 2, axis=1)
    return log_weight, 1 / (1 + np.exp(-theta[:, _POWER, None] - power_offset))


def _linearise(theta: Floats, relative: Floats) -> tuple[Floats, Floats]:
    """The law without c [K, N], and its Jacobian [K, parameters, N]. `relative` [M, N] is M·x."""
    domains, runs = relative.shape
    log_weight, power = (values[:, :, None] for values in _per_domain(theta))
    slope, floor = np.exp(theta[:, _SLOPE, None]), np.exp(theta[:, _FLOOR, None])
    base = relative + floor[:, :, None]
    log_base = np.log(base)
    terms = np.exp(log_weight + power * log_base)
    pool = terms.sum(axis=1)
    values = -slope * np.log(pool)

    jacobian = np.empty((*theta.shape, runs))
    by_weight = np.multiply(terms, (-slope / pool)[:, None], out=jacobian[:, _SHARED:-domains])
    by_power = np.multiply(by_weight * log_base, power * (1 - power), out=jacobian[:, -domains:])
    jacobian[:, _OFFSET] = 1
    jacobian[:, _SLOPE] = values
    jacobian[:, _FLOOR] = floor * (power.mT @ (by_weight / base))[:, 0]
    jacobian[:, _POWER] = by_power.sum(axis=1)
    return values, jacobian


def _start(relative: Floats, targets: Floats, seen: Floats, prior_mean: Floats) -> tuple[Floats, Floats]:
    """A first guess from each domain's correlation with the loss, and each loss's own prior means."""
    part = seen / seen.sum(axis=1, keepdims=True)
    roots = np.sqrt(relative.T)
    root_mean = part @ roots
    root_variance = np.maximum(part @ roots**2 - root_mean**2, 1e-10)
    prior_mean = np.tile(prior_mean, (len(targets), 1))
    # Where the mixtures differ little, the same spread of losses means a steeper law.
    prior_mean[:, _SLOPE] += np.log(root_mean.sum(axis=1) / np.sqrt(root_variance).sum(axis=1))
    theta = prior_mean.copy()
    covariance = (part * _centred(targets.clip(-4, 4), seen)) @ roots
    theta[:, _SHARED : -len(relative)] = -_FIRST_WEIGHT * covariance / np.sqrt(root_variance)
    return theta, prior_mean


def _centred(values: Floats, weights: Floats) -> Floats:
    return values - np.average(values, axis=1, weights=weights, keepdims=True)


def _trust(errors: Floats, noise: Floats) -> Floats:
    return (_NOISE_TAILS + 1) / (_NOISE_TAILS + errors**2 / noise[:, None])


def _prior_precision(theta: Floats) -> Floats:
    domains = (theta.shape[1] - _SHARED) // 2
    precision = np.empty_like(theta)
    precision[:, :_SHARED] = [spread**-2 for _, spread in _SHARED_PRIORS]
    squares = theta[:, _SHARED:-domains] ** 2
    precision[:, _SHARED:-domains] = (_WEIGHT_TAILS + 1) / (_WEIGHT_TAILS * _WEIGHT_SPREAD**2 + squares)
    precision[:, -domains:] = _POWER_SPREAD**-2
    return precision


def _most_probable(relative: Floats, targets: Floats) -> tuple[Floats, Floats]:
    """Levenberg–Marquardt on the posterior of several losses [K, N] at once. Returns [K, parameters] and the noise [K].

    Both Student's t terms become weights that are renewed at each step. The noise variance comes from the residuals
    and the effective number of parameters, so the priors hold a noisy loss harder, with no validation runs needed.
    """
    prior_mean = np.array([mean for mean, _ in _SHARED_PRIORS] + [0.0] * 2 * len(relative))
    identity = np.eye(len(prior_mean))
    damped = np.diag(np.arange(len(identity)) != _OFFSET)  # c is solved exactly
    seen = np.isfinite(targets).astype(np.float64)
    targets = np.nan_to_num(targets).clip(-1e3, 1e3)

    theta, prior_mean = _start(relative, targets, seen, prior_mean)
    values, jacobian = _linearise(theta, relative)
    theta[:, _OFFSET] = np.average(targets.clip(-4, 4) - values, axis=1, weights=seen)
    noise, damping = np.full(len(theta), 0.1), np.full(len(theta), 0.1)
    unsettled, result, result_noise = np.arange(len(theta)), np.empty_like(theta), np.empty_like(noise)
    for step in range(_MAX_STEPS):
        errors = targets - values - theta[:, _OFFSET, None]
        trust, pull = seen * _trust(errors, noise), noise[:, None] * _prior_precision(theta)
        trusted = jacobian * trust[:, None]
        curvature = trusted @ jacobian.mT + pull[:, None] * identity
        downhill = trusted @ errors[:, :, None] - (pull * (theta - prior_mean))[:, :, None]
        move = np.linalg.solve(curvature + damping[:, None, None] * damped, downhill)[:, :, 0]

        trial = theta + move / np.abs(move[:, _SLOPE:]).max(axis=1, keepdims=True).clip(min=1)
        trial_values, trial_jacobian = _linearise(trial, relative)
        trial[:, _OFFSET] = np.average(targets - trial_values, axis=1, weights=trust)
        misfit = (trust * errors**2).sum(axis=1)
        trial_misfit = (trust * _centred(targets - trial_values, trust) ** 2).sum(axis=1)
        gain = misfit - trial_misfit + (pull * ((theta - prior_mean) ** 2 - (trial - prior_mean) ** 2)).sum(axis=1)
        worse = ~(gain > 0)
        trial[worse], trial_values[worse], trial_jacobian[worse] = theta[worse], values[worse], jacobian[worse]
        theta, values, jacobian = trial, trial_values, trial_jacobian
        damping = np.where(worse, damping * 8, damping / 3)
        result[unsettled] = theta

        if step % 3 == 2:  # the inverse costs more than a step
            free = len(identity) - (np.linalg.inv(curvature).diagonal(axis1=1, axis2=2) * pull).sum(axis=1)
            renewed = (misfit + _NOISE_PRIOR) / ((seen.sum(axis=1) - free).clip(min=0) + 1)
            result_noise[unsettled] = renewed
            going = (np.abs(gain) > 2 * _SETTLED * noise) | (np.abs(np.log(renewed / noise)) > 0.05)
            state = (unsettled, targets, seen, prior_mean, theta, values, jacobian, renewed, damping)
            unsettled, targets, seen, prior_mean, theta, values, jacobian, noise, damping = (a[going] for a in state)
            if not going.any():
                break
    return result, result_noise


def held_out_predictions(
    shares: Floats, losses: Floats, seed: int, map_blocks: Callable[..., Iterable[Any]] = map
) -> Floats:
    """Each run's losses [N, K], from a law that saw no run of the same mixture. NaN where the loss is missing."""
    _, mixture = np.unique(shares, axis=0, return_inverse=True)
    order = np.random.default_rng(seed).permutation(mixture.max() + 1)[mixture]
    # Dealing out each loss's own runs leaves every fold enough to fit on, whichever losses are missing.
    folds = np.full(losses.shape, -1)
    for task, seen in enumerate(np.isfinite(losses).T):
        folds[seen, task] = np.unique(order[seen], return_inverse=True)[1] % FOLDS
    predictions = np.full(losses.shape, np.nan)
    for fold in range(folds.max() + 1):
        held = folds == fold
        rest = ~held.all(axis=1)
        law = fit_law(shares[rest], np.where(held, np.nan, losses)[rest], map_blocks)
        predictions[held] = law.predict(shares)[held]
    return predictions
