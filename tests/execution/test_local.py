import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from quadmix.errors import QuadmixError
from quadmix.execution import local, open_executor, threaded_map


@pytest.fixture
def stand_in_torch(tmp_path, monkeypatch):
    """For tests that start many workers: PyTorch takes seconds to import in each."""
    (tmp_path / "modules").mkdir()
    (tmp_path / "modules" / "torch.py").write_text("def set_num_threads(count): pass")
    monkeypatch.syspath_prepend(tmp_path / "modules")
    return tmp_path / "modules"


@pytest.mark.parametrize("workers", [1, 3])
def test_map_keeps_order_and_stays_near_the_caller(workers):
    started = []
    with open_executor(workers) as executor:
        for taken, result in enumerate(executor.map(lambda job: (started.append(job), job)[1], range(50))):
            time.sleep(0.001)
            assert result == taken and len(started) <= taken + 2 * workers
    assert len(started) == 50


def test_workers_that_start_early_take_the_later_jobs(stand_in_torch):
    with open_executor(2) as executor:
        executor.start_models(lambda device: os.environ.update(PREPARED=device), "cpu")
        assert list(executor.map_models(lambda _: os.environ.get("PREPARED"), range(4), "cpu")) == ["cpu"] * 4


def test_a_failure_ends_the_long_jobs_beside_it():
    def work(job):
        if job == "fails":
            time.sleep(0.05)
            raise QuadmixError(job)
        steps.extend(threaded_map(time.sleep, [0.01] * 1000, 1))

    steps = []
    with open_executor(2) as executor, pytest.raises(QuadmixError):
        list(executor.map(work, ["fails", "long"]))
    assert len(steps) < 1000


def test_a_model_worker_has_one_thread_and_outlives_a_call():
    def look(_):
        import torch

        return os.getpid(), torch.get_num_threads()

    with open_executor(1) as executor:
        (first,), (second,) = (list(executor.map_models(look, [0], "cpu")) for _ in range(2))
    assert first == second and first[0] != os.getpid() and first[1] == 1


def test_each_model_worker_sees_one_gpu(stand_in_torch, monkeypatch):
    monkeypatch.setattr(local, "_gpus", lambda: ["3", "5"])
    with open_executor() as executor:
        assert executor.slots("cuda") == 2
        assert sorted(executor.map_models(os.getenv, ["CUDA_VISIBLE_DEVICES"] * 2, "cuda")) == ["3", "5"]


def test_workers_on_gpus_share_the_cores_for_tokenising(stand_in_torch, monkeypatch):
    monkeypatch.setattr(local, "_gpus", lambda: ["0", "1"])
    monkeypatch.setattr("loky.cpu_count", lambda: 16)
    monkeypatch.delenv("RAYON_NUM_THREADS", raising=False)
    with open_executor() as executor:
        assert list(executor.map_models(os.getenv, ["RAYON_NUM_THREADS"], "cuda")) == ["8"]
        executor.limit_models(3)
        assert (executor.slots("cpu"), executor.slots("cuda")) == (3, 2)


def test_a_dead_worker_is_retried_and_then_reported(stand_in_torch, tmp_path):
    def die(times):
        with (tmp_path / str(times)).open("a") as attempts:
            attempts.write("x")
        if (tmp_path / str(times)).stat().st_size <= times:
            os.kill(os.getpid(), signal.SIGKILL)
        return times

    def refuse(_):
        raise QuadmixError("as it was raised")

    with open_executor(2) as executor:
        assert sorted(executor.map_models(die, [0, 1, 2], "cpu")) == [0, 1, 2]
        with pytest.raises(QuadmixError, match="died 3 times"):
            list(executor.map_models(die, [9], "cpu"))
        with pytest.raises(QuadmixError, match="as it was raised"):
            list(executor.map_models(refuse, [0], "cpu"))
    assert (tmp_path / "0").read_text() == "x"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_script_needs_no_main_guard_and_its_workers_end_when_it_is_killed(stand_in_torch):
    script = stand_in_torch / "script.py"
    script.write_text(
        "import os, time\n"
        "from quadmix.execution import open_executor\n"
        "print('began', flush=True)\n"
        "with open_executor(1) as executor:\n"
        "    list(executor.map_models(lambda _: (print(os.getpid(), flush=True), time.sleep(60)), [0], 'cpu'))\n"
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        assert parent.stdout.readline() == b"began\n"
        worker = int(parent.stdout.readline())
        assert Path(f"/proc/{worker}").exists()
        parent.kill()
        assert parent.communicate(timeout=20)[0] == b""  # the pipe closes only when every descendant has ended


def test_a_worker_can_run_a_job_in_a_process_of_its_own(stand_in_torch):
    """As the check of CUDA graphs does."""

    def outer(_):
        with open_executor(1) as own:
            return os.getpid(), *own.map_models(lambda _: os.getppid(), [0], "cpu")

    with open_executor(1) as executor:
        ((worker, parent),) = executor.map_models(outer, [0], "cpu")
    assert worker == parent
