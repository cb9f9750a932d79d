"""`quadmix inspect`: what a corpus holds, and the flags that describe it."""

from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from quadmix.api.corpus import open_corpus
from quadmix.base.names import as_list
from quadmix.base.progress import log
from quadmix.config import defaults
from quadmix.config.commands import InspectConfig
from quadmix.config.model import command
from quadmix.config.saving import to_flags
from quadmix.corpus import survey
from quadmix.corpus.describe import find_corpus, with_columns
from quadmix.corpus.duplicates.rates import duplicate_rates
from quadmix.corpus.index import index_corpus
from quadmix.corpus.shards import MixedFolders
from quadmix.corpus.spec import CorpusSpec
from quadmix.io.tables.columns import UnfitColumn
from quadmix.results import InspectResult


@command(InspectConfig)
def inspect(config: InspectConfig) -> InspectResult:
    """Index a corpus and describe it. With no domain, score or preset given, they are guessed from the columns.

    A remote corpus is sampled as by `run --quick`, unless `max_shards` is given.
    """
    keywords, tokenizer = config.layout(), config.tokenizer
    given = {name: keywords.pop(name) for name in ("text", "domain", "quality", "preset")}
    files, by_folder = _find(config, keywords)
    if files.sources and not given["text"]:
        texts = [
            text
            for name, text in survey.text_columns(files, ["text"]).items()
            if "text" not in keywords["sources"].get(name, {})
        ]
        given["text"] = sorted(set(texts), key=lambda text: (text != "text", text)) if set(texts) - {"text"} else None
    with open_corpus(with_columns(files, given, keywords["sources"]), config) as (spec, executor):
        files = replace(files, shards=spec.shards, skipped=spec.skipped)
        found = survey.survey_columns(spec, executor)
        given["preset"] = given["preset"] or files.preset
        given["text"] = given["text"] or (None if spec.sources else survey.suggest_text(found))
        if guessed := not (given["domain"] or given["quality"] or given["preset"]):
            given["preset"] = None if spec.sources else survey.matching_preset(found)
        while True:
            if guessed and not given["preset"]:  # a source is a domain already
                given["domain"] = None if spec.sources else survey.suggest_domain(found)
                given["quality"] = survey.suggest_scores(found)
            layout = with_columns(files, given, keywords["sources"])
            try:
                index = index_corpus(layout, executor, tokenizer=tokenizer, dedup=config.dedup, signatures=True)
                break
            except UnfitColumn as error:  # further down than the guess looked
                if not guessed or given["preset"] or error.column not in (given["domain"], *given["quality"]):
                    raise
                log.info("Left out of the guess: %s", error)
                found = [replace(each, could_be=None) if each.name == error.column else each for each in found]
        scores = survey.score_distributions(index, executor)
        duplicates = duplicate_rates(index, executor)

    options = {"by_folder": by_folder or None, "source": config.source, "sources": config.sources}
    options |= {name: given[name] for name in ("preset", "text", "domain", "quality")}
    options |= {"tokenizer": tokenizer if tokenizer != defaults.TOKENIZER else None}
    options |= {"dedup": config.dedup if "dedup" in config.given else None}
    tokens = int(index.domain_tokens.sum())
    return InspectResult(
        shards=len(spec.stat()),
        skipped_shards=spec.skipped_shards,
        documents=int(index.domain_documents.sum()),
        empty_documents=index.empty_documents,
        tokens=tokens,
        tokenizer=tokenizer,
        columns=[asdict(column) for column in found],
        domains={
            name: {"documents": int(documents), "tokens": int(count), "share": int(count) / tokens}
            for name, documents, count in zip(index.domains, index.domain_documents, index.domain_tokens, strict=True)
        },
        scores=scores,
        duplicates=duplicates,
        flags=" ".join(to_flags(options | {"skip_bad_shards": bool(spec.skipped) or None})),
        guessed=guessed,
    )


def _find(config: InspectConfig, keywords: dict[str, Any]) -> tuple[CorpusSpec, bool]:
    """The corpus's files, and whether its subfolders are sources: they are if their layouts differ."""
    find = partial(find_corpus, config.corpus, text=config.text, quick=True, **keywords)
    if config.by_folder or keywords["sources"] or len(config.corpus) != 1:  # type: ignore[arg-type]
        return find(), config.by_folder
    with suppress(MixedFolders):
        texts = survey.text_columns(files := find(), as_list(config.text) or ["text"])
        if "" in texts or len({text.lower() for text in texts.values()}) < 2:
            return files, False
    return find(by_folder=True), True
