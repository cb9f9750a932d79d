"""The held-out split: items that share a passage or a 13-gram form a group, and a group stays on one side.

Groups are the connected components of the passages, linked by the n-grams that they share, templates apart. The items
are streamed once: a few numbers each stay in memory, and their n-grams, at twice the text's size, go to a file.
"""

from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from hashlib import blake2b
from tempfile import SpooledTemporaryFile
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import block_array, csr_array
from scipy.sparse.csgraph import connected_components

from quadmix.base.hashing import document_keys
from quadmix.overlap.matching import ngram_hashes
from quadmix.valset.items import Item, may_be_instruction
from quadmix.valset.valset import ValSet, offsets_of

HELD_OUT_SHARE = 0.2
NO_SIDE = -1  # of an item whose source leaves the split to us; the others have 0 or 1, for held out

_TEMPLATE_PASSAGES = 100  # an n-gram in this many of a task's passages, or in over a tenth of them, is a template
_FEW_PASSAGES = 9  # in a small task, this many may still be variants of one item
_PASSAGE_NGRAMS = 52  # 64 words; so long a text is a template only if most of the task has it
_EDGE_NGRAMS = 3  # so few may be an instruction's end and the first words after it, as in "…question: What is"
_MOST_PASSAGES = 1000  # an n-gram in more is a template, however long

_RECORD = np.dtype([("ngram", np.uint64), ("text", np.uint32)])
_BATCH_CHARACTERS = 1 << 18
_RECORDS_AT_ONCE = 1 << 19
_BUCKETS = 256  # an n-gram's bucket is the first byte of its hash
_Records = Iterator[NDArray[np.void]]


class Split(NamedTuple):
    """Each field is [items]."""

    passage: NDArray[np.uint64]  # the group's hash
    held_out: NDArray[np.bool_]
    excluded: NDArray[np.bool_]  # not held out, but kept from the search because it overlaps an item that is

    def take(self, items: NDArray[np.intp]) -> "Split":
        return Split(self.passage[items], self.held_out[items], self.excluded[items])


def split_of(valset: ValSet) -> Split:
    return Split(valset.passage, valset.held_out, valset.excluded)


def split_documents(items: Iterable[Item]) -> Split:
    """The split of these items, in their own order."""
    tasks: dict[str, int] = {}
    columns = array("i"), array("Q"), array("Q"), array("b")

    def texts() -> Iterator[str]:
        task, passages, contexts, given = columns
        for item in items:
            task.append(tasks.setdefault(item.task, len(tasks)))
            passages.append(passage := _hash(item.passage))
            contexts.append(_hash(item.context or item.continuation) if may_be_instruction(item) else passage)
            given.append(NO_SIDE if item.held_out is None else item.held_out)
            yield item.context + item.continuation

    with _ngram_records(texts()) as records:
        task, passages, contexts, given = map(np.array, columns)
        if not tasks:
            return Split(passages, *np.zeros((2, 0), dtype=bool))
        # An opening that all of a task's items share is an instruction.
        first = passages[np.unique(task, return_index=True)[1]]
        varies = np.bincount(task, passages != first[task]) > 0
        return _split(records, np.where(varies[task], passages, contexts), task, given)


def keep_sides(
    texts: Iterable[str], before: Split, task: NDArray[np.integer], origin: NDArray[np.integer] | None = None
) -> Split:
    """For items that have their sides: the same held-out items, with whatever overlaps them excluded."""
    with _ngram_records(texts) as records:
        after = _split(records, before.passage, task, before.held_out.astype(np.int8), origin)
    return after._replace(excluded=after.excluded | before.excluded)


def _split(
    records: _Records,
    passages: NDArray[np.uint64],
    task: NDArray[np.integer],
    given: NDArray[np.int8],
    origin: NDArray[np.integer] | None = None,
) -> Split:
    """Group the items, and hold out a fifth of each task. Sides that are `given` stay.

    With `origin`, the set that each item comes from, only what different sets share is looked for.
    """
    hashes, passage = np.unique(passages, return_inverse=True)
    members, lengths = _links(records, passage)
    if origin is not None:
        across = np.diff((members @ _incidence(passage, origin)).indptr) > 1
        members, lengths = members[across], lengths[across]
    component, members = _group(members, lengths, _incidence(passage, task))
    # A group is named after its lowest hash, mixed again, or else large groups would always be held out.
    _, first, size = np.unique(component, return_index=True, return_counts=True)
    groups = np.where(size > 1, document_keys(0, hashes[first].view(np.int64)), hashes[first])[component][passage]
    held_out = hold_out(groups, task, given)
    held = np.bincount(passage[held_out], minlength=len(hashes))
    overlaps = held + members.T @ (members @ held) > 0
    return Split(groups, held_out, overlaps[passage] & ~held_out)


def hold_out(groups: NDArray[np.uint64], task: NDArray[np.integer], given: NDArray[np.int8]) -> NDArray[np.bool_]:
    """Of each task, the groups with the lowest hashes, as near to a fifth of its items as whole groups come.

    Small tasks choose first, because a group that several tasks share has one side in all of them.
    """
    hashes, group = np.unique(groups, return_inverse=True)
    side = np.full(len(hashes), NO_SIDE, np.int8)
    np.maximum.at(side, group, given)
    sizes = np.bincount(task)
    for items in sorted(np.split(group[np.argsort(task)], np.cumsum(sizes[sizes > 0])[:-1]), key=len):
        own, counts = np.unique(items, return_counts=True)
        wanted, held, free = HELD_OUT_SHARE * len(items), counts[side[own] == 1].sum(), side[own] == NO_SIDE
        # A group that would be the whole held-out part, and more, stays in the search.
        eligible = free & (counts <= max(counts[free].min(initial=len(items)), wanted))
        totals = held + np.cumsum([0, *counts[eligible]])
        miss = np.where((totals > 0) & (totals < len(items)), np.abs(totals - wanted), np.inf)
        side[own[free]] = 0
        side[own[eligible][: miss.argmin()]] = 1
    return np.where(given == NO_SIDE, side[group], given) == 1


def _group(members: csr_array, lengths: NDArray[np.int64], tasks: csr_array) -> tuple[NDArray[np.intp], csr_array]:
    """Each passage's group, numbered from 0, and the links that are not templates. `tasks` is [passages, tasks]."""
    tasks = block_array([[tasks, np.ones((tasks.shape[0], 1), np.int32)]], format="csr")  # the whole set counts as one
    sizes, shared = tasks.sum(axis=0), (members @ tasks).tocoo()
    half = np.maximum(sizes / 2, 2)
    short = np.minimum(np.clip(sizes / 10, _FEW_PASSAGES, _TEMPLATE_PASSAGES - 1), half)
    has_instruction = np.bincount(shared.col[shared.data > half[shared.col]], minlength=len(sizes)) > 0
    edge = np.where(has_instruction, np.clip(sizes / 50, 2, short), short)
    # How many of a task's passages may share a few n-grams, a short text and a long one: [3, tasks].
    limits, kind = np.stack([edge, short, half]), np.digitize(lengths, [_EDGE_NGRAMS + 1, _PASSAGE_NGRAMS])
    while True:
        templates = shared.row[shared.data > limits[kind[shared.row], shared.col]]
        links = members[np.bincount(templates, minlength=len(lengths)) == 0]
        first = np.repeat(links.indices[links.indptr[:-1]], np.diff(links.indptr))
        graph = csr_array((links.data, (first, links.indices)), shape=(links.shape[1],) * 2)
        component = connected_components(graph, directed=False)[1]
        counts = (_incidence(component, np.arange(len(component))) @ tasks).tocoo()
        giant = counts.data > np.maximum(half, _FEW_PASSAGES)[counts.col]
        # Most of a task in one group means a template with slots, each of whose fillings is in fewer passages.
        lowered = np.isin(np.arange(len(sizes)), counts.col[giant]) & (limits > _FEW_PASSAGES)
        if not lowered.any():
            break
        limits[lowered] = np.maximum(limits[lowered] / 2, _FEW_PASSAGES)
    # What is giant still is a chain, such as windows of one text. It is split by passage, and loses what overlaps.
    alone = len(component) + np.arange(len(component))
    return np.unique(np.where(np.isin(component, counts.row[giant]), alone, component), return_inverse=True)[1], links


@contextmanager
def _ngram_records(texts: Iterable[str]) -> Iterator[_Records]:
    """Reads all of `texts`. Gives their n-grams a few buckets at a time, so that equal ones come together."""
    with SpooledTemporaryFile(_RECORDS_AT_ONCE * _RECORD.itemsize) as file:
        starts: list[NDArray[np.int64]] = []  # per batch, the byte at which each bucket starts
        batch, characters, count = [], 0, 0
        for text in texts:
            batch.append(text)
            if (characters := characters + len(text)) > _BATCH_CHARACTERS:
                starts.append(_write_buckets(batch, count, file))
                batch, characters, count = [], 0, count + len(batch)
        starts.append(_write_buckets(batch, count, file))
        step = max(1, _BUCKETS * _RECORDS_AT_ONCE // (file.tell() // _RECORD.itemsize + 1))

        def read(first: int) -> NDArray[np.void]:
            part = bytearray()
            for start in starts:
                file.seek(start[first])
                part += file.read(start[min(first + step, _BUCKETS)] - start[first])
            return np.frombuffer(part, _RECORD)

        yield map(read, range(0, _BUCKETS, step))


def _write_buckets(texts: list[str], first: int, file: IO[bytes]) -> NDArray[np.int64]:
    """Write the n-grams of texts that are numbered from `first`. Returns where each bucket starts in the file."""
    ngrams, ends = ngram_hashes(texts)
    bucket = (ngrams >> np.uint64(56)).astype(np.uint8)
    order = np.argsort(bucket, kind="stable")
    records = np.empty(len(ngrams), _RECORD)
    records["ngram"] = ngrams[order]
    records["text"] = first + np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0))[order]
    starts = file.tell() + offsets_of(np.bincount(bucket, minlength=_BUCKETS)) * _RECORD.itemsize
    file.write(records.tobytes())
    return starts


def _links(parts: _Records, passage: NDArray[np.intp]) -> tuple[csr_array, NDArray[np.int64]]:
    """A link is a set of passages that share an n-gram: its members [links, passages], and how many they share."""
    seen, signatures, sizes, members = np.zeros(0, np.uint64), [], [], []
    for records in parts:
        size, member = _sharers(records["ngram"], passage[records["text"]])
        # Neighbouring n-grams have the same members, which are stored once.
        signature = np.add.reduceat(document_keys(1, member.astype(np.int64)), np.cumsum(size) - size)
        distinct, first, count = np.unique(signature, return_index=True, return_counts=True)
        new = np.zeros(len(size), dtype=bool)
        new[first] = ~np.isin(distinct, seen, assume_unique=True)
        seen = np.concatenate([seen, signature[new]])
        signatures.append((distinct, count))
        sizes.append(size[new])
        members.append(member[np.repeat(new, size)])
    lengths, order = np.zeros(len(seen), np.int64), np.argsort(seen)
    for distinct, count in signatures:
        lengths[order[np.searchsorted(seen, distinct, sorter=order)]] += count
    columns, starts = np.concatenate(members), offsets_of(np.concatenate(sizes))
    return csr_array((np.ones(len(columns), np.int32), columns, starts), (len(seen), passage.max() + 1)), lengths


def _sharers(ngrams: NDArray[np.uint64], passage: NDArray[np.intp]) -> tuple[NDArray[np.intp], NDArray[np.int32]]:
    """For each n-gram that several passages have: how many, and those passages, end to end."""
    _, ngram, count = np.unique(ngrams, return_inverse=True, return_counts=True)
    pairs = np.sort((ngram << 32 | passage)[count[ngram] > 1])
    pairs = pairs[np.diff(pairs, prepend=-1) > 0]
    size = np.bincount(pairs >> 32)
    shared = (size > 1) & (size <= _MOST_PASSAGES)
    return size[shared], (pairs[shared[pairs >> 32]] & 0xFFFFFFFF).astype(np.int32)


def _hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), "little")


def _incidence(rows: NDArray[np.integer], columns: NDArray[np.integer]) -> csr_array:
    """1 where a pair occurs."""
    return csr_array((np.ones(len(rows), np.int32), (rows, columns))).sign()
