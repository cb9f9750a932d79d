"""Decompressing gzip, zstd and bzip2 as a stream. A file's first bytes outrank its name."""

import re
import sys
from typing import Any

from quadmix.base.names import codec

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

HEAD_BYTES = 64
_MAGIC = {"gzip": rb"\x1f\x8b", "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", "bz2": rb"BZh\d1AY&SY"}
_NOT_COMPRESSED = re.compile(rb"PAR1.*|[^\x00-\x08\x0e-\x1f]{8,}", re.DOTALL)  # Parquet, or text
_LARGEST_WINDOW_LOG = 31  # zstd's own limit, 2 GiB


def decompressed(file: Any, head: bytes, name: str) -> Any:
    """`file` itself if it is not compressed: a browser unpacks .gz, and a.parquet.gz may have only its pages packed."""
    announced = None if _NOT_COMPRESSED.fullmatch(head) else codec(name)
    if not (found := next((kind for kind, magic in _MAGIC.items() if re.match(magic, head)), announced)):
        return file
    import pyarrow as pa

    if found == "zstd":  # Arrow's decoder refuses the windows of `zstd --long=28` and more
        reader = zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: _LARGEST_WINDOW_LOG})
        reader.seekable = lambda: False  # type: ignore[method-assign]  # it would seek by reading from the top
        return pa.PythonFile(reader, "r")
    return pa.CompressedInputStream(file, found)
