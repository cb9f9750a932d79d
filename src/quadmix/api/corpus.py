"""The step that every command on a corpus begins with."""

from collections.abc import Iterator
from contextlib import contextmanager

from quadmix.config.commands import AnnotateConfig, InspectConfig, RunConfig, SampleConfig
from quadmix.corpus.damage import without_bad_shards
from quadmix.corpus.spec import CorpusSpec
from quadmix.execution import Executor, open_executor


@contextmanager
def open_corpus(
    spec: CorpusSpec, config: AnnotateConfig | InspectConfig | RunConfig | SampleConfig
) -> Iterator[tuple[CorpusSpec, Executor]]:
    """Start the workers, and leave out bad shards if asked to. A dry run fetches no shard to check it."""
    with open_executor(config.workers, config.ray) as executor:
        dry = isinstance(config, RunConfig) and config.dry_run
        if config.skip_bad_shards and not (dry and any(shard.unfetched_bytes for shard in spec.stat())):
            spec = without_bad_shards(spec, executor)
        yield spec, executor
