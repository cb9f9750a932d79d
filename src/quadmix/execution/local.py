"""The local executor: threads for arrays and I/O, and one long-lived process per core or GPU for models.

A job whose process dies is retried in a new one. No process outlives the command, even if that is killed.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import contextmanager
from multiprocessing import resource_tracker
from typing import Any

from quadmix.base.credentials import with_credentials
from quadmix.base.progress import log
from quadmix.errors import QuadmixError
from quadmix.execution.jobs import ATTEMPTS, Job, Result, run_model_job, threaded_map, worker_died

_STARTED_EARLY = 8  # workers; a run may never need more, and each holds PyTorch
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1")


class LocalExecutor:
    def __init__(self, workers: int | None = None) -> None:
        import loky  # here, since commands that run no job need not wait for it

        self.workers = workers or loky.cpu_count()  # within the CPU affinity and a container's quota
        self._limit = workers
        self._model_limit: int | None = None
        self._processes: dict[tuple[str, int], Any] = {}  # by device and slot; each is a pool of one

    def map(self, function: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
        return threaded_map(function, jobs, self.workers)

    def slots(self, device: str) -> int:
        count = self.workers if device == "cpu" else len(_gpus()[: self._limit])
        return min(count, self._model_limit or count)

    def limit_models(self, count: int | None) -> None:
        self._model_limit = count
        for device, slot in list(self._processes):
            if count and slot >= count:
                self._stop(device, slot)

    def start_models(self, prepare: Callable[[str], object], device: str) -> None:
        if self.workers > 1:  # else there is no core to spare
            for slot in range(min(self.slots(device), _STARTED_EARLY)):
                self._submit(device, slot, prepare, device)

    def map_models(self, function: Callable[[Job], Result], jobs: Sequence[Job], device: str) -> Iterator[Result]:
        waiting = [(job, 1) for job in reversed(jobs)]
        idle = list(reversed(range(self.slots(device))))
        running: dict[Future[Result], tuple[int, Job, int]] = {}

        def start_jobs() -> None:
            while waiting and idle:
                slot, (job, attempt) = idle.pop(), waiting.pop()
                running[self._submit(device, slot, function, job)] = slot, job, attempt

        try:
            start_jobs()
            while running:
                future = wait(running, return_when=FIRST_COMPLETED).done.pop()
                slot, job, attempt = running.pop(future)
                idle.append(slot)
                if isinstance(future.exception(), BrokenExecutor):
                    self._stop(device, slot)
                    if attempt == ATTEMPTS:
                        raise worker_died() from future.exception()
                    log.warning("A worker process died. Its job starts again.")
                    waiting.append((job, attempt + 1))
                    start_jobs()
                else:
                    result = future.result()
                    start_jobs()
                    yield result
        finally:
            for slot, _, _ in running.values():
                self._stop(device, slot)

    def close(self) -> None:
        for device, slot in list(self._processes):
            self._stop(device, slot)

    def _submit(self, device: str, slot: int, function: Callable[[Job], Result], job: Job) -> Future[Result]:
        import loky  # unlike multiprocessing, it never imports the user's main script again in a worker

        if (device, slot) not in self._processes:
            env = _ONE_THREAD | {"CUDA_VISIBLE_DEVICES": _gpus()[slot] if device == "cuda" else ""}
            if device == "cuda":  # one tokenizer thread would keep the card waiting
                env["RAYON_NUM_THREADS"] = os.environ.get("RAYON_NUM_THREADS") or str(
                    max(1, loky.cpu_count() // self.slots(device))
                )
            env["LOKY_MAX_MEMORY_LEAK_SIZE"] = "1e18"  # with psutil installed, loky takes a mapped pool for a leak
            self._processes[device, slot] = loky.ProcessPoolExecutor(
                1, initializer=_exit_with_parent, initargs=(os.getpid(),), env=env
            )
        try:
            with _sigint_blocked():
                return self._processes[device, slot].submit(run_model_job, with_credentials(function), job)
        except BrokenExecutor:  # it died while idle
            self._stop(device, slot)
            return self._submit(device, slot, function, job)

    def _stop(self, device: str, slot: int) -> None:
        if process := self._processes.pop((device, slot), None):
            process.shutdown(kill_workers=True)


@contextmanager
def _sigint_blocked() -> Iterator[None]:
    """A worker that starts meanwhile inherits this, so Ctrl-C cannot break it off with a traceback."""
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # loky would start it later, and starting it unblocks the signal
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _gpus() -> list[str]:
    """The names by which CUDA_VISIBLE_DEVICES knows this process's GPUs."""
    import torch

    if not (count := torch.cuda.device_count()):
        raise QuadmixError("PyTorch sees no GPU on this machine. Use --device cpu.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in visible.split(",")][:count] if visible else [str(gpu) for gpu in range(count)]


def _exit_with_parent(parent: int) -> None:
    """In a worker: leave Ctrl-C to the parent, and exit when it is gone, even if it was killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
