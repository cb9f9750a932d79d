import os
import signal
import time
from importlib.util import find_spec

import numpy as np
import pytest

from quadmix.errors import QuadmixError
from quadmix.execution import open_executor
from tests.execution.loopback_cluster import killing_a_busy_worker, run_on_cluster

pytestmark = pytest.mark.skipif(find_spec("ray") is None, reason="the ray extra is not installed")


def _message(work):
    with pytest.raises(QuadmixError) as caught:
        work()
    return str(caught.value)


def _join(address):
    with open_executor(ray=address):
        pass


def _seam(address, folder):
    import ray

    def meet(job):
        """Ends only when both jobs run at once, and so on both nodes."""
        (folder / f"arrived-{job}").touch()
        while len(list(folder.glob("arrived-*"))) < 2:
            time.sleep(0.05)
        return ray.get_runtime_context().get_node_id()

    def refuse(_):
        raise QuadmixError("as it was raised")

    result = {"closed port": _message(lambda: _join("127.0.0.1:1")), "no address": _message(lambda: _join("local"))}
    with open_executor(ray=address) as executor:
        return result | {
            "nodes": len(set(executor.map(meet, [0, 1]))),
            "ordered": list(executor.map(lambda job: int(np.add(job, 1, out=job)[0]), list(np.arange(9)[:, None]))),
            "raised": _message(lambda: list(executor.map(refuse, [0]))),
            "no gpu": _message(lambda: executor.slots("cuda")),
            "always dies": _message(lambda: list(executor.map(lambda _: os.kill(os.getpid(), signal.SIGKILL), [0]))),
        }


def scenario(address, folder):
    return _seam(address, folder)


@pytest.fixture(scope="module")
def on_ray(tmp_path_factory, tokenizer):
    """One cluster serves every test here. The tokenizer is fetched before the network goes away."""
    return run_on_cluster(scenario, tmp_path_factory.mktemp("ray"))


def test_jobs_run_on_both_nodes_and_come_back_in_order(on_ray):
    assert (on_ray["nodes"], on_ray["ordered"]) == (2, list(range(1, 10)))


def test_faults_become_clear_messages(on_ray):
    assert on_ray["raised"] == "as it was raised"
    assert "died 3 times" in on_ray["always dies"]
    assert "no GPU" in on_ray["no gpu"]
    assert "cannot be joined" in on_ray["closed port"]
    assert "HOST:PORT" in on_ray["no address"]
