"""The time, disk and traffic of a run's work on its corpus: indexing it, building pools and writing the dataset.

The rates are those of one Zen 3 core on English text in Parquet, from the benchmarks `indexing` and `filtering`.
"""

from typing import NamedTuple

from quadmix.corpus.duplicates.hashes import PERMUTATIONS
from quadmix.corpus.index import CorpusIndex
from quadmix.dataset.formats import FORMATS
from quadmix.tokenizer import load_tokenizer

# Bytes of text a second. Indexing includes decontamination and the signatures of near duplicates.
_INDEXING, _READING, _TOKENISING, _WRITING = 36e6, 490e6, 110e6, 115e6
_SELECTING = 1e6  # documents a second
_DOWNLOADING = 100e6  # bytes a second, for the whole machine. This one is assumed
_COMPRESSED = 0.37  # the size of text in zstd, against its own
_INDEX_BYTES, _POOL_BYTES, _WEIGHT_BYTES = 28 + PERMUTATIONS, 40, 16  # for a document, without its scores
_POOLS = 2


class Costs(NamedTuple):
    seconds: dict[str, float]  # index, pools, write
    disk_bytes: dict[str, float]  # index, copy, pools, dataset
    download_bytes: int


def corpus_costs(
    index: CorpusIndex, *, workers: int, pooled: float, kept: float, selected: float, format: str
) -> Costs:
    """`pooled`, `kept` and `selected` are shares of the corpus: in all pools, below the highest window, and written.

    An index that is not an estimate exists, and costs nothing more.
    """
    shards, content = index.spec.stat(), FORMATS[format].content
    text, documents, scores = index.text_bytes, int(index.domain_documents.sum()), len(index.criteria)
    ids = int(index.domain_tokens.sum()) * load_tokenizer(index.tokenizer).dtype.itemsize
    streamed = sum(shard.streamed_bytes for shard in shards)
    copied = sum(shard.unfetched_bytes for shard in shards) - streamed
    streamed_share = streamed / max(sum(shard.size or 0 for shard in shards), 1)

    reading = text / _READING
    writing = (content != "weights") * (reading + selected * text / _WRITING)
    work = {
        "index": index.estimated * text / _INDEXING,
        "pools": _POOLS * (1 - streamed_share) * reading + pooled * text / _TOKENISING,
        "write": documents / _SELECTING + writing + (content in ("tokens", "pieces")) * selected * text / _TOKENISING,
    }
    fetched = {"index": copied + streamed, "pools": 0, "write": streamed}
    written = selected * (ids if content == "tokens" else text if format == "jsonl" else text * _COMPRESSED)
    disk = {
        "index": index.estimated * documents * (_INDEX_BYTES + 8 * scores),
        "copy": copied + kept * streamed_share * text * _COMPRESSED,
        "pools": pooled * (ids + documents * (_POOL_BYTES + 12 * scores)),
        "dataset": documents * _WEIGHT_BYTES if content == "weights" else written,
    }
    seconds = {stage: work[stage] / workers + fetched[stage] / _DOWNLOADING for stage in work}
    return Costs(seconds, disk, sum(fetched.values()))
