"""Users' own targets."""

import bz2
import gzip
import json
import tracemalloc
from itertools import islice, pairwise

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import quadmix
from quadmix.errors import QuadmixError
from quadmix.valset.draw import draw
from quadmix.valset.load import load_valset, protected_texts
from quadmix.valset.rows import read_items
from tests.valset.samples import chats, scored_texts, write_jsonl

ROWS = [
    {"task": "geo", "context": "Café, in\nFrance", "continuation": "Paris"},
    {"task": "sums", "context": "1 + 1 =", "continuation": "2"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TABLE = 'task,context,continuation\ngeo,"Café, in\nFrance",Paris\nsums,1 + 1 =,2\n'
SAVED = {
    "bom.jsonl": ("\ufeff" + LINES.replace("}\n", "}\r\n\r\n")).encode(),
    "number.jsonl": LINES.replace('"2"', "2").encode(),
    "array.jsonl": json.dumps(ROWS).encode(),
    "lines.json": LINES.encode(),
    "pretty.JSON": ("\ufeff" + json.dumps(ROWS, indent=2)).encode(),
    "case.jsonl": LINES.replace('"context"', '"Context "').encode(),
    "packed.jsonl.gz": gzip.compress(LINES.encode(), mtime=0),
    "packed.json.bz2": bz2.compress(json.dumps(ROWS).encode()),
    "packed.json.zst": pa.compress(json.dumps(ROWS).encode(), "zstd", asbytes=True),
    "spaced.csv": 'task, context, continuation\ngeo, "Café, in\nFrance", Paris\nsums, 1 + 1 =, 2\n'.encode(),
    "joined.csv": TABLE.replace("sums", "\ufefftask,context,continuation\nsums").encode(),
    "joined.jsonl": LINES.replace("\n{", "\n\ufeff{").encode(),
    "nan.jsonl": LINES.replace("{", '{"input": NaN, "score": -Infinity, ').encode(),
    "plain.csv": TABLE.encode(),
    "excel.csv": '\ufeffMy targets;;\r\n;;\r\nTASK;Context;Continuation\r\ngeo;"Café, in\r\nFrance";Paris\r\n;;\r\n'
    "sums;1 + 1 =;2\r\n".encode(),
    "tabs.tsv": TABLE.replace(",", "\t").replace("Café\t", "Café,").encode(),
}


@pytest.mark.parametrize("name", [*SAVED, "table.parquet"])
def test_files_as_people_save_them(tmp_path, name):
    if name in SAVED:
        (tmp_path / name).write_bytes(SAVED[name])
    else:
        pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / name)
    valset = load_valset(tmp_path / name)
    assert (valset.ids(), valset.texts()) == (["geo/1", "sums/2"], ["Café, in\nFrance Paris", "1 + 1 = 2"])
    assert scored_texts(valset) == [" Paris", " 2"]


@pytest.mark.parametrize(
    ("name", "content"), [("a.txt", "One, two\n\nThree four\n"), ("a.csv", "text\nOne, two\nThree four")]
)
def test_plain_texts(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert load_valset(tmp_path / name).texts() == ["One, two", "Three four"]


def test_a_tsv_that_quotes_nothing_keeps_its_quotation_marks(tmp_path):
    (tmp_path / "a.tsv").write_text('context\tcontinuation\n"Well," she\tsaid\n"Never\tclosed\n')
    assert load_valset(tmp_path / "a.tsv").texts() == ['"Well," she said', '"Never closed']


def test_an_empty_cell_from_pandas_is_not_the_text_nan(tmp_path):
    pq.write_table(pa.table({"context": ["Sky?"], "input": [float("nan")], "answer": ["blue"]}), tmp_path / "a.parquet")
    assert load_valset(tmp_path / "a.parquet").texts() == ["Sky? blue"]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Sky?", "choices": ["red", "blue"], "answer": 1},
        {"question": "Sky?", "options": ["red", "blue"], "answer": "b"},
        {"question": "Sky?", "choices": ["red", "blue"], "answer": "blue"},
        {"query": "Sky?", "choices": ["red", "blue"], "gold": "1"},
        {"question": "Sky?", "choices": {"text": ["red", "blue"], "label": ["1", "2"]}, "answerKey": "2"},
        {"prompt": "Sky?", "choices": ["red", "blue"], "answer": "B"},
        {"question": "Sky?", "answer": "blue"},
        {"instruction": "Sky?", "input": "", "output": "blue"},
    ],
)
def test_layouts_of_questions(load_rows, row):
    valset = load_rows([row])
    assert (valset.texts(), scored_texts(valset)) == (["Sky? blue"], [" blue"])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'{"text": "a b"}\n{"text": \n', "row 2 is not JSON"),
        ("a.jsonl", b'{"body": "a b"}', "row 1: it has the fields"),
        ("a.jsonl", b'{"text": ["a"]}', "text must be text"),
        ("a.jsonl", b'{"query": "a", "choices": ["b", "c"], "gold": 2}', "count gold from 0"),
        ("a.jsonl", b'{"query": "a", "choices": ["b", "c"], "gold": -1}', "count gold from 0"),
        ("a.jsonl", b'{"question": "a", "choices": ["1", "0"], "answer": "1"}', "does not name one"),
        ("a.jsonl", b'{"messages": "hello"}', "list of turns"),
        ("a.jsonl", '{"text": "é"}'.encode("cp1252"), "not UTF-8"),
        ("a.jsonl", b"", "no bytes"),
        ("a.jsonl", b'{"text": "Yes"}', "no token to score"),
        ("a.json", b'[{"text": "a b"}, {"te', "cannot be read"),
        ("a.json", b"[1]", "not an object"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-20], "cannot be read"),
        ("a.csv", b"context,continuation\na,b,c\n", "line 2 has 3 cells"),
        ("a.csv", b'context,continuation\na,"cut sho', "line 2 has a quoted cell"),
        ("a.json", b'[{"text": "a b", "score": NaN}]', "no NaN; write null"),
        ("a.jsonl", b"\n", "no text to score"),
        ("a.csv", b"x,y\na,b\n", "no header"),
        ("a.parquet", b"PAR1", "cannot be read"),
        ("a.xlsx", b"PK", "no known type"),
        ("a.valset", b"nonsense", "not a whole validation set"),
        ("a.zip", b"nonsense", "not a whole zip"),
    ],
)
def test_bad_files_are_refused_by_name_and_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(QuadmixError, match=cause) as refusal:
        load_valset(tmp_path / name)
    assert name in str(refusal.value)


def test_a_broken_bundle_is_refused_by_name(bundle):
    (bundle / "eval_data/my_kind/copa.jsonl").write_text('{"query": "a"}')
    with pytest.raises(QuadmixError, match=r"copa.jsonl, row 1: it has no choices"):
        load_valset(bundle)
    (bundle / "eval_data/my_kind/copa.jsonl").unlink()
    with pytest.raises(QuadmixError, match=r"copa.jsonl is missing"):
        load_valset(bundle)
    (bundle / "core.yaml").write_text("icl_tasks: [{label: a}]")
    with pytest.raises(QuadmixError, match="not a list of tasks"):
        load_valset(bundle)


def test_only_assistant_turns_are_scored(load_rows):
    turns = [
        {"role": "system", "content": "system words"},
        {"role": "user", "content": "user words"},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "look"}]},
        {"role": "tool", "content": "tool words"},
        {"role": "Assistant", "content": [{"type": "text", "text": "First reply"}]},
        {"role": "assistant", "content": "Second reply"},
    ]
    valset = load_rows([{"messages": turns}])
    assert valset.texts() == ["First reply", "Second reply"]
    assert valset.passage[0] == valset.passage[1] and len(set(valset.ids())) == 2


@pytest.mark.parametrize("name", ["gpteacher_sharegpt.jsonl", "glaive_toolcall_en_demo.json", "kto_en_demo.json"])
def test_real_chats(shared_data, tokenizer, name):
    path = shared_data / "chat" / name
    text = path.read_text(encoding="utf-8")
    rows = json.loads(text) if name.endswith(".json") else map(json.loads, text.strip().split("\n"))
    turns = [turn for row in rows for turn in row.get("conversations") or row["messages"]]
    replies = [t.get("value", t.get("content")) for t in turns if t.get("from", t.get("role")) in ("gpt", "assistant")]
    tokens, offsets = tokenizer.encode(replies)
    expected = [tokenizer.text(tokens[a:b][:2048]) for a, b in pairwise(offsets) if b - a > 1]
    valset = load_valset("openhermes", openhermes_file=path, source="local")
    assert valset.texts() == expected == load_valset(path).texts()
    assert len(valset) + valset.metadata["dropped"] == len(replies)
    assert valset.scored.sum() == len(valset.tokens) - len(valset)


def test_a_json_array_streams(tmp_path):
    path = tmp_path / "chats.json"
    path.write_text(json.dumps([row | {"padding": "x" * 4000} for row in chats(5000)]))
    draw(islice(read_items(path, "chats"), 5), 10, 0)  # loads the kernels
    tracemalloc.start()
    drawn = draw(read_items(path, "chats", sources=False), 10, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert drawn.available == {"chats": 5000} and peak < path.stat().st_size / 8


def test_several_sets_are_joined(tmp_path, bundle):
    mine = write_jsonl(tmp_path / "mine.jsonl", [{"task": "copa", "text": "a b"}, {"text": "c d"}])
    valset = load_valset(["core", mine, mine], eval_bundle=bundle)
    assert valset.tasks == ("core:copa", "jeopardy", "winograd", "mine:copa", "mine")
    assert len(set(valset.ids())) == 37
    assert scored_texts(valset.with_tasks(["mine", "mine:copa"])) == [" b", " d"]


def test_spellings_of_a_task_are_one_task(load_rows):
    assert load_rows([{"task": name, "text": "a b"} for name in ("Café", "CAFE\u0301", " café. ")]).tasks == ("Café",)


def test_a_folders_files_are_tasks(tmp_path):
    for name in ("a", "b"):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": f"{name} text"}])
    assert load_valset(tmp_path).tasks == ("a", "b")
    (tmp_path / "c.jsonl").touch()
    with pytest.raises(QuadmixError, match=r"c\.jsonl has no bytes"):
        load_valset(tmp_path)


@pytest.mark.parametrize("other", ["more/b.jsonl", "b.jsonl.xz", "b.xlsx"])
def test_data_in_a_folder_is_read_or_refused_by_name(tmp_path, other):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "a text"}])
    for name in ("README.md", "a.jsonl.md5", "more/plot.png", ".cache/b.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    assert load_valset(tmp_path).tasks == ("a",)
    (tmp_path / other).write_text("{}")
    for read in (load_valset, protected_texts):
        with pytest.raises(QuadmixError, match=f"would not be read.*{other}"):
            read(tmp_path)


def test_a_built_set_does_not_hide_the_other_files_of_its_folder(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "a text"}])
    quadmix.build_valset(source, output_dir=tmp_path / "sets")
    assert load_valset(tmp_path).tasks == ("a",)
    quadmix.build_valset(source, output_dir=tmp_path, format=["valset", "parquet"])
    assert load_valset(tmp_path).tasks == ("a",)
    write_jsonl(tmp_path / "b.jsonl", [{"text": "b text"}])
    with pytest.raises(QuadmixError, match=r"would not be read.*b\.jsonl"):
        protected_texts(tmp_path)


def test_no_part_of_a_turn_is_dropped_or_crashes_the_reader(load_rows):
    def chat(*parts):
        return [{"messages": [{"role": "assistant", "content": list(parts)}]}]

    assert load_rows(chat("One, ", {"type": "image"}, {"type": "text", "text": "two"})).texts() == ["One, two"]
    with pytest.raises(QuadmixError, match="row 1: each part of a turn must be text, not dict"):
        load_rows(chat({"type": "text", "text": {"value": "One"}}))
