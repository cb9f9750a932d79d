"""Which passages of a set share a run of 13 words."""

from collections.abc import Iterator
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from quadmix.base.hashing import document_keys
from quadmix.overlap.matching import shared_runs

_RECORD = np.dtype([("run", np.uint64), ("text", np.uint32)])
_BATCH_CHARACTERS = 1 << 18
_RECORDS_AT_ONCE = 1 << 19
_BUCKETS = 256  # a run's bucket is the first byte of its hash
_MOST_PASSAGES = 1000  # a run in more is a template, however long


class Links(NamedTuple):
    """A link is a set of two or more passages that share a run."""

    members: csr_array  # [links, passages], 1 for a member
    runs: NDArray[np.int64]  # [links], how many runs exactly these passages share


class RunTable:
    """The runs of a stream of texts. They take twice the room of the texts, so they wait in a temporary file."""

    def __init__(self) -> None:
        self.file = SpooledTemporaryFile(_RECORDS_AT_ONCE * _RECORD.itemsize)  # noqa: SIM115
        self.batch: list[str] = []
        self.characters = self.texts = self.records = 0
        self.bounds: list[NDArray[np.int64]] = []  # per batch, the record at which each bucket starts

    def add(self, text: str) -> None:
        self.batch.append(text)
        self.characters += len(text)
        if self.characters > _BATCH_CHARACTERS:
            self._flush()

    def close(self) -> None:
        self.file.close()

    def links(self, passage: NDArray[np.intp]) -> Links:
        """`passage` numbers each text's passage from 0."""
        self._flush()
        seen, signatures, sizes, members = np.zeros(0, np.uint64), [], [np.zeros(1, np.intp)], []
        for records in self._parts():
            size, member = _sharers(records["run"], passage[records["text"]])
            # Neighbouring runs have the same members, which are stored once.
            signature = np.add.reduceat(document_keys(1, member.astype(np.int64)), np.cumsum(size) - size)
            distinct, first, count = np.unique(signature, return_index=True, return_counts=True)
            new = np.zeros(len(size), dtype=bool)
            new[first] = ~np.isin(distinct, seen, assume_unique=True)
            seen = np.concatenate([seen, signature[new]])
            signatures.append((distinct, count))
            sizes.append(size[new])
            members.append(member[np.repeat(new, size)])
        runs, order = np.zeros(len(seen), np.int64), np.argsort(seen)
        for distinct, count in signatures:
            runs[order[np.searchsorted(seen, distinct, sorter=order)]] += count
        columns, starts = np.concatenate(members), np.cumsum(np.concatenate(sizes))
        shape = len(seen), passage.max() + 1
        return Links(csr_array((np.ones(len(columns), np.int32), columns, starts), shape), runs)

    def _flush(self) -> None:
        runs, ends = shared_runs(self.batch or [""])
        bucket = (runs >> np.uint64(56)).astype(np.uint8)
        order = np.argsort(bucket, kind="stable")
        records = np.empty(len(runs), _RECORD)
        records["run"] = runs[order]
        records["text"] = self.texts + np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0))[order]
        self.file.write(records.tobytes())
        self.bounds.append(self.records + np.searchsorted(bucket[order], np.arange(_BUCKETS + 1)))
        self.texts, self.records = self.texts + len(self.batch), self.records + len(runs)
        self.batch, self.characters = [], 0

    def _parts(self) -> Iterator[NDArray[np.void]]:
        """All records, a few buckets at a time, so that equal runs are in one part."""
        step = max(1, _BUCKETS * _RECORDS_AT_ONCE // (self.records + 1))
        for bucket in range(0, _BUCKETS, step):
            part = bytearray()
            for bounds in self.bounds:
                start, end = bounds[[bucket, min(bucket + step, _BUCKETS)]] * _RECORD.itemsize
                self.file.seek(start)
                part += self.file.read(end - start)
            yield np.frombuffer(part, _RECORD)


def _sharers(runs: NDArray[np.uint64], passage: NDArray[np.intp]) -> tuple[NDArray[np.intp], NDArray[np.int32]]:
    """For each run that several passages have: how many, and those passages, one run's after another's."""
    _, run, count = np.unique(runs, return_inverse=True, return_counts=True)
    pairs = np.sort((run << 32 | passage)[count[run] > 1])
    pairs = pairs[np.diff(pairs, prepend=-1) > 0]
    size = np.bincount(pairs >> 32)
    shared = (size > 1) & (size <= _MOST_PASSAGES)
    return size[shared], (pairs[shared[pairs >> 32]] & 0xFFFFFFFF).astype(np.int32)
