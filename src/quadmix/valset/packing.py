"""Lists of texts as compressed bytes: JSON Lines in zstd. Two packed lists end to end are the packed sum of both."""

import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import orjson
import pyarrow as pa

from quadmix.base.messages import reason
from quadmix.errors import QuadmixError

Options = tuple[tuple[str, str], ...]  # (context, continuation) of each option, the right one first


def pack(values: Iterable[Any]) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.CompressedOutputStream(sink, "zstd") as stream:
        for value in values:
            stream.write(orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE))
    return sink.getvalue().to_pybytes()


def unpack(packed: bytes, source: object) -> Iterator[Any]:
    try:
        yield from map(orjson.loads, io.BufferedReader(pa.CompressedInputStream(pa.BufferReader(packed), "zstd")))
    except (OSError, ValueError) as error:
        raise QuadmixError(f"{source} is damaged ({reason(error)}). Build the set again.") from None


def shorten(options: Options) -> list[tuple[str | None, str]]:
    """With None for a context that repeats the first option's."""
    return [*options[:1], *((None if context == options[0][0] else context, end) for context, end in options[1:])]


def expand(short: Sequence[Sequence[Any]]) -> Options:
    return tuple((short[0][0] if context is None else context, end) for context, end in short)
