"""A recipe records the columns that it was made for, so that applying it needs no column options."""

from dataclasses import replace
from typing import Any

import msgspec

from quadmix.base.names import Names
from quadmix.config.options import DEDUP_MODES
from quadmix.corpus.presets import PRESETS
from quadmix.corpus.spec import CorpusSpec, Criterion, Source
from quadmix.dataset.annotated import clusters_of
from quadmix.errors import QuadmixError
from quadmix.recipe.fields import check_keys
from quadmix.recipe.recipe import Recipe, indices_of


class _RecordedSource(msgspec.Struct, forbid_unknown_fields=True):
    text: str = "text"
    domain: str | None = None
    preset: str | None = None
    quality: dict[str, str] = {}
    optional: list[str] = []


def columns_of(spec: CorpusSpec) -> dict[str, Any]:
    sources = {source.name: _columns(source) | {"optional": list(source.optional)} for source in spec.sources}
    known = {"clusters": " ".join(sorted(clusters_of(spec))), "sources": sources}
    return _columns(spec) | {key: value for key, value in known.items() if value}


def _columns(layout: CorpusSpec | Source) -> dict[str, Any]:
    quality = {entry.name: entry.column + ":low" * entry.low for entry in layout.quality}
    return {"text": layout.text, "domain": layout.domain, "preset": layout.preset, "quality": quality}


def with_recipe_sources(options: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    """The keywords of `describe_corpus`, with what the recipe records of sources.

    A recipe that was made on sources takes a folder's subfolders for them, unless the options give other domains.
    """
    try:
        saved = msgspec.to_builtins(msgspec.convert(recipe.columns.get("sources") or {}, dict[str, _RecordedSource]))
    except msgspec.ValidationError as error:
        raise QuadmixError(f'The recipe\'s "sources" cannot be read ({error}). Mend or remove them.') from None
    by_folder = options["by_folder"] or bool(saved and not (options["sources"] or options["domain"]))
    if not (by_folder or options["sources"]):
        return options
    recorded = _columns(with_recipe_columns(CorpusSpec(()), recipe, None)) | {"sources": saved}
    return options | {"by_folder": by_folder, "recorded": recorded}


def dedup_of(recipe: Recipe, default: str) -> str:
    if (mode := str(recipe.columns.get("dedup") or default).strip().lower()) not in DEDUP_MODES:
        raise QuadmixError(f'The recipe\'s "dedup" is {mode!r}. Give one of {", ".join(DEDUP_MODES)}.')
    return mode


def with_recipe_columns(spec: CorpusSpec, recipe: Recipe, text: Names | None) -> CorpusSpec:
    """Fill in what the options left open. With no columns on record, a criterion's name is its column."""
    saved: dict[str, Any] = {"text": None, "domain": None, "preset": None, "quality": {}} | dict(recipe.columns)
    options, _ = saved.pop("quality"), saved.pop("sources", None)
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
    if spec.sources:  # they have their columns; a score that only other sources had still has its place in the recipe
        lacking = [
            entry for entry, found in zip(quality, given, strict=True) if found < 0 and "sources" in recipe.columns
        ]
        return replace(spec, quality=(*spec.quality, *lacking))
    if spec.preset is None and spec.domain in (None, saved["domain"]):
        spec = replace(spec, domain=saved["domain"], preset=saved["preset"])
    return replace(spec, text=spec.text if text else saved["text"] or spec.text, quality=spec.quality or tuple(quality))
