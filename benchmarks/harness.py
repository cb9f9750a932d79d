"""What every benchmark shares: a result row and ways to time work."""

import multiprocessing
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

RELEASE = "2d4993f"  # 0.1.0
_MEGABYTE = 1e6 if sys.platform == "darwin" else 1e6 / 1024  # in the unit of ru_maxrss


@dataclass(frozen=True)
class Row:
    """One measured figure, and the plain baseline's in the same unit where there is one."""

    work: str
    value: float
    unit: str
    baseline: float | None = None
    note: str = ""

    @property
    def ratio(self) -> float | None:
        """How many times better than the baseline. Rates ("…/s") are better high, all else low."""
        if self.baseline is None:
            return None
        return self.value / self.baseline if "/s" in self.unit else self.baseline / self.value


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The best wall time of `repeats` calls."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def command(*arguments: object, env: dict[str, str] | None = None) -> tuple[float, float]:
    """Run `quadmix ARGUMENTS` in a fresh process. Returns its wall seconds and peak memory in MB."""
    return python("-m", "quadmix", *arguments, env=env)


def python(*arguments: object, env: dict[str, str] | None = None) -> tuple[float, float]:
    """The same for `python ARGUMENTS`. The peak is that of the largest process."""
    # A child's peak starts at its parent's size, so a small process stands between the two.
    launcher = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    line = [sys.executable, "-c", launcher, sys.executable, *map(str, arguments)]
    finished = subprocess.run(line, env=os.environ | (env or {}), capture_output=True, text=True)
    if finished.returncode:
        raise RuntimeError(finished.stderr)
    wall, peak = map(float, finished.stdout.split())
    return wall, peak / _MEGABYTE


def released_source(scratch: Path) -> Path:
    """A folder for PYTHONPATH with the package as it was released. It needs a clone with its history."""
    archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
    return scratch / "src"


def in_fresh_processes(count: int, work: Callable[[], float]) -> tuple[float, float]:
    """Call `work` in `count` processes at once. Returns the sum of its results and of their peak memory in MB."""
    with ProcessPoolExecutor(count, multiprocessing.get_context("forkserver")) as pool:
        results, peaks = zip(*pool.map(_with_peak, [work] * count), strict=True)
    return sum(results), sum(peaks)


def _with_peak(work: Callable[[], float]) -> tuple[float, float]:
    return work(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / _MEGABYTE
