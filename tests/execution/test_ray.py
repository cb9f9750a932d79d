import hashlib
import logging
import os
import signal
import time
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest

import quadmix
from quadmix.errors import QuadmixError
from quadmix.execution import open_executor
from quadmix.recipe.recipe import Recipe
from tests.corpus.samples import documents, save
from tests.execution.loopback_cluster import killing_a_busy_worker, run_on_cluster

pytestmark = pytest.mark.skipif(find_spec("ray") is None, reason="the ray extra is not installed")

COLUMNS = {"domain": "source", "quality": ["score"]}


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


def _actors(address, folder):
    """The GPUs' path, with actors that ask for no GPU."""
    from quadmix.execution import cluster

    def work(job):
        if job == "dies once" and not (folder / job).exists():
            (folder / job).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if job == "refuses":
            raise QuadmixError("as it was raised")
        logging.getLogger("quadmix").warning("job %s", job)
        return os.getpid()

    with (
        open_executor(ray=address) as executor,
        mock.patch.object(cluster, "_ONE_GPU", {"num_cpus": 0}),
        mock.patch.object(cluster.log, "warning") as warning,
    ):
        first, second = (list(executor._run_on_actors(work, jobs, 1)) for jobs in ([1, 2], [3]))
        return {
            "processes": len({*first, *second}),
            "warnings": [call.args[1] for call in warning.call_args_list],
            "retried": len(list(executor._run_on_actors(work, ["dies once", 4], 1))),
            "raised": _message(lambda: list(executor._run_on_actors(work, ["refuses"], 1))),
        }


def _sample(folder, name, **where):
    """Checksums of the output. The cache is new, so that indexing runs too."""
    recipe = Recipe(("books", "code", "web"), ("score",), weights=1, steepness=20, threshold=0.4, boost=1, floor=0.05)
    with mock.patch.dict(os.environ, QUADMIX_CACHE=str(folder / f"{name}-cache")):
        options = {"recipe": recipe, "tokens": "30k", "val_set": folder / "target.jsonl", **COLUMNS, **where}
        result = quadmix.sample(folder / "corpus", output=folder / name, dedup="near", **options)
        assert (result["contaminated"], result["duplicates"]["left_out"]) == (1, 20)
    return _checksums((folder / name).iterdir())


def _run(folder, name, **where):
    sizes = {"tokens": "10k", "quick": True, "method": "paper", "proxies": 2, "proxy_tokens": "2k", "verdict_seeds": 3}
    options = {"val_set": folder / "target.jsonl", "device": "cpu", **sizes, **COLUMNS, **where}
    verdict = quadmix.run(folder / "corpus", folder / name, **options)["verdict"]
    losses = {name: arm["loss"] for name, arm in verdict["arms"].items()}
    return losses | _checksums([folder / name / "recipe.json", *(folder / name / "dataset").iterdir()])


def _checksums(paths):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def scenario(address, folder):
    result = _seam(address, folder) | {"actors": _actors(address, folder)}
    with killing_a_busy_worker("gigatoken") as killed:
        result["sample"] = _sample(folder, "ray-sample", ray=address), len(killed)
    with killing_a_busy_worker("libtorch") as killed:
        result["run"] = _run(folder, "ray-run", ray=address), len(killed)
    return result


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    """The tokenizer is fetched before the network goes away."""
    folder = tmp_path_factory.mktemp("ray")
    for number, suffix in enumerate([".parquet", ".jsonl.zst", ".csv", ".parquet"]):
        save(folder / "corpus" / f"{number}{suffix}", documents(200, number))
    longest = sorted(documents(200, 1), key=lambda row: len(row["text"]))[-20:]
    save(folder / "corpus" / "4.jsonl", longest[:10] + [row | {"text": row["text"].upper()} for row in longest[10:]])
    leaked = max(documents(200), key=lambda row: len(row["text"]))
    save(folder / "target.jsonl", [{"text": row["text"]} for row in [leaked, *documents(20, 9)]])
    return folder


@pytest.fixture(scope="module")
def on_ray(folder):
    """One cluster serves every test here."""
    return run_on_cluster(scenario, folder)


def test_sample_writes_the_same_bytes_for_any_workers_and_on_ray_with_a_worker_killed(folder, on_ray):
    local = _sample(folder, "one", workers=1)
    assert any(name.endswith(".parquet") for name in local)
    assert _sample(folder, "five", workers=5) == local
    assert on_ray["sample"] == [local, 1]


def test_run_gives_the_same_losses_and_bytes_on_ray_with_a_proxy_killed(folder, on_ray):
    assert on_ray["run"] == [_run(folder, "local-run", workers=1), 1]


def test_jobs_run_on_both_nodes_and_come_back_in_order(on_ray):
    assert (on_ray["nodes"], on_ray["ordered"]) == (2, list(range(1, 10)))


def test_a_gpu_keeps_its_process_and_its_warnings_reach_the_caller(on_ray):
    expected = {"processes": 1, "warnings": ["job 1", "job 2", "job 3"], "retried": 2, "raised": "as it was raised"}
    assert on_ray["actors"] == expected


def test_faults_become_clear_messages(on_ray):
    assert on_ray["raised"] == "as it was raised"
    assert "died 3 times" in on_ray["always dies"]
    assert "no GPU" in on_ray["no gpu"]
    assert "cannot be joined" in on_ray["closed port"]
    assert "HOST:PORT" in on_ray["no address"]
