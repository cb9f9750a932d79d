"""Commands killed at seeded random moments. Each is run again, and must leave the bytes of an unbroken command."""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.harness import Row
from benchmarks.studies.planted import DOMAINS, write_planted
from quadmix.recipe.recipe import Recipe, save_recipe

KILLS = {"run": 16, "sample": 17, "annotate": 17}
_SHARDS = 6
# The command line as it is, with a byte on a pipe before each change to the output or the cache.
_LAUNCHER = """
import os, sys
pipe, folder = int(sys.argv.pop(1)), sys.argv.pop(1)
os.set_inheritable(pipe, False)
def tell(event, details):
    if event in ("os.mkdir", "os.rename", "os.remove", "shutil.rmtree") and str(details[0]).startswith(folder):
        os.write(pipe, b".")
sys.addaudithook(tell)
from quadmix.cli import main
main()
"""


@dataclass(frozen=True)
class Kill:
    partial_files: int  # that it left
    looked_complete: bool  # though it was not
    same_bytes: bool  # after the rerun, in every file of the output, hidden ones too
    left_in_cache: int  # partial files, after the rerun


def write_commands(folder: Path, documents: int) -> dict[str, list[object]]:
    options = write_planted(folder, documents=documents)
    table, corpus = pq.read_table(options["corpus"]), folder / "shards"
    corpus.mkdir(exist_ok=True)
    for shard, rows in enumerate(np.array_split(np.arange(documents), _SHARDS)):
        pq.write_table(table.take(rows), corpus / f"{shard}.parquet")
    save_recipe(Recipe(DOMAINS, ("signal",), 1, 10, 0.3, 1, 0.01), folder / "recipe.json")
    shared = [corpus, "--tokenizer", options["tokenizer"], "--val-set", options["val_set"]]
    columns = ["--domain", "domain", "--quality", "signal"]
    sizes = ["--tokens", "24k", "--proxy-tokens", "4k", "--proxies", 8, "--verdict-seeds", 3, "--quick"]
    return {
        "run": ["run", *shared, *columns, *sizes, "--device", "cpu", "--workers", 1],
        "sample": ["sample", *shared, *columns, "--recipe", folder / "recipe.json", "--workers", 2],
        "annotate": ["annotate", *shared, "--domains", 4, "--workers", 2],
    }


def kill_and_rerun(command: list[object], folder: Path, kills: int, seed: int) -> Iterator[Kill]:
    """Every other kill starts from an empty cache."""
    output, cache, random = folder / "output", folder / "cache", np.random.default_rng(seed)
    line = [str(word) for word in (*command, "-o", output)]
    shutil.rmtree(folder, ignore_errors=True)
    changes = _launch(line, folder)
    whole, done = _digests(output), 0
    while done < kills:
        for stale in (output, cache)[: 2 - done % 2]:
            shutil.rmtree(stale, ignore_errors=True)
        # Uniform over the time at work, most of which is computing; or over the changes, which come in bursts.
        if random.random() < (0.75 if command[0] == "run" else 0.25):
            moment = random.uniform(changes[0], changes[-1])
        else:
            moment = np.interp(random.uniform(0, len(changes) - 1), np.arange(len(changes)), changes)
        count = int(np.searchsorted(changes, moment, side="right"))
        if _launch(line, folder, (count, moment - changes[count - 1], random.random() < 0.5)) is not None:
            continue  # it finished first
        finished = (output / ("result.json" if command[0] == "run" else "_manifest.json")).exists()
        looked_complete = finished and not whole.items() <= _digests(output).items()
        partial_files = len(list(folder.rglob(".*.partial")))
        _launch(line, folder)
        yield Kill(partial_files, looked_complete, _digests(output) == whole, len(list(cache.rglob(".*.partial"))))
        done += 1


def _launch(line: list[str], folder: Path, kill: tuple[int, float, bool] | None = None) -> list[float] | None:
    """The times of the command's changes to `folder`, or None if it was killed.

    `kill` is the changes to wait for, the seconds after those, and whether the workers are killed too.
    """
    reading, writing = os.pipe()
    words = [sys.executable, "-c", _LAUNCHER, str(writing), str(folder), *line]
    env, changes = os.environ | {"QUADMIX_CACHE": str(folder / "cache")}, []
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(words, env=env, pass_fds=[writing], start_new_session=True, **streams) as process:
        os.close(writing)
        while os.read(reading, 1):
            changes.append(time.monotonic())
            if kill and len(changes) == kill[0]:
                time.sleep(kill[1])
                (os.killpg if kill[2] else os.kill)(process.pid, signal.SIGKILL)
        os.close(reading)
        errors = process.communicate()[1].decode()  # the pipe closes when the last worker has ended
    if process.returncode == -signal.SIGKILL:
        for semaphore in Path("/dev/shm").glob(f"sem.loky-{process.pid}-*"):
            with suppress(OSError):
                semaphore.unlink()
        return None
    if process.returncode:
        raise RuntimeError(errors)
    return changes


def _digests(folder: Path) -> dict[Path, str]:
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else "" for path in folder.rglob("*")}


def measure(data: Path, scratch: Path) -> list[Row]:
    commands, rows = write_commands(scratch / "kills", documents=6000), []
    for seed, (name, kills) in enumerate(KILLS.items()):
        counts = Counter[str]()
        for kill in kill_and_rerun(commands[name], scratch / "kills" / name, kills, seed):
            counts.update(field for field, value in vars(kill).items() if value)
        note = (
            f"{counts['partial_files']} left partial files; {counts['looked_complete']} looked complete too early; "
            f"{counts['left_in_cache']} left any in the cache after the rerun"
        )
        rows.append(Row(f"Same bytes after a killed `{name}`", counts["same_bytes"], f"of {kills}", note=note))
    return rows
