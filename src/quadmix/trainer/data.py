"""A proxy's training data as files, written by the dataset's own writers.

They hold the pieces that a built-in proxy reads, in its order. Formats of tokens get the pool's ids as they are.
Formats of text get them decoded, so the corpus is not read again.
"""

from collections.abc import Iterator
from math import ceil
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from quadmix.dataset.formats import FORMATS, OutputShard
from quadmix.dataset.nanochat import MAX_RANKS, split_documents
from quadmix.errors import QuadmixError
from quadmix.io.storage import naming_full_disk
from quadmix.proxy.stream import Stream
from quadmix.tokenizer import load_tokenizer
from quadmix.valset.valset import offsets_of

_SHARD_TOKENS, _BATCH_TOKENS = 50_000_000, 1_000_000
_SAMPLE = "A trainer's text, in words\nand lines."


def check_format(format: str, tokenizer: str) -> None:
    content, loaded = FORMATS[format].content, load_tokenizer(tokenizer)
    if content == "weights":
        raise QuadmixError(
            f"--format {format} holds no text for --trainer to train on. Choose another format, and write this one "
            "afterwards with `quadmix sample`."
        )
    if content != "tokens" and loaded.text(loaded.encode([_SAMPLE])[0]) != _SAMPLE:
        raise QuadmixError(
            f"The tokenizer {tokenizer} does not keep the text as it is, so --trainer can only be given its ids. "
            "Choose --format megatron, olmo or datatrove, or another --tokenizer."
        )
    _ = loaded.end_of_text


def write_data(stream: Stream, folder: Path, format: str, tokenizer: str, seed: int) -> list[Path]:
    """Each piece is a document. Returns the first file of each shard."""
    chosen, store = FORMATS[format], np.asarray(stream.store)
    # A draw that fell a little short starts over, as the stream does.
    laps, rest = divmod(stream.rows * stream.context, int(stream.edges[-1]))
    count = laps * len(stream.starts) + int(np.searchsorted(stream.edges, rest, side="right"))
    spans = np.resize(np.column_stack([stream.starts, stream.starts + np.diff(stream.edges) - 1]), (count, 2))
    shards = _split(spans, _SHARD_TOKENS)
    if chosen.content == "pieces":  # nanochat does not train on its last shard
        shards.append(spans[:MAX_RANKS])
    kind = pa.large_list(pa.from_numpy_dtype(store.dtype)) if chosen.content == "tokens" else pa.string()
    schema, loaded = pa.schema({"text": kind}), load_tokenizer(tokenizer)

    def batches(shard: NDArray[np.int64]) -> Iterator[pa.RecordBatch]:
        for batch in _split(shard, _BATCH_TOKENS):
            pieces, lengths = [store[start:stop] for start, stop in batch.tolist()], batch[:, 1] - batch[:, 0]
            if chosen.content == "tokens":
                column = pa.LargeListArray.from_arrays(offsets_of(lengths), np.concatenate(pieces))
            else:
                column = pa.array(map(loaded.text, pieces), pa.string())
            if chosen.content == "pieces":
                column = split_documents(column, lengths, batch[:, 0].astype(np.uint64), tokenizer, seed)[0]
            yield pa.record_batch([column.cast(kind)], schema)

    files = []
    with naming_full_disk(folder):
        folder.mkdir()
        for number, shard in enumerate(shards):
            paths = [folder / (chosen.stem.format(number) + suffix) for suffix in chosen.suffixes]
            rows, count = batches(shard), len(shard)
            if chosen.content == "pieces":  # their number is known only once they are split
                rows, count = iter(split := list(rows)), sum(map(len, split))
            chosen.write(OutputShard(rows, schema, count, "text", tokenizer), *paths)
            files.append(paths[0])
    return files


def _split(spans: NDArray[np.int64], tokens: int) -> list[NDArray[np.int64]]:
    """Into equal parts of about `tokens` at most."""
    return np.array_split(spans, min(len(spans), ceil(np.diff(spans).sum() / tokens)))
