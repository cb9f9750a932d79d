"""Exact and near deduplication: their cost, what `near` finds, and memory. Needs `pip install -e '.[benchmarks]'`."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import Row, python
from benchmarks.indexing import SCORES, UNIT, cpu_seconds
from benchmarks.plain import duplicates as plain
from benchmarks.selection import synthetic_table
from benchmarks.writing import SHARD_DOCUMENTS, write_corpus
from quadmix.corpus.describe import describe_corpus
from quadmix.corpus.duplicates.hashes import text_hashes
from quadmix.corpus.index import index_corpus
from quadmix.corpus.spec import CorpusSpec
from quadmix.execution import LocalExecutor

SHARDS = 8, 80  # of short documents
PLANTED = 4000  # pairs, on each side

_INDEX = """
import sys
from quadmix.corpus.index import index_corpus
from quadmix.corpus.describe import describe_corpus
from quadmix.execution import LocalExecutor
index_corpus(describe_corpus(sys.argv[2:], domain="domain"), LocalExecutor(), dedup=sys.argv[1])
"""


def costs(spec: CorpusSpec, scratch: Path) -> tuple[float, float]:
    """Exact's CPU time as a share of the rest of indexing; and the MB/s of all that near adds."""
    os.environ["QUADMIX_CACHE"] = mkdtemp(dir=scratch)
    # Every mode hashes the texts as it indexes them, so that is timed apart and counted as exact's.
    hashing = size = 0.0
    for batch in (batch for shard in spec.shards for batch in pq.ParquetFile(shard).iter_batches(columns=["text"])):
        texts = batch["text"].cast(pa.large_string())
        hashing, size = hashing + cpu_seconds(lambda texts=texts: text_hashes(texts)), size + texts.buffers()[2].size
    indexing, exact, near = (
        cpu_seconds(lambda mode=mode: index_corpus(spec, LocalExecutor(), dedup=mode))
        for mode in ("off", "exact", "near")
    )
    return 100 * (hashing + exact) / (indexing - hashing), size / 1e6 / (hashing + exact + near)


def planted(data: Path, scratch: Path) -> Iterator[Row]:
    """Passages of 30 to 600 real words, each beside a copy with words replaced or its end cut off."""
    random = np.random.default_rng(0)
    texts = pq.read_table(data / "corpus", columns=["text"])["text"].to_pylist()
    pages = (words for text in texts if len(words := [word.lower() for word in text.split() if word.isalpha()]) > 30)
    originals, copies = [], []
    for number, words in zip(range(2 * PLANTED), pages, strict=False):
        words, aim = words[: random.integers(30, 600)], random.uniform(*((0.85, 0.9), (0.4, 0.5))[number % 2])
        copy = words[: 4 + round(aim * (len(words) - 4))]
        if random.random() < 0.5:
            replaced = random.random(len(words)) > (2 * aim / (1 + aim)) ** (1 / 5)
            copy = [f"word{at}" if replaced[at] else word for at, word in enumerate(words)]
        originals.append(words)
        copies.append(copy)
    similarity = np.array([plain.jaccard(*pair) for pair in zip(originals, copies, strict=True)])
    pq.write_table(pa.table({"text": [" ".join(words) for words in originals + copies]}), scratch / "planted.parquet")
    index = index_corpus(describe_corpus(scratch / "planted.parquet"), LocalExecutor(), dedup="near")
    kept = np.concatenate([index.table(part).row for part in range(len(index.parts))])
    first, second = np.isin(np.arange(2 * len(originals)), kept).reshape(2, -1)
    for work, chosen in (
        ("0.85 to 0.95 that are joined", (similarity >= 0.85) & (similarity < 0.95)),
        ("0.3 to 0.5 that are joined", (similarity >= 0.3) & (similarity < 0.5)),
    ):
        chosen &= first  # some real passages are near copies of each other
        yield Row(
            f"Planted pairs of similarity {work}", 100 * np.mean(~second[chosen]), "%", note=f"of {chosen.sum():,}"
        )


def measure(data: Path, scratch: Path) -> Iterator[Row]:
    yield from planted(data, scratch)  # compiles the kernels too
    shard = min((data / "corpus").glob("*.parquet"))
    (scratch / "one").mkdir()
    shutil.copy(shard, scratch / "one")
    baseline = pq.read_table(shard)["text"].nbytes / 1e6
    baseline /= plain.with_datatrove(scratch / "one", scratch / "datatrove")

    short = write_corpus(data, scratch / "short", SHARDS[1])
    corpora = {
        "real text": (describe_corpus(data / "corpus", domain="source", quality=SCORES), baseline),
        "one shard of it": (describe_corpus(shard, domain="source", quality=SCORES), baseline),
        "60-byte documents": (
            describe_corpus(short[: SHARDS[0]], domain="domain", quality=synthetic_table(1).criteria),
            None,
        ),
    }
    for name, (spec, theirs) in corpora.items():
        share, rate = costs(spec, scratch)
        yield Row(f"What `exact` adds to indexing, {name}", share, "%")
        yield Row(f"`near`, {name}", rate, UNIT, theirs, "against datatrove's MinHash stages" if theirs else "")

    caches = [{"QUADMIX_CACHE": mkdtemp(dir=scratch)} for _ in SHARDS]
    for mode in ("exact", "near"):
        small, large = (
            python("-c", _INDEX, mode, *short[:n], env=env)[1] for n, env in zip(SHARDS, caches, strict=True)
        )
        sizes = [f"{count * SHARD_DOCUMENTS / 1e6:g}M" for count in SHARDS]
        note = f"{large / small:.2f}× the {small:.0f} MB of {sizes[0]}"
        yield Row(f"Peak memory of `{mode}`, {sizes[1]} documents", large, "MB", note=note)
