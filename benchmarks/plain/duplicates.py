"""Duplicates with Python's dictionaries and sets, and with datatrove."""

import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path


def exact(texts: Sequence[str], missing_scores: Sequence[int]) -> dict[int, int]:
    """The rows that stay, in order, each with its number of copies."""
    rows = defaultdict(list)
    for row, text in enumerate(texts):
        if text:
            rows[text].append(row)
    return dict(sorted((min(copies, key=missing_scores.__getitem__), len(copies)) for copies in rows.values()))


def jaccard(one: Sequence[str], other: Sequence[str]) -> float:
    """Of the 5-grams of two lists of words."""
    a, b = ({tuple(words[start : start + 5]) for start in range(len(words) - 4)} for words in (one, other))
    return len(a & b) / len(a | b)


def with_datatrove(corpus: Path, work: Path) -> float:
    """CPU seconds of its signature, bucket and cluster stages. Words end at spaces: faster than its default."""
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.readers import ParquetReader
    from datatrove.utils.logging import logger
    from datatrove.utils.word_tokenizers import WhitespaceTokenizer
    from xxhash import xxh64_intdigest

    class AtSpaces(WhitespaceTokenizer):
        word_tokenize = staticmethod(str.split)

    logger.disable("datatrove")
    start = time.process_time()
    signatures, pairs, clusters = (str(work / name) for name in ("signatures", "pairs", "clusters"))
    first = minhash.MinhashDedupSignature(signatures, language=AtSpaces())
    first._hash_func = lambda ngram: xxh64_intdigest(ngram.encode())  # its own passes a str, which xxhash 4 refuses
    first.run(ParquetReader(str(corpus)).run())
    for bucket in range(buckets := minhash.MinhashConfig().num_buckets):
        minhash.MinhashDedupBuckets(signatures, pairs).run(rank=bucket, world_size=buckets)
    minhash.MinhashDedupCluster(pairs, clusters).run()
    return time.process_time() - start
