import errno
import os
import subprocess
import sys

import numpy as np
import pytest
from safetensors import SafetensorError

from quadmix.errors import DiskFull, QuadmixError
from quadmix.io import storage

HALF_WRITE = """
import sys, pathlib
from quadmix.io.storage import atomic
with atomic(pathlib.Path(sys.argv[1])) as partial:
    partial.write_text("half")
    print(partial.name, flush=True)
    input()
"""


def test_the_bytes_are_synced_before_they_get_their_name(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_size, (tmp_path / "a").exists())))
    storage.write_json(tmp_path / "a", 12)
    assert synced == [(3, False)]


def test_a_dead_writers_partial_file_goes_and_a_live_ones_stays(tmp_path):
    def start(name):
        line = [sys.executable, "-c", HALF_WRITE, tmp_path / name]
        process = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        return process, process.stdout.readline().strip()

    (dead, _), (live, in_use) = start("a"), start("b")
    dead.kill()
    dead.communicate()
    remote, abandoned, users = ".c.000000-1-00000000.partial", ".d.000000-1-00000000.partial", ".mine.partial"
    for name in (remote, abandoned, users):
        (tmp_path / name).touch()
    for name in (abandoned, users):
        os.utime(tmp_path / name, (0, 0))
    storage.write_json(tmp_path / "b", 1)
    assert {path.name for path in tmp_path.iterdir()} == {"b", in_use, remote, users}
    live.communicate("\n")
    assert live.returncode == 0 and (tmp_path / "b").read_text() == "half"


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EDQUOT, os.strerror(errno.EDQUOT)),
        SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)"),
    ],
)
def test_a_full_disk_is_named_however_it_is_reported(tmp_path, error):
    with pytest.raises(DiskFull, match=f"{tmp_path.name} is full"), storage.atomic(tmp_path / "weights") as partial:
        partial.write_text("half")
        raise RuntimeError("unexpected pos") from error
    assert not any(tmp_path.iterdir())


def test_an_array_that_does_not_fit_is_not_saved_short(tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError):
            storage.save_array(tmp_path / "a.npy", np.zeros(500))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not any(tmp_path.iterdir())


def test_a_lock_keeps_others_out_and_leaves_nothing(tmp_path):
    with storage.locked(tmp_path):
        for _ in range(2):
            with pytest.raises(QuadmixError, match="Another command"), storage.locked(tmp_path):
                pass
    assert not any(tmp_path.iterdir())
