"""An index that an earlier quadmix left in the cache. `version1/` holds a shard and the files that indexing it made."""

import shutil
from pathlib import Path

import numpy as np

from quadmix import defaults
from quadmix.corpus import scan
from quadmix.corpus.index import _plan
from quadmix.corpus.spec import describe_corpus
from tests.corpus.samples import domains, field, index_of, rows_of

STORED = Path(__file__).with_name("version1")
AVOID = ["the ferry leaves at dawn and calls at every island before it turns north for home"]


def restore(tmp_path):
    """A file's name in the cache follows from the shard's path and time, so the stored ones are put in its place."""
    shard = shutil.copy(STORED / "shard.jsonl", tmp_path)
    [job] = _plan(describe_corpus(shard, domain="source", quality=["score"]), defaults.TOKENIZER, AVOID)
    job.stem.parent.mkdir(parents=True, exist_ok=True)
    places = {
        "documents.arrow": job.documents_file,
        "summary.json": job.summary_file,
        "overlaps.json": job.overlaps_file,
    }
    for name, place in places.items():
        shutil.copy(STORED / name, place)
    return shard


def test_version_1_opens_without_a_pass_over_the_shard(tmp_path, monkeypatch):
    shard = restore(tmp_path)
    monkeypatch.delattr(scan, "read_all")
    index = index_of(shard, avoid=AVOID)
    assert (domains(index), field(index, "tokens").tolist()) == (["web", "books", "(missing)"], [3, 5, 3])
    np.testing.assert_array_equal(field(index, "scores"), [[0.5], [np.nan], [-2]])
    assert (index.empty_documents, [entry.id for entry in index.contaminated()]) == (1, ["d"])
    assert [row["id"] for row in rows_of(index)] == ["a", "b", "e"]


def test_the_files_of_another_version_are_left_alone_and_made_again(tmp_path, monkeypatch, tokenized):
    with monkeypatch.context() as patch:
        patch.setattr(scan, "VERSION", scan.VERSION + 1)
        shard = restore(tmp_path)
    assert field(index_of(shard, avoid=AVOID), "tokens").tolist() == [3, 5, 3]
    assert tokenized == [5]
