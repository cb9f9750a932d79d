"""The one interface through which indexing, proxies and writing run in parallel, here or on a Ray cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Protocol

from quadmix.base.extras import import_extra
from quadmix.execution.jobs import Job, Result, threaded_map
from quadmix.execution.local import LocalExecutor

__all__ = ["Executor", "LocalExecutor", "open_executor", "threaded_map"]


class Executor(Protocol):
    """Jobs are idempotent, picklable, and exchange bulk data through shared storage."""

    workers: int

    def map(self, function: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
        """Run array and I/O jobs, only a few ahead of the caller. Results come in the jobs' order."""

    def slots(self, device: str) -> int:
        """How many model jobs run at once on `device` ("cpu" or "cuda")."""

    def limit_models(self, count: int | None) -> None:
        """From now on, run at most `count` model jobs at once, as when memory is short. None lifts that."""

    def start_models(self, prepare: Callable[[str], object], device: str) -> None:
        """Have a few workers call `prepare(device)` while the caller goes on. It is a hint, and may do nothing."""

    def map_models(self, function: Callable[[Job], Result], jobs: Sequence[Job], device: str) -> Iterator[Result]:
        """Run PyTorch jobs, each with a core or a GPU of its own as `device`. Results come as they finish."""


@contextmanager
def open_executor(workers: int | None = None, ray: str | None = None) -> Iterator[Executor]:
    """This machine's cores and GPUs, or those of the Ray cluster at the address `ray`."""
    if ray is None:
        with closing(LocalExecutor(workers)) as local:
            yield local
    else:
        import_extra("ray", "ray")
        from quadmix.execution.cluster import RayExecutor

        with closing(RayExecutor(ray, workers)) as cluster:
            yield cluster
