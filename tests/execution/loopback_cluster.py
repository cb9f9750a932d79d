"""A real two-node Ray cluster that can reach nothing outside.

Ray probes cloud metadata addresses and sends usage reports, so it runs only in a network namespace that has loopback
alone. A process namespace around it ends every process of the cluster with the scenario, however that ends.
"""

import fcntl
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

import pytest
from huggingface_hub import constants

_UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def run_on_cluster(scenario, folder):
    """Call `scenario(address, folder)` beside a cluster, and return its JSON-able result."""
    if not shutil.which("unshare"):
        pytest.skip("Ray is only started in a network namespace, which needs unshare")
    root = os.geteuid() == 0
    unshare = _UNSHARE if root else [*_UNSHARE, "--map-root-user"]
    if not root and subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("Ray is only started in a network namespace, and this user may not make one")
    with tempfile.TemporaryDirectory() as home:  # short, because Ray's socket paths lie under it
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")} | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "HF_HUB_CACHE": constants.HF_HUB_CACHE,
            "HF_HUB_OFFLINE": "1",
            "PYTHONPATH": str(Path(__file__).parents[2]),
        }
        line = [*unshare, sys.executable, __file__, scenario.__module__, scenario.__name__, folder]
        finished = subprocess.run(line, env=env, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stderr[-6000:]
    return json.loads(Path(folder, "result.json").read_text())


@contextmanager
def killing_a_busy_worker(library=""):
    """Kill the first worker seen inside a job with `library` loaded. Yields the list of the ids killed."""
    assert os.getpid() == 1, "only the cluster's own processes may be visible"
    killed, over = [], threading.Event()

    def watch():
        while not killed and not over.wait(0.02):
            for process in Path("/proc").glob("[0-9]*"):
                with suppress(OSError):
                    busy = (process / "cmdline").read_bytes().startswith(b"ray::_task")
                    if busy and not killed and library in (process / "maps").read_text():
                        os.kill(int(process.name), signal.SIGKILL)
                        killed.append(int(process.name))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield killed
    finally:
        over.set()


def _main(module, scenario, folder):
    assert os.getpid() == 1 and [name for _, name in socket.if_nameindex()] == ["lo"], "not in a namespace of its own"
    with socket.socket() as reports:
        fcntl.ioctl(reports, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        reports.bind(("127.0.0.1", 0))
        os.environ["RAY_USAGE_STATS_REPORT_URL"] = f"http://127.0.0.1:{reports.getsockname()[1]}"
        from ray.cluster_utils import Cluster  # `ray start` refuses a second node while Ray is held to loopback

        cluster = Cluster()
        for _ in range(2):
            cluster.add_node(num_cpus=1, object_store_memory=100 << 20, include_dashboard=False)
        result = getattr(import_module(module), scenario)(cluster.address, Path(folder))
        Path(folder, "result.json").write_text(json.dumps(result))
    os._exit(0)  # the namespace ends the cluster


if __name__ == "__main__":
    _main(*sys.argv[1:])
