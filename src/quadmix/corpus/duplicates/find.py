"""Count every document's copies across a corpus, as rounds of jobs that pass records through the cache.

Jobs take turns between a span of consecutive parts and a partition of the keys, each of a size that does not grow with
the corpus below a billion documents. A finished job's file is kept, so a killed command resumes. Text hashes and
signatures are cached by shard, so after shards are added only the grouping is done again.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from quadmix.base.progress import progress
from quadmix.corpus.duplicates import buckets, hashes, partitions
from quadmix.corpus.duplicates.buckets import LEVELS, POSITION, POSITION_BITS, Integers
from quadmix.corpus.duplicates.signatures import holds_signatures, map_signatures, signature_file
from quadmix.errors import QuadmixError
from quadmix.execution import Executor
from quadmix.io.storage import (
    cache_dir,
    fingerprint,
    holds_array,
    locked,
    read_json,
    remove_tree,
    save_array,
    write_json,
)
from quadmix.overlap.matching import RULES

if TYPE_CHECKING:
    from quadmix.corpus.index import CorpusIndex, StoredPart

VERSION = 1
SPAN_ROWS = 1 << 17  # a span ends with the part that takes it past a multiple of this
_MOST_SPANS = 8192  # every partition is read from every span's file
_BAND_PARTITIONS = 8  # for each span
_ROW_BITS = 64 - 1 - POSITION_BITS  # of a row within its span


@dataclass(frozen=True)
class Copies:
    """How often each document's text occurs: positive for the copy that stays, and negative for the others."""

    folder: Path
    starts: Integers  # [parts + 1], the position in the corpus of each part's first row
    spans: Integers  # [spans + 1], each span's first part
    dropped: Integers  # [domains, 2 + criteria]: the others' documents, tokens and missing scores
    unique: frozenset[int] = frozenset()  # spans in which no document has a copy, and which have no file

    def of_part(self, part: int) -> NDArray[np.int32]:
        span, (start, stop) = int(np.searchsorted(self.spans, part, "right")) - 1, self.starts[part : part + 2]
        if span in self.unique:
            return np.ones(stop - start, np.int32)
        # Counted from the file's end, because parsing its header would cost ten times as much as a small part's read.
        with self.file(span).open("rb") as file:
            file.seek(4 * int(start - self.starts[self.spans[span + 1]]), os.SEEK_END)
            return np.frombuffer(file.read(4 * int(stop - start)), np.int32)

    def of_span(self, span: int) -> NDArray[np.int32]:
        return np.ones(np.diff(self.bounds)[span], np.int32) if span in self.unique else np.load(self.file(span))

    def file(self, span: int) -> Path:
        return self.folder / f"{span}.npy"

    @property
    def count(self) -> int:
        return len(self.spans) - 1

    @property
    def bounds(self) -> Integers:
        """[spans + 1], the position of each span's first row."""
        return self.starts[self.spans]

    def parts(self, span: int) -> range:
        return range(self.spans[span], self.spans[span + 1])

    def span_of(self, positions: Integers) -> Integers:
        return np.searchsorted(self.bounds, positions, "right") - 1


@dataclass(frozen=True)
class _Pass:
    """What every job is given."""

    index: "CorpusIndex"
    copies: Copies  # being counted
    exact: Copies | None  # what near copies are counted on top of

    def files(self, step: str, count: int) -> list[Path]:
        return [self.file(step, number) for number in range(count)]

    def file(self, step: str, number: int) -> Path:
        return self.copies.folder / "work" / f"{step}-{number}"


def find_copies(index: "CorpusIndex", executor: Executor, near: bool) -> Copies:
    """`index` is not deduplicated. What it leaves out, such as a contaminated document, is nobody's copy."""
    starts = np.concatenate([[0], np.cumsum([part.stop - part.start for part in index.parts])])
    size = max(SPAN_ROWS, starts[-1] // _MOST_SPANS)
    spans = np.append(np.unique(starts[:-1] // size, return_index=True)[1], len(index.parts))
    key = fingerprint(VERSION, index.fingerprint, near and RULES, starts, spans)
    dropped, unique = np.zeros((len(index.domains), 2 + len(index.criteria)), np.int64), []
    copies = Copies(cache_dir().absolute() / "duplicates" / key, starts, spans, dropped)
    if found := _cached(copies):
        return found
    work = _Pass(index, copies, find_copies(index, executor, near=False) if near else None)
    with locked(copies.folder, wait=True):
        if found := _cached(copies):  # by another command, while this one waited
            return found
        changes = _near_changes(work, executor) if near else _exact_changes(work, executor)
        for span, totals in enumerate(executor.map(partial(_write_copies, work, changes), range(copies.count))):
            if totals is None:
                unique.append(span)
            else:
                dropped = dropped + totals
        write_json(copies.folder / "summary.json", {"dropped": dropped, "unique": unique})
        remove_tree(copies.folder / "work")
    return replace(copies, dropped=dropped, unique=frozenset(unique))


def _cached(copies: Copies) -> Copies | None:
    with suppress(QuadmixError):  # absent or damaged
        summary = read_json(copies.folder / "summary.json")
        found = replace(copies, dropped=np.array(summary["dropped"], np.int64), unique=frozenset(summary["unique"]))
        if all(span in found.unique or holds_array(found.file(span)) for span in range(found.count)):
            return found
    return None


def _run(executor: Executor, description: str, job: Callable[[int], None], numbers: Sequence[int]) -> None:
    with progress(description, len(numbers)) as advance:
        for _ in executor.map(job, numbers):
            advance(1)


def _round(
    work: _Pass, executor: Executor, job: Callable[[_Pass, int], None], step: str, jobs: int, outputs: int
) -> list[Path]:
    """Run those of `jobs` whose file of `outputs` partitions is missing."""
    files = work.files(step, jobs)
    waiting = [number for number, file in enumerate(files) if not partitions.is_whole(file, outputs)]
    _run(executor, f"Finding duplicates: {step}", partial(job, work), waiting)
    return files


def priorities(stored: "StoredPart", start: int) -> Integers:
    """Of every row of the part that begins at the position `start`."""
    priority = np.arange(start, start + len(stored.kept))
    if missing := [absent for score in stored.scores if (absent := np.isnan(score)).any()]:
        priority += np.minimum(np.sum(missing, axis=0), LEVELS - 1) << POSITION_BITS
    return priority


def _write_changes(copies: Copies, file: Path, positions: Integers, changes: Integers) -> None:
    """Amounts to add to documents' counts, for `_write_copies`."""
    partitions.write(file, np.stack([positions, changes], axis=1), copies.span_of(positions), copies.count)


def _write_copies(work: _Pass, files: list[Path], span: int) -> Integers | None:
    """Returns the totals of the documents that go, or None if no document of the span has a copy."""
    copies, (positions, changes) = work.copies, partitions.read(files, span, 2).T
    if not len(positions) and (work.exact is None or span in work.exact.unique):
        return None
    first, stop = copies.bounds[span : span + 2]
    counts = work.exact.of_span(span) if work.exact else np.ones(stop - first, np.int32)
    np.add.at(counts, positions - first, changes.astype(np.int32))
    save_array(copies.file(span), counts)
    totals = np.zeros_like(copies.dropped)
    for part in copies.parts(span):
        if len(rows := np.flatnonzero(counts[copies.starts[part] - first : copies.starts[part + 1] - first] < 0)):
            totals += work.index.totals(part, rows)
    return totals


def _exact_changes(work: _Pass, executor: Executor) -> list[Path]:
    spans = work.copies.count
    _round(work, executor, _scatter_hashes, "hashes", spans, spans)
    return _round(work, executor, _group_hashes, "groups", spans, spans)


def _scatter_hashes(work: _Pass, span: int) -> None:
    pieces = []
    for part in work.copies.parts(span):
        stored = work.index.stored(part, hashes=True)
        records = np.stack([*stored.hashes, priorities(stored, work.copies.starts[part]).view(np.uint64)], axis=1)
        pieces.append(records if stored.kept.all() else records.compress(stored.kept, axis=0))
    records, count = np.concatenate(pieces) if pieces[1:] else pieces[0], work.copies.count
    partitions.write(work.file("hashes", span), records, partitions.by_key(records, count), count)


def _group_hashes(work: _Pass, partition: int) -> None:
    records = partitions.read(work.files("hashes", work.copies.count), partition, 3).view(np.uint64)
    positions, counts = buckets.identical(records)
    _write_changes(work.copies, work.file("groups", partition), positions, counts - 1)


def _near_changes(work: _Pass, executor: Executor) -> list[Path]:
    spans = work.copies.count
    sign_corpus(work.index, executor)
    _round(work, executor, _scatter_bands, "bands", spans, spans * _BAND_PARTITIONS)
    _round(work, executor, _pair_bands, "candidates", spans * _BAND_PARTITIONS, spans)
    return _choose_copies(work, _round(work, executor, _verify_pairs, "pairs", spans, LEVELS))


def sign_corpus(index: "CorpusIndex", executor: Executor) -> None:
    """Read the parts whose signatures the indexing pass did not save."""
    sizes = (part.stop - part.start for part in index.parts)
    waiting = [part for part, rows in enumerate(sizes) if not holds_signatures(_signature_file(index, part), rows)]
    _run(executor, "Finding duplicates: signatures", partial(_save_signatures, index), waiting)


def _signature_file(index: "CorpusIndex", number: int) -> Path:
    part = index.parts[number]
    return signature_file(part.stem, part.start, part.stop)


def _save_signatures(index: "CorpusIndex", part: int) -> None:
    batches = index.read(part, np.arange(index.parts[part].start, index.parts[part].stop), [index.spec.text])
    save_array(_signature_file(index, part), np.concatenate([hashes.signatures(index.texts(each)) for each in batches]))


def load_signatures(index: "CorpusIndex", part: int) -> hashes.Signatures:
    return map_signatures(_signature_file(index, part))


def _scatter_bands(work: _Pass, span: int) -> None:
    assert work.exact
    pieces = []
    for part in work.copies.parts(span):
        stored = work.index.stored(part)
        rows = np.flatnonzero(stored.kept & (work.exact.of_part(part) > 0))
        priority = priorities(stored, work.copies.starts[part])[rows]
        pieces.append(buckets.band_records(load_signatures(work.index, part), rows, priority))
    records, count = np.concatenate(pieces) if pieces[1:] else pieces[0], work.copies.count * _BAND_PARTITIONS
    partitions.write(work.file("bands", span), records, partitions.by_key(records, count), count)


def _pair_bands(work: _Pass, partition: int) -> None:
    copies = work.copies
    records = partitions.read(work.files("bands", copies.count), partition, 2).view(np.uint64)
    later, earlier = buckets.candidate_pairs(records)
    span = copies.span_of(later)
    packed = (earlier << _ROW_BITS) + (later - copies.bounds[span])
    partitions.write(work.file("candidates", partition), packed[:, None], span, copies.count)


def _verify_pairs(work: _Pass, span: int) -> None:
    """Keep the candidates whose signatures agree, in order of the priority of the document that would go."""
    index, copies = work.index, work.copies
    packed = np.sort(partitions.read(work.files("candidates", copies.count * _BAND_PARTITIONS), span, 1).ravel())
    earlier, rows = np.divmod(packed[np.diff(packed, prepend=-1) != 0], 1 << _ROW_BITS)
    # Copied one by one, since a map holds its file open and a span may have thousands.
    own = np.concatenate([load_signatures(index, part).copy() for part in copies.parts(span)])
    similar, ends = np.zeros(len(rows), np.bool_), np.searchsorted(earlier, copies.starts)
    for part in np.flatnonzero(np.diff(ends)).tolist():
        here = slice(ends[part], ends[part + 1])
        others = earlier[here] - copies.starts[part]
        similar[here] = buckets.similar_pairs(own, rows[here], load_signatures(index, part), others)
    priority = np.concatenate([priorities(index.stored(part), copies.starts[part]) for part in copies.parts(span)])
    later, earlier = priority[rows[similar]], earlier[similar]
    order = np.argsort(later, kind="stable")
    pairs = np.stack([later[order] & POSITION, earlier[order]], axis=1)
    partitions.write(work.file("pairs", span), pairs, later[order] >> POSITION_BITS, LEVELS)


def _choose_copies(work: _Pass, pair_files: list[Path]) -> list[Path]:
    """The one step that is not parallel. It reads each similar pair once, and holds a bit for each document."""
    assert work.exact
    copies, files = work.copies, list[Path]()
    dropped = np.zeros(copies.starts[-1] // 8 + 1, np.uint8)
    for level in range(LEVELS):
        for span, file in enumerate(pair_files):
            if len(pairs := partitions.read([file], level, 2)):
                later, earlier = pairs[buckets.drop_in_order(pairs, dropped)].T
                counts = work.exact.of_span(span)[later - copies.bounds[span]].astype(np.int64)
                files.append(work.file("choices", len(files)))
                _write_changes(copies, files[-1], np.append(later, earlier), np.append(-2 * counts, counts))
    return files
