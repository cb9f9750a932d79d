"""Records passed between jobs through files: each job writes one file, and each later job reads a partition of all.

A file is 64-bit words: the byte at which each partition starts, the file's size, then the records by partition.
"""

from collections.abc import Sequence
from pathlib import Path

import numba
import numpy as np
from numpy.typing import NDArray

from quadmix.corpus.duplicates.buckets import Integers, Records
from quadmix.errors import QuadmixError
from quadmix.io.storage import atomic


def write(path: Path, records: NDArray[np.integer], partition: Integers, count: int) -> None:
    """Records keep their order within a partition."""
    starts = np.concatenate([[0], np.cumsum(np.bincount(partition, minlength=count))])
    with atomic(path) as partial, partial.open("wb") as file:
        file.write(8 * (count + 1 + starts * records.shape[1]))
        file.write(_grouped(records.view(np.uint64), partition, starts).data)


def by_key(records: Records, count: int) -> Integers:
    """Partitions from the keys' high bits, which leaves the low ones for a hash table."""
    return ((records[:, 0] >> np.uint64(32)).view(np.int64) * count) >> 32


@numba.njit(cache=True, nogil=True)
def _grouped(records: Records, partition: Integers, starts: Integers) -> Records:
    grouped, ends = np.empty_like(records), starts.copy()
    for i in range(len(records)):
        row = ends[partition[i]]
        ends[partition[i]] += 1
        for word in range(records.shape[1]):
            grouped[row, word] = records[i, word]
    return grouped


def is_whole(path: Path, count: int) -> bool:
    return path.exists() and np.fromfile(path, np.int64, count + 1)[count:].tolist() == [path.stat().st_size]


def read(paths: Sequence[Path], partition: int, words: int) -> Integers:
    """[records, words]"""
    pieces = [np.empty(0, np.int64)]
    for path in paths:
        with path.open("rb") as file:
            file.seek(8 * partition)
            start, stop = np.frombuffer(file.read(16), np.int64).tolist()
            file.seek(start)
            pieces.append(np.frombuffer(file.read(stop - start), np.int64))
        if pieces[-1].nbytes != stop - start:
            raise QuadmixError(f"The cached file {path} is cut short. Run the command again.")
    return np.concatenate(pieces).reshape(-1, words)
