"""Whatever looks like data is read, or stops the command by name."""

import json
import os
import shlex
import zipfile

import fsspec
import pytest

from quadmix.corpus.describe import describe_corpus
from quadmix.errors import QuadmixError
from tests.corpus.samples import as_jsonl, documents, index_of, rows_of, save


@pytest.fixture
def corpus(tmp_path):
    save(tmp_path / "corpus/web/0.jsonl.gz", documents(3))
    save(tmp_path / "corpus/books/0.parquet", documents(3, 1))
    return tmp_path / "corpus"


def names(corpus, *sources):
    return [shard.removeprefix(f"{corpus}/") for shard in describe_corpus(sources or corpus).shards]


UNREAD = "notes/a.md web/a.txt code/a.py code/a.rs wiki/wiki_00 a.avro a.orc a.xlsx a.tar.gz a.zip a.jsonl.xz a.npy"


@pytest.mark.parametrize("name", UNREAD.split())
@pytest.mark.parametrize("pattern", ["", "/*", "/**/*"])
def test_data_without_a_reader_is_named_with_a_remedy_that_works(corpus, name, pattern):
    (corpus / name).parent.mkdir(exist_ok=True)
    (corpus / name).write_text("Some words.")
    with pytest.raises(QuadmixError, match=name) as refusal:
        describe_corpus(f"{corpus}{pattern}")
    globs = shlex.split(str(refusal.value).rpartition("as in ")[2])
    assert names(corpus, *globs) == ["books/0.parquet", "web/0.jsonl.gz"]


def test_many_scripts_beside_the_shards_are_data(corpus):
    for number in range(20):
        save(corpus / f"web/{number}.py", "pass")
    with pytest.raises(QuadmixError, match=r"0\.py.* and 15 more"):
        describe_corpus(corpus)


def test_companions_are_passed_over_quietly(corpus, caplog):
    quiet = "README.md web/README_zh.md LICENSE SHA256SUMS web/0.jsonl.gz.md5 load.py scripts/get.sh assets/logo.png"
    for name in [*quiet.split(), ".git/HEAD", "_temporary/a.txt", "web/.0.crc", "config.yaml"]:
        save(corpus / name, "Some words.")
    save(corpus / "dataset_info.json", json.dumps({"description": "long " * 99, "features": {"text": "string"}}))
    save(corpus / "stats/0.json", json.dumps({"rows": 3, "columns": {"text": "string"}}, indent=1))
    save(corpus / "done", "")
    assert names(corpus) == ["books/0.parquet", "web/0.jsonl.gz"] and not caplog.text


@pytest.mark.parametrize("name", ["law/all.json", "web/more.json", "notes.json"])
def test_a_json_file_with_documents_is_a_shard(corpus, name):
    save(corpus / name, documents(2, 2))
    assert len(rows_of(index_of(corpus))) == 8
    save(corpus / "one/a.json", documents(1, 3))
    assert len(rows_of(index_of(corpus))) == 9
    save(corpus / name, json.dumps(documents(2, 2), indent=1))
    assert len(rows_of(index_of(corpus))) == 9
    save(corpus / name, json.dumps({"data": documents(2, 2)}, indent=1))
    with pytest.raises(QuadmixError, match=name):
        index_of(corpus)


@pytest.mark.parametrize("pattern", ["", "/*", "/*/*.parquet", "/**/*.parquet"])
def test_an_unreadable_folder_or_a_dangling_link_stops_the_listing(corpus, monkeypatch, pattern):
    def scandir(path, scandir=os.scandir):
        if path.rstrip("/").endswith("/web"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    with monkeypatch.context() as patch, pytest.raises(QuadmixError, match=r"web cannot be read.*permissions"):
        patch.setattr(os, "scandir", scandir)
        describe_corpus(f"{corpus}{pattern}")
    (corpus / "mounted").symlink_to(corpus.parent / "gone")
    with pytest.raises(QuadmixError, match=r"mounted is a link to .*gone"):
        describe_corpus(f"{corpus}{pattern}")


@pytest.mark.parametrize("pattern", ["", "/**/*.jsonl"])
def test_a_remote_listing_omits_no_error(monkeypatch, tmp_path, pattern):
    system, top = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    system.pipe({f"{top}/{name}/0.jsonl": b"{}" for name in ("a", "a/locked")})
    assert describe_corpus(top + pattern).shards == (f"{top}/a/0.jsonl", f"{top}/a/locked/0.jsonl")

    listed = type(system).ls

    def ls(self, path, **options):
        if path.endswith("locked"):
            raise PermissionError("Access denied")
        return listed(self, path, **options)

    monkeypatch.setattr(type(system), "ls", ls)
    with pytest.raises(QuadmixError, match="a/locked cannot be read"):
        describe_corpus(top + pattern)


def test_a_chained_url_keeps_its_chain(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("data/0.jsonl", as_jsonl(documents(4)))
    for inside in ("", "data", "data/0.jsonl", "*/*.jsonl"):
        assert rows_of(index_of(f"zip://{inside}::{tmp_path}/a.zip")) == documents(4)
