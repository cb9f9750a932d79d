"""Small corpora, and ways to save and index them."""

import csv
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from quadmix.corpus.describe import describe_corpus
from quadmix.corpus.index import index_corpus
from quadmix.execution import LocalExecutor

WORDS = [first + vowel + last for first in "bcdfglmprst" for vowel in "aeiou" for last in "dgnpt"]


def sentence(random, words):
    return " ".join(random.choice(WORDS, words))


def documents(count, seed=0):
    random = np.random.default_rng(seed)
    return [
        {
            "id": f"{seed}-{number:03}",
            "text": sentence(random, random.integers(3, 60)) + [".", ', "é"\n你 🙂', "; x\ty"][number % 3],
            "source": ["web", "books", "code"][random.integers(3)],
            "score": int(random.integers(1, 1024)) / 256,
        }
        for number in range(count)
    ]


def as_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_csv(rows, **dialect):
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(rows[0]), **{"lineterminator": "\n"} | dialect)
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue()


def save(path, rows, **options):
    """`rows` are dicts, or the file's text. The name gives the format and the compression."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), path, **options)
        return path
    if not isinstance(rows, str):
        rows = as_jsonl(rows) if ".json" in path.name else as_csv(rows, delimiter="\t" if ".tsv" in path.name else ",")
    with pa.output_stream(path, compression="detect") as stream:
        stream.write(rows.encode())
    return path


def index_of(corpus, workers=1, avoid=(), **options):
    spec = describe_corpus(corpus, **({"domain": "source", "quality": ["score"]} | options))
    return index_corpus(spec, LocalExecutor(workers), avoid=avoid)


def field(index, name):
    return np.concatenate([getattr(index.table(part), name) for part in range(len(index.parts))])


def domains(index):
    return [index.domains[number] for number in field(index, "domain")]


def rows_of(index, step=1):
    parts = range(len(index.parts))
    return [
        row for part in parts for batch in index.read(part, index.table(part).row[::step]) for row in batch.to_pylist()
    ]
