"""Recipes and shares as users give them, on the corpus that they name. `sample` and `compare` both start here."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quadmix.config.options import CorpusOptions
from quadmix.corpus.describe import describe_corpus
from quadmix.corpus.index import CorpusIndex
from quadmix.corpus.spec import CorpusSpec
from quadmix.dataset.annotated import check_clusters
from quadmix.dataset.columns import dedup_of, with_recipe_columns, with_recipe_sources
from quadmix.dataset.domains import match_shares
from quadmix.errors import QuadmixError
from quadmix.recipe.budget import budget_for_shares
from quadmix.recipe.recipe import Recipe


def describe_for(
    recipes: Sequence[Recipe], options: CorpusOptions, given: Collection[str], output: Path, quick: bool = False
) -> tuple[CorpusSpec, list[Recipe], str]:
    """The corpus with the columns that the recipes record, the recipes, and the mode of deduplication.

    Options that were `given` win. Scores that they name rank the documents of shares; among several recipes, only of
    those that name no scores themselves, since the ranking may be what is compared.
    """
    layout = with_recipe_sources(options.layout(), _joined(recipes))
    spec = describe_corpus(options.corpus, **layout, quick=quick, exclude=output)
    scores = [criterion.name for criterion in spec.quality]

    def ranked(recipe: Recipe) -> Recipe:
        replaces = options.quality and (len(recipes) == 1 or not recipe.criteria)
        fills = scores and spec.sources and not recipe.criteria
        return recipe.ranked_by(scores) if recipe.shares is not None and (replaces or fills) else recipe

    recipes = list(map(ranked, recipes))
    spec = with_recipe_columns(spec, joined := _joined(recipes), options.text)
    for recipe in recipes:
        check_fits(recipe, spec)
    return spec, recipes, options.dedup if "dedup" in given else dedup_of(joined, options.dedup)


def check_fits(recipe: Recipe, spec: CorpusSpec) -> None:
    """Refuse what can be refused before the corpus is read."""
    check_clusters(spec, recipe)
    recipe.match(recipe.domains, [criterion.name for criterion in spec.quality])


def with_budget(recipe: Recipe, index: CorpusIndex, tokens: int | None) -> tuple[Recipe, int | None]:
    """Shares over the corpus's domains, with `tokens` or else the most that repeats nothing. Others pass through."""
    if recipe.shares is None:
        return recipe, tokens
    return (recipe := match_shares(recipe, index)), budget_for_shares(recipe, index.domain_tokens, tokens)


def _joined(recipes: Sequence[Recipe]) -> Recipe:
    """A stand-in with the criteria and the columns of them all."""
    if len(recipes) == 1:
        return recipes[0]
    columns: dict[str, Any] = {}
    weights: dict[str, float] = {}
    for recipe in recipes:
        # Shares record a score only where lower is better.
        own = {name: name for name in recipe.criteria if recipe.shares is not None and "sources" not in recipe.columns}
        recorded = recipe.columns.get("quality", {})
        quality = own | recorded if isinstance(recorded, dict) else recorded
        dedup = {"dedup": columns["dedup"]} if columns.get("dedup") else {}
        columns = _merged(columns, {**recipe.columns, "quality": quality, **dedup}, "columns")
        for name, weight in zip(recipe.criteria, recipe.weights.sum(axis=0), strict=True):
            weights[name] = weights.get(name, 0) + weight
    zero = np.zeros(1)
    return Recipe(("",), tuple(weights), np.array([*weights.values()]), zero, zero, zero, zero, columns=columns)


def _merged(first: Any, second: Any, key: str) -> Any:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return {name: _merged(first.get(name), second.get(name), name) for name in {**first, **second}}
    if isinstance(first, list) and isinstance(second, list):
        return first + [entry for entry in second if entry not in first]
    if first and second and first != second:
        raise QuadmixError(
            f"The recipes were made for different columns: {key} is {first!r} in one and {second!r} in another. "
            'They must read the corpus alike. Change the "columns" of one, or compare each with random on its own.'
        )
    return first or second
