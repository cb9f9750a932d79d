"""The size of a corpus before it is read: the first rows of a few shards are indexed, and scaled to the listing.

It fetches a footer and about 10 MB of each of four shards, or of one for each source, and is cached.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from quadmix.base.names import suffix
from quadmix.corpus.index import CorpusIndex, check_columns, merge_summaries, scan_jobs
from quadmix.corpus.scan import ScanJob, scan_shard
from quadmix.corpus.spec import CorpusSpec
from quadmix.errors import QuadmixError
from quadmix.io import ranges
from quadmix.io.storage import read_json, write_json
from quadmix.io.tables import FORMATS
from quadmix.io.tables.batches import BLOCK_BYTES, Request, read_all
from quadmix.io.tables.compression import HEAD_BYTES, decompressed
from quadmix.io.tables.files import BadShard, Shard, open_raw, reading

_SHARDS = 4


def needs_download(spec: CorpusSpec, tokenizer: str, avoid: Sequence[str]) -> bool:
    """Whether indexing would fetch anything."""
    return any(job.shard.unfetched_bytes and not job.done for job in scan_jobs(spec, tokenizer, avoid))


def estimate_index(spec: CorpusSpec, tokenizer: str) -> CorpusIndex:
    """An index with totals and no parts. It has only the domains of the rows read, and leaves out no duplicate."""
    by_source: dict[str, list[ScanJob]] = defaultdict(list)
    for job in scan_jobs(spec, tokenizer, ()):
        by_source[job.shard.source].append(job)
    jobs, summaries = [], []
    for own in by_source.values():
        sampled = _sample(own, min(len(own), ceil(_SHARDS / len(by_source))))
        check_columns(sampled[0][0], [summary for _, summary in sampled])
        unread = sum(job.shard.size or 1 for job in own) / sum(job.shard.size or 1 for job, _ in sampled)
        for job, summary in sampled:
            scale = unread * summary["rows"] / max(sum(part["stop"] - part["start"] for part in summary["parts"]), 1)
            parts = [part | {"bytes": round(part["bytes"] * scale)} for part in summary["parts"]]
            summaries.append(summary | {"totals": np.round(np.array(summary["totals"]) * scale), "parts": parts})
            jobs.append(job)
    return replace(merge_summaries(spec, tokenizer, jobs, summaries), parts=(), empty_documents=0, estimated=True)


def _sample(jobs: list[ScanJob], count: int) -> list[tuple[ScanJob, dict[str, Any]]]:
    """Evenly spread shards with the summaries of their first rows. A bad one is left for the real pass to report."""
    sampled, faults = [], []
    for number in range(count):
        job = jobs[(2 * number + 1) * len(jobs) // (2 * count)]
        job = replace(job, stem=Path(f"{job.stem}-start"), shard=_for_a_peek(job.shard), peek=True)
        try:
            sampled.append((job, _summary(job)))
        except BadShard as fault:
            faults.append(fault)
    if not sampled:
        raise faults[0]
    return sampled


def _for_a_peek(shard: Shard) -> Shard:
    """Streamed, unless its copy exists or takes one request. A plain web server need not serve ranges."""
    streamed = shard.unfetched_bytes > ranges.PEEK_BYTES and "http" not in shard.path.partition("://")[0]
    return replace(shard, copy=None) if streamed else shard


def _summary(job: ScanJob) -> dict[str, Any]:
    rows = job.stem.with_suffix(".rows")
    with suppress(QuadmixError):  # absent or damaged
        return read_json(job.summary_file) | {"rows": read_json(rows)}
    scan_shard(job)
    with reading(job.shard.path):
        write_json(rows, _count_rows(Request(job.shard, job.layout.text, peek=True)))
    return read_json(job.summary_file) | {"rows": read_json(rows)}


def _count_rows(request: Request) -> float:
    """Exact where the file says, and otherwise from the bytes that its first rows take."""
    shard = request.shard
    if shard.members:
        return len(shard.members)
    if FORMATS[suffix(shard.path)].batches == "parquet":
        with request.open_seekable() as stream:
            return pq.read_metadata(stream).num_rows
    with closing(read_all(request)) as batches:
        first = list(islice(batches, 2))
    if len(first) < 2:
        return sum(len(batch) for _, batch in first)
    with open_raw(shard, peek=True) as file:
        head = file.read(HEAD_BYTES)
        file.seek(0)
        stream = decompressed(file, head, shard.path)
        unpacked = file.size() * len(stream.read(BLOCK_BYTES)) / file.tell()
    (_, batch), (mark, _) = first
    return unpacked * (mark.row / mark.offset if mark.offset else len(batch) / batch.nbytes)
