"""Index one shard: read and tokenise it once, in batches, and cache what selection needs.

KEY.arrow has a batch per part, with each document's domain, token count, scores and hash. KEY.json has the shard's
schema, domains, totals and parts. KEY.AVOID.json lists the documents that overlap one validation set, so a new set
costs another read but no tokenising.

The same read can save the signatures of near duplicates and keep the pools' text.
"""

import base64
import hashlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from quadmix.base.hashing import salt
from quadmix.corpus.duplicates import hashes
from quadmix.corpus.duplicates.signatures import SignatureWriter, signature_file
from quadmix.corpus.kept import ORIGIN, Keep, KeptWriter
from quadmix.corpus.sidefiles import SideColumn, is_side
from quadmix.corpus.spec import Source
from quadmix.errors import QuadmixError
from quadmix.execution import threaded_map
from quadmix.io import input_limits
from quadmix.io.storage import atomic, read_json, write_json
from quadmix.io.tables import columns, schemas
from quadmix.io.tables.batches import Mark, Request, declared_schema, read_all, seeks
from quadmix.io.tables.files import SOURCE_COLUMN, Shard
from quadmix.overlap.matching import load_hashes, overlapping
from quadmix.tokenizer import SMALL_BATCH, load_tokenizer

VERSION = 5  # part of every key, so files of another version are never opened
PART_DOCUMENTS = 1 << 18
PART_BYTES = 128 << 20  # of text, in a file that can seek
_IDENTITY_TEXTS = 64  # a shard is identified by a hash of its first texts
_LARGEST = np.finfo(np.float64).max  # stands for an infinite score, which JSON cannot hold


@dataclass(frozen=True)
class ScanJob:
    shard: Shard
    sides: dict[str, Shard]  # by column
    layout: Source
    tokenizer: str
    stem: Path  # FOLDER/KEY
    ngrams: Path | None  # AVOID.npy, the validation set's n-grams
    threads: int = 1
    signatures: bool = False  # whether to save them too, if the shard is read
    keep: Keep | None = None
    peek: bool = False  # index only the first batch

    @property
    def documents_file(self) -> Path:
        return self.stem.with_suffix(".arrow")

    @property
    def summary_file(self) -> Path:
        return self.stem.with_suffix(".json")

    @property
    def overlaps_file(self) -> Path | None:
        return self.ngrams and self.stem.with_suffix(f".{self.ngrams.stem}.json")

    @property
    def indexed(self) -> bool:
        return _has_content(self.summary_file) and _has_content(self.documents_file)

    @property
    def done(self) -> bool:
        return self.indexed and not (self.lacks_overlaps or self.lacks_text)

    @property
    def lacks_overlaps(self) -> bool:
        return bool(self.overlaps_file and not _has_content(self.overlaps_file))

    @property
    def lacks_text(self) -> bool:
        return bool(self.keep and not self.keep.is_in(self.keep.file(self.stem)))


def _has_content(path: Path) -> bool:
    """Whether the file exists and is not empty, as a loss of power can leave it."""
    return path.exists() and path.stat().st_size > 0


def tokenize(texts: pa.Array, tokenizer: str) -> tuple[NDArray[np.unsignedinteger], NDArray[np.int64]]:
    """Token ids and offsets of large strings without nulls, which are not copied."""
    if texts.nbytes <= SMALL_BATCH:
        return load_tokenizer(tokenizer).encode(texts.to_pylist())
    import awkward as ak  # slow to import, and an indexed corpus needs no tokenising

    data, offsets = columns.text_buffers(texts)
    characters = ak.contents.NumpyArray(data, parameters={"__array__": "char"})
    strings = ak.contents.ListOffsetArray(ak.index.Index64(offsets), characters, parameters={"__array__": "string"})
    return load_tokenizer(tokenizer).encode(ak.Array(strings))


def load_part(file: Path, number: int, fields: int) -> list[NDArray[Any]]:
    """The first `fields` of: domain, tokens, each score, and the two halves of the text's hash."""
    options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=list(range(fields)))
    try:
        with pa.OSFile(str(file)) as stream:
            return [column.to_numpy() for column in pa.ipc.open_file(stream, options=options).get_batch(number)]
    except (OSError, pa.ArrowException) as error:
        raise QuadmixError(f"The cached index {file} cannot be read ({error}). Delete it and run again.") from None


def shard_identity(first_texts: str, earlier_alike: int = 0) -> int:
    """Documents' keys come from a hash of their shard's first texts, so moving it changes no draw."""
    return int(salt(earlier_alike, first_texts))


class _Scanned(NamedTuple):
    mark: Mark
    batch: pa.RecordBatch
    texts: pa.Array
    measured: tuple[NDArray[np.int64], NDArray[np.uint64]] | None  # token counts and hashes
    overlapping: NDArray[np.intp] | None
    signatures: hashes.Signatures | None


def scan_shard(job: ScanJob) -> None:
    """Write whichever of the shard's cache files are missing, in one read."""
    layout, path, indexing = job.layout, job.shard.path, not job.indexed
    own = [column for column in layout.columns if not is_side(column)]
    request = Request(job.shard, layout.text, [*(own if indexing else [layout.text]), "id", *ORIGIN], peek=job.peek)
    declared, required = declared_schema(request), [column for column in own if column in layout.required]
    if declared and (absent := [column for column in required if not columns.resolve(declared, column)]):
        raise columns.no_such_column(path, absent[0], declared)
    ngrams = load_hashes(job.ngrams) if job.ngrams and (indexing or job.lacks_overlaps) else None
    parts = [] if indexing else read_json(job.summary_file)["parts"]
    files = [signature_file(job.stem, part["start"], part["stop"]) for part in parts]
    signer = SignatureWriter(job.stem, parts) if job.signatures and not (files and files[-1].exists()) else None

    def process(item: tuple[Mark, pa.RecordBatch]) -> _Scanned:
        for column in own:
            columns.check_spelling(item[1], column, path)
        texts = columns.texts_of(item[1], layout.text, path)
        measured = (np.diff(tokenize(texts, job.tokenizer)[1]), hashes.text_hashes(texts)) if indexing else None
        hits = np.flatnonzero(overlapping(texts, ngrams)) if ngrams else None
        return _Scanned(*item, texts, measured, hits, hashes.signatures(texts) if signer else None)

    row, first_texts = 0, hashlib.blake2b(digest_size=8)
    overlaps: list[tuple[int, str | None]] = []
    with ExitStack() as stack:
        if indexing:
            writer = _PartWriter(job, declared, parts, stack.enter_context(atomic(job.documents_file)), stack)
        keeper = KeptWriter(job.keep, job.stem, stack) if job.keep and job.lacks_text else None
        batches = islice(stack.enter_context(closing(read_all(request))), 1 if job.peek else None)
        for mark, batch, texts, measured, hits, signatures in threaded_map(process, batches, job.threads):
            for text in texts[: max(_IDENTITY_TEXTS - row, 0)].to_pylist():
                first_texts.update(text.encode())
            if measured:
                writer.add(mark, row, batch, texts, *measured)
            if signer and signatures is not None:
                signer.add(signatures)
            if keeper:
                known = row + len(batch) >= _IDENTITY_TEXTS
                keeper.add(row, batch, texts, shard_identity(first_texts.hexdigest()) if known else None)
            if hits is not None and len(hits):
                ids = [None if name is None else str(name) for name in columns.get(batch, "id").take(hits).to_pylist()]
                overlaps += zip((row + hits).tolist(), ids, strict=True)
            row += len(batch)
        if indexing:
            summary = {"version": VERSION, "identity": first_texts.hexdigest()} | writer.finish()
        if signer:
            signer.finish()
    if indexing:
        write_json(job.summary_file, summary)
    if job.overlaps_file and ngrams is not None:
        write_json(
            job.overlaps_file, {"documents": overlaps, "totals": _totals_of_rows(job, [row for row, _ in overlaps])}
        )


def totals_by_domain(fields: Sequence[NDArray[Any]], domains: int) -> NDArray[np.int64]:
    """[domains, 2 + criteria]: the documents that have text, their tokens and their missing scores."""
    domain, tokens, *scores = fields
    weights = [tokens > 0, tokens, *(np.isnan(score) & (tokens > 0) for score in scores)]
    return np.stack([np.bincount(domain, weight, domains) for weight in weights], axis=1).astype(np.int64)


def _totals_of_rows(job: ScanJob, rows: list[int]) -> NDArray[np.int64]:
    summary, chosen = read_json(job.summary_file), np.array(rows, np.int64)
    totals = np.zeros((len(summary["domains"]), 2 + len(job.layout.quality)), np.int64)
    for number, part in enumerate(summary["parts"]):
        if len(inside := chosen[(chosen >= part["start"]) & (chosen < part["stop"])]):
            fields = load_part(job.documents_file, number, totals.shape[1])
            totals += totals_by_domain([field[inside - part["start"]] for field in fields], len(totals))
    return totals


def spelled_as_asked(schema: pa.Schema, layout: Source) -> list[str]:
    """The schema's names, with the layout's columns in the user's letter case so that all shards agree."""
    asked = {path[0]: name for name in layout.columns if (path := columns.resolve(schema, name)) and len(path) == 1}
    return [asked.get(name, name) for name in schema.names]


class _PartWriter:
    """Groups a shard's batches into parts, writes them, and keeps totals per domain."""

    def __init__(
        self, job: ScanJob, declared: pa.Schema | None, parts: list[dict[str, Any]], file: Path, stack: ExitStack
    ) -> None:
        self._job, self._layout, self._declared = job, job.layout, declared
        self._schema = pa.schema([]) if declared is None else declared
        self._sides = {column: SideColumn(column, side) for column, side in job.sides.items()}
        scores = {f"score{number}": pa.float64() for number in range(len(job.layout.quality))}
        halves = {"hash0": pa.uint64(), "hash1": pa.uint64()}
        self._fields = pa.schema({"domain": pa.int32(), "tokens": pa.int32(), **scores, **halves})
        self._file = stack.enter_context(pa.ipc.new_file(str(file), self._fields))
        self._domains: dict[str, int] = {}
        self._sources: set[str | None] = set()
        self._totals = np.zeros((0, 2 + len(scores)), np.int64)
        self._parts = parts
        self._pending: list[pa.RecordBatch] = []

    def add(
        self,
        mark: Mark,
        row: int,
        batch: pa.RecordBatch,
        texts: pa.Array,
        tokens: NDArray[np.int64],
        hashes: NDArray[np.uint64],
    ) -> None:
        if self._declared is None:
            self._schema = schemas.merge([self._schema, schemas.observed(batch)])
        self._sources.update(columns.get(batch, SOURCE_COLUMN).cast(pa.string()).unique().to_pylist())
        sides = {name: side.take(columns.get(batch, "id"), texts) for name, side in self._sides.items()}

        def convert(column: str, function: Callable[[pa.Array, str], NDArray[Any]]) -> NDArray[Any]:
            found = sides[column] if column in sides else columns.get(batch, column)
            try:
                return function(found, f"{self._job.sides.get(column, self._job.shard).path}: column {column!r}")
            except QuadmixError as error:
                raise columns.UnfitColumn(str(error), column) from None

        if self._layout.domain is None:
            domain = np.full(len(batch), self._domains.setdefault(self._layout.domain_names([None])[0], 0), np.int32)
        else:
            domain = convert(self._layout.domain, self._number_domains)
        scores = [convert(score.column, columns.to_numbers).clip(-_LARGEST, _LARGEST) for score in self._layout.quality]
        fields = [domain, tokens.astype(np.int32), *scores, *hashes]
        self._append(mark, row, pa.record_batch(fields, self._fields), texts.nbytes)

    def _number_domains(self, values: pa.Array, where: str) -> NDArray[np.int32]:
        encoded = pc.dictionary_encode(columns.to_labels(values, where), null_encoding="encode")
        names = self._layout.domain_names(encoded.dictionary.to_pylist())
        numbers = np.array([self._domains.setdefault(name, len(self._domains)) for name in names], np.int32)
        check_domain_count(len(self._domains), where)
        return numbers[encoded.indices.to_numpy()]

    def _append(self, mark: Mark, row: int, batch: pa.RecordBatch, size: int) -> None:
        can_seek = seeks(self._job.shard.path)
        for first in range(0, len(batch), PART_DOCUMENTS):
            piece, start = batch[first : first + PART_DOCUMENTS], row + first
            part = self._parts[-1] if self._parts else None
            if (
                part is None
                or start + len(piece) - part["start"] > PART_DOCUMENTS
                or (can_seek and part["bytes"] >= PART_BYTES and start == mark.row)
            ):
                self._flush()
                part = {"start": start, "mark": list(mark if can_seek else Mark()), "bytes": 0}
                self._parts.append(part)
            part["stop"], part["bytes"] = start + len(piece), part["bytes"] + size * len(piece) // len(batch)
            self._pending.append(piece)

    def _flush(self) -> None:
        if self._pending:
            batch, self._pending = pa.concat_batches(self._pending), []
            self._file.write_batch(batch)
            totals = totals_by_domain([column.to_numpy() for column in batch.columns[:-2]], len(self._domains))
            totals[: len(self._totals)] += self._totals
            self._totals = totals

    def finish(self) -> dict[str, Any]:
        self._flush()
        for side in () if self._job.peek else self._sides.values():
            side.finish()
        layout = self._layout
        found = [name for name in layout.columns if columns.resolve(self._schema, name)]
        if self._parts and layout.text not in found:
            raise columns.no_such_column(self._job.shard.path, layout.text, self._schema)
        scores = {criterion.column for criterion in layout.quality} - {layout.text, layout.domain}
        fields = [  # scores that were saved as text are numbers from here on
            (name, pa.float64() if name in scores and columns.is_text(kind) else kind)
            for name, kind in zip(spelled_as_asked(self._schema, layout), self._schema.types, strict=True)
        ]
        return {
            "schema": base64.b64encode(pa.schema(fields).serialize()).decode(),
            "found": found + [name for name, side in self._sides.items() if side.seen],
            "source": layout.name or (self._sources.pop() if len(self._sources) == 1 else None),
            "domains": list(self._domains),
            "totals": self._totals,
            "parts": self._parts,
        }


def check_domain_count(count: int, where: str) -> None:
    if count > (most := input_limits.LABELS):
        raise QuadmixError(f"{where} has over {most:,} distinct values. Give --domain a column of broad labels.")
