import os
import time
from pathlib import Path

import pytest

from benchmarks.studies.planted import write_planted


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    """The options of a very small run."""
    options = write_planted(tmp_path_factory.mktemp("planted"), documents=600)
    sizes = {"tokens": "8k", "proxy_tokens": "2k", "proxies": 2, "verdict_seeds": 3, "num_samples_per_task": 40}
    return options | sizes | {"quality": ["signal"], "quick": True, "device": "cpu", "workers": 1}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def is_running(process):
    try:
        os.kill(process, 0)
        return not Path("/proc").is_dir() or ") Z " not in Path(f"/proc/{process}/stat").read_text()
    except OSError:
        return False
