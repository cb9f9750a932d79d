"""An exact sort of more keys than fit in memory.

Each run, a stretch of the corpus, is sorted and stored. Samples of the runs divide the keys into buckets, each of which
is one slice of every run. A bucket's job sorts its slices together and stores a result for each key, in the slices'
order; from there a run collects its own.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from io import BufferedReader, FileIO
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike, NDArray

from quadmix.storage import atomic

_SAMPLES = 256  # of a run, at least; a bucket is then seldom a tenth off its size


def save(path: Path | str, *arrays: NDArray) -> None:
    with atomic(Path(path), durable=False) as partial, partial.open("wb") as file:
        file.writelines(np.ascontiguousarray(array).data for array in arrays)


def load(path: Path | str, dtype: DTypeLike, count: int, offset: int = 0) -> NDArray:
    """`count` values, from `offset` bytes on."""
    return _read([(path, offset, count)], dtype)


def stride(documents: int, size: int) -> int:
    """The step at which to sample runs of `size` keys. With many runs, each bucket needs samples from all of them."""
    return max(size // max(_SAMPLES, 4 * documents // size), 1)


def divide(samples: Iterable[NDArray[np.uint64]], per_bucket: int) -> NDArray[np.uint64]:
    """The lowest key of each bucket but the first. A key that could fill a bucket gets one to itself."""
    edges = np.sort(np.concatenate(list(samples)))[::per_bucket]
    heavy = edges[1:][edges[1:] == edges[:-1]]
    return np.unique(np.concatenate([edges[1:], heavy[heavy < np.iinfo(np.uint64).max] + 1]))


@dataclass(frozen=True)
class Column:
    """The files of one sort. A run's file begins with its sorted keys, 8 bytes each."""

    stem: Path

    def run_file(self, run: int) -> str:  # making a Path takes longer than reading a slice
        return f"{self.stem}-run-{run}"

    def bucket_file(self, bucket: int) -> str:
        return f"{self.stem}-bucket-{bucket}"

    def remove(self) -> None:
        for path in self.stem.parent.glob(f"{self.stem.name}-*"):
            path.unlink(missing_ok=True)

    def cut(self, run: int, length: int, edges: NDArray[np.uint64]) -> NDArray[np.int64]:
        """Where each bucket begins in a run, and where the last ends."""
        keys = np.memmap(self.run_file(run), np.uint64, "r", shape=length) if length else np.zeros(0, np.uint64)
        return np.concatenate([[0], np.searchsorted(keys, edges), [length]])


@dataclass(frozen=True)
class Buckets:
    column: Column
    bounds: NDArray[np.int64]  # [runs, buckets + 1]

    def __len__(self) -> int:
        return self.bounds.shape[1] - 1

    def gather(self, bucket: int, dtype: DTypeLike, skip: int = 0) -> NDArray:
        """The bucket's slices of an array that the runs store after `skip` bytes a key."""
        starts, stops, lengths = self.bounds[:, [bucket, bucket + 1, -1]].T
        offsets = skip * lengths + starts * np.dtype(dtype).itemsize
        files = map(self.column.run_file, range(len(starts)))
        return _read(list(zip(files, offsets.tolist(), (stops - starts).tolist(), strict=True)), dtype)

    def collect(self, run: int, dtype: DTypeLike, buckets: NDArray[np.intp]) -> NDArray:
        """The results that `buckets` stored for a run's keys, in their sorted order."""
        offsets = np.diff(self.bounds[:run].sum(axis=0))[buckets] * np.dtype(dtype).itemsize
        files, counts = map(self.column.bucket_file, buckets), np.diff(self.bounds[run])[buckets]
        return _read(list(zip(files, offsets.tolist(), counts.tolist(), strict=True)), dtype)


def _read(slices: Sequence[tuple[Path | str, int, int]], dtype: DTypeLike) -> NDArray:
    """Slices of files, end to end. Each is a path, an offset in bytes and a count of values."""
    values, done = np.empty(sum(count for _, _, count in slices), dtype), 0
    for path, offset, count in slices:
        if count:
            with BufferedReader(FileIO(path)) as file:
                file.seek(offset)
                if file.readinto(values[done : done + count].data) != count * values.itemsize:
                    raise OSError(f"{path} is cut short. Run the command again.")
            done += count
    return values
