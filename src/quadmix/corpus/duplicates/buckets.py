"""The arithmetic of deduplication, on arrays that fit in memory: who shares a key, and which copy stays.

A record is a key of one or more words, then a priority. The lowest priority stays: its high bits count the document's
missing scores, and its low bits are the document's position in the corpus.
"""

import numba
import numpy as np
from numpy.typing import NDArray

from quadmix.corpus.duplicates.hashes import BANDS, Signatures, are_similar, band_key

Records = NDArray[np.uint64]  # [records, words]
Integers = NDArray[np.int64]

POSITION_BITS = 40
POSITION = (1 << POSITION_BITS) - 1
LEVELS = 16  # counts of missing scores that priorities tell apart
_NEIGHBOURS = 2


@numba.njit(cache=True, nogil=True)
def _buckets(records: Records) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """For each record, the first one with its key; and for each first one, how many have that key."""
    slots = 2
    while slots < 3 * len(records):
        slots *= 2
    table, last = np.full(slots, -1, np.int32), records.shape[1] - 2
    first, sizes = np.empty(len(records), np.int32), np.zeros(len(records), np.int32)
    for i in range(len(records)):
        slot = np.int64(records[i, 0]) & (slots - 1)
        j = np.int64(table[slot])
        while j >= 0 and (records[j, 0] != records[i, 0] or records[j, last] != records[i, last]):
            slot = (slot + 1) & (slots - 1)
            j = np.int64(table[slot])
        j = np.int64(i) if j < 0 else j
        table[slot] = first[i] = j
        sizes[j] += 1
    return first, sizes


def _sharing(records: Records) -> tuple[NDArray[np.int32], NDArray[np.int32], Integers]:
    """The bucket, its size and the priority, of the records whose key is not theirs alone."""
    first, sizes = _buckets(records)
    sizes = sizes.take(first)
    shared = np.flatnonzero(sizes > 1)
    return first[shared], sizes[shared], records[shared, -1].view(np.int64)


def identical(records: Records) -> tuple[Integers, Integers]:
    """The positions of texts that occur several times, and how often: positive for the copy that stays."""
    bucket, sizes, priority = _sharing(records)
    best = np.full(len(records), np.iinfo(np.int64).max)
    np.minimum.at(best, bucket, priority)
    return priority & POSITION, np.where(priority == best[bucket], sizes, -sizes).astype(np.int64)


@numba.njit(cache=True, nogil=True)
def band_records(signatures: Signatures, rows: Integers, priority: Integers) -> Records:
    """A record for each band of those `rows` that have a signature."""
    bands, records, count = signatures.view(np.uint64), np.empty((len(rows) * BANDS, 2), np.uint64), 0
    for i, row in enumerate(rows):
        if bands[row, 0] or bands[row, 1]:
            for band in range(BANDS):
                records[count, 0], records[count, 1] = band_key(bands[row, band], band), priority[i]
                count += 1
    return records[:count]


def candidate_pairs(records: Records) -> tuple[Integers, Integers]:
    """The positions of documents that share a band: the one that would go, and the one that would stay.

    Each is paired with its bucket's first members and with those just before it. So a small bucket gives all its pairs,
    and boilerplate that puts a million pages in one bucket gives a few million.
    """
    bucket, _, priority = _sharing(records)
    order = np.lexsort((priority, bucket))
    bucket, position, member = bucket[order], priority[order] & POSITION, np.arange(len(order))
    start = np.maximum.accumulate(member * (np.diff(bucket, prepend=-1) != 0))
    later, earlier = [], []
    for step in range(_NEIGHBOURS):
        leading, preceding = start + step, member - step - 1
        for other, valid in ((leading, leading < member), (preceding, preceding >= start + _NEIGHBOURS)):
            later.append(position[valid])
            earlier.append(position[other[valid]])
    return np.concatenate(later), np.concatenate(earlier)


@numba.njit(cache=True, nogil=True)
def similar_pairs(these: Signatures, rows: Integers, those: Signatures, others: Integers) -> NDArray[np.bool_]:
    similar = np.empty(len(rows), np.bool_)
    for i in range(len(rows)):
        similar[i] = are_similar(these[rows[i]], those[others[i]])
    return similar


@numba.njit(cache=True, nogil=True)
def drop_in_order(pairs: Integers, dropped: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Which similar `pairs` (later, earlier), in order of the later one's priority, drop it. `dropped` is a bit set.

    A document goes only for one that stays, so a chain of small edits never joins its two ends.
    """
    drops = np.zeros(len(pairs), np.bool_)
    for i in range(len(pairs)):
        later, earlier = pairs[i, 0], pairs[i, 1]
        if not (dropped[later >> 3] >> (later & 7) | dropped[earlier >> 3] >> (earlier & 7)) & 1:
            dropped[later >> 3] |= 1 << (later & 7)
            drops[i] = True
    return drops


@numba.njit(cache=True, nogil=True)
def mark_outranked(
    sample: Signatures,
    priority: Integers,
    bands: Records,
    starts: Integers,
    signatures: Signatures,
    records: Records,
    priorities: Integers,
    marked: NDArray[np.bool_],
) -> None:
    """Mark the documents of a sample that one of `signatures` is similar to, and would stay in place of.

    `bands` and `records` are the `band_records` of the two, with rows for priorities. The sample's are sorted by key,
    and `starts` says where each value of the key's top 20 bits begins.
    """
    for i in range(len(records)):
        key, row = records[i, 0], records[i, 1]
        slot = np.int64(key >> np.uint64(44))
        for j in range(starts[slot], starts[slot + 1]):
            member = bands[j, 1]
            if bands[j, 0] == key and not marked[member] and priorities[row] < priority[member]:
                marked[member] = are_similar(sample[member], signatures[row])
