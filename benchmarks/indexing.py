"""Indexing real text with exact token counts, and finding its overlaps with CORE."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import mkdtemp

import orjson
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.harness import Row, command
from benchmarks.plain import indexing as plain
from benchmarks.plain import overlap as plain_overlap
from quadmix.corpus.describe import describe_corpus
from quadmix.corpus.index import index_corpus
from quadmix.execution import LocalExecutor
from quadmix.overlap.matching import hash_benchmark, overlapping
from quadmix.tokenizer import load_tokenizer
from quadmix.valset.load import protected_texts

SCORES = ["stopword_share", "compression_ratio", "mean_word_length", "dialogue_share"]
FLAGS = ["--domain", "source", *(word for score in SCORES for word in ("--quality", score))]
UNIT = "MB/s per core"


def cpu_seconds(work: Callable[[], object]) -> float:
    """Of all threads, so that a rate per core does not depend on how many there are."""
    start = time.process_time()
    work()
    return time.process_time() - start


def measure(data: Path, scratch: Path) -> list[Row]:
    shards = sorted((data / "corpus").glob("*.parquet"))
    table = pq.read_table(shards)
    texts = table["text"].combine_chunks().cast(pa.large_string())
    megabytes = texts.buffers()[2].size / 1e6
    core = protected_texts("core", eval_bundle=data / "eval_bundle")

    def rate(corpus: Path, avoid: list[str]) -> float:
        # The tokenizer remembers the words it has met. Under a new name it starts with none.
        folder = Path(mkdtemp(dir=scratch))
        (folder / "tokenizer.json").write_bytes(load_tokenizer().path.read_bytes())
        load_tokenizer(str(folder)).encode([""])
        os.environ["QUADMIX_CACHE"] = str(folder)
        spec = describe_corpus(corpus, domain="source", quality=SCORES)
        return megabytes / cpu_seconds(lambda: index_corpus(spec, LocalExecutor(), tokenizer=str(folder), avoid=avoid))

    rate(shards[0], core[:5000])  # compiles the kernels
    one_shard = pq.read_table(shards[0])["text"].nbytes / 1e6
    baseline = one_shard / cpu_seconds(lambda: plain.index(shards[:1], load_tokenizer().path))
    against = "against pyarrow and tokenizers on Parquet"
    # A target is hashed once, whatever the corpus's size, so that is timed apart as well.
    checked, hashing = rate(data / "corpus", core), cpu_seconds(lambda: hash_benchmark(core))
    rows = [
        Row(f"Index {megabytes:.0f} MB of text, Parquet", rate(data / "corpus", []), UNIT, baseline, against),
        Row(
            "The same, with overlaps with all of CORE",
            megabytes / (megabytes / checked - hashing),
            UNIT,
            note=f"{checked:.0f} with CORE's hashing",
        ),
        Row("Hash all of CORE, once for a corpus", hashing, "s"),
    ]
    for name in ("one.jsonl", "one.jsonl.zst", "one.jsonl.gz"):
        with pa.output_stream(scratch / name, compression="detect") as stream:
            stream.write(b"\n".join(map(orjson.dumps, table.to_pylist())))
    pyarrow.csv.write_csv(table, scratch / "one.csv")
    rows += [Row(f"Index it as {path.name[4:]}", rate(path, []), UNIT) for path in sorted(scratch.glob("one.*"))]

    runs, avoided, some = hash_benchmark(core), plain_overlap.collect(core[::10]), texts[:100].to_pylist()
    baseline = sum(len(text.encode()) for text in some) / 1e6
    baseline /= cpu_seconds(lambda: [plain_overlap.overlaps(text, avoided) for text in some])
    found = megabytes / cpu_seconds(lambda: overlapping(texts, runs))
    rows.append(Row("Find overlaps with all of CORE", found, UNIT, baseline, "against Python sets of a tenth of CORE"))

    for copies in (1, 10):
        folder = Path(mkdtemp(dir=scratch))
        with pq.ParquetWriter(folder / "one.parquet", table.schema, compression="zstd") as writer:
            for _ in range(copies):
                writer.write_table(table, row_group_size=1000)
        wall, peak = command("inspect", folder, *FLAGS)
        rows.append(Row(f"`inspect`, {copies}× that text in one file", wall, "s", note=f"peak {peak:.0f} MB"))
    return [*rows, Row("`inspect` again, from the cache", command("inspect", folder, *FLAGS)[0], "s")]
