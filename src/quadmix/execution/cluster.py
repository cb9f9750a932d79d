"""The Ray executor. It joins a running cluster whose nodes share this machine's files.

A job on a CPU is a Ray task with one core. Each GPU has an actor that takes its jobs, since Ray would hand a task's
worker another GPU, which CUDA ignores once it has started. Ray retries a job whose worker dies.
"""

import logging
import os
import pickle
import socket
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.metadata import version
from itertools import islice
from logging.handlers import QueueHandler
from pathlib import Path
from queue import SimpleQueue
from typing import Any, cast

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from quadmix.base.credentials import with_credentials
from quadmix.base.progress import log
from quadmix.errors import QuadmixError
from quadmix.execution.jobs import ATTEMPTS, LOOK_AHEAD, Job, Result, run_model_job, worker_died
from quadmix.io.storage import cache_dir

_SECONDS_TO_CONNECT = 10
_ONE_GPU = {"num_gpus": 1, "num_cpus": 0}  # an idle actor must not keep a core from the tasks


class RayExecutor:
    def __init__(self, address: str, workers: int | None) -> None:
        self._actors: list[Any] = []
        self._joined_here = not ray.is_initialized()
        if self._joined_here:
            _connect(address)
        try:
            self._limit = workers
            self._model_limit: int | None = None
            self.workers = self.slots("cpu")
            _check_nodes()
        except BaseException:
            self.close()
            raise

    def map(self, function: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
        return self._run(function, jobs, self._limit or LOOK_AHEAD * self.workers, in_order=True)

    def slots(self, device: str) -> int:
        resource = "CPU" if device == "cpu" else "GPU"
        if not (count := int(ray.cluster_resources().get(resource, 0))):
            raise QuadmixError(f"The Ray cluster has no {resource}. Add a node that has one, or change --device.")
        return min(count, self._limit or count, self._model_limit or count)

    def start_models(self, prepare: Callable[[str], object], device: str) -> None:
        """Ray chooses a task's worker, so none can be prepared."""

    def limit_models(self, count: int | None) -> None:
        self._model_limit = count

    def map_models(self, function: Callable[[Job], Result], jobs: Sequence[Job], device: str) -> Iterator[Result]:
        slots = self.slots(device)
        if device == "cuda":
            return self._run_on_actors(partial(run_model_job, function), jobs, slots)
        # With no limit every job is queued at once, so that an autoscaler sees the demand.
        window = slots if self._limit or self._model_limit else len(jobs)
        return self._run(partial(run_model_job, function), jobs, window, in_order=False)

    def close(self) -> None:
        self._end(self._actors)
        if self._joined_here:
            ray.shutdown()

    def _run(
        self, function: Callable[[Job], Result], jobs: Sequence[Job], window: int, in_order: bool
    ) -> Iterator[Result]:
        shared = ray.put(ray.cloudpickle.dumps(with_credentials(function)))  # sent once: it may hold the index
        folders = Path.cwd(), cache_dir().absolute()
        submitted = (_task.remote(shared, ray.cloudpickle.dumps(job), *folders) for job in jobs)
        running = list(islice(submitted, window))
        try:
            while running:
                done = running[0] if in_order else ray.wait(running)[0][0]
                result = _result(done)
                running.remove(done)
                running.extend(islice(submitted, 1))
                yield result
        finally:
            for abandoned in running if ray.is_initialized() else ():
                ray.cancel(abandoned, force=True)

    def _run_on_actors(self, function: Callable[[Job], Result], jobs: Sequence[Job], count: int) -> Iterator[Result]:
        """An actor gets a job only once it has started, so a GPU that another program holds delays nothing."""
        threads = max(1, int(ray.cluster_resources()["CPU"]) // count)
        self._end(self._actors[count:])
        worker = cast(Any, _GpuWorker).options(**_ONE_GPU)
        self._actors += [worker.remote(threads) for _ in range(len(self._actors), count)]
        shared, folders = (
            ray.put(ray.cloudpickle.dumps(with_credentials(function))),
            (Path.cwd(), cache_dir().absolute()),
        )
        starting, waiting = {actor.ready.remote(): actor for actor in self._actors}, list(reversed(jobs))
        running: dict[Any, Any] = {}
        try:
            while waiting or running:
                done = ray.wait([*running, *starting])[0][0]
                had_job, actor = done in running, running.get(done) or starting.pop(done)
                result, warnings = _result(done)
                running.pop(done, None)
                if waiting:
                    running[actor.run.remote(shared, ray.cloudpickle.dumps(waiting.pop()), *folders)] = actor
                for warning in warnings:
                    log.warning("%s", warning)
                if had_job:
                    yield result
        finally:
            self._end(list(running.values()))

    def _end(self, actors: list[Any]) -> None:
        self._actors = [actor for actor in self._actors if actor not in actors]
        for actor in actors if ray.is_initialized() else ():
            ray.kill(actor)


@ray.remote(num_cpus=1, max_retries=ATTEMPTS - 1)
def _task(function: bytes, job: bytes, folder: Path, cache: Path) -> bytes:
    return ray.cloudpickle.dumps(_call(function, job, folder, cache))


@ray.remote(max_restarts=-1, max_task_retries=ATTEMPTS - 1)
class _GpuWorker:
    """Each method gives a result and the warnings since the last one, as the caller never sees a worker's log."""

    def __init__(self, tokenizer_threads: int) -> None:
        os.environ.setdefault("RAYON_NUM_THREADS", str(tokenizer_threads))
        self._records: SimpleQueue[logging.LogRecord] = SimpleQueue()
        logging.getLogger("quadmix").addHandler(QueueHandler(self._records))

    def ready(self) -> bytes:
        return ray.cloudpickle.dumps((None, []))

    def run(self, function: bytes, job: bytes, folder: Path, cache: Path) -> bytes:
        result = _call(function, job, folder, cache)
        return ray.cloudpickle.dumps((result, [self._records.get().getMessage() for _ in range(self._records.qsize())]))


def _call(function: bytes, job: bytes, folder: Path, cache: Path) -> Any:
    """Values travel as plain pickles, since Ray's own would turn arrays read-only. Paths mean what the caller's do."""
    os.environ["QUADMIX_CACHE"] = str(cache)
    os.environ.setdefault("RAYON_NUM_THREADS", "1")  # the tokenizer's; a job has one core
    if folder.is_dir():
        os.chdir(folder)
    return pickle.loads(function)(pickle.loads(job))


def _result(reference: Any) -> Any:
    try:
        return pickle.loads(ray.get(reference))
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error
    except (ray.exceptions.WorkerCrashedError, ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
        raise worker_died() from error
    except ray.exceptions.RayError as error:
        raise QuadmixError(f"The Ray cluster failed ({error}). Mend it and run the command again.") from error


def _connect(address: str) -> None:
    host, _, port = address.rpartition(":")
    if address != "auto" and ("://" in address or "@" in address or not host or not port.isdigit()):
        shown = address.rpartition("@")[2].partition("?")[0]  # without a password or a token
        raise QuadmixError(f"--ray {shown} is not a cluster's address. Give the head's HOST:PORT alone, or auto.")
    try:
        if address != "auto":  # Ray itself would try for minutes
            socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_CONNECT).close()
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        raise QuadmixError(
            f"The Ray cluster at {address} cannot be joined ({error}). "
            "Start it with `ray start`, and run this command on one of its nodes."
        ) from error


def _check_nodes() -> None:
    """Every node that takes jobs must have this version of quadmix and see this cache folder."""

    def inspect_node(marker: str) -> tuple[str | None, bool]:  # nested, so that a node without quadmix can run it
        try:
            return version("quadmix"), Path(marker).exists()
        except ImportError:
            return None, False

    cache = cache_dir().absolute()
    cache.mkdir(parents=True, exist_ok=True)
    probe = ray.remote(num_cpus=0)(inspect_node)
    with tempfile.NamedTemporaryFile(dir=cache, prefix=".shared-") as marker:
        answers = {
            probe.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)).remote(
                marker.name
            ): node["NodeManagerHostname"]
            for node in ray.nodes()
            if node["Alive"] and node["Resources"].get("CPU")
        }
        for answer, host in answers.items():
            installed, shared = ray.get(answer)
            if installed != version("quadmix"):
                raise QuadmixError(f"The Ray node {host} lacks quadmix {version('quadmix')}. Install it there.")
            if not shared:
                raise QuadmixError(f"The Ray node {host} cannot see {cache}. Set QUADMIX_CACHE to shared storage.")
