"""How `quadmix sample` grows from 2M to 20M documents, in time and in peak memory."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import Row, command
from benchmarks.selection import paper_recipe, synthetic_table
from quadmix.io.storage import read_json
from quadmix.recipe.recipe import save_recipe

SHARD_DOCUMENTS = 250_000


def write_corpus(data: Path, folder: Path, shards: int) -> list[Path]:
    """Synthetic domains and scores on snippets of real text. They average 60 bytes, so 20M of them are 1.2 GB."""
    texts = pq.read_table(data / "corpus", columns=["text"])["text"].to_pylist()
    source = pa.py_buffer(" ".join(texts).encode("ascii", "ignore"))
    folder.mkdir()
    for number in range(shards):
        table, random = synthetic_table(SHARD_DOCUMENTS, seed=number), np.random.default_rng(number)
        offsets = np.concatenate([[0], np.cumsum(random.integers(20, 101, len(table)))]).astype(np.int32)
        start = int(random.integers(len(source) - offsets[-1]))
        columns = {
            "text": pa.StringArray.from_buffers(len(table), pa.py_buffer(offsets), source[start:]),
            "domain": pa.array(table.domains).take(table.domain),
            **dict(zip(table.criteria, table.scores.T, strict=True)),
        }
        pq.write_table(pa.table(columns), folder / f"{number:03}.parquet", 50_000, use_dictionary=["domain"])
    return sorted(folder.iterdir())


def measure(data: Path, scratch: Path) -> list[Row]:
    shards, names = write_corpus(data, scratch / "corpus", 80), synthetic_table(1)
    save_recipe(paper_recipe(names.domains, names.criteria), scratch / "recipe.json")

    def sample(count: int, *options: object) -> tuple[float, float]:
        line = ["--recipe", scratch / "recipe.json", "--domain", "domain", "-o", scratch / f"out-{count}", *options]
        return command("sample", *shards[:count], *line, env={"QUADMIX_CACHE": str(scratch / f"cache-{count}")})

    def half(count: int) -> tuple[float, float]:
        domains = read_json(scratch / f"out-{count}" / "_manifest.json")["domains"]
        return sample(count, "--tokens", sum(counts["tokens_before"] for counts in domains.values()) // 2)

    sample(5, "--tokens", "1M")  # Numba compiles once per installation
    rows = []
    for work, run in (("indexing included, recipe as it stands", sample), ("indexed, half the corpus", half)):
        small, large = run(8), run(80)
        for what, unit, at_2m, at_20m in zip(("time", "peak memory"), ("s", "MB"), small, large, strict=True):
            note = f"{at_20m / at_2m:.2f}× the {at_2m:.4g} {unit} of 2M documents"
            rows.append(Row(f"`sample`, 20M documents, {work}: {what}", at_20m, unit, note=note))
    return rows
