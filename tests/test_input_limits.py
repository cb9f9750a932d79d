"""Input at a limit is read, and input past it is refused with the file and the limit."""

import json
import tracemalloc

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import quadmix
from quadmix.corpus.describe import describe_corpus
from quadmix.errors import QuadmixError
from quadmix.io import input_limits
from quadmix.io.input_limits import COLUMNS, CRITERIA, LABELS, NESTING, JsonDepth
from quadmix.io.tables import delimited, jsonl
from quadmix.mixtures.tables import Sheet
from quadmix.recipe.recipe import Recipe, load_recipe
from quadmix.valset.rows import read_items
from tests.corpus.samples import index_of, save

READERS = {
    "corpus": lambda path: index_of(path, domain=None, quality=()),
    "target": lambda path: list(read_items(path, "task")),
    "recipe": load_recipe,
    "runs": lambda path: Sheet.read(path).numbers(0),
}


def nested(depth, opening="[", closing="]"):
    return f'{{"text": "a b", "deep": {opening * (depth - 1)}1{closing * (depth - 1)}}}'


@pytest.mark.parametrize("depth", [NESTING + 1, 100_000])
@pytest.mark.parametrize("brackets", [("[", "]"), ('{"a": ', "}")])
@pytest.mark.parametrize("name", ["corpus.jsonl", "target.jsonl", "target.json", "recipe.json"])
def test_deep_nesting_is_refused(tmp_path, name, brackets, depth):
    path = save(tmp_path / name, nested(depth, *brackets))
    with pytest.raises(QuadmixError, match=f"{name}.*limit of {NESTING} levels"):
        READERS[path.stem](path)


@pytest.mark.parametrize("brackets", [("[", "]"), ('{"a": ', "}")])
def test_the_deepest_row_that_is_allowed_reaches_the_output(tmp_path, brackets):
    row = nested(NESTING, *brackets)
    everything = Recipe(("all",), (), 0, 0, 1, 0, 0)
    result = quadmix.sample(save(tmp_path / "a.jsonl", row), recipe=everything, output=tmp_path / "out")
    assert pq.read_table(result["path"]).to_pylist() == [json.loads(row)]
    assert len(READERS["target"](save(tmp_path / "a.json", f"[{row}]"))) == 1


_WORDS = st.text('[]{}"\\a\n', max_size=6)
_JSON = st.recursive(_WORDS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_WORDS, inner, max_size=3))


def depth_of(value):
    if isinstance(value, str):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(_JSON, st.integers(1, 9))
def test_depth_is_exact_wherever_the_pieces_are_cut(value, size):
    data = json.dumps([value]).encode()

    def follow(levels_left):
        depth = JsonDepth(NESTING - levels_left)
        for start in range(0, len(data), size):
            depth.feed(data[start : start + size])

    follow(depth_of([value]))
    with pytest.raises(ValueError, match="nested"):
        follow(depth_of([value]) - 1)


@pytest.mark.parametrize(
    ("name", "opening"),
    [
        *((name, '{"text": "') for name in ("corpus.jsonl.gz", "target.jsonl", "target.json", "recipe.json")),
        *((name, 'text,id\na,1\n"') for name in ("corpus.csv", "target.csv", "runs.csv")),
        ("target.txt", ""),
    ],
)
def test_an_endless_row_is_refused_long_before_its_end(tmp_path, monkeypatch, name, opening):
    read = READERS[name.partition(".")[0]]
    READERS["corpus"](save(tmp_path / "warm.csv", "text\na"))
    monkeypatch.setattr(input_limits, "ROW_BYTES", 100_000)
    monkeypatch.setattr("quadmix.io.spreadsheet.HEAD_BYTES", 10_000)
    for module in (delimited, jsonl):
        monkeypatch.setattr(module, "BLOCK_BYTES", 10_000)
    path = save(tmp_path / name, opening + "word " * 4_000_000)
    tracemalloc.start()
    with pytest.raises(QuadmixError, match=f"{name}.*limit of 0.1 MB"):
        read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5_000_000


@pytest.mark.parametrize("kind", ["corpus", "target"])
def test_a_parquet_text_past_the_limit_is_refused(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(input_limits, "ROW_BYTES", 1000)
    assert READERS[kind](save(tmp_path / "a.parquet", [{"text": "a " * 500}]))
    with pytest.raises(QuadmixError, match=r"b\.parquet.*limit"):
        READERS[kind](save(tmp_path / "b.parquet", [{"text": "a " * 501}]))


def test_a_column_of_urls_is_no_domain(tmp_path, monkeypatch):
    rows = [{"text": "a", "url": f"example.org/{number}"} for number in range(10 * LABELS)]
    assert len(index_of(save(tmp_path / "a.parquet", rows[:LABELS]), domain="url", quality=()).domains) == LABELS
    with pytest.raises(QuadmixError, match=rf"b\.parquet: column 'url' has over {LABELS:,}"):
        index_of(save(tmp_path / "b.parquet", rows), domain="url", quality=())
    with pytest.raises(QuadmixError, match=f"more tasks than the limit of {LABELS:,}"):
        READERS["target"](save(tmp_path / "c.jsonl", [row | {"task": row["url"]} for row in rows[: LABELS + 1]]))
    cells = ",".join(map(str, range(LABELS + 1)))
    with pytest.raises(QuadmixError, match=f"up to {LABELS:,} domains"):
        READERS["runs"](save(tmp_path / "d.csv", f"run,{cells}\na,{cells}\n"))


def test_keys_that_differ_in_every_row_are_refused_before_they_fill_the_memory(tmp_path, monkeypatch):
    parsed, parse = [], jsonl._Parser._parse
    monkeypatch.setattr(jsonl._Parser, "_parse", lambda *all: (parsed.append(all[-1]), parse(*all))[1])
    path = save(tmp_path / "a.jsonl", [{"text": "a", "links": {f"to {row}": 1}} for row in range(2 * COLUMNS)])
    with pytest.raises(QuadmixError, match=rf"a\.jsonl.*limit of {COLUMNS:,}"):
        READERS["corpus"](path)
    assert parsed == [COLUMNS + 1]


def test_too_many_criteria_or_domains_are_refused(tmp_path):
    names = [f"name {number}" for number in range(LABELS + 1)]
    path = save(tmp_path / "a.csv", "text\na")
    assert len(describe_corpus(path, quality=names[:CRITERIA]).quality) == CRITERIA
    with pytest.raises(QuadmixError, match=f"up to {CRITERIA}"):
        describe_corpus(path, quality=names[: CRITERIA + 1])
    for domains, criteria, limit in ((names, ["a"], LABELS), (["a"], names[: CRITERIA + 1], CRITERIA)):
        with pytest.raises(QuadmixError, match=f"limit of {limit:,}"):
            Recipe.from_json(Recipe(domains, criteria, 1, 0, 1, 0, 0).to_json())
