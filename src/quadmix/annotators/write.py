"""The second pass: each piece of the corpus becomes a Parquet file, with the new columns after its own."""

import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from quadmix.annotators.annotator import Annotate
from quadmix.annotators.earlier import Earlier
from quadmix.annotators.survey import Piece
from quadmix.annotators.words import Texts, is_blank
from quadmix.base.progress import log, progress
from quadmix.corpus.scan import spelled_as_asked
from quadmix.corpus.spec import DOMAIN_COLUMN, Source
from quadmix.dataset.folder import describe_file
from quadmix.execution import Executor, threaded_map
from quadmix.io.storage import atomic, fingerprint, read_json, write_json
from quadmix.io.tables import columns, schemas
from quadmix.io.tables.batches import Request, read_rows
from quadmix.io.tables.files import Shard


@dataclass(frozen=True)
class WriteJob:
    text: str
    schema: pa.Schema  # of the input
    added: pa.Schema
    annotators: Sequence[Annotate]  # whose columns, in order, are `added`
    work: Path
    key: str = ""  # of the annotators' settings
    sources: Mapping[str, Source] = field(default_factory=dict)  # by name; their domains go in DOMAIN_COLUMN
    threads: int = 1

    def input_key(self, shard: Shard) -> str:
        """Of all that a shard's files depend on."""
        source = self.sources.get(shard.source)
        file = replace(shard, copy=None, commit=None)
        return fingerprint(self.key, self.text, str(self.schema), self.added.names, source, file)


def write_pieces(
    task: WriteJob, pieces: Sequence[Piece], executor: Executor, device: str | None, earlier: Earlier | None = None
) -> dict[str, Any]:
    """Write the files that `task.work` lacks, and sum up all of them. `device` is None where no model runs.

    A shard that `earlier` has annotated in the same way gets copies of its files there.
    """
    sources: list[Piece | dict[str, Any]] = []
    for shard, own in groupby(pieces, lambda piece: piece.shard):
        sources += (earlier and earlier.files_from(task.input_key(shard))) or own
    digits = max(5, len(str(len(sources) - 1)))
    jobs = [(source, task.work / f"part-{number:0{digits}}.parquet") for number, source in enumerate(sources)]
    waiting = []
    for source, path in jobs:
        if earlier and not isinstance(source, Piece):
            with atomic(path) as partial_file:
                shutil.copyfile(earlier.folder / source["name"], partial_file)
            write_json(path.with_suffix(".json"), source | {"name": path.name})
        elif isinstance(source, Piece) and not (path.exists() and path.with_suffix(".json").exists()):
            waiting.append((source, path))
    if len(waiting) < len(jobs):
        log.info("%d of %d files are already annotated.", len(jobs) - len(waiting), len(jobs))
    if device:
        sizes = executor.map_models(partial(_write, task), waiting, device)
    else:  # a lone huge piece still uses every core
        threads = -(-executor.workers // max(len(waiting), 1))
        sizes = executor.map(partial(_write, replace(task, threads=threads)), waiting)
    with progress("Annotating", sum(piece.text_bytes for piece, _ in waiting)) as advance:
        for size in sizes:
            advance(size)
    summaries = [read_json(path.with_suffix(".json")) for _, path in jobs]
    return {
        "documents": sum(piece.stop - piece.start for piece in pieces),
        "empty": sum(summary["empty"] for summary in summaries),
        "text_bytes": sum(piece.text_bytes for piece in pieces),
        "domains": dict(sum((Counter(summary["domains"]) for summary in summaries), Counter[str]()).most_common()),
        "files": summaries,
    }


def _write(task: WriteJob, job: tuple[Piece, Path]) -> int:
    piece, path = job
    request = Request(piece.shard, task.text, None, piece.mark)
    batches = read_rows(request, np.arange(piece.start, piece.stop), pause=not piece.last)
    schema = pa.schema([*task.schema, *task.added])
    labels = [new.name for new in task.added if new.type == pa.string()] or [DOMAIN_COLUMN] * bool(task.sources)
    options = {"compression": "zstd", "compression_level": 1, "use_dictionary": labels, "write_statistics": False}
    empty, domains = 0, Counter[str]()
    with atomic(path) as partial_file, pq.ParquetWriter(partial_file, schema, **options) as writer:
        for batch, blanks in threaded_map(partial(_annotate, task, piece.shard), batches, task.threads):
            writer.write_batch(batch)
            empty += blanks
            for name in labels:
                domains.update({row["values"]: row["counts"] for row in pc.value_counts(batch[name]).to_pylist()})
    domains.pop(None, None)  # type: ignore[call-overload]
    summary = {"input": task.input_key(piece.shard), "empty": empty, "domains": dict(domains)}
    write_json(path.with_suffix(".json"), describe_file(path) | summary)
    return piece.text_bytes


def _annotate(task: WriteJob, shard: Shard, batch: pa.RecordBatch) -> tuple[pa.RecordBatch, int]:
    """The batch with its new columns, and how many of its texts are blank. Those get nulls."""
    if source := task.sources.get(shard.source):
        own = columns.get(batch, source.domain) if source.domain else pa.nulls(len(batch))
        labels = columns.to_labels(own, f"{shard.path}: column {source.domain!r}").to_pylist()
        batch = batch.drop_columns([name for name in batch.schema.names if name == DOMAIN_COLUMN])
        batch = batch.append_column(DOMAIN_COLUMN, pa.array(source.domain_names(labels), pa.string()))
    batch = schemas.conform(batch.rename_columns(spelled_as_asked(batch.schema, Source(text=task.text))), task.schema)
    strings = columns.to_texts(columns.get(batch, task.text), shard.path)  # the first pass has checked them
    texts, blank = Texts(strings), is_blank(strings)
    found = [column for annotate in task.annotators for column in annotate(texts)]
    for new, values in zip(task.added, found, strict=True):
        batch = batch.append_column(new, pc.if_else(blank, None, pa.array(values, new.type, from_pandas=True)))
    return batch, blank.true_count
