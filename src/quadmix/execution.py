"""The one seam through which indexing, proxies and writing run in parallel."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from multiprocessing import get_context
from typing import Protocol, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


class Executor(Protocol):
    """Jobs are idempotent, picklable, and exchange bulk data through shared storage."""

    workers: int

    def map(self, function: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
        """Run array and I/O jobs. Results come in the jobs' order."""

    def slots(self, device: str) -> int:
        """How many model jobs run at once on `device` ("cpu" or "cuda")."""

    def map_models(self, function: Callable[[Job], Result], jobs: Sequence[Job], device: str) -> Iterator[Result]:
        """Run PyTorch jobs, each with a core or a GPU of its own as `device`. Results come as they finish."""


class LocalExecutor:
    def __init__(self, workers: int | None) -> None:
        self.workers = workers or len(os.sched_getaffinity(0))

    def map(self, function: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
        with ThreadPoolExecutor(self.workers) as threads:
            yield from threads.map(function, jobs)

    def slots(self, device: str) -> int:
        return self.workers if device == "cpu" else 1

    def map_models(self, function: Callable[[Job], Result], jobs: Sequence[Job], device: str) -> Iterator[Result]:
        with ProcessPoolExecutor(self.slots(device), get_context("spawn")) as processes:
            for future in as_completed([processes.submit(function, job) for job in jobs]):
                yield future.result()


@contextmanager
def open_executor(workers: int | None = None) -> Iterator[Executor]:
    yield LocalExecutor(workers)
