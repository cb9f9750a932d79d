"""Reusing an output folder: nothing stale, nothing lost, and the same bytes however the work went."""

import os
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from quadmix.config.options import FORMATS
from quadmix.dataset import folder, shards, write
from quadmix.errors import QuadmixError
from quadmix.io.output import Output
from quadmix.io.storage import locked
from quadmix.selection import streaming

pytestmark = pytest.mark.usefixtures("many_shards")


def contents(result):
    return {path.name: path.read_bytes() for path in Path(result["path"]).glob("[!.]*")}


@pytest.mark.parametrize("format", FORMATS)
def test_the_bytes_are_the_same_for_any_number_of_workers(sample, format, monkeypatch):
    monkeypatch.setattr(streaming, "CHUNK_DOCUMENTS", 0)
    one, seven = (sample(str(workers), workers=workers, format=format, tokens="90k") for workers in (1, 7))
    assert contents(one) == contents(seven)


def test_a_finished_output_is_returned_without_work(sample, monkeypatch):
    first = sample()
    Path(first["path"], "train-00000.parquet").touch()
    monkeypatch.delattr(write, "select_corpus")
    assert sample() == first


@pytest.mark.parametrize("change", [{"seed": 1}, {"tokens": "9k"}, {"format": "jsonl"}, {"max_repeats": 2}])
def test_a_changed_option_leaves_nothing_stale(sample, change):
    old = contents(sample())
    assert old != contents(sample(**change)) == contents(sample("fresh", **change))


def test_a_changed_shard_leaves_nothing_stale(sample, corpus, documents, tmp_path):
    copy = shutil.copytree(corpus, tmp_path / "corpus")
    assert min(pq.read_table(sample(corpus=copy)["path"])["id"].to_pylist()) < 100
    pq.write_table(documents.slice(100, 500), copy / "0.parquet")
    assert min(pq.read_table(sample(corpus=copy)["path"])["id"].to_pylist()) >= 100


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(bytes(path.stat().st_size))])
def test_a_damaged_shard_is_written_again(sample, tmp_path, damage):
    whole = contents(sample())
    damage(tmp_path / "out" / "train-00001.parquet")
    assert contents(sample()) == whole


@pytest.mark.parametrize("name", ["train-00000.parquet", "mine.jsonl", "_manifest.json"])
def test_a_users_data_is_never_overwritten_or_mixed_in(sample, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("{}")
    with pytest.raises(QuadmixError, match=name):
        sample()
    assert [(path.name, path.read_text()) for path in (tmp_path / "out").iterdir()] == [(name, "{}")]


def test_a_users_notes_stay(sample, tmp_path):
    sample()
    (tmp_path / "out" / "notes.txt").write_text("mine")
    assert contents(sample(seed=1))["notes.txt"] == b"mine"


def test_a_newer_manifest_is_refused(sample, tmp_path):
    sample()
    (tmp_path / "out" / folder.MANIFEST).write_text('{"version": 3}')
    with pytest.raises(QuadmixError, match="newer quadmix"):
        sample()


def test_a_folder_that_another_command_is_writing_is_refused(sample, tmp_path):
    with locked(tmp_path / "out"), pytest.raises(QuadmixError, match="Another command"):
        sample()


def test_a_stop_at_any_rename_never_looks_complete_and_resumes_to_the_same_bytes(sample, tmp_path, monkeypatch):
    old, new = contents(sample("old", tokens="20k", seed=1)), contents(sample("new", tokens="20k"))
    rename, left = Path.replace, [0]

    def failing(path, target):
        left[0] -= 1
        if left[0] == 0:
            raise OSError("No space left on device")
        return rename(path, target)

    monkeypatch.setattr(Path, "replace", failing)
    for stop in range(10, 100):
        out, left[0] = shutil.copytree(tmp_path / "old", tmp_path / str(stop)), stop
        try:
            sample(out, tokens="20k")
            break
        except OSError:
            assert contents({"path": out}) == old or not (out / folder.MANIFEST).exists()
        assert contents(sample(out, tokens="20k")) == new
        assert not (out / ".quadmix-work").exists()
    assert 25 < stop < 99


def test_finished_work_is_kept(sample, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr(Output, "publish")
        sample()
    monkeypatch.delattr(shards, "scatter")
    monkeypatch.delattr(shards, "OutputShard")
    result = sample()
    assert len(pq.read_table(result["path"])) == result["documents"]


@pytest.mark.parametrize("pattern", ["*.json", "*.parquet"])
@pytest.mark.parametrize("size", [0, 9])
def test_damaged_unfinished_work_is_done_again_or_named(sample, tmp_path, monkeypatch, pattern, size):
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr(Output, "publish")
        sample(tokens="20k")
    os.truncate(next(tmp_path.glob(f"out/.quadmix-work/*/{pattern}")), size)
    if size and pattern == "*.parquet":
        with pytest.raises(QuadmixError, match=r"\.parquet was damaged"):
            sample(tokens="20k")
    assert contents(sample(tokens="20k")) == contents(sample("fresh", tokens="20k"))


def test_a_users_file_with_the_name_of_a_deleted_shard_stays(sample, tmp_path):
    for name in contents(sample()):
        (tmp_path / "out" / name).unlink()
    (tmp_path / "out" / "train-00000.parquet").write_text("mine")
    with pytest.raises(QuadmixError, match=r"train-00000\.parquet was not written"):
        sample()
