"""How a run reads its corpus: once for the index and all that can be taken in passing, and once for the dataset.

A dry run fetches no remote corpus. A run that is resumed or rescored reads the Hub at the commits that it began with.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress

from quadmix.base.progress import log
from quadmix.config.commands import RunConfig
from quadmix.corpus.index import CorpusIndex, index_corpus
from quadmix.corpus.kept import Keep
from quadmix.corpus.sizing import estimate_index, needs_download
from quadmix.corpus.spec import CorpusSpec
from quadmix.errors import QuadmixError
from quadmix.execution import Executor
from quadmix.experiment.folder import DESCRIPTION, RESULT, RunFolder
from quadmix.experiment.plan import Scale, make_plan
from quadmix.io import hub
from quadmix.tokenizer import load_tokenizer

_POOLED_WHOLE = 500_000_000  # bytes; the pools of a corpus this small hold nearly all of it
_LEAST_KEPT = 0.05  # the general text is drawn from this share
_MARGIN = 0.75  # the share of its estimated size that a corpus may turn out to have


def index_for_run(
    corpus: CorpusSpec, config: RunConfig, scale: Scale, executor: Executor, avoid: Sequence[str]
) -> CorpusIndex:
    if config.dry_run and needs_download(corpus, config.tokenizer, avoid):
        log.info(
            "The corpus's size is estimated from its listing and a few shards' first rows. Rare domains are missed."
        )
        return estimate_index(corpus, config.tokenizer)
    keep = None if config.dry_run else _text_to_keep(corpus, config, scale)
    return index_corpus(
        corpus, executor, tokenizer=config.tokenizer, avoid=avoid, dedup=config.dedup, signatures=True, keep=keep
    )


def _text_to_keep(corpus: CorpusSpec, config: RunConfig, scale: Scale) -> Keep | None:
    """The pools' windows follow from the corpus's size, and are wider in a smaller one."""
    shards = corpus.stat()
    if not any(shard.streamed_bytes for shard in shards):
        return None
    if sum(shard.size or 0 for shard in shards) <= _POOLED_WHOLE:
        return Keep(config.seed, 1.0)
    index = estimate_index(corpus, config.tokenizer)
    documents, tokens = int(index.domain_documents.sum()), int(index.domain_tokens.sum())
    for size in (_MARGIN, 1, 1 / _MARGIN):
        with suppress(QuadmixError):  # a budget is refused by the real size, and never by a guess
            plan = make_plan(config, scale, documents, int(size * tokens), load_tokenizer(config.tokenizer).vocab_size)
            return Keep(config.seed, max(plan.pooled_share, _LEAST_KEPT))
    return None


def at_commits_of(folder: RunFolder, rescoring: bool = False) -> AbstractContextManager[None]:
    """Pin the Hub's branches where the run in `folder` read them. Repeating a finished run reads them as they are."""
    commits = {}
    if rescoring or not (folder.path / RESULT).exists():
        with suppress(QuadmixError):  # no run yet
            commits = folder.read(DESCRIPTION).get("commits", {})
    return hub.pinned(commits)
