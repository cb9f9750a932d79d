"""The simple selections that a recommendation has to beat, as recipes within the user's limits."""

import numpy as np

from quadmix.recipe.recipe import Recipe
from quadmix.search.space import Space
from quadmix.selection.in_memory import Documents


def baselines(space: Space, documents: Documents) -> dict[str, Recipe]:
    """A random selection, and the top of the whole corpus by each criterion. `documents` is a uniform sample."""
    arms = {"random": space.recipe(space.natural())}
    wanted = documents.domain_tokens.sum() / space.supply.sum()
    for place, criterion in enumerate(space.criteria):
        order = np.lexsort((documents.tie_break, -documents.percentiles[:, place]))
        top = order[: np.searchsorted(np.cumsum(documents.tokens[order]), wanted) + 1]
        taken = np.bincount(documents.domain[top], documents.tokens[top], len(space.domains))
        shares = space.supply * taken / np.maximum(documents.domain_tokens, 1)
        arms[f"top_{criterion}"] = space.recipe(space.plain(shares, np.eye(len(space.criteria))[place]))
    return arms
