"""Keep the rows whose `quality` reaches their source's cutoff: with datatrove, and with nothing but Arrow."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def with_datatrove(corpus, output, cutoffs, workers):
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.filters import LambdaFilter
    from datatrove.pipeline.readers import ParquetReader
    from datatrove.pipeline.writers import ParquetWriter

    # What quadmix does not write is turned off, so that datatrove does not pay for it.
    reader = ParquetReader(corpus)
    reader.add_file_path = False
    extras = {"use_content_defined_chunking": False, "write_page_index": False}
    pipeline = [
        reader,
        LambdaFilter(lambda document: document.metadata["quality"] >= cutoffs[document.metadata["source"]]),
        ParquetWriter(output, compression="zstd", expand_metadata=True, **extras),
    ]
    LocalPipelineExecutor(pipeline, tasks=workers, workers=workers, logging_dir=f"{output}/_logs").run()


def with_arrow(shards, output, rows, workers):
    """Decoding and encoding alone: each shard's rows are known, and nothing is shuffled or summed."""
    import pyarrow.parquet as pq

    def copy(shard, wanted):
        file, first = pq.ParquetFile(shard, pre_buffer=False), 0
        options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
        with pq.ParquetWriter(Path(output, shard.name), file.schema_arrow, **options) as writer:
            for batch in file.iter_batches(1000, use_threads=False):
                low, high = wanted.searchsorted([first, first + len(batch)])
                writer.write_batch(batch.take(wanted[low:high] - first))
                first += len(batch)

    Path(output).mkdir()
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(copy, shards, rows))


if __name__ == "__main__":
    with_datatrove(*json.loads(sys.argv[1]))
