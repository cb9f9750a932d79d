"""Arrow's file format (Feather) and its stream format, which `datasets` saves. Memory is that of one record batch."""

from collections.abc import Iterator

import pyarrow as pa

from quadmix.io.tables.batches import BLOCK_BYTES, BLOCK_ROWS, Mark, Request, RowBlock
from quadmix.io.tables.columns import check_shape
from quadmix.io.tables.files import WHOLE, expect

_FILE_MAGIC = b"ARROW1"


def blocks(request: Request) -> Iterator[RowBlock]:
    with request.open_seekable() as stream:
        expect(stream, lambda: WHOLE)
        is_file = stream.read(len(_FILE_MAGIC)) == _FILE_MAGIC
        stream.seek(0)
        reader = pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)
        check_shape(reader.schema)
        row = 0
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
            batch.validate(full=True)  # nothing else checks the file's offsets
            step = min(max(len(batch) * 2 * BLOCK_BYTES // max(batch.get_total_buffer_size(), 1), 1), BLOCK_ROWS)
            for start in range(0, len(batch), step):
                yield RowBlock.of(Mark(row + start), batch[start : start + step])
            row += len(batch)
