"""`quadmix inspect`: what a corpus holds, and the flags that describe it."""

from dataclasses import asdict, replace

from quadmix.base.progress import log
from quadmix.config import defaults
from quadmix.config.commands import InspectConfig
from quadmix.config.model import command
from quadmix.config.saving import to_flags
from quadmix.corpus import survey
from quadmix.corpus.damage import without_bad_shards
from quadmix.corpus.duplicates.rates import duplicate_rates
from quadmix.corpus.index import index_corpus
from quadmix.corpus.spec import describe_corpus, with_columns
from quadmix.execution import open_executor
from quadmix.io.tables.columns import UnfitColumn
from quadmix.results import InspectResult


@command(InspectConfig)
def inspect(config: InspectConfig) -> InspectResult:
    """Index a corpus and describe it. With no domain, score or preset given, they are guessed from the columns.

    A remote corpus is sampled as by `run --quick`, unless `max_shards` is given.
    """
    text, domain, quality, preset, tokenizer = (
        config.text,
        config.domain,
        config.quality,
        config.preset,
        config.tokenizer,
    )
    spec = describe_corpus(config.corpus, **config.layout(), quick=True)
    with open_executor(config.workers, config.ray) as executor:
        if config.skip_bad_shards:
            spec = without_bad_shards(spec, executor)
        found = survey.survey_columns(spec, executor)
        text, preset = text or survey.suggest_text(found), preset or spec.preset
        if guessed := not (domain or quality or preset):
            preset = survey.matching_preset(found)
            if preset is None:
                domain = survey.suggest_domain(found)
                quality = survey.suggest_scores(found)
        while True:
            layout = with_columns(spec, text=text, domain=domain, quality=quality, preset=preset)
            try:
                index = index_corpus(layout, executor, tokenizer=tokenizer, dedup=config.dedup)
                break
            except UnfitColumn as error:  # further down than the guess looked
                if not guessed or preset:
                    raise
                log.info("Left out of the guess: %s", error)
                found = [replace(each, could_be=None) if each.name == error.column else each for each in found]
                domain, quality = survey.suggest_domain(found), survey.suggest_scores(found)
        scores = survey.score_distributions(index, executor)
        duplicates = duplicate_rates(index, executor)

    options = {"preset": preset, "text": text, "domain": domain, "quality": quality}
    options |= {"tokenizer": tokenizer if tokenizer != defaults.TOKENIZER else None}
    options |= {"dedup": config.dedup if "dedup" in config.given else None}
    tokens = int(index.domain_tokens.sum())
    return InspectResult(
        shards=len(spec.shards),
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
