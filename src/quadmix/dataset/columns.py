"""A recipe records the columns that it was made for, so that applying it needs no column options."""

from dataclasses import replace
from typing import Any

from quadmix.config.options import DEDUP_MODES
from quadmix.corpus.presets import PRESETS
from quadmix.corpus.spec import CorpusSpec, Criterion
from quadmix.dataset.annotated import clusters_of
from quadmix.errors import QuadmixError
from quadmix.recipe.fields import check_keys
from quadmix.recipe.recipe import Recipe, indices_of


def columns_of(spec: CorpusSpec) -> dict[str, Any]:
    quality = {entry.name: entry.column + ":low" * entry.low for entry in spec.quality}
    clusters = {"clusters": " ".join(sorted(found))} if (found := clusters_of(spec)) else {}
    return {"text": spec.text, "domain": spec.domain, "preset": spec.preset, "quality": quality} | clusters


def dedup_of(recipe: Recipe, default: str) -> str:
    if (mode := str(recipe.columns.get("dedup") or default).strip().lower()) not in DEDUP_MODES:
        raise QuadmixError(f'The recipe\'s "dedup" is {mode!r}. Give one of {", ".join(DEDUP_MODES)}.')
    return mode


def with_recipe_columns(spec: CorpusSpec, recipe: Recipe, text: str | None) -> CorpusSpec:
    """Fill in what the options left open. With no columns on record, a criterion's name is its column."""
    saved: dict[str, Any] = {"text": None, "domain": None, "preset": None, "quality": {}} | dict(recipe.columns)
    options = saved.pop("quality")
    names = [*saved.values(), *options.values()] if isinstance(options, dict) else [0]
    if not all(isinstance(name, str | None) for name in names) or saved["preset"] not in (None, *PRESETS):
        raise QuadmixError('The recipe\'s "columns" cannot be read. Remove them, and give the column options.')
    keys, used = list(options), recipe.weights.sum(axis=0) > 0
    entries = indices_of(keys, recipe.criteria)
    given = indices_of([entry.name for entry in spec.quality], recipe.criteria)
    if -1 in entries:  # a misspelt entry would cost its criterion the column and the direction
        spare = [key for n, key in enumerate(keys) if n not in entries]
        check_keys(spare, 'The recipe\'s "quality" in "columns"', recipe.criteria)
    quality = []
    for n, name in enumerate(recipe.criteria):
        option = (entries[n] >= 0 and options[keys[entries[n]]]) or name
        quality.append(Criterion(name, option.removesuffix(":low"), option.endswith(":low")))
        if used[n] and entries[n] >= 0 and given[n] >= 0 and spec.quality[given[n]].low != quality[n].low:
            raise QuadmixError(
                f"The recipe was made with --quality {option}, and the other direction would select the worst "
                'documents. Give the same direction, or change the recipe\'s "columns" for a reversed score.'
            )
    if spec.preset is None and spec.domain in (None, saved["domain"]):
        spec = replace(spec, domain=saved["domain"], preset=saved["preset"])
    return replace(spec, text=text or saved["text"] or spec.text, quality=spec.quality or tuple(quality))
