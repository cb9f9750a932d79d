"""An exact sort of more keys than fit in memory: a sample sort, which reads and writes each key twice.

A sample of the keys sets the bucket edges. Each chunk of the corpus stores its keys bucket by bucket, so a bucket is
one slice of every chunk's file. A bucket's job sorts its slices together and stores a result for each key, in the
slices' order; each chunk then collects its own results.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from io import BufferedReader, FileIO
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from quadmix.corpus.table import DocumentTable
from quadmix.execution import Executor
from quadmix.io.storage import atomic

_SAMPLES = 256  # of a chunk, at least; a bucket is then seldom a tenth off its size


def save(path: Path | str, *arrays: NDArray) -> None:
    with atomic(Path(path), durable=False) as hidden, hidden.open("wb") as file:
        file.writelines(np.ascontiguousarray(array).data for array in arrays)


def load(path: Path | str, dtype: DTypeLike, count: int, offset: int = 0) -> NDArray:
    """`count` values, from `offset` bytes on."""
    return _read([(path, offset, count)], dtype)


class IndexedCorpus(Protocol):
    """What selection needs of a corpus index."""

    @property
    def domains(self) -> tuple[str, ...]: ...
    @property
    def criteria(self) -> tuple[str, ...]: ...
    @property
    def domain_documents(self) -> NDArray[np.int64]: ...
    @property
    def domain_tokens(self) -> NDArray[np.int64]: ...
    @property
    def parts(self) -> Sequence[Any]: ...  # each has the `start` and `stop` of its rows
    def table(self, part_number: int, /) -> DocumentTable: ...


@dataclass(frozen=True)
class Chunks:
    """The corpus divided into chunks of consecutive parts, each small enough to sort in memory."""

    corpus: IndexedCorpus
    scratch: Path
    size: int  # of a chunk and of a bucket, in documents
    stride: int  # one key in so many is a sample
    parts: list[range]  # each chunk's part numbers

    def __len__(self) -> int:
        return len(self.parts)

    @classmethod
    def make(cls, corpus: IndexedCorpus, scratch: Path, size: int) -> "Chunks":
        rows = np.array([part.stop - part.start for part in corpus.parts])
        firsts = np.unique((np.cumsum(rows) - rows) // size, return_index=True)[1].tolist()
        spans = [range(*ends) for ends in pairwise([*firsts, len(rows)])]
        stride = max(size // max(_SAMPLES, 4 * len(spans)), 1)
        return cls(corpus, scratch, size, stride, spans)

    def tables(self, chunk: int) -> Iterator[DocumentTable]:
        return map(self.corpus.table, self.parts[chunk])

    def map(self, executor: Executor, job: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
        """`job(self, *arguments, chunk)` for each chunk."""
        return executor.map(partial(job, self, *arguments), range(len(self)))

    def bucket_edges(self, samples: Iterable[NDArray[np.uint64]], highest: int) -> NDArray[np.uint64]:
        """The lowest key of each bucket but the first. A key that could fill a bucket gets one to itself."""
        edges = np.sort(np.concatenate(list(samples)))[:: self.size // self.stride]
        heavy = edges[1:][edges[1:] == edges[:-1]]
        return np.unique(np.concatenate([edges[1:], heavy[heavy < highest] + 1]))


@dataclass(frozen=True)
class SortFiles:
    """The names of one sort's files."""

    stem: Path

    def chunk_file(self, chunk: int) -> str:  # making a Path takes longer than reading a slice
        return f"{self.stem}-chunk-{chunk}"

    def bucket_file(self, bucket: int) -> str:
        return f"{self.stem}-bucket-{bucket}"

    def remove(self) -> None:
        for path in self.stem.parent.glob(f"{self.stem.name}-*"):
            path.unlink(missing_ok=True)


@dataclass(frozen=True)
class Buckets:
    files: SortFiles
    bounds: NDArray[np.int64]  # [chunks, buckets + 1]

    def __len__(self) -> int:
        return self.bounds.shape[1] - 1

    def gather(self, bucket: int, dtype: DTypeLike, skip: int = 0) -> NDArray:
        """The bucket's slices of an array that the chunks store after `skip` bytes a key."""
        starts, stops, lengths = self.bounds[:, [bucket, bucket + 1, -1]].T
        offsets = skip * lengths + starts * np.dtype(dtype).itemsize
        paths = map(self.files.chunk_file, range(len(starts)))
        return _read(list(zip(paths, offsets.tolist(), (stops - starts).tolist(), strict=True)), dtype)

    def collect(self, chunk: int, dtype: DTypeLike, buckets: NDArray[np.intp]) -> NDArray:
        """The results that `buckets` stored for a chunk's keys, bucket by bucket."""
        offsets = np.diff(self.bounds[:chunk].sum(axis=0))[buckets] * np.dtype(dtype).itemsize
        paths, counts = map(self.files.bucket_file, buckets), np.diff(self.bounds[chunk])[buckets]
        return _read(list(zip(paths, offsets.tolist(), counts.tolist(), strict=True)), dtype)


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
