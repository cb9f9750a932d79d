"""The built-in annotators on real text, and how well their clusters follow the corpus's own sources."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import quadmix
from benchmarks.harness import Row, command
from benchmarks.indexing import UNIT, cpu_seconds
from benchmarks.plain import annotating as plain
from quadmix.valset.load import load_uncapped


def measure(data: Path, scratch: Path) -> list[Row]:
    corpus, target = data / "corpus", {"val_set": "core", "eval_bundle": data / "eval_bundle"}
    quadmix.annotate(data / "native" / "c4", scratch / "warm", **target)  # compiles the kernels and builds the set
    spent = cpu_seconds(lambda: quadmix.annotate(corpus, scratch / "all", workers=1, **target))
    table = pq.read_table(scratch / "all")
    megabytes = table["text"].nbytes / 1e6

    some = table["text"][:1000].to_pylist()
    similarity = plain.similarity(load_uncapped("core", eval_bundle=data / "eval_bundle").texts()[::50], some)
    baseline = sum(len(text.encode()) for text in some) / 1e6
    baseline /= cpu_seconds(lambda: [(plain.statistics(text), similarity(text)) for text in some])
    note = "reading, fitting and writing included; the baseline is Python's statistics and similarity alone"
    rows = [Row(f"Annotate {megabytes:.0f} MB with all the built-ins", megabytes / spent, UNIT, baseline, note)]

    pairs = table.group_by(["cluster", "source"]).aggregate([("id", "count")])
    purity = np.sum(pairs.group_by("cluster").aggregate([("id_count", "max")])["id_count_max"]) / len(table)
    rows.append(Row("Documents from their cluster's main source", 100 * purity, "%", note="10 clusters, 10 sources"))

    flags = ["--val-set", "core", "--eval-bundle", data / "eval_bundle"]
    wall, peak = command("annotate", data / "native" / "c4", "-o", scratch / "small", *flags)
    rows.append(Row("`annotate`, 1,000 documents of C4", wall, "s", note=f"peak {peak:.0f} MB"))
    texts = table.select(["text"])
    for copies in (1, 10):
        with pq.ParquetWriter(scratch / f"{copies}.parquet", texts.schema, compression="zstd") as writer:
            for _ in range(copies):
                writer.write_table(texts, row_group_size=1000)
        wall, peak = command("annotate", scratch / f"{copies}.parquet", "-o", scratch / f"out-{copies}", *flags)
        rows.append(Row(f"`annotate`, {copies}× that text in one file", wall, "s", note=f"peak {peak:.0f} MB"))
    return rows
