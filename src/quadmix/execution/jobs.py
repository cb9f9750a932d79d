"""What the local and the Ray executor share: an ordered map over threads, and the wrapper of a PyTorch job."""

import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from quadmix.base.messages import reason
from quadmix.errors import QuadmixError

Job = TypeVar("Job")
Result = TypeVar("Result")

ATTEMPTS = 3  # at a job whose worker dies
LOOK_AHEAD = 2  # jobs begun and not yet taken by the caller, per worker

_GPU_MEMORY = re.compile("out of memory|ALLOC_FAILED")  # as the driver and cuBLAS put it
_this_thread = threading.local()


def worker_died() -> QuadmixError:
    return QuadmixError(
        f"A worker process died {ATTEMPTS} times on the same job, most often for lack of memory. "
        "Run the command again with fewer --workers; finished work is kept."
    )


def threaded_map(function: Callable[[Job], Result], jobs: Iterable[Job], threads: int) -> Iterator[Result]:
    """Results in the jobs' order. Threads suffice because Arrow, Numba and the tokenizer release the GIL."""
    jobs = _until_cancelled(jobs)
    if threads == 1:
        yield from map(function, jobs)
        return
    abandoned = threading.Event()
    pool = ThreadPoolExecutor(threads, initializer=setattr, initargs=(_this_thread, "abandoned", abandoned))
    try:
        futures = (pool.submit(function, job) for job in jobs)
        running = deque(islice(futures, LOOK_AHEAD * threads - 1))
        while running:
            running.extend(islice(futures, 1))
            yield running.popleft().result()
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)


def _until_cancelled(jobs: Iterable[Job]) -> Iterator[Job]:
    """A thread cannot be killed. After Ctrl-C or a failure, a long job ends at the next step of its own map."""
    for job in jobs:
        if hasattr(_this_thread, "abandoned") and _this_thread.abandoned.is_set():
            raise CancelledError
        yield job


def run_model_job(function: Callable[[Job], Result], job: Job) -> Result:
    """One thread per job: it is faster than sharing the cores, and the result cannot depend on their number."""
    import torch

    torch.set_num_threads(1)
    try:
        return function(job)
    except (RuntimeError, MemoryError) as error:
        words = reason(error)
        if isinstance(error, MemoryError) or "DefaultCPUAllocator" in words:
            fault = "The machine ran out of memory. Give fewer --workers"
        elif isinstance(error, torch.OutOfMemoryError) or _GPU_MEMORY.search(words):
            fault = "The GPU ran out of memory. Free it or choose a smaller --proxy"
        elif "CUDA" in words:
            fault = f"The GPU failed ({words}). Check it"
        else:
            raise
        raise QuadmixError(f"{fault}, and run the command again; finished work is kept.") from error
