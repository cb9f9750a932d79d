"""Writing for nanochat's loader, so that it trains on all of the text.

The loader fills each row of 2,049 tokens with the longest buffered documents that fit. When none fits, it crops the
shortest and drops the rest of it. So it loses documents that are longer than a row, and most of the short ones that
it fills gaps with. Here long documents are split, and short pieces are cut off the ends of documents to fit the gaps.
Finding the pieces that are still too long costs one tokenisation of the long documents.
"""

from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from random import Random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from quadmix.base.hashing import document_keys, uniform
from quadmix.corpus.scan import tokenize

MAX_RANKS = 1024
MAX_TOKENS = 1536  # of a piece; nanochat's own tokenizer may need a third more before it outgrows a row
_TOKENS_PER_FILLER = 1024  # two short pieces a row. With one, 2-4% of all tokens are cropped
_FILLER_TOKENS = 12, 300  # log-uniform, as small gaps are the commonest
_BOUNDARIES = (("\n\n", 2), ("\n", 1), (". ", 1), ("。", 1), (" ", 0))  # the best first, and where in it to cut


def split_documents(
    texts: pa.Array, tokens: NDArray[np.integer], keys: NDArray[np.uint64], tokenizer: str, seed: int
) -> tuple[pa.Array, NDArray[np.int64], NDArray[np.uint64]]:
    """The pieces, and each one's document and key. A document's pieces come in order, and join up to its text."""
    draws = uniform(keys, seed, "pieces")
    fillers = (tokens / _TOKENS_PER_FILLER + draws).astype(int)  # by length, so that every domain gives its share
    pieces = [
        _split(text, count, wanted, draw) if wanted or count > MAX_TOKENS else [text]
        for text, count, wanted, draw in zip(texts.to_pylist(), tokens.tolist(), fillers.tolist(), draws, strict=True)
    ]
    # The cuts assume evenly spread tokens. A piece that outgrew a row would stay in the loader's buffer for good.
    unchecked = np.flatnonzero(tokens > MAX_TOKENS).tolist()
    while unchecked:
        flat = pa.array([piece for n in unchecked for piece in pieces[n]], pa.large_string())
        counts, before = iter(np.diff(tokenize(flat, tokenizer)[1]).tolist()), [len(pieces[n]) for n in unchecked]
        for n in unchecked:
            pieces[n] = [shorter for piece in pieces[n] for shorter in _split(piece, next(counts), 0, draws[n])]
        unchecked = [n for n, count in zip(unchecked, before, strict=True) if len(pieces[n]) > count]
    document = np.repeat(np.arange(len(pieces)), [len(own) for own in pieces])
    number = np.arange(len(document)) - np.searchsorted(document, document)
    flat = pa.array([piece for own in pieces for piece in own], pa.large_string())
    return flat, document, keys[document] ^ document_keys(0, number)


def _split(text: str, tokens: int, fillers: int, draw: float) -> list[str]:
    """Cut up to `fillers` short pieces off the end, and the rest into pieces of varied lengths, which pack better."""
    if not fillers and tokens <= MAX_TOKENS:
        return [text]
    random, per_token = Random(int(draw * 2**53)).random, len(text) / tokens
    starts, ends, (least, most) = [0], [len(text)], _FILLER_TOKENS
    for _ in range(fillers):
        size = max(2, int(per_token * least * (most / least) ** random()))
        if ends[-1] > 2 * size:
            ends.append(_boundary(text, ends[-1] - 2 * size, ends[-1] - size // 2))
    while ends[-1] - starts[-1] > (limit := max(1, int(MAX_TOKENS * per_token))):
        size = max(1, int(limit * (1 + random()) / 2))
        starts.append(_boundary(text, starts[-1] + (size + 1) // 2, starts[-1] + size))
    return [text[start:stop] for start, stop in pairwise(starts + ends[::-1])]


def _boundary(text: str, first: int, last: int) -> int:
    """The last paragraph's end in this range, else a line's, a sentence's or a word's, else `last`."""
    for mark, offset in _BOUNDARIES:
        if (found := text.rfind(mark, first, last)) >= 0:
            return found + offset
    return last


def write_row_groups(batches: Iterable[pa.RecordBatch], rows: int, path: Path) -> None:
    """Ranks take row groups in turn, so every shard has the same number of them, of nearly equal rows."""
    groups, schema = min(rows, MAX_RANKS), pa.schema({"text": pa.string()})
    sizes = np.diff(np.arange(groups + 1) * rows // groups).tolist()
    options = {"compression": "zstd", "compression_level": 3, "use_dictionary": False, "write_statistics": False}
    with pq.ParquetWriter(path, schema, **options) as writer:
        waiting = schema.empty_table()
        for batch in batches:
            waiting = pa.concat_tables([waiting, pa.table(batch.cast(schema))])
            while sizes and len(waiting) >= sizes[-1]:
                writer.write_table(waiting[: sizes[-1]], sizes[-1])
                waiting = waiting[sizes.pop() :]
