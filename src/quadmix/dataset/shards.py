"""The jobs that turn a selection into shard files.

Readers scatter the selected rows into sorted chunks on disk, and writers gather one shard each from them. Every job
saves its result, so an interrupted command resumes.
"""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from quadmix.base.progress import progress
from quadmix.corpus.index import CorpusIndex
from quadmix.dataset.folder import describe_file
from quadmix.dataset.formats import OutputFormat, OutputShard
from quadmix.dataset.nanochat import split_documents
from quadmix.dataset.shuffle import Documents, ShardLayout, gather, is_whole, scatter
from quadmix.execution import Executor
from quadmix.io.output import staged
from quadmix.io.storage import atomic, read_json, write_json
from quadmix.io.tables.columns import leaves
from quadmix.io.tables.files import FILE_COLUMN, SOURCE_COLUMN
from quadmix.recipe.equations import expected_copies
from quadmix.selection.streaming import Selection

_BYTES_PER_FIELD = 16  # a guess, for sizing buckets
_BYTES_PER_READER = 8 << 20
_READERS = 16, 256  # jobs that the parts are shared among, unless the output has more buckets
_SECONDS_BETWEEN_FLUSHES = 0.1
_WEIGHTS_PER_FILE = 4_000_000
_WEIGHTS = pa.schema(
    {
        "file": pa.string(),
        "row": pa.int64(),
        "domain": pa.string(),
        "tokens": pa.int32(),
        "rank": pa.float64(),
        "expected_copies": pa.float64(),
        "copies": pa.int32(),
    }
)

Files = list[dict[str, Any]]  # the manifest's entries


@dataclass(frozen=True)
class ShardWriter:
    index: CorpusIndex
    selection: Selection
    format: OutputFormat
    work: Path
    seed: int
    folders: list[str] | None  # one for each domain, or None to write them together

    @property
    def schema(self) -> pa.Schema:
        if self.format.content == "weights":
            carried = (field for field in self.index.schema if field.name in ("id", SOURCE_COLUMN, FILE_COLUMN))
            return pa.schema([*_WEIGHTS, *carried])
        return self.index.schema if self.format.content == "rows" else pa.schema({"text": pa.large_string()})


def write_shards(writer: ShardWriter, executor: Executor) -> Files:
    """Write the output's files in the work folder."""
    index, selection = writer.index, writer.selection

    def map_jobs(description: str, job: Any, jobs: list[Any]) -> list[Any]:
        # Each step has new threads, and would add to what the last one's left with NumPy's allocator and with Arrow's.
        for pool in (pa.system_memory_pool(), pa.default_memory_pool()):
            pool.release_unused()
        results = []
        with progress(description, len(jobs)) as advance:
            for result in executor.map(job, jobs):
                results.append(result)
                advance(1)
        return results

    def part_groups(count: int) -> list[tuple[int, list[int]]]:
        groups = np.array_split(np.arange(len(index.parts)), min(count, len(index.parts)))
        return [(number, group.tolist()) for number, group in enumerate(groups)]

    if writer.format.content == "weights" and not writer.folders:
        groups = part_groups(ceil(index.domain_documents.sum() / _WEIGHTS_PER_FILE))
        shards = map_jobs("Writing", partial(_write_weights, writer), groups)
    else:
        corpus_bytes = index.text_bytes
        documents, text = selection.documents, corpus_bytes * (selection.tokens / index.domain_tokens.sum())
        if writer.format.content == "weights":
            documents, text = index.domain_documents, np.zeros_like(text)
        if not writer.folders:
            documents, text = documents.sum(keepdims=True), text.sum(keepdims=True)
        sizes = text + documents * _BYTES_PER_FIELD * len(list(leaves(writer.schema)))
        layout = ShardLayout.plan(sizes, documents, writer.format.content == "pieces")
        readers = int(np.clip(corpus_bytes // _BYTES_PER_READER, *_READERS))
        groups = part_groups(max(readers, ceil(sizes.sum() / layout.buffer_bytes)))
        names, counts = zip(*map_jobs("Shuffling", partial(_scatter, writer, layout), groups), strict=True)
        chunks = [str(writer.work / name) for group in names for name in group]
        filled = [(shard, int(count)) for shard, count in enumerate(np.sum(counts, axis=0)) if count]
        shards = map_jobs("Writing", partial(_write_shuffled, writer, layout, chunks), filled)
    return [entry for files in shards for entry in files]


def _scatter(writer: ShardWriter, layout: ShardLayout, job: tuple[int, list[int]]) -> tuple[dict[str, str], list[int]]:
    number, parts = job
    record = writer.work / f"chunks-{number}.json"
    if not (record.exists() and all(is_whole(writer.work / name, sum_) for name, sum_ in read_json(record)[0].items())):
        selected = (documents for part in parts for documents in _selected(writer, layout, part))
        write_json(record, scatter(selected, record.with_suffix(""), layout, writer.seed))
    return read_json(record)


def _selected(writer: ShardWriter, layout: ShardLayout, part: int) -> Iterator[Documents]:
    index, content, copies = writer.index, writer.format.content, writer.selection.copies(part)
    table, kept, done = index.table(part), np.flatnonzero(copies > 0), 0
    splits = layout.splits(table.domain if writer.folders else np.zeros_like(table.domain), table.key, writer.seed)
    if content == "weights":
        yield from (Documents(rows, np.ones_like(copies), table.key, splits) for rows in _weights(writer, part))
        return
    for batch in index.read(part, table.row[kept], None if content == "rows" else [index.spec.text]):
        here, done = kept[done : done + len(batch)], done + len(batch)
        keys = table.key[here]
        if content != "rows":
            texts = index.texts(batch)
            if content == "pieces":
                texts, document, keys = split_documents(texts, table.tokens[here], keys, index.tokenizer, writer.seed)
                here = here[document]
            batch = pa.record_batch([texts], writer.schema)
        yield Documents(batch, copies[here], keys, splits[here])


def _write_shuffled(writer: ShardWriter, layout: ShardLayout, chunks: list[str], job: tuple[int, int]) -> Files:
    shard, documents = job
    folder, number, validation = layout.locate(shard)
    stem = (f"{writer.folders[folder]}/" if writer.folders else "") + writer.format.stem.format(number)
    files = _write(writer, stem, gather(chunks, layout.buckets(shard), writer.schema), documents)
    return [entry | {"validation": True} for entry in files] if validation else files


def _write_weights(writer: ShardWriter, job: tuple[int, list[int]]) -> Files:
    number, parts = job
    documents = sum(len(writer.selection.copies(part)) for part in parts)
    batches = (batch for part in parts for batch in _weights(writer, part))
    return _write(writer, writer.format.stem.format(number), batches, documents)


def _weights(writer: ShardWriter, part: int) -> Iterator[pa.RecordBatch]:
    index, recipe, shard = writer.index, writer.selection.recipe, writer.index.parts[part].shard
    if len(table := index.table(part)):
        ranks = writer.selection.ranks(part)
        columns = [
            pa.array([file.path for file in shard.members] or [shard.path]).take(table.row * bool(shard.members)),
            table.row * (not shard.members),  # a text file is one document
            pa.array(table.domains).take(table.domain),
            table.tokens,
            ranks,
            expected_copies(ranks, table.domain, recipe.curves, recipe.max_repeats),
            writer.selection.copies(part),
        ]
        if carried := writer.schema.names[len(_WEIGHTS) :]:
            columns += pa.concat_batches(list(index.read(part, table.row, carried))).columns
        yield pa.record_batch(columns, writer.schema)


def _write(writer: ShardWriter, stem: str, batches: Iterator[pa.RecordBatch], documents: int) -> Files:
    record = staged(writer.work, f"{stem}.json")
    paths = {staged(writer.work, stem + suffix): stem + suffix for suffix in writer.format.suffixes}
    if not all(path.exists() for path in [record, *paths]):
        with ExitStack() as stack:
            shard = OutputShard(batches, writer.schema, documents, writer.index.spec.text, writer.index.tokenizer)
            partials = [stack.enter_context(atomic(path)) for path in paths]
            with _flushing(partials):
                writer.format.write(shard, *partials)
        write_json(
            record, [describe_file(path) | {"name": name, "documents": documents} for path, name in paths.items()]
        )
    return read_json(record)


@contextmanager
def _flushing(paths: list[Path]) -> Iterator[None]:
    """Send the files to the disk while they grow, so that a core does not stand idle for their last sync."""
    written = threading.Event()

    def flush() -> None:
        while not written.wait(_SECONDS_BETWEEN_FLUSHES):
            for path in filter(Path.exists, paths):
                with path.open("r+b") as file:
                    os.fsync(file)

    with ThreadPoolExecutor(1) as pool:
        flushing = pool.submit(flush)
        try:
            yield
        finally:
            written.set()
        flushing.result()
