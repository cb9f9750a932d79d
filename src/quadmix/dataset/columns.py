"""A recipe remembers the columns that it was made for, so that applying it needs no column options."""

from dataclasses import replace
from typing import Any

from quadmix.corpus.presets import PRESETS
from quadmix.corpus.spec import CorpusSpec, Criterion
from quadmix.errors import QuadmixError
from quadmix.progress import log
from quadmix.recipe.recipe import Recipe


def columns_of(spec: CorpusSpec) -> dict[str, Any]:
    quality = {entry.name: entry.column + ":low" * entry.low for entry in spec.quality}
    return {"text": spec.text, "domain": spec.domain, "preset": spec.preset, "quality": quality}


def with_recipe_columns(spec: CorpusSpec, recipe: Recipe, text: str | None) -> CorpusSpec:
    """Fill in what the options left open. With no columns on record, a criterion's name is its column."""
    saved: dict[str, Any] = {"text": None, "domain": None, "preset": None, "quality": {}} | dict(recipe.columns)
    options = saved.pop("quality")
    names = [*saved.values(), *options.values()] if isinstance(options, dict) else [0]
    if not all(isinstance(name, str | None) for name in names) or saved["preset"] not in (None, *PRESETS):
        raise QuadmixError('The recipe\'s "columns" cannot be read. Remove them, and give the column options.')
    quality = []
    for name in recipe.criteria:
        option = options.get(name) or name
        quality.append(Criterion(name, option.removesuffix(":low"), option.endswith(":low")))
    directions = {entry.name: entry.low for entry in spec.quality}
    for entry in quality:
        if entry.name in options and directions.get(entry.name, entry.low) != entry.low:
            log.warning("The recipe was made with --quality %s, which is the other direction.", options[entry.name])
    if spec.preset is None and spec.domain in (None, saved["domain"]):
        spec = replace(spec, domain=saved["domain"], preset=saved["preset"])
    return replace(spec, text=text or saved["text"] or spec.text, quality=spec.quality or tuple(quality))
