"""Held-out items that something other than this run's search has seen: an earlier search, or a fitted score.

They would flatter the verdict, so they are left out of it and of the ids for a clean evaluation.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from quadmix.base.names import as_list
from quadmix.base.progress import log
from quadmix.config.commands import RunConfig
from quadmix.corpus.spec import CorpusSpec
from quadmix.dataset.annotated import scored_targets
from quadmix.dataset.targets import loading_options, with_scored
from quadmix.errors import QuadmixError
from quadmix.experiment.target import Target
from quadmix.overlap.matching import ngram_hashes
from quadmix.recipe.targets import TargetRecord, target_records
from quadmix.valset.load import load_uncapped
from quadmix.valset.valset import ValSet


def without_seen(target: Target, seen: set[str], config: RunConfig, viewer: str, remedy: str) -> Target:
    """`target`, less the held-out and clean items that are among the texts `seen`, whole or in part."""
    searched = {text for valset in target.strategies.values() for text in valset.texts()}
    if not (seen := seen - searched):
        return target
    whole = _whole_set(config)
    ids, texts = whole.ids() + target.held_out.ids(), whole.texts() + target.held_out.texts()
    # A saved set may list ids whose text it lacks. Those cannot be checked, so they are not clean.
    clean = set(ids) - set(compress(ids, _shared(texts, seen, list(searched))))
    held_out = target.held_out.take(np.flatnonzero([name in clean for name in target.held_out.ids()]))
    if len(np.unique(held_out.passage)) < 2:
        raise QuadmixError(
            f"{viewer} has seen nearly all the items that this set holds out, so no verdict can rest on them. {remedy}"
        )
    if lost := len(target.held_out) - len(held_out):
        log.info("%s has seen %d of %d held-out items, which are left out.", viewer, lost, len(target.held_out))
    target.objective.task_weights(held_out)
    return replace(target, held_out=held_out, clean_ids=[name for name in target.clean_ids if name in clean])


def without_scored(target: Target, corpus: CorpusSpec, found: Sequence[TargetRecord], config: RunConfig) -> Target:
    """The same for the search parts that `annotate` fitted the corpus's scores to. `found` says where the sets are."""
    scored, own = scored_targets(corpus), target_records(vars(config))
    if len(scored) == len(own) and not with_scored((), corpus, own):  # the same sets have the same split
        return target
    names, seen = {Path(record.name).name for record in scored}, set[str]()
    for record in (record for record in found if Path(record.name).name in names):
        try:
            valset = load_uncapped(
                record.name, tokenizer=config.tokenizer, **loading_options(replace(record, cap=None))
            )
        except QuadmixError:
            log.warning("A score was fitted to %s, which is not at hand. It may have seen held-out items.", record.name)
        else:
            seen.update(_search_texts(valset))
    if seen:  # this set's own split already keeps its search part from its held-out items
        seen.difference_update(_search_texts(_whole_set(config)))
    remedy = "Annotate again with this --val-set, or leave out target_value and target_similarity."
    return without_seen(target, seen, config, "A score that was fitted to another set", remedy)


def _whole_set(config: RunConfig) -> ValSet:
    return load_uncapped(as_list(config.val_set), tokenizer=config.tokenizer, seed=config.seed, **config.loading())


def _search_texts(valset: ValSet) -> list[str]:
    return valset.take(valset.side(held_out=False)).texts()


def _shared(texts: list[str], seen: set[str], searched: list[str]) -> list[bool]:
    """Which texts are among `seen`, or share an n-gram with one.

    Items on both sides of the split share only a template's n-grams, so those of `searched` items do not count.
    """
    distinctive = np.setdiff1d(ngram_hashes(sorted(seen))[0], ngram_hashes(searched)[0])
    hashes, ends = ngram_hashes(texts)
    hits = np.diff(np.searchsorted(np.flatnonzero(np.isin(hashes, distinctive)), ends), prepend=0)
    return [count > 0 or text in seen for count, text in zip(hits.tolist(), texts, strict=True)]
