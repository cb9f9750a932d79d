import sysconfig
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import quadmix
from benchmarks.studies.planted import write_planted
from quadmix.api import demo
from quadmix.api.demo import library_documents, reference_items
from quadmix.errors import QuadmixError
from tests.terminal import printed


@pytest.fixture(scope="module")
def documents():
    return library_documents()


def test_the_target_is_kept_apart_from_the_corpus(documents):
    assert len(documents) > 10_000 and len(reference_items()) > 400
    assert not {Path(row["file"]).parts[0] for row in documents} & {"pydoc_data", "test", "site-packages"}


def test_the_demo_ends_with_the_verdict_and_what_to_try(documents, tmp_path, monkeypatch):
    tokenizer = write_planted(tmp_path, documents=100)["tokenizer"]  # a small vocabulary makes small proxies
    monkeypatch.setattr(demo, "library_documents", lambda: documents[::10])
    monkeypatch.setattr(demo, "_SIZES", demo._SIZES | {"proxies": 2, "proxy_tokens": "2k", "verdict_seeds": 3})
    monkeypatch.chdir(tmp_path)
    shown = printed(["demo", "--tokenizer", tokenizer])
    result = quadmix.report("quadmix-demo")
    verdict, advice = shown.split("\n\n")[-2:]
    assert verdict == result["verdict"]["summary"] and "quadmix run annotated" in advice
    assert set(pq.read_table(result["dataset"])["text"].to_pylist()) <= {row["text"] for row in documents}
    assert len(result["domains"]) > 1


def test_a_python_without_sources_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(QuadmixError, match="full installation"):
        library_documents()
