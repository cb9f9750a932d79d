import json
import shlex
import subprocess
import sys
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import quadmix
from benchmarks.plain import annotating as plain
from quadmix.annotators import survey, write
from quadmix.errors import QuadmixError
from quadmix.execution import LocalExecutor
from quadmix.io.tables import jsonl, parquet
from quadmix.io.tables.files import stat_all
from quadmix.recipe.recipe import Recipe
from tests.annotators.topics import documents, sentence
from tests.corpus.samples import save

STATISTICS = ["word_share", "sentence_share", "unrepeated_share"]


def rows_in(folder):
    return pq.read_table(sorted(folder.glob("*.parquet"))).to_pylist()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


@pytest.fixture
def small_pieces(monkeypatch):
    for module in (jsonl, parquet):
        monkeypatch.setattr(module, "BLOCK_BYTES", 3000)
    for name in ("PIECE_BYTES", "MODEL_PIECE_BYTES", "LARGEST_PIECE_BYTES"):
        monkeypatch.setattr(survey, name, 5000)


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.jsonl.gz", "a.csv"])
def test_every_row_keeps_its_place_and_columns(tmp_path, small_pieces, name):
    rows = documents(150)
    result = quadmix.annotate(save(tmp_path / name, rows, row_group_size=10), tmp_path / "out", domains=3)
    found = rows_in(tmp_path / "out")
    assert (result["domain"], result["quality"], result["documents"]) == ("cluster", STATISTICS, 150)
    assert len(result["files"]) > 1 or name == "a.csv"
    assert result["domains"] == Counter(row["cluster"] for row in found)
    assert len({(row["topic"], row.pop("cluster")) for row in found}) == 3
    assert found == [pytest.approx(row | plain.statistics(row["text"])) for row in rows]


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.jsonl.gz", "a.csv"])
def test_a_models_small_pieces_hold_each_row_once(tmp_path, monkeypatch, name):
    monkeypatch.setattr(survey, "MODEL_PIECE_BYTES", 1000)
    rows = documents(60)
    rows[7]["text"] *= 50
    shards, executor = stat_all([str(save(tmp_path / name, rows))]), LocalExecutor(3)
    found = survey.survey_corpus(shards, "text", [], executor, tmp_path / "out", slow=True, seed=0)
    write.write_pieces(
        write.WriteJob("text", found.schema, pa.schema([]), [], tmp_path / "out"), found.pieces, executor, None
    )
    assert len(found.pieces) > 5
    assert rows_in(tmp_path / "out") == rows


def test_the_sample_is_spread_over_sorted_shards_of_unequal_size(tmp_path, small_pieces, monkeypatch):
    monkeypatch.setattr(survey, "SAMPLE_TEXTS", 400)
    spans = [range(0, 3000), range(3000, 3200), range(3200, 4000)]
    paths = [str(save(tmp_path / f"{span[0]}.jsonl", [{"text": f"{row:04}"} for row in span])) for span in spans]
    found = survey.survey_corpus(stat_all(paths), "text", [], LocalExecutor(1), tmp_path, slow=False, seed=0)
    assert len(sampled := set(map(int, found.sample.to_pylist()))) == 400
    assert np.bincount(np.array([*sampled]) // 1000).tolist() == pytest.approx([100] * 4, abs=30)


def test_shards_that_disagree_get_one_schema_and_blank_texts_get_nulls(tmp_path):
    save(tmp_path / "in" / "a.jsonl", [{"text": "Red fox.", "n": 1}, {"text": " \n"}, {"n": 2}])
    save(tmp_path / "in" / "b.jsonl", '\ufeff{"Text": "Red hen.", "n": 0.5, "meta": {"url": "u"}}\r\n\r\n')
    save(tmp_path / "in" / "c.jsonl", "\n")
    result = quadmix.annotate(tmp_path / "in", tmp_path / "out")
    found = pq.read_table(tmp_path / "out").to_pydict()
    assert (result["documents"], result["empty"], result["domains"]) == (4, 2, {"red": 2})
    assert found["text"] == ["Red fox.", " \n", None, "Red hen."]
    assert (found["n"], found["meta"]) == ([1, None, 2, 0.5], [None, None, None, {"url": "u"}])
    assert (found["cluster"], found["sentence_share"]) == (["red", None, None, "red"], [1, None, None, 1])


def test_an_input_column_is_never_overwritten(tmp_path):
    corpus = save(tmp_path / "a.jsonl", [*documents(20), {"text": "Late.", "Cluster": "mine"}])
    with pytest.raises(QuadmixError, match=r"a\.jsonl already has a column 'Cluster'\. Give --prefix"):
        quadmix.annotate(corpus, tmp_path / "out")
    assert quadmix.annotate(corpus, tmp_path / "out", prefix="new_")["domain"] == "new_cluster"
    assert rows_in(tmp_path / "out")[-1]["Cluster"] == "mine"


@pytest.mark.parametrize("score", ["target_similarity", "target_value"])
def test_a_score_follows_the_search_part_and_ignores_the_held_out_part(tmp_path, score):
    corpus, random = save(tmp_path / "a.parquet", documents(150)), np.random.default_rng(0)
    searched = [{"text": sentence(random, "space", 30), "held_out": False} for _ in range(40)]
    scores = []
    for topic in ("food", "law"):
        held = [{"text": sentence(random, topic, 300), "held_out": True} for _ in range(40)]
        quadmix.annotate(corpus, tmp_path / topic, val_set=save(tmp_path / f"{topic}.jsonl", searched + held))
        scores.append(pq.read_table(tmp_path / topic)[score].to_numpy())
    space = np.array([row["topic"] == "space" for row in documents(150)])
    assert scores[0][space].min() > scores[0][~space].max()
    assert np.array_equal(*scores)


def test_an_interrupted_command_resumes_and_workers_change_no_byte(tmp_path, small_pieces, monkeypatch):
    corpus, written, real = save(tmp_path / "a.jsonl", documents(150)), [], write._write
    files = sum("input" in entry for entry in quadmix.annotate(corpus, tmp_path / "whole", workers=4)["files"])

    def failing_once(task, job):
        written.append(job[1].name)
        if len(written) == 3:
            raise KeyboardInterrupt
        return real(task, job)

    monkeypatch.setattr(write, "_write", failing_once)
    with pytest.raises(KeyboardInterrupt):
        quadmix.annotate(corpus, tmp_path / "out", workers=1)
    assert not contents(tmp_path / "out")
    monkeypatch.setattr(survey, "read_all", None)  # the first pass is kept too
    for _ in range(2):
        quadmix.annotate(corpus, tmp_path / "out", workers=1)
    assert len(written) == files + 1
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_other_input_or_options_replace_the_output(tmp_path, small_pieces):
    quadmix.annotate(save(tmp_path / "a.jsonl", documents(150)), tmp_path / "out")
    (tmp_path / "out" / "notes.txt").write_text("mine")
    quadmix.annotate(save(tmp_path / "a.jsonl", documents(10, 1)), tmp_path / "out")
    assert [row["id"] for row in rows_in(tmp_path / "out")] == [row["id"] for row in documents(10, 1)]
    assert quadmix.annotate(tmp_path / "a.jsonl", tmp_path / "out", domains=0)["domain"] == "topic"
    assert "cluster" not in rows_in(tmp_path / "out")[0]
    assert contents(tmp_path / "out")["notes.txt"] == b"mine"


def test_annotating_an_output_adds_to_its_flags(tmp_path):
    quadmix.annotate(save(tmp_path / "a.jsonl", documents(20)), tmp_path / "first")
    result = quadmix.annotate(tmp_path / "first", tmp_path / "second", domains=0, prefix="new_")
    assert (result["domain"], result["quality"]) == ("cluster", [*STATISTICS, *(f"new_{name}" for name in STATISTICS)])


def test_sample_reads_the_output_and_neither_command_takes_the_others_folder(tmp_path):
    corpus = save(tmp_path / "a.parquet", [row | {"score": 1} for row in documents(90)])
    result = quadmix.annotate(corpus, tmp_path / "out", domains=3)
    curve = {"weights": 1, "steepness": 20, "threshold": 0.5, "boost": 0, "floor": 0}
    recipe = Recipe(tuple(result["domains"]), tuple(result["quality"]), **curve)
    dataset = quadmix.sample(result["path"], recipe=recipe, output=tmp_path / "dataset", domain=result["domain"])
    assert {name: counts["documents_before"] for name, counts in dataset["domains"].items()} == result["domains"]
    with pytest.raises(QuadmixError, match="another command's dataset"):
        quadmix.annotate(corpus, tmp_path / "dataset")
    with pytest.raises(QuadmixError, match="another command's annotated corpus"):
        quadmix.sample(corpus, recipe=Recipe(("all",), ("score",), **curve), output=tmp_path / "out")


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"body": "a"}], {}, "has no column 'text'"),
        ([{"text": 1}], {}, "not text"),
        ([{"text": " "}], {}, "No document has any text"),
        ("\n", {}, "No document has any text"),
        ("", {}, "no bytes"),
        ('{"text": "a"}\n{"text":', {}, "record 2"),
        ([{"text": "a"}], {"domains": -1}, "--domains cannot be -1"),
        ([{"text": "a"}], {"domains": 0, "statistics": False}, "nothing to add"),
        ([{"text": "a"}], {"domains": 3, "domain_model": "nvidia"}, "Give one of them"),
        ([{"text": "a"}], {"prefix": "a.b"}, "cannot name a column"),
        ([{"text": "a"}], {"device": "tpu"}, "not a choice for --device"),
        ([{"text": "a"}], {"scorer": "owner/model"}, "Write KIND:MODEL"),
        ([{"text": "a"}], {"scorer": "fasttext:./absent.bin"}, "does not exist"),
    ],
)
def test_bad_input_is_refused_with_its_cause(tmp_path, rows, options, message):
    with pytest.raises(QuadmixError, match=message):
        quadmix.annotate(save(tmp_path / "a.jsonl", rows), tmp_path / "out", **options)
    assert not contents(tmp_path / "out")


def test_the_corpus_folder_is_not_an_output_folder(tmp_path):
    with pytest.raises(QuadmixError, match="inside the output folder"):
        quadmix.annotate(save(tmp_path / "a.parquet", documents(5)), tmp_path)


def test_the_command_ends_with_the_flags_for_run_and_needs_no_pytorch(tmp_path):
    corpus = save(tmp_path / "a.jsonl", [{"page": {"the body": row["text"]}} for row in documents(30)])
    output = tmp_path / "my corpus"
    line = [sys.executable, "-X", "importtime", "-m", "quadmix", "annotate", corpus, "--text", "page.the body"]
    finished = subprocess.run([*line, "-o", output], capture_output=True, text=True, check=True)
    manifest = json.loads((output / "_manifest.json").read_text())
    flags = ["--text", "page.the body", "--domain", "cluster", *shlex.split(" --quality ".join(["", *STATISTICS]))]
    assert shlex.split(finished.stdout.splitlines()[-1]) == ["quadmix", "run", str(output), *flags, "-o", "RUN"]
    assert shlex.split(manifest["flags"]) == flags
    assert " torch\n" not in finished.stderr
