"""Writing a selection from 2 GB of indexed Parquet, beside datatrove. Needs `pip install -e '.[benchmarks]'`."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from math import ceil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import quadmix
from benchmarks.harness import Row, command, seconds
from benchmarks.plain import filtering as plain
from quadmix.execution import LocalExecutor
from quadmix.recipe.recipe import Recipe, save_recipe

CORPUS_BYTES = 2e9


def write_corpus(data: Path, folder: Path, workers: int) -> list[Path]:
    """Snappy in 1,000-row groups, as FineWeb is. Each shard is the real corpus in a new order, with new ids and scores.

    No text comes twice in a shard, and in a shuffled output its copies lie far beyond a compressor's window.
    """
    real = pq.read_table(data / "corpus").combine_chunks()
    real = real.set_column(real.schema.get_field_index("topic"), "topic", real["topic"].fill_null(""))

    def write(number: int) -> Path:
        random = np.random.default_rng(number)
        table = real.take(random.permutation(len(real)))
        ids = pc.binary_join_element_wise(table["id"], str(number), "@")
        # Whole numbers that no two documents share, so that a cutoff names the same rows as a rank.
        quality = pa.array(random.permutation(len(real)) * 100 + number)
        table = table.set_column(table.schema.get_field_index("id"), "id", ids).append_column("quality", quality)
        pq.write_table(table, folder / f"{number:02}.parquet", 1000, compression="snappy")
        return folder / f"{number:02}.parquet"

    folder.mkdir()
    shards = ceil(CORPUS_BYTES / write(0).stat().st_size / workers) * workers  # datatrove deals whole files to workers
    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(write, range(shards)))


def measure(data: Path, scratch: Path) -> Iterator[Row]:
    workers, corpus = LocalExecutor().workers, scratch / "corpus"
    shards = write_corpus(data, corpus, workers)
    sources = pq.read_table(shards[0], columns=["source"])["source"].unique().to_pylist()
    columns = {"domain": "source", "quality": {"quality": "quality"}, "dedup": "off"}  # the shards repeat texts
    save_recipe(Recipe(sources, ("quality",), 1, 0, 0.1, 0, 0, columns=columns), scratch / "recipe.json")
    first = quadmix.sample(corpus, recipe=scratch / "recipe.json", tokens="1M", output=scratch / "first")
    tokens = sum(counts["tokens_before"] for counts in first["domains"].values())
    for share in (0.05, 0.5):
        yield from compare(shards, scratch, int(share * tokens), f"{share:.0%}", workers)


def compare(shards: list[Path], scratch: Path, budget: int, share: str, workers: int) -> Iterator[Row]:
    corpus, recipe, output = shards[0].parent, scratch / "recipe.json", scratch / "out"

    def timed(work: Callable[[], object]) -> float:
        shutil.rmtree(output, ignore_errors=True)
        os.sync()  # so that nobody pays for an earlier run's writes
        return seconds(work)

    def written() -> tuple[pa.Table, float]:
        files = sorted(output.glob("*.parquet"))
        table = pq.read_table(files, columns=["id", "source", "quality"]).sort_by("quality")
        return table, sum(file.stat().st_size for file in files) / 1e6

    function = timed(lambda: quadmix.sample(corpus, recipe=recipe, tokens=budget, output=output))
    shutil.rmtree(output)
    os.sync()
    line, peak = command("sample", corpus, "--recipe", recipe, "--tokens", budget, "-o", output)
    chosen, our_size = written()

    lowest = chosen.group_by("source").aggregate([("quality", "min")]).to_pydict()
    cutoffs = dict(zip(lowest["source"], lowest["quality_min"], strict=True))
    script = [sys.executable, "-m", plain.__name__, json.dumps([str(corpus), str(output), cutoffs, workers])]
    datatrove = timed(lambda: subprocess.run(script, check=True, capture_output=True))
    theirs, their_size = written()
    if not theirs["id"].equals(chosen["id"]):
        raise RuntimeError("datatrove wrote other rows than quadmix")

    scores = (pq.read_table(shard, columns=["quality"])["quality"] for shard in shards)
    rows = [np.flatnonzero(pc.is_in(quality, chosen["quality"].combine_chunks())) for quality in scores]
    limit = timed(lambda: plain.with_arrow(shards, output, rows, workers))

    work = f"Write {share} of {sum(shard.stat().st_size for shard in shards) / 1e9:.1f} GB of Parquet"
    sizes = f"{our_size:.0f} MB written, datatrove {their_size:.0f} MB"
    yield Row(f"{work}, command line", line, "s", datatrove, f"{limit / line:.0%} of the limit; peak {peak:.0f} MB")
    yield Row(f"{work}, Python", function, "s", datatrove, f"{limit / function:.0%} of the limit; {sizes}")
    yield Row(f"{work}, the limit", limit, "s", datatrove, "Arrow decodes and encodes; no ranks, shuffle or checksums")
