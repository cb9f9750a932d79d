"""Text files, JSON arrays, Arrow files and tables in memory."""

import json
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import quadmix
from quadmix.corpus import spec
from quadmix.corpus.describe import describe_corpus
from quadmix.errors import QuadmixError
from quadmix.io.tables import jsonl
from quadmix.io.tables.batches import Request, read_all, read_rows
from quadmix.io.tables.files import stat
from quadmix.io.tables.in_memory import save_table
from quadmix.recipe.recipe import Recipe
from quadmix.valset.load import load_valset
from tests.corpus.samples import documents, index_of, rows_of, save

ROWS = documents(100)
EVERYTHING = Recipe(("all",), (), 0, 0, 0, 0, 1)


def plain_index(corpus, **options):
    return index_of(corpus, **{"domain": None, "quality": ()} | options)


@pytest.fixture
def pages(tmp_path, monkeypatch):
    monkeypatch.setattr(spec, "FILES_PER_SHARD", 16)
    for row in ROWS:
        save(tmp_path / f"pages/{row['id']}.md", row["text"])
    return tmp_path / "pages"


def test_text_files_are_documents_in_a_few_shards(pages, small_parts):
    for name in ("README.md", "LICENSE", "logo.png", "package.json"):
        save(pages / name, '{"name": "%s"}' % ("long " * 99))
    others = {"notes.md": "\ufeffA note\r\n", "src/README.md": "Deep", "src/a.py.gz": "pass", "src/build.in": "all:"}
    for name, text in others.items():
        save(pages / name, text)
    index = plain_index(pages)
    expected = {f"{row['id']}.md": row["text"] for row in ROWS} | others | {"notes.md": "A note\r\n"}
    assert rows_of(index) == [{"text": text, "quadmix_file": name} for name, text in expected.items()]
    assert 2 <= len({part.path for part in index.parts}) <= 14
    assert [row["text"] for row in rows_of(plain_index(sorted(pages.glob("0-*.md"))))] == [row["text"] for row in ROWS]


def test_a_new_or_changed_text_file_indexes_only_its_own_shard(pages, tokenized):
    plain_index(pages)
    for name in ("0-050a.md", "0-007.md"):
        tokenized.clear()
        save(pages / name, "Other words")
        assert "Other words" in [row["text"] for row in rows_of(plain_index(pages))]
        assert len(tokenized) == 1 and tokenized[0] < 100


def test_weights_name_each_text_file(pages, tmp_path):
    result = quadmix.sample(pages, tmp_path / "out", recipe=EVERYTHING, format="weights", workers=1)
    rows = pq.read_table(result.path).to_pylist()
    assert [(Path(row["file"]).stem, row["row"]) for row in rows] == [(row["id"], 0) for row in ROWS]


@pytest.mark.parametrize("content", [b"\x7fELF\0\0", "café".encode("latin-1"), "text".encode("utf-16")])
def test_a_file_that_is_not_text_is_named_and_can_be_skipped_alone(pages, content):
    (pages / "0-050a.md").write_bytes(content)
    with pytest.raises(QuadmixError, match=r"0-050a\.md is .*UTF-8.*--skip-bad-shards"):
        plain_index(pages)
    result = quadmix.inspect(pages, skip_bad_shards=True, workers=1)
    assert (result.documents, [Path(entry["path"]).name for entry in result.skipped_shards]) == (100, ["0-050a.md"])


def test_a_table_of_documents_among_text_files_is_never_passed_over(pages):
    save(pages / "more.csv", ROWS)
    with pytest.raises(QuadmixError, match="other data beside its tables"):
        describe_corpus(pages)


@pytest.mark.parametrize("name", ["a.json", "a.json.gz", "a.jsonl"])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_gives_the_rows_of_json_lines(tmp_path, small_parts, name, indent):
    index = index_of(save(tmp_path / name, "\ufeff\n" + json.dumps(ROWS, indent=indent) + "\n"))
    assert len(index.parts) > 2 and rows_of(index) == ROWS and rows_of(index, step=2)[:20] == ROWS[:40:2]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.text('[]{},"\\a\n', max_size=6), min_size=1), min_size=1, max_size=6), st.integers(1, 40))
def test_an_array_is_cut_between_items_whatever_its_strings_hold(tmp_path_factory, lists, size):
    rows = [{"text": texts[0], "more": {"texts": texts}} for texts in lists]
    shard = stat(str(save(tmp_path_factory.mktemp("array") / "a.json", json.dumps(rows))))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsonl, "BLOCK_BYTES", size)
        found = list(read_all(Request(shard, "text")))
        last = read_rows(Request(shard, "text", start=found[-1][0]), pa.array([len(rows) - 1]).to_numpy(), False)
        assert [row for _, batch in found for row in batch.to_pylist()] == rows
        assert next(last).to_pylist() == rows[-1:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('[{"text": "a"}, {"te', "cut short"),
        ('[{"text": "a"}, "b"]', "record 2"),
        ('[{"text": "a"}][]', "more follows"),
    ],
)
def test_a_broken_array_is_refused(tmp_path, content, cause):
    with pytest.raises(QuadmixError, match=rf"a\.json.*{cause}"):
        plain_index(save(tmp_path / "a.json", content))


def test_arrow_files_serve_as_corpus_and_target(tmp_path, small_parts):
    table = pa.Table.from_pylist(ROWS)
    pyarrow.feather.write_feather(table, tmp_path / "a.feather", chunksize=30)
    with pa.ipc.new_stream(tmp_path / "b.arrow", table.schema) as writer:
        writer.write_table(table)
    for name in ("a.feather", "b.arrow"):
        assert rows_of(index_of(tmp_path / name)) == ROWS
        assert load_valset(tmp_path / name).texts() == [row["text"] for row in ROWS]
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-100])
        with pytest.raises(QuadmixError, match=f"{name} cannot be read"):
            index_of(tmp_path / name)


def test_a_dataset_is_read_from_disk_and_from_memory_in_its_own_order(tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved", num_shards=2)
    chosen = datasets.load_from_disk(tmp_path / "saved").shuffle(seed=0).select(range(0, 100, 7))
    assert list((tmp_path / "saved").glob("cache-*.arrow"))
    assert rows_of(index_of(tmp_path / "saved")) == ROWS
    assert load_valset(tmp_path / "saved").texts() == [row["text"] for row in ROWS]
    assert rows_of(index_of(save_table(chosen, "corpus"))) == list(chosen)
    assert quadmix.inspect(sources={"some": chosen}, workers=1).documents == 15


def test_a_table_in_memory_is_written_once_and_named_by_its_content():
    frame = pd.DataFrame(ROWS)
    path = Path(save_table(frame, "corpus"))
    written = path.stat().st_mtime_ns
    assert save_table(frame.copy(), "corpus") == str(path) != save_table(frame[1:], "corpus")
    assert path.stat().st_mtime_ns == written
    assert rows_of(index_of(save_table(frame[::-3], "corpus"))) == ROWS[::-3]
    result = quadmix.inspect(source={"a": frame[:60], "b": [pa.Table.from_pylist(ROWS[60:])]}, workers=1)
    assert {name: entry["documents"] for name, entry in result.domains.items()} == {"a": 60, "b": 40}
    with pytest.raises(QuadmixError, match=r"given as corpus.*no rows"):
        quadmix.inspect(frame[:0])


def test_a_target_in_memory_keeps_values_of_mixed_types(tmp_path):
    frame = pd.DataFrame({"question": ["Sky?", "Sea?"], "choices": [["red", "blue"]] * 2, "answer": [1, "red"]})
    assert load_valset(quadmix.build_valset(frame, output_dir=tmp_path)["path"]).texts() == ["Sky? blue", "Sea? red"]


def test_run_tables_in_memory_may_hold_their_ids_in_the_index(tmp_path):
    mixtures = pd.DataFrame({"web": [0.2, 0.5, 0.9, 0.7], "code": [0.8, 0.5, 0.1, 0.3]}, index=list("abcd"))
    losses = pd.DataFrame({"qa": [3.0, 2.5, 2.2, 2.3]}, index=list("abcd"))[::-1]
    for name, frame in (("m.csv", mixtures), ("l.csv", losses)):
        frame.to_csv(tmp_path / name, index_label="run")
    assert quadmix.fit(mixtures, losses).mixture == quadmix.fit(tmp_path / "m.csv", tmp_path / "l.csv").mixture
