"""Matching a recipe to an indexed corpus, which may have domains that the recipe lacks."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from quadmix.base.names import folded
from quadmix.corpus.index import CorpusIndex
from quadmix.recipe.budget import SortedRanks, UnreachableBudget, fit_budget
from quadmix.recipe.recipe import Recipe, indices_of

_RANKS = np.geomspace(1e-6, 1, 2000)  # stand in for a domain's own ranks, which are running shares of its tokens


def match_corpus(recipe: Recipe, index: CorpusIndex, tokens: int | None) -> Recipe:
    """With `other_domains` random, the named domains are first fitted to their share of the budget.

    The others then get the same rate, and so keep their share of the corpus however the budget bends the curves.
    """
    rows = np.array(indices_of(recipe.domains, index.domains))
    if tokens and recipe.other_domains == "random" and rows.min() < 0 <= rows.max():
        count = len(recipe.domains)
        sizes = np.bincount(rows[rows >= 0], index.domain_tokens[rows >= 0], count).astype(np.int64)
        ranks = SortedRanks(np.tile(_RANKS, count), np.arange(count + 1) * len(_RANKS), sizes)
        with suppress(UnreachableBudget):  # the others then make up what the named ones cannot give
            recipe = fit_budget(recipe, max(1, round(tokens * (sizes.sum() / index.domain_tokens.sum()))), ranks)
    return recipe.match(index.domains, index.criteria, index.domain_tokens)


def match_shares(recipe: Recipe, index: CorpusIndex) -> Recipe:
    """A source's share is divided among its domains by their tokens, unless some of them have their own."""
    shares = dict(zip(recipe.domains, np.asarray(recipe.shares).tolist(), strict=True))
    sources = sorted({part.source for part in index.parts if part.source})
    split = {folded(name.partition("/")[0]) for name in shares if "/" in name}
    for source, m in zip(sources, indices_of(recipe.domains, sources), strict=True):
        sizes = zip(index.domains, index.domain_tokens.tolist(), strict=True)
        own = {name: size for name, size in sizes if name.partition("/")[0] == source}
        if m >= 0 and own.keys() - {source} and folded(source) not in split:
            rate = shares.pop(recipe.domains[m]) / sum(own.values())
            shares |= {name: rate * size for name, size in own.items()}
    curves: dict[str, Any] = dict.fromkeys(("steepness", "threshold", "boost", "floor"), 0)
    recipe = replace(
        recipe, domains=tuple(shares), shares=np.array([*shares.values()]), weights=recipe.weights[0], **curves
    )
    return recipe.match(index.domains, index.criteria)
