"""The index of a corpus: every document's domain, scores and token count, without its text.

Shards are scanned in parallel and cached one by one, so only new or changed shards are read. Memory holds only totals
per domain and a list of parts; a part's documents are loaded from the cache when they are asked for.
"""

import base64
import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from quadmix.base.hashing import document_keys
from quadmix.base.messages import listed
from quadmix.base.progress import log, progress
from quadmix.config import defaults
from quadmix.corpus import scan, sidefiles
from quadmix.corpus.duplicates.find import Copies, find_copies
from quadmix.corpus.kept import ORIGIN, Keep, read_kept
from quadmix.corpus.scan import ScanJob
from quadmix.corpus.spec import CorpusSpec, Criterion
from quadmix.corpus.table import COPIES, DocumentTable
from quadmix.errors import QuadmixError
from quadmix.execution import Executor
from quadmix.io.storage import cache_dir, fingerprint, holds_array, read_json
from quadmix.io.tables import columns, schemas
from quadmix.io.tables.batches import Mark, Request, read_rows
from quadmix.io.tables.files import COPY_LIMIT, Shard
from quadmix.overlap.matching import RULES, hash_benchmark, save_hashes
from quadmix.tokenizer import load_tokenizer

# JSON rows may leave a field out, so a column counts as absent only when this many shards in a row lack it.
_SHARDS_TO_FIND_A_COLUMN = 8


@dataclass(frozen=True)
class Part:
    """Rows [start, stop) of one shard: a unit of work."""

    shard: Shard
    start: int
    stop: int
    text_bytes: int
    mark: Mark
    last: bool  # of its shard
    stem: Path  # of the shard's cached files
    batch: int  # its index among the shard's parts
    identity: int  # a hash of the shard, from which its documents' keys are derived
    overlaps: Path | None  # the shard's contaminated documents, if it has any
    source: str | None  # of all the shard's rows: a named source, or the value of their quadmix_source column
    kept_text: Path | None = None  # of some of a streamed shard's rows

    @property
    def path(self) -> str:
        return self.shard.path


class Contaminated(NamedTuple):
    path: str
    row: int  # from 0
    id: str | None


class StoredPart(NamedTuple):
    """Every row of a part, as the cache holds it."""

    domain: NDArray[np.int32]  # an index into the shard's own domains
    tokens: NDArray[np.int32]
    scores: list[NDArray[np.float64]]  # of the criteria but the number of copies
    hashes: list[NDArray[np.uint64]]  # the two halves of the text's, if they were asked for
    kept: NDArray[np.bool_]  # it has text, and is not contaminated


@dataclass(frozen=True)
class CorpusIndex:
    """Contaminated documents, duplicates and documents with no text are in no table and no total."""

    spec: CorpusSpec
    tokenizer: str
    fingerprint: str
    schema: pa.Schema  # of the whole corpus; `read` returns it
    parts: tuple[Part, ...]
    domains: tuple[str, ...]
    domain_documents: NDArray[np.int64]  # [domains]
    domain_tokens: NDArray[np.int64]  # [domains]
    missing_scores: NDArray[np.int64]  # [criteria]
    text_bytes: int  # of every row, left out or not
    empty_documents: int
    contaminated_documents: int
    absent_scores: dict[str | None, NDArray[np.bool_]]  # [criteria], for each source with no value of some score
    dedup: str = "off"  # which copies are left out: exact, near or off
    duplicate_documents: int = 0
    copies: Copies | None = None  # None if they were not counted
    with_duplicates: "CorpusIndex | None" = None  # this index before any were left out
    estimated: bool = False  # then it has totals and no parts: see `sizing.py`

    @property
    def criteria(self) -> tuple[str, ...]:
        return tuple(criterion.name for criterion in self.spec.quality)

    def contaminated(self) -> list[Contaminated]:
        shards = [(part.shard, part.overlaps) for part in self.parts if part.overlaps and part.last]
        return [
            Contaminated(*shard.origin(row), name)
            for shard, file in shards
            for row, name in read_json(file)["documents"]
        ]

    def stored(self, part_number: int, hashes: bool = False) -> StoredPart:
        part, scores = self.parts[part_number], len(_stored_criteria(self.spec))
        domain, tokens, *rest = scan.load_part(part.stem.with_suffix(".arrow"), part.batch, 2 + scores + 2 * hashes)
        kept = tokens > 0
        if part.overlaps:
            rows = np.array([row for row, _ in read_json(part.overlaps)["documents"]])
            kept[rows[(rows >= part.start) & (rows < part.stop)] - part.start] = False
        return StoredPart(domain, tokens, rest[:scores], rest[scores:], kept)

    def table(self, part_number: int) -> DocumentTable:
        part, stored = self.parts[part_number], self.stored(part_number)
        kept, values = stored.kept, list(stored.scores)
        if self.copies:
            counts = self.copies.of_part(part_number)
            kept = kept if self.dedup == "off" else kept & (counts > 0)
        row = np.flatnonzero(kept) + part.start
        chosen = slice(None) if len(row) == len(kept) else kept
        scores = np.empty((len(row), len(self.spec.quality)), np.float64)
        for number, criterion in enumerate(self.spec.quality):
            column = (np.abs(counts) if criterion.column == COPIES else values.pop(0))[chosen]
            scores[:, number] = 0 - column if criterion.low else column
        return DocumentTable(
            domain=self._domain_numbers(part).take(stored.domain[chosen]),
            scores=scores,
            tokens=stored.tokens[chosen].copy(),
            key=document_keys(part.identity, row),
            row=row,
            domains=self.domains,
            criteria=self.criteria,
            absent=np.broadcast_to(self._absent(part), scores.shape) if self.absent_scores else None,
        )

    def totals(self, part_number: int, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """[domains, 2 + criteria]: documents, tokens and missing scores of `rows`, counted from the part's first."""
        stored = self.stored(part_number)
        domain = self._domain_numbers(self.parts[part_number]).take(stored.domain[rows])
        fields: list[NDArray[Any]] = [domain, stored.tokens[rows], *(score[rows] for score in stored.scores)]
        totals = _for_all_criteria(self.spec, scan.totals_by_domain(fields, len(self.domains)))
        totals[:, 2:] *= ~self._absent(self.parts[part_number])
        return totals

    def _absent(self, part: Part) -> NDArray[np.bool_]:
        return self.absent_scores.get(part.source, np.zeros(len(self.criteria), bool))

    def _domain_numbers(self, part: Part) -> NDArray[np.int32]:
        """For each of the shard's domains, its index in `domains`."""
        numbers = {name: number for number, name in enumerate(self.domains)}
        names = read_json(part.stem.with_suffix(".json"))["domains"]
        return np.array([numbers.get(name, -1) for name in names], np.int32)

    def read(
        self, part_number: int, rows: NDArray[np.int64], columns: Sequence[str] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """The input's own columns for sorted `rows` of the shard. A dotted name brings its whole top-level column."""
        part, rows, text = self.parts[part_number], np.asarray(rows, np.int64), self.spec.text
        only_text = columns and text in columns and set(columns) <= {text, *ORIGIN}
        if columns and only_text and part.kept_text and len(rows) and (kept := read_kept(part.kept_text, rows)):
            return (batch.rename_columns(["row", text, *ORIGIN]).select(columns) for batch in kept)
        return _read(self, part_number, rows, columns)

    def texts(self, batch: pa.RecordBatch) -> pa.Array:
        """The text column, as large strings without nulls."""
        return columns.to_texts(columns.get(batch, self.spec.text), f"Column {self.spec.text!r}")


def _read(
    index: CorpusIndex, number: int, rows: NDArray[np.int64], names: Sequence[str] | None
) -> Iterator[pa.RecordBatch]:
    schema, part = index.schema, index.parts[number]
    if names is not None:
        paths = {name: columns.resolve(schema, name) for name in names}
        if absent := [name for name, path in paths.items() if path is None]:
            raise columns.no_such_column(part.path, absent[0], schema)
        names = list(dict.fromkeys(path[0] for path in paths.values() if path))
        schema = pa.schema([schema.field(name) for name in names])
    layout = index.spec.layout(part.shard.source)
    stop = None if part.last else index.parts[number + 1].mark
    for batch in read_rows(Request(part.shard, index.spec.text, names, part.mark, stop=stop), rows, not part.last):
        yield schemas.conform(batch.rename_columns(scan.spelled_as_asked(batch.schema, layout)), schema)


def index_corpus(
    spec: CorpusSpec,
    executor: Executor,
    *,
    tokenizer: str = defaults.TOKENIZER,
    avoid: Sequence[str] = (),
    dedup: str = "off",
    signatures: bool = False,
    keep: Keep | None = None,
) -> CorpusIndex:
    """Index the shards that the cache lacks. Documents that overlap `avoid` are left out, and then duplicates.

    Two options spare a later pass: `signatures` that of `duplicate_rates`, and `keep` a streamed shard's for pools.
    """
    jobs = [
        replace(job, signatures=signatures or dedup == "near", keep=keep if job.shard.streamed_bytes else None)
        for job in scan_jobs(spec, tokenizer, avoid)
    ]
    waiting = [job for job in jobs if not job.done]
    if streamed := sum(job.shard.streamed_bytes for job in waiting):
        size = f"{streamed / 1e9:,.1f} GB"
        log.info("Streaming %s, which writing will fetch again. %s sets the room for a local copy.", size, COPY_LIMIT)
    if waiting and (ngrams := waiting[0].ngrams) and not holds_array(ngrams):
        save_hashes(ngrams, hash_benchmark(avoid))
    threads = -(-executor.workers // max(len(waiting), 1))  # a lone huge file still uses every core
    scans = executor.map(scan.scan_shard, [replace(job, threads=threads) for job in waiting])
    pending, summaries = {job.stem for job in waiting}, []
    sizes, seen = Counter(job.shard.source for job in jobs), defaultdict[str, list[Any]](list)
    with progress("Indexing", sum(job.shard.size or 1 for job in waiting)) as advance:
        for job in jobs:
            if job.stem in pending:
                next(scans)
                advance(job.shard.size or 1)
            summaries.append(read_json(job.summary_file))
            (of_source := seen[job.shard.source]).append(summaries[-1])
            if len(of_source) == min(_SHARDS_TO_FIND_A_COLUMN, sizes[job.shard.source]):
                check_columns(jobs[len(summaries) - len(of_source)], of_source)
    index = merge_summaries(spec, tokenizer, jobs, summaries)
    if dedup != "off" or _stored_criteria(spec) != spec.quality:
        index = _with_copies(index, find_copies(index, executor, near=dedup == "near"), dedup)
    _log_summary(index)
    return index


def _stored_criteria(spec: CorpusSpec) -> tuple[Criterion, ...]:
    """The number of copies depends on the whole corpus, so it is in no shard's cache."""
    return tuple(criterion for criterion in spec.quality if criterion.column != COPIES)


def _for_all_criteria(spec: CorpusSpec, totals: NDArray[np.int64]) -> NDArray[np.int64]:
    """Totals [domains, 2 + stored criteria], with a column of zeros for the number of copies: it is never missing."""
    full = np.zeros((len(totals), 2 + len(spec.quality)), np.int64)
    full[:, [True, True, *(criterion.column != COPIES for criterion in spec.quality)]] = totals
    return full


def _with_copies(index: CorpusIndex, copies: Copies, dedup: str) -> CorpusIndex:
    documents, tokens, *missing = copies.dropped.T * (dedup != "off")
    left = index.domain_documents > documents
    return replace(
        index,
        fingerprint=fingerprint(copies.folder.name, dedup),
        domains=tuple(compress(index.domains, left)),
        domain_documents=(index.domain_documents - documents)[left],
        domain_tokens=(index.domain_tokens - tokens)[left],
        missing_scores=index.missing_scores - np.array([count.sum() for count in missing], np.int64),
        dedup=dedup,
        duplicate_documents=int(documents.sum()),
        copies=copies,
        with_duplicates=replace(index, copies=copies),
    )


def scan_jobs(spec: CorpusSpec, tokenizer: str, avoid: Sequence[str]) -> list[ScanJob]:
    """In the order of the shards, source by source."""
    spec = replace(spec, quality=_stored_criteria(spec))
    folder, vocabulary = cache_dir().absolute() / "index", load_tokenizer(tokenizer).path.read_bytes()
    settings = [scan.VERSION, hashlib.sha256(vocabulary).hexdigest()]
    ngrams = folder / f"{fingerprint(RULES, list(avoid))}.npy" if len(avoid) else None
    jobs = []
    for shard in spec.stat():
        layout = spec.layout(shard.source)
        sides = sidefiles.find_all(shard.path, layout.required)
        names = [layout.text, shard.text, layout.domain, layout.preset, [score.column for score in layout.quality]]
        stamps = {column: (side.path, side.stamp) for column, side in sides.items()}  # not the Hub's commit
        key = fingerprint(settings, names, shard.path, shard.stamp, shard.partition, stamps)
        jobs.append(ScanJob(shard, sides, layout, tokenizer, folder / key, ngrams))
    return jobs


def _corpus_schema(summaries: list[dict[str, Any]]) -> pa.Schema:
    distinct = dict.fromkeys(summary["schema"] for summary in summaries)
    return schemas.unite(pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text))) for text in distinct)


def check_columns(first: ScanJob, summaries: list[dict[str, Any]]) -> None:
    """`summaries` are those of one source's first shards."""
    found = {name for summary in summaries for name in summary["found"]}
    if found and (absent := [name for name in first.layout.required if name not in found]):
        if sidefiles.is_side(absent[0]):
            raise QuadmixError(f"No row of {first.sides[absent[0]].path} has {absent[0]}. Check the key.")
        raise columns.no_such_column(first.shard.path, absent[0], _corpus_schema(summaries))


def merge_summaries(
    spec: CorpusSpec, tokenizer: str, jobs: list[ScanJob], summaries: list[dict[str, Any]]
) -> CorpusIndex:
    zeros: Any = partial(np.zeros, 2 + len(_stored_criteria(spec)), np.int64)
    totals: dict[str, NDArray[np.int64]] = defaultdict(zeros)
    sources: dict[str | None, NDArray[np.int64]] = defaultdict(zeros)
    parts, alike, contaminated = [], Counter[str](), 0
    for job, summary in zip(jobs, summaries, strict=True):
        counts, overlaps = np.array(summary["totals"], np.int64), None
        if job.overlaps_file and (found := read_json(job.overlaps_file))["documents"]:
            counts, overlaps = counts - found["totals"], job.overlaps_file
            contaminated += len(found["documents"])
        for name, count in zip(summary["domains"], counts, strict=True):
            totals[name] += count
            sources[summary["source"]] += count
        identity, kept = scan.shard_identity(summary["identity"], alike[summary["identity"]]), job.keep
        alike[summary["identity"]] += 1
        for batch, part in enumerate(summary["parts"]):
            span = part["start"], part["stop"], part["bytes"], Mark(*part["mark"])
            last = batch == len(summary["parts"]) - 1
            text = kept.file(job.stem) if kept else None
            parts.append(Part(job.shard, *span, last, job.stem, batch, identity, overlaps, summary["source"], text))
    domains = tuple(sorted(name for name, total in totals.items() if total[0]))
    scan.check_domain_count(len(domains), "The domain column")
    if not domains:
        fault = "overlaps the validation set. Choose another set" if contaminated else "is empty. Check --text"
        raise QuadmixError(f"Nothing is left to select from {spec.shards[0]} onward: every document {fault}.")
    documents, tokens = np.array([totals[name][:2] for name in domains]).T.copy()
    # A score is absent from a source, and not missing, if none of its documents has a value and some other's has.
    by_source = _for_all_criteria(spec, np.array(list(sources.values())))
    absent = by_source[:, 2:] == by_source[:, :1]
    absent &= ~absent.all(axis=0) & np.array([[bool(name and total[0])] for name, total in sources.items()])
    return CorpusIndex(
        spec=spec,
        tokenizer=tokenizer,
        fingerprint=fingerprint([job.stem.name for job in jobs], spec.quality, jobs[0].ngrams and jobs[0].ngrams.name),
        schema=_corpus_schema(summaries),
        parts=tuple(parts),
        domains=domains,
        domain_documents=documents,
        domain_tokens=tokens,
        missing_scores=(by_source[:, 2:] * ~absent).sum(axis=0),
        absent_scores={name: row for name, row in zip(sources, absent, strict=True) if row.any()},
        text_bytes=sum(part.text_bytes for part in parts),
        empty_documents=sum(part.stop - part.start for part in parts) - contaminated - int(documents.sum()),
        contaminated_documents=contaminated,
    )


def _log_summary(index: CorpusIndex) -> None:
    if index.empty_documents:
        log.info("Left out for having no text: %s documents.", f"{index.empty_documents:,}")
    if index.contaminated_documents:
        log.info("Left out for quoting the target: %s documents.", f"{index.contaminated_documents:,}")
    if index.duplicate_documents and index.with_duplicates:
        log.info("Left out as copies (--dedup %s): %s documents.", index.dedup, f"{index.duplicate_documents:,}")
        if gone := sorted({*index.with_duplicates.domains} - {*index.domains}):
            log.warning("Nothing is left of these domains, whose documents all occur in others: %s.", listed(gone))
    for name, count in zip(index.criteria, index.missing_scores, strict=True):
        if count:
            log.info("Score %r is missing, and so counts as worst, in %s documents.", name, f"{count:,}")
    for number, name in enumerate(index.criteria):
        if lacking := [str(source) for source, absent in index.absent_scores.items() if absent[number]]:
            log.info("Score %r does not apply to %s, where no document has it.", name, listed(lacking, 10))
    spellings = Counter(name.lower() for name in index.domains)
    if twins := [name for name in index.domains if spellings[name.lower()] > 1]:
        log.warning("Some domains differ only in letter case, and are kept apart: %s.", twins[:6])
