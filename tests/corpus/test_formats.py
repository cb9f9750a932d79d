import csv
import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

from benchmarks.plain.indexing import token_counts
from quadmix.corpus.describe import describe_corpus
from quadmix.corpus.survey import survey_columns
from quadmix.errors import QuadmixError
from quadmix.execution import LocalExecutor
from quadmix.io.tables import batches, delimited, jsonl
from quadmix.io.tables.batches import Request, read_all
from quadmix.io.tables.files import stat
from tests.corpus.samples import as_csv, as_jsonl, documents, domains, field, index_of, rows_of, save

NAMES = ["a.parquet", "a.jsonl", "a.jsonl.gz", "a.json.gz", "a.jsonl.zst", "a.csv", "a.tsv", "a.csv.gz"]
ROWS = documents(300)


@pytest.mark.parametrize("name", NAMES)
def test_every_format_gives_the_same_index_and_rows(tmp_path, tokenizer, small_parts, name):
    index = index_of(save(tmp_path / name, ROWS, row_group_size=7), workers=2)
    assert max(part.stop - part.start for part in index.parts) <= 40
    assert field(index, "tokens").tolist() == token_counts([row["text"] for row in ROWS], tokenizer.path)
    assert field(index, "scores")[:, 0].tolist() == [row["score"] for row in ROWS]
    assert domains(index) == [row["source"] for row in ROWS]
    assert rows_of(index) == ROWS
    assert field(index, "key").tolist() == field(index_of(save(tmp_path / "b.parquet", ROWS)), "key").tolist()


@pytest.mark.parametrize(("name", "group"), [("a.parquet", 3), ("a.parquet", 1000), ("a.jsonl.gz", 0), ("a.csv", 0)])
def test_any_rows_of_any_part_are_read_in_any_order_of_parts(tmp_path, small_parts, name, group):
    index = index_of(save(tmp_path / name, ROWS, row_group_size=group))
    random = np.random.default_rng(0)
    for part in random.integers(len(index.parts), size=40):
        rows = index.table(part).row
        rows = rows[random.random(len(rows)) < random.random() ** 2]
        read = [row for batch in index.read(part, rows, ["id"]) for row in batch.to_pylist()]
        assert read == [{"id": ROWS[row]["id"]} for row in rows]


def test_a_file_that_cannot_seek_is_read_once_for_all_its_parts(tmp_path, small_parts, monkeypatch):
    index = index_of(save(tmp_path / "a.jsonl.gz", ROWS))
    opened, open_shard = [], batches.open_shard
    monkeypatch.setattr(batches, "open_shard", lambda *given: (opened.append(given), open_shard(*given))[1])
    assert rows_of(index) == ROWS
    assert len(index.parts) > 5 and len(opened) == 1


def _changed(**changes):
    return [row | {name: change(row[name]) for name, change in changes.items()} for row in ROWS]


VARIANTS = {
    "bom.jsonl": "\ufeff" + as_jsonl(ROWS),
    "crlf.jsonl": as_jsonl(ROWS).replace("\n", "\r\n"),
    "blank-lines.jsonl": "\n" + as_jsonl(ROWS).replace("\n", "\n \n\n"),
    "no-last-newline.jsonl": as_jsonl(ROWS).rstrip(),
    "numbers-as-strings.jsonl": as_jsonl(_changed(score=str)),
    "mixed-numbers.jsonl": as_jsonl(_changed(score=lambda score: str(score) if score > 2 else score)),
    "upper-case.jsonl": as_jsonl([{name.upper(): value for name, value in row.items()} for row in ROWS]),
    "bom.csv": "\ufeff" + as_csv(ROWS),
    "crlf.csv": as_csv(ROWS, lineterminator="\r\n"),
    "title.csv": "My corpus, exported\n\n" + as_csv(ROWS),
    "empty-rows.csv": as_csv(ROWS) + ",,,\n\n  \n",
    "padded.csv": as_csv(_changed(score=" {} ".format, source=" {}".format)).replace("id,text", "id, Text ", 1),
    "decimal-commas.csv": as_csv(_changed(score=lambda score: str(score).replace(".", ",")), delimiter=";"),
    "title-with-the-name.csv": "Text, exported in March\n" + as_csv(ROWS),
    "spaced.csv": "id, text, source, score\n"
    + "".join(", ".join('"{}"'.format(str(cell).replace('"', '""')) for cell in row.values()) + "\n" for row in ROWS),
    "joined.csv": as_csv(ROWS[:100]) + "\ufeff" + as_csv(ROWS[100:]),
    "joined.jsonl": as_jsonl(ROWS[:100]) + "\ufeff" + as_jsonl(ROWS[100:]),
    "old-mac.csv": as_csv(ROWS, lineterminator="\r", quoting=csv.QUOTE_ALL),
    "percentages.csv": as_csv(_changed(score=lambda score: f"{score * 100}%")),
    "tabs.csv": as_csv(ROWS, delimiter="\t"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_as_people_save_it_gives_the_clean_result(tmp_path, name):
    index = index_of(save(tmp_path / name, VARIANTS[name]))
    assert domains(index) == [row["source"] for row in ROWS]
    assert field(index, "scores")[:, 0].tolist() == [row["score"] for row in ROWS]
    assert [(row["text"], row["score"]) for row in rows_of(index)] == [(row["text"], row["score"]) for row in ROWS]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", as_jsonl(ROWS[:2]) + '{"text": "cut', "record 3"),
        ("a.jsonl", as_jsonl(ROWS[:2]) + "null\n", "record 3"),
        ("a.jsonl", "null\n" + as_jsonl(ROWS[:2]), "record 1"),
        ("a.json", json.dumps(ROWS[0], indent=1), "one whole object on each line"),
        ("a.jsonl", as_jsonl([{"body": "a", "source": "b", "score": 1}]), "no column 'text'.*'body'"),
        ("a.jsonl", as_jsonl([{"text": "a", "source": "b", "scor": 1}]), "no column 'score'"),
        ("a.jsonl", as_jsonl([{"text": ["a"], "source": "b", "score": 1}]), "not text"),
        ("a.jsonl", as_jsonl([{"text": "a", "source": ["b"], "score": 1}]), "one label per document"),
        ("a.csv", "text,source,score\na,b,high\n", "'high'"),
        ("a.csv", 'text,source,score\na,b,"1,234"\n', "'1,234'"),
        ("a.csv", "text,source,score\na,b,1,2\n", "row 1 .* has 4 cells, but the header has 3"),
        ("a.csv", 'text,source,score\na,b,1\n"No," she said,b,1\n', "row 2 has a quoted cell"),
        ("a.jsonl", as_jsonl([ROWS[0], {"text": "a", "source": "b", "Score": 1}]), "'score' and 'Score'"),
        ("a.csv", "text,source,score,score\na,b,1,2\n", "two columns"),
        ("a.csv", "text,source\na,b\n", "no column 'score'"),
        ("a.csv", "text,source,score\n", "empty"),
        ("a.jsonl.xz", "", "gzip or zstd"),
        ("a.txt", "text", "not a corpus file"),
    ],
)
def test_a_fault_is_named_with_its_file(tmp_path, name, content, message):
    with pytest.raises(QuadmixError, match=f"{name}.*{message}"):
        index_of(save(tmp_path / name, content))


@pytest.mark.parametrize(
    ("name", "content"), [("a.jsonl", as_jsonl(ROWS).replace("\\u00e9", "é")), ("a.csv", as_csv(ROWS))]
)
@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_another_encoding_is_refused(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content.encode(encoding, "ignore"))
    with pytest.raises(QuadmixError, match=r"UTF-?8"):
        index_of(tmp_path / name)


def test_a_decimal_comma_means_the_same_whichever_rows_are_read(tmp_path):
    index = index_of(save(tmp_path / "a.csv", "text;source;score\na;web;0,5\nb;web;1,234\n"))
    assert next(index.read(0, [1]))["score"].to_pylist() == [1.234]


def test_a_tsv_that_quotes_nothing_keeps_its_quotation_marks(tmp_path):
    texts = ['"Well," she said', '"Never closed', "plain", 'a 5" nail']
    path = save(tmp_path / "a.tsv", "source\tscore\ttext\n" + "".join(f"web\t1\t{text}\n" for text in texts))
    assert [row["text"] for row in rows_of(index_of(path))] == texts


def test_json_values_come_back_as_they_were(tmp_path, small_parts):
    extra = {"day": "2019-04-25", "meta": {"seen": ["2020-01-01T00:00:00Z"], "size": 2**53 + 1}}
    rows = [row | extra for row in ROWS]
    assert rows_of(index_of(save(tmp_path / "a.jsonl", rows))) == rows


def test_an_id_beyond_int64_keeps_its_digits(tmp_path):
    rows = [row | {"id": 2**63 + 1 - number} for number, row in enumerate(ROWS[:4])]
    index = index_of(save(tmp_path / "a.jsonl", rows))
    assert [row["id"] for row in rows_of(index)] == [row["id"] for row in rows]
    assert next(index.read(0, [3]))["id"].to_pylist() == [2**63 - 2]


def test_fields_that_differ_between_rows_and_shards_share_one_schema(tmp_path):
    base = {"text": "half \ud83d", "source": "b"}
    save(tmp_path / "a.jsonl", [base | {"score": 1, "meta": {"a": 1}, "odd": [1], "none": {}}])
    save(tmp_path / "b.jsonl", [base | {"score": 0.5, "meta": {"b": "x"}, "odd": "y"}, base | {"odd": 3}])
    common = {"text": "half \ufffd", "source": "b", "none": None}
    assert rows_of(index_of(tmp_path)) == [
        common | {"score": 1.0, "meta": {"a": 1, "b": None}, "odd": "[1]"},
        common | {"score": 0.5, "meta": {"a": None, "b": "x"}, "odd": "y"},
        common | {"score": None, "meta": None, "odd": "3"},
    ]


def test_arrow_types_of_other_writers_are_read(tmp_path):
    table = pa.Table.from_pylist(ROWS)
    kinds = {"id": pa.large_string(), "text": pa.string_view(), "source": pa.dictionary(pa.int32(), pa.string())}
    save(tmp_path / "a.parquet", table.cast(pa.schema(kinds | {"score": pa.float32()})))
    save(tmp_path / "b.parquet", table)
    assert rows_of(index_of(tmp_path), step=2) == ROWS[::2] * 2


def test_a_cell_that_says_text_does_not_make_its_row_the_header(tmp_path):
    path = save(tmp_path / "a.csv", "body,kind,score\nOne,text,0.5\nTwo,text,1.5\nThree,code,2.5\n")
    assert [column.name for column in survey_columns(describe_corpus(path), LocalExecutor(1))] == [
        "body",
        "kind",
        "score",
    ]


def test_scores_as_people_write_them(tmp_path):
    cells = ["−0,75", "1,234", "NaN", "n/a", "", "inf", "TRUE", " 2 "]
    index = index_of(save(tmp_path / "a.csv", "text;source;score\n" + "".join(f"a;b;{cell}\n" for cell in cells)))
    expected = [-0.75, 1.234, np.nan, np.nan, np.nan, np.finfo(np.float64).max, 1, 2]
    np.testing.assert_array_equal(field(index, "scores")[:, 0], expected)


def test_a_csv_row_may_be_longer_than_many_blocks(tmp_path, small_parts):
    rows = [ROWS[0], ROWS[1] | {"text": ROWS[1]["text"] * 500}, ROWS[2]]
    assert rows_of(index_of(save(tmp_path / "a.csv", rows))) == rows


def test_a_large_csv_file_streams(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 1 << 18)
    path = save(tmp_path / "a.csv.gz", [row | {"text": row["text"] * 20} for row in ROWS] * 30)
    before = pa.total_allocated_bytes()
    held = [
        (len(batch), pa.total_allocated_bytes() - before) for _, batch in read_all(Request(stat(str(path)), "text"))
    ]
    assert sum(rows for rows, _ in held) == 30 * len(ROWS)
    assert max(size for _, size in held) < 8 * delimited.BLOCK_BYTES < len(held) * delimited.BLOCK_BYTES / 10


def test_one_large_jsonl_file_streams(tmp_path, monkeypatch):
    monkeypatch.setattr(jsonl, "BLOCK_BYTES", 1 << 18)
    rows_of(index_of(save(tmp_path / "warm.jsonl", ROWS)))
    path = save(tmp_path / "a.jsonl", as_jsonl([row | {"text": row["text"] * 20} for row in ROWS]) * 60)
    arrow, load = [], jsonl._Parser.load
    monkeypatch.setattr(jsonl._Parser, "load", lambda *all: (arrow.append(pa.total_allocated_bytes()), load(*all))[1])
    tracemalloc.start()
    index = index_of(path)
    read = sum(len(batch) for batch in index.read(0, index.table(0).row))
    peak = tracemalloc.get_traced_memory()[1] + max(arrow) - min(arrow)
    tracemalloc.stop()
    assert read == 60 * len(ROWS)
    assert peak < path.stat().st_size / 4
