"""`--skip-bad-shards`: finding the shards that cannot be read to their end, before anything else reads them."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa

from quadmix.base.progress import log, progress
from quadmix.corpus import sidefiles
from quadmix.corpus.spec import CorpusSpec, Skipped
from quadmix.errors import QuadmixError
from quadmix.execution import Executor, threaded_map
from quadmix.io.storage import cache_dir, fingerprint, write_json
from quadmix.io.tables import columns
from quadmix.io.tables.batches import Request, read_all
from quadmix.io.tables.files import BadShard, Shard, reading

VERSION = 1


def without_bad_shards(spec: CorpusSpec, executor: Executor) -> CorpusSpec:
    """A shard is left out whole. Every column is read, since a later pass must not meet what this one missed."""
    shards, skipped = spec.stat(), []
    find_fault = partial(_find_fault, replace(spec, shards=()), cache_dir().absolute() / "index")
    with progress("Checking", sum(shard.size or 1 for shard in shards)) as advance:
        for shard, fault in zip(shards, executor.map(find_fault, shards), strict=True):
            if fault:
                log.warning("Skipping a bad shard: %s.", fault)
                skipped.append(Skipped(shard.path, fault))
            advance(shard.size or 1)
    if len(skipped) == len(shards):
        raise QuadmixError(f"Every shard is bad. First, {skipped[0].reason}. Mend or replace the files.")
    bad = {entry.path for entry in skipped}
    return replace(spec, shards=tuple(path for path in spec.shards if path not in bad), skipped=tuple(skipped))


def _find_fault(layout: CorpusSpec, folder: Path, shard: Shard) -> str | None:
    """Only a sound shard is remembered, so a fault that passes is never held against one."""
    files = sidefiles.find_all(shard.path, layout.columns)
    if (sound := folder / f"{fingerprint(VERSION, layout.text, shard.path, shard.stamp, files)}.sound").exists():
        return None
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
        return error.fault
    write_json(sound, {"version": VERSION})
    return None
