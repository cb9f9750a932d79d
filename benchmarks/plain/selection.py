"""Merge, rank and sample as the method states them, in plain NumPy with everything in memory."""

import numpy as np
from scipy.stats import rankdata


def percentiles(scores):
    """[documents, criteria]. Ties share the mid-rank, and a missing score is worst."""
    result = np.empty(scores.shape)
    for n, column in enumerate(scores.T):
        missing = np.isnan(column)
        result[missing, n] = (missing.sum() + 1) / 2
        result[~missing, n] = missing.sum() + rankdata(column[~missing])
    return (result - 0.5) / len(scores)


def percentiles_where_present(scores, absent):
    """NaN where a document's source lacks the score; the others are ranked among themselves."""
    result = np.full(scores.shape, np.nan)
    for n, present in enumerate(~absent.T):
        result[present, n] = percentiles(scores[present, n : n + 1])[:, 0]
    return result


def ranks(percentiles, domain, tokens, tie_break, weights):
    result = np.empty(len(domain))
    for m, alpha in enumerate(weights):
        members = np.flatnonzero(domain == m)
        quality = percentiles[members] @ alpha
        order = np.argsort(-quality)
        if (np.diff(quality[order]) == 0).any():
            order = np.lexsort((tie_break[members], -quality))
        running = np.cumsum(tokens[members[order]])
        result[members[order]] = running / max(running.max(initial=0), 1)
    return result


def expected_copies(ranks, domain, recipe):
    copies = recipe.floor[domain]
    inside = np.flatnonzero((ranks <= recipe.threshold[domain]) & (recipe.threshold[domain] > 0))
    m = domain[inside]
    copies[inside] += (2 / (1 + np.exp(-recipe.steepness[m] * (recipe.threshold[m] - ranks[inside])))) ** recipe.boost[
        m
    ]
    return np.minimum(copies, recipe.max_repeats)


def copies(table, recipe, seed):
    """Whole copies of each document, from raw scores."""
    random = np.random.default_rng(seed)
    rank = ranks(percentiles(table.scores), table.domain, table.tokens, table.key, recipe.weights)
    expected = expected_copies(rank, table.domain, recipe)
    return expected.astype(int) + (random.random(len(table)) < expected % 1)
