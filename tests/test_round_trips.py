"""Whatever is written, in any format, is read back as it was."""

import csv
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

import quadmix
from quadmix.io.tables import delimited
from quadmix.io.tables.batches import Request, read_all
from quadmix.io.tables.files import stat
from quadmix.recipe.recipe import Recipe, load_recipe, save_recipe
from quadmix.valset.load import load_valset
from tests.corpus.samples import as_csv, save
from tests.dataset.test_formats import files, megatron_documents, olmo_documents
from tests.valset.samples import documents, write_jsonl

PIECES = [
    "a",
    "river",
    " ",
    "\n",
    "\r\n",
    "\t",
    ",",
    ";",
    "|",
    '"',
    "\\",
    "é",
    "你",
    "🙂",
    "\0",
    "\u2028",
    "<|endoftext|>",
]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=12).map("".join)
NUMBERS = st.floats(0, allow_infinity=False)


def examples(count):
    return settings(max_examples=count, derandomize=True, deadline=None, database=None)


@st.composite
def recipes(draw):
    domains, criteria = (draw(st.lists(st.text(max_size=5), min_size=n, max_size=4, unique=True)) for n in (1, 0))
    weights = [[draw(NUMBERS) for _ in criteria] for _ in domains]
    curves = [[draw(NUMBERS) for _ in domains] for _ in range(4)]
    return Recipe(domains, criteria, weights, *curves, draw(st.floats(1, 100)), draw(st.booleans()))


@examples(40)
@given(recipes())
def test_a_recipe_keeps_every_name_and_every_bit(tmp_path_factory, recipe):
    path = tmp_path_factory.mktemp("recipe") / "recipe.json"
    save_recipe(recipe, path)
    again = load_recipe(path)
    for name in ("domains", "criteria", "weights", "curves", "max_repeats", "scale_floor"):
        assert np.array_equal(getattr(again, name), getattr(recipe, name))


@pytest.mark.parametrize("format", ["valset", "pt", "parquet"])
@examples(12)
@given(
    st.lists(st.tuples(st.sampled_from(["a", "b é"]), st.just("") | TEXTS, TEXTS), max_size=12),
    st.sampled_from(["continuation", "whole"]),
    st.integers(2, 30),
)
def test_a_validation_set_keeps_its_tokens_mask_tasks_and_split(tmp_path_factory, format, rows, strategy, block_size):
    folder, names = tmp_path_factory.mktemp("set"), ("task", "context", "continuation")
    path = write_jsonl(folder / "a.jsonl", [dict(zip(names, row, strict=True)) for row in [("a", "So", "it"), *rows]])
    # Parquet holds text, and a cut between tokens may fall inside a character.
    options = {"strategy": strategy} | ({} if format == "parquet" else {"block_size": block_size})
    written = quadmix.build_valset(path, format=format, output_dir=folder / "out", **options)["path"]
    original, again = load_valset(path, **options), load_valset(written, **options)
    assert documents(again) == documents(original)
    assert [again.tasks[task] for task in again.task] == [original.tasks[task] for task in original.task]
    assert again.held_out.tolist() == original.held_out.tolist()


@pytest.fixture(scope="module")
def reference(tokenizer):
    reference = tokenizers.Tokenizer.from_file(str(tokenizer.path))
    reference.encode_special_tokens = True  # a text that spells one stays text
    return reference


@examples(8)
@given(st.lists(TEXTS, min_size=20, max_size=40), st.integers(1, 3))
def test_every_output_format_holds_each_copy_of_each_document(tmp_path_factory, reference, texts, copies):
    folder = tmp_path_factory.mktemp("formats")
    texts = [f"{text}{row}" for row, text in enumerate(texts)]
    corpus = save(folder / "a.parquet", pa.table({"text": texts, "id": range(len(texts))}))

    def written(format, suffix):
        recipe = Recipe(("all",), (), 0, 0, 0, 0, copies)
        return files(quadmix.sample(corpus, recipe=recipe, output=folder / format, format=format, workers=1), suffix)

    lines = b"".join(map(Path.read_bytes, written("jsonl", ".jsonl"))).splitlines()
    assert Counter(json.loads(line)["text"] for line in lines) == Counter(texts * copies)
    assert Counter(pq.read_table(written("parquet", ".parquet"))["text"].to_pylist()) == Counter(texts * copies)
    pieces = pq.read_table(written("nanochat", ".parquet"))["text"].to_pylist()
    assert Counter("".join(pieces)) == Counter("".join(texts * copies))
    expected = sorted([*reference.encode(text).ids, 0] for text in texts * copies)
    assert sorted(ids for path in written("megatron", ".idx") for ids in megatron_documents(path)) == expected
    assert sorted(ids for path in written("olmo", ".npy") for ids in olmo_documents(path, "<u2")) == expected
    weights = pq.read_table(written("weights", ".parquet")).to_pydict()
    assert (weights["id"], weights["copies"]) == (list(range(len(texts))), [copies] * len(texts))


@examples(80)
@given(
    st.lists(TEXTS.map(lambda text: text.replace("\0", "0")), min_size=1, max_size=8),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.integers(1, 60),
)
def test_a_corpus_in_csv_is_read_as_written_wherever_its_blocks_end(tmp_path_factory, texts, separator, quoting, size):
    rows = [{"text": text, "id": f"00{row}", "title": text[::-1]} for row, text in enumerate(texts)]
    content = as_csv(rows, delimiter=separator, quoting=quoting, lineterminator="\r\n")
    shard = stat(str(save(tmp_path_factory.mktemp("csv") / "a.csv", content)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "BLOCK_BYTES", size)
        marks = [mark for mark, _ in read_all(Request(shard, "text"))]
        for mark in (marks[0], marks[-1]):
            batches = read_all(Request(shard, "text", start=mark))
            assert [row for _, batch in batches for row in batch.to_pylist()] == rows[mark.row :]
