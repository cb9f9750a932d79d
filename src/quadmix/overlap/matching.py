"""Finding documents that quote a benchmark: 13 words in a row, or a shorter phrase that is a whole item or question.

The benchmark is hashed once into sets. A document is split into words once, and its rolling hashes are looked up, in
time linear in its length. docs/decontamination.md gives the rules.
"""

from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from quadmix.base.arrays import text_buffers
from quadmix.base.hashing import mix
from quadmix.io.storage import save_array
from quadmix.overlap import evidence
from quadmix.overlap.evidence import HINT, LONGEST, SHORTEST, WORDS, Integers, Texts
from quadmix.overlap.hashes import BASE, HashSet, candidates, end_of, find, hash_set, may_hold, ngrams
from quadmix.overlap.pieces import FIELD, QUESTION, SEPARATOR, Row, distinct_rows, passages, pieces
from quadmix.overlap.tokens import Alphabet, Hashes, alphabet, drop_labels, drop_symbols, max_tokens, split_words

RULES = 2  # raise it when a change to matching makes cached results stale
_TEMPLATE_ROWS = 100  # text that this many rows share is a task's instruction
_STOCK_ROWS = 5  # a question or an option that this many rows share is a stock phrase
_HINTS = 3  # this many different very short items make a page a list of them
_BATCH_ROWS = 512  # few enough for their text to stay in the processor's cache


class BenchmarkHashes(NamedTuple):
    """The hashes of the text to avoid."""

    ngrams: HashSet
    openings: HashSet  # of the phrases and hints
    phrases: HashSet
    hints: HashSet


def hash_benchmark(texts: Sequence[str]) -> BenchmarkHashes:
    parts: list[tuple[Hashes, Integers]] = []
    rows, tables, first = distinct_rows(texts), [], 0
    while (batch := list(islice(rows, _BATCH_ROWS))) or not parts:
        parts.append(_ngrams_of(batch))
        tables.append(_phrases_of(batch, first))
        first += len(batch)
    hashes, counts = map(np.concatenate, zip(*parts, strict=True))
    ordered = np.sort(hashes)
    later = ordered[_TEMPLATE_ROWS - 1 :]
    common = _distinct(later[later == ordered[: len(later)]])
    templates = common[evidence.mark_templates(hashes, counts.cumsum(), hash_set(common), _TEMPLATE_ROWS)]
    distinct = _distinct(ordered)
    kept = np.delete(distinct, np.searchsorted(distinct, templates))
    return BenchmarkHashes(*map(hash_set, [kept, *_without_stock(np.concatenate(tables))]))


def ngram_hashes(texts: Sequence[str]) -> tuple[Hashes, Integers]:
    """The hashes of each text's distinctive 13-grams, templates included, and where each text's hashes end."""
    batches = (texts[first : first + _BATCH_ROWS] for first in range(0, len(texts) or 1, _BATCH_ROWS))
    parts = [_ngrams_of([text.split(SEPARATOR) for text in batch]) for batch in batches]
    hashes, counts = map(np.concatenate, zip(*parts, strict=True))
    return hashes, counts.cumsum()


def save_hashes(path: Path, avoid: BenchmarkHashes) -> None:
    arrays = [array for hashes in avoid for array in hashes]
    save_array(path, np.concatenate([np.array([len(array) for array in arrays], np.uint64), *arrays]))


def load_hashes(path: Path) -> BenchmarkHashes:
    stored, count = np.asarray(np.load(path, mmap_mode="c")), 2 * len(BenchmarkHashes._fields)
    arrays = np.split(stored[count:], np.cumsum(stored[: count - 1], dtype=np.int64))
    return BenchmarkHashes(*map(HashSet, arrays[::2], arrays[1::2]))


def overlapping(texts: pa.Array, avoid: BenchmarkHashes) -> NDArray[np.bool_]:
    """Which of the large strings `texts` quote the benchmark."""
    buffers = text_buffers(texts)
    return _overlapping(buffers, alphabet(), avoid, _scratch(buffers))


def _scratch(texts: Texts) -> Hashes:
    return np.empty((3, max_tokens(np.diff(texts[1]).max(initial=0))), np.uint64)


def _buffers(groups: Sequence[Sequence[str] | dict[str, int]]) -> tuple[Texts, Integers]:
    """All the groups' texts, and how many each group has."""
    texts = pa.array(list(chain.from_iterable(groups)), pa.large_string())
    return text_buffers(texts), np.array(list(map(len, groups)), np.int64)


def _distinct(ordered: Hashes) -> Hashes:
    return ordered[np.append(ordered[1:] != ordered[:-1], True)[: len(ordered)]]


def _ngrams_of(rows: list[Row]) -> tuple[Hashes, Integers]:
    """The rows' hashes end to end, and how many each row has."""
    texts, sizes = _buffers(list(map(passages, rows)))
    hashes, ends = evidence.distinctive_ngrams(texts, alphabet(), _scratch(texts))
    return hashes, np.diff(ends[sizes.cumsum() - 1], prepend=0)


def _phrases_of(rows: list[Row], first: int) -> Hashes:
    """[phrases, 4]: the phrase's hash, that of its opening, the number of its row from `first`, and its kind."""
    found = list(map(pieces, rows))
    texts, sizes = _buffers(found)
    kinds = np.fromiter(chain.from_iterable(map(dict.values, found)), np.int64)
    table = evidence.distinctive_phrases(texts, kinds, alphabet(), _scratch(texts)[0])
    table[:, 2] = first + np.repeat(np.arange(len(rows)), sizes)[table[:, 2]]
    return table


def _without_stock(table: Hashes) -> list[Hashes]:
    """The sorted hashes of the openings, the phrases and the hints, but for those that many rows share."""
    hashes, openings, row, kind = table[np.argsort(table[:, 0], kind="stable")].T
    new_hash = np.diff(hashes, prepend=~hashes[:1]) != 0
    group = np.cumsum(new_hash) - 1
    shared = np.bincount(group, new_hash | (np.diff(row, prepend=row[:1]) != 0))[group]  # by how many rows
    kept = shared < np.where((kind == QUESTION) | (kind == FIELD), _STOCK_ROWS, _TEMPLATE_ROWS)
    chosen = openings[kept], hashes[kept & (kind != HINT)], hashes[kept & (kind == HINT)]
    return [_distinct(np.sort(values)) for values in chosen]


@numba.njit(cache=True, nogil=True)
def _overlapping(texts: Texts, alphabet: Alphabet, avoid: BenchmarkHashes, scratch: Hashes) -> NDArray[np.bool_]:
    data, offsets = texts
    hashes, indices = scratch[1], scratch[2].view(np.int64)
    found = np.ones(len(offsets) - 1, np.bool_)
    for text in range(len(found)):
        tokens = scratch[0, : split_words(data[offsets[text] : offsets[text + 1]], alphabet, scratch[0])]
        if _has_phrase(tokens, avoid, False, hashes, indices):
            continue
        words = drop_symbols(tokens)
        if not _has_ngram(words, avoid.ngrams, hashes, indices):
            found[text] = _has_phrase(drop_labels(words, alphabet.labels), avoid, True, hashes, indices)
    return found


@numba.njit(cache=True, nogil=True)
def _has_ngram(words: Hashes, known: HashSet, hashes: Hashes, indices: Integers) -> bool:
    own = ngrams(words, WORDS, hashes)
    for start in candidates(own, known.bits, indices):  # noqa: SIM110 (Numba has no any())
        if find(known.sorted, own[start]) >= 0:
            return True
    return False


@numba.njit(cache=True, nogil=True)
def _has_phrase(tokens: Hashes, avoid: BenchmarkHashes, with_hints: bool, hashes: Hashes, indices: Integers) -> bool:
    """Whether the tokens hold a phrase, or several hints, or a hint that is half of them."""
    _, openings, phrases, hints = avoid
    met = [0][:0]
    for start in candidates(ngrams(tokens, SHORTEST, hashes), openings.bits, indices):
        rolling = np.uint64(0)
        for end in range(start, min(end_of(tokens, start, LONGEST), len(tokens))):
            rolling = rolling * BASE + tokens[end]
            value = mix(rolling)
            if may_hold(phrases.bits, value) and find(phrases.sorted, value) >= 0:
                return True
            if with_hints and may_hold(hints.bits, value):
                hint = find(hints.sorted, value)
                if hint >= 0 and hint not in met:
                    met.append(hint)
                    if len(met) >= _HINTS or 2 * (end + 1 - start) >= len(tokens):
                        return True
    return False
