"""Small tables and recipes for the tests."""

import numpy as np

from quadmix.corpus.table import DocumentTable
from quadmix.recipe.recipe import Recipe


def table_of(scores, tokens, domain=0, seed=0):
    scores = np.array(scores, np.float64, ndmin=2)
    domain = np.broadcast_to(domain, len(scores)).astype(np.int32)
    return DocumentTable(
        domain,
        scores,
        np.broadcast_to(tokens, len(scores)).astype(np.int32),
        np.random.default_rng(seed).integers(2**64, size=len(scores), dtype=np.uint64),
        np.arange(len(scores)),
        tuple(f"d{m}" for m in range(domain.max() + 1)),
        tuple(f"c{n}" for n in range(scores.shape[1])),
    )


def messy_table(seed, documents=None):
    """Any mix of continuous, 0–5, constant, missing and extreme scores, over uneven domains, some of them empty."""
    random = np.random.default_rng(seed)
    count = documents or int(random.integers(1, 3000))
    kinds = [
        random.normal(size=count),
        random.integers(0, 6, count),
        np.full(count, 0.5),
        np.full(count, np.nan),
        np.where(random.random(count) < 0.3, np.nan, random.random(count) ** 9),
        np.where(random.random(count) < 0.5, 0.5, 0.5 + random.normal(0, 1e-6, count)),
        random.choice([-np.inf, -3e38, -0.0, 0.0, 1e-44, 3e38, np.inf, np.nan], count),
    ]
    kinds = [kind.astype(np.float32 if seed % 2 else np.float64) for kind in kinds]
    scores = np.stack(kinds, axis=1)[:, random.permutation(len(kinds))[: random.integers(0, 5)]]
    domain = random.choice(6, count, p=random.dirichlet(np.full(6, 0.5)))
    return table_of(scores, 1 + random.lognormal(5, 1, count), domain, seed)


def recipe_for(table, weights=1.0, steepness=0.0, threshold=0.0, boost=0.0, floor=0.0, **settings):
    return Recipe(table.domains, table.criteria, weights, steepness, threshold, boost, floor, **settings)


def wide_recipe(table, seed):
    """From the guided search's space, with some criteria unweighted."""
    random = np.random.default_rng(seed)
    shape = (len(table.domains), len(table.criteria))
    weights = random.random(shape) * (random.random(shape) < 0.7)
    curves = random.random((4, len(table.domains))) * [[10 ** random.uniform(0, 3)], [1.2], [2.2], [0.2]]
    return recipe_for(table, weights, *curves, scale_floor=bool(seed % 2))
