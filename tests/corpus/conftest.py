import pytest

from quadmix.corpus import scan
from quadmix.io.tables import delimited, jsonl, parquet


@pytest.fixture
def small_parts(monkeypatch):
    """Makes a few hundred documents span many blocks and parts."""
    monkeypatch.setattr(scan, "PART_DOCUMENTS", 40)
    for module in (delimited, jsonl, parquet):
        monkeypatch.setattr(module, "BLOCK_BYTES", 3000)


@pytest.fixture
def tokenized(monkeypatch):
    """The sizes of the batches that indexing has tokenised."""
    sizes, tokenize = [], scan.tokenize
    monkeypatch.setattr(scan, "tokenize", lambda texts, name: (sizes.append(len(texts)), tokenize(texts, name))[1])
    return sizes
