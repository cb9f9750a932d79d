"""`--skip-bad-shards`: finding the shards that cannot be read to their end, before anything else reads them."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa

from quadmix.base.progress import log, progress
from quadmix.corpus import sidefiles
from quadmix.corpus.spec import CorpusSpec, Skipped, Source
from quadmix.errors import QuadmixError
from quadmix.execution import Executor, threaded_map
from quadmix.io.storage import cache_dir, fingerprint, write_json
from quadmix.io.tables import columns
from quadmix.io.tables.batches import Request, read_all
from quadmix.io.tables.files import BadShard, Shard, reading
from quadmix.io.tables.text import read_text

VERSION = 1


def without_bad_shards(spec: CorpusSpec, executor: Executor) -> CorpusSpec:
    """A file is left out whole. Every column is read, since a later pass must not meet what this one missed."""
    shards, skipped = spec.stat(), []
    jobs = [(shard, spec.layout(shard.source)) for shard in shards]
    faults = executor.map(partial(_find_faults, cache_dir().absolute() / "index"), jobs)
    with progress("Checking", sum(shard.size or 1 for shard in shards)) as advance:
        for shard, found in zip(shards, faults, strict=True):
            for entry in found:
                log.warning("Skipping a bad shard: %s.", entry.reason)
            skipped += found
            advance(shard.size or 1)
    if len(skipped) == len(spec.shards):
        raise QuadmixError(f"Every shard is bad. First, {skipped[0].reason}. Mend or replace the files.")
    bad = {entry.path for entry in skipped}
    return replace(spec, shards=tuple(path for path in spec.shards if path not in bad), skipped=tuple(skipped))


def _find_faults(folder: Path, job: tuple[Shard, Source]) -> list[Skipped]:
    """Only a sound shard is remembered, so a fault that passes is never held against one."""
    shard, layout = job
    files = sidefiles.find_all(shard.path, layout.required)
    if (sound := folder / f"{fingerprint(VERSION, layout.text, shard.path, shard.stamp, files)}.sound").exists():
        return []
    sides = [sidefiles.SideColumn(column, file) for column, file in files.items()]

    def check(batch: pa.RecordBatch) -> None:
        with reading(shard.path):
            batch.validate(full=True)
        texts = columns.texts_of(batch, layout.text, shard.path)
        for side in sides:
            side.take(columns.get(batch, "id"), texts)

    try:
        for _ in threaded_map(check, (batch for _, batch in read_all(Request(shard, layout.text))), 1):  # heeds Ctrl-C
            pass
        for side in sides:
            side.finish()
    except BadShard as error:
        return [entry for file in shard.members for entry in _text_fault(file)] or [Skipped(shard.path, error.fault)]
    write_json(sound, {"version": VERSION})
    return []


def _text_fault(file: Shard) -> list[Skipped]:
    try:
        read_text(file)
    except BadShard as error:
        return [Skipped(file.path, error.fault)]
    return []
