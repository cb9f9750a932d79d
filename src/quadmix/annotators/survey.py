"""The first pass over a corpus: its columns, its pieces of work, and a sample for the annotators to learn from."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from quadmix.annotators.words import is_blank
from quadmix.base.hashing import document_keys, salt
from quadmix.base.progress import progress
from quadmix.corpus.scan import spelled_as_asked
from quadmix.corpus.spec import Source
from quadmix.errors import QuadmixError
from quadmix.execution import Executor
from quadmix.io.storage import atomic, to_json
from quadmix.io.tables import columns, schemas
from quadmix.io.tables.batches import Mark, Request, declared_schema, read_all, seeks
from quadmix.io.tables.files import Shard

SAMPLE_TEXTS = 10_000
SAMPLE_CHARACTERS = 3_000  # from the start of each
# Bytes of text in a piece. A model is so slow that even a small corpus is worth dividing and resuming.
PIECE_BYTES, MODEL_PIECE_BYTES, LARGEST_PIECE_BYTES = 32 << 20, 256 << 10, 256 << 20
_PIECES = 256  # a large corpus has pieces of this share of its size on disk, up to the largest
_PIECE_ROWS = 1 << 22
_SAMPLE = pa.schema({"key": pa.uint64(), "text": pa.large_string()})


@dataclass(frozen=True)
class Piece:
    """Rows [start, stop) of one shard, which become one file of the output."""

    shard: Shard
    start: int
    stop: int
    text_bytes: int
    mark: Mark
    last: bool  # of its shard


@dataclass(frozen=True)
class Survey:
    schema: pa.Schema
    pieces: list[Piece]
    sample: pa.Array


@dataclass(frozen=True)
class _SurveyJob:
    layout: Source
    added: Sequence[str]
    corpus_bytes: int
    slow: bool
    seed: int
    work: Path


def survey_corpus(
    shards: Sequence[Shard], text: str, added: Sequence[str], executor: Executor, work: Path, *, slow: bool, seed: int
) -> Survey:
    """`added` are the new columns, which no shard may have. `slow` says that a model will read the pieces."""
    task = _SurveyJob(Source(text=text), added, sum(shard.size or 1 for shard in shards), slow, seed, work)
    distinct, pieces, samples = {}, [], []
    with progress("Reading", task.corpus_bytes) as advance:
        for shard, path in zip(shards, executor.map(partial(_survey, task), list(enumerate(shards))), strict=True):
            with pa.OSFile(str(path)) as file:
                sample = pa.ipc.open_file(file).read_all()
            found = orjson.loads(sample.schema.metadata[b"survey"])
            distinct[found["schema"]] = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(found["schema"])))
            end = found["pieces"] and found["pieces"][-1][1]
            for start, stop, size, mark in found["pieces"]:
                pieces.append(Piece(shard, start, stop, size, Mark(*mark), stop == end))
            samples.append(sample)
            advance(shard.size or 1)
    if not len(sample := _lowest(samples, SAMPLE_TEXTS)):
        raise QuadmixError(f"No document has any text, from {shards[0].path} onward. Check the files and --text.")
    return Survey(schemas.unite(distinct.values()), pieces, sample["text"].combine_chunks())


def _survey(task: _SurveyJob, job: tuple[int, Shard]) -> Path:
    number, shard = job
    if (saved := task.work / f"survey-{number}.arrow").exists():
        return saved
    text = task.layout.text
    request = Request(shard, text, [text])
    declared = declared_schema(request)
    if declared and not columns.resolve(declared, text):
        raise columns.no_such_column(shard.path, text, declared)
    schema = _checked(task, shard, declared or pa.schema([]))
    # The sample is the texts with the lowest keys. A shard offers several times its likely share of them.
    offer = min(SAMPLE_TEXTS, 4 * SAMPLE_TEXTS * (shard.size or 1) // task.corpus_bytes + 8)
    samples, cutoff = [_SAMPLE.empty_table()], np.uint64(2**64 - 1)
    pieces: list[list] = []
    row = 0
    for mark, batch in read_all(request):
        if declared is None:
            schema = schemas.merge([schema, _checked(task, shard, schemas.observed(batch))])
        texts = columns.texts_of(batch, text, shard.path)
        _divide(task, shard, pieces, mark, row, columns.text_buffers(texts)[1])
        keys = document_keys(int(salt(task.seed, f"sample {number}")), np.arange(row, row + len(batch)))
        chosen = pc.and_not(keys < cutoff, is_blank(texts))
        heads = pc.utf8_slice_codeunits(texts.filter(chosen), 0, SAMPLE_CHARACTERS)
        samples.append(pa.table([pa.array(keys).filter(chosen), heads], schema=_SAMPLE))
        if sum(map(len, samples)) > 2 * offer:
            samples = [_lowest(samples, offer)]
            cutoff = samples[0]["key"].to_numpy()[-1]
        row += len(batch)
    if row and not columns.resolve(schema, text):
        raise columns.no_such_column(shard.path, text, schema)
    found = {"schema": base64.b64encode(schema.serialize()).decode(), "pieces": pieces}
    sample = _lowest(samples, offer).replace_schema_metadata({"survey": to_json(found)})
    with atomic(saved) as partial_file, pa.ipc.new_file(str(partial_file), sample.schema) as writer:
        writer.write_table(sample)
    return saved


def _checked(task: _SurveyJob, shard: Shard, schema: pa.Schema) -> pa.Schema:
    if taken := [path[0] for name in task.added if (path := columns.resolve(schema, name))]:
        raise QuadmixError(
            f"{shard.path} already has a column {taken[0]!r}. Give --prefix, such as --prefix new_, to keep both; "
            "or leave the new one out, as --domains 0 and --no-statistics do."
        )
    return pa.schema(zip(spelled_as_asked(schema, task.layout), schema.types, strict=True))


def _divide(task: _SurveyJob, shard: Shard, pieces: list[list], mark: Mark, row: int, bounds: np.ndarray) -> None:
    """Add a batch to `pieces`, each of which is [start, stop, bytes of text, mark].

    Reading from inside a block decodes its start again, which only a model can afford.
    """
    least = MODEL_PIECE_BYTES if task.slow else PIECE_BYTES if seeks(shard.path) else LARGEST_PIECE_BYTES
    limit = min(max(task.corpus_bytes // _PIECES, least), LARGEST_PIECE_BYTES)
    first, rows = 0, len(bounds) - 1
    while first < rows:
        full = pieces and (pieces[-1][2] >= limit or row - pieces[-1][0] >= _PIECE_ROWS)
        if not pieces or (full and (task.slow or row == mark.row)):
            pieces.append([row + first, row + first, 0, list(mark if seeks(shard.path) else Mark())])
        room = limit - pieces[-1][2]
        last = min(int(np.searchsorted(bounds, bounds[first] + room)), rows) if task.slow else rows
        pieces[-1][1:3] = row + last, pieces[-1][2] + int(bounds[last] - bounds[first])
        first = last


def _lowest(samples: list[pa.Table], count: int) -> pa.Table:
    joined = pa.concat_tables(samples)
    return joined.take(np.argsort(joined["key"].to_numpy(), kind="stable")[:count])
