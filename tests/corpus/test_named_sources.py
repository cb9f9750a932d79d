"""A corpus of named sources, each with a layout of its own."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml

import quadmix
from benchmarks.studies.planted import write_planted
from quadmix.cli import parse
from quadmix.config.commands import RunConfig
from quadmix.config.saving import command_line, saved_values, to_yaml
from quadmix.corpus.describe import describe_corpus
from quadmix.corpus.index import index_corpus
from quadmix.corpus.pool import build_pool
from quadmix.corpus.spec import CorpusSpec
from quadmix.errors import QuadmixError
from quadmix.execution import LocalExecutor
from quadmix.recipe.recipe import Recipe
from quadmix.reporting.census import take_census
from quadmix.reporting.charts import weights_of
from quadmix.selection.streaming import select_corpus
from tests.corpus.samples import documents, domains, rows_of, save
from tests.terminal import printed

WEB = [{"id": row["id"], "text": row["text"], "score": row["score"], "source": "mine"} for row in documents(30)]
BOOKS = [{"content": row["text"], "kind": row["source"], "id": n} for n, row in enumerate(documents(20, 1))]
NOTES = [row["text"] for row in documents(5, 2)]
TEXTS = ["text", "content"]


@pytest.fixture
def corpus(tmp_path):
    save(tmp_path / "data/web/0.parquet", WEB)
    save(tmp_path / "data/books/old/0.jsonl.gz", BOOKS)
    for number, text in enumerate(NOTES):
        save(tmp_path / f"data/notes/{number}.md", text)
    for name in ("README.md", "get.py", "web/README.md", "assets/logo.png"):
        save(tmp_path / "data" / name, "Some words.")
    return tmp_path / "data"


def indexed(*corpus, **options):
    config = RunConfig(corpus=corpus, **{"text": TEXTS} | options)
    return index_corpus(describe_corpus(config.corpus, **config.layout()), LocalExecutor(1))


def written(result):
    return [row for file in sorted(Path(result["path"]).glob("*.parquet")) for row in pq.read_table(file).to_pylist()]


def test_each_folder_is_a_domain_and_each_row_says_where_it_came_from(corpus):
    index = indexed(corpus, by_folder=True)
    rows = rows_of(index)
    assert domains(index) == [row["quadmix_source"] for row in rows] == ["books"] * 20 + ["notes"] * 5 + ["web"] * 30
    assert [row["text"] for row in rows] == [row["content"] for row in BOOKS] + NOTES + [row["text"] for row in WEB]
    assert [row["quadmix_file"] for row in rows[19:26]] == [
        "old/0.jsonl.gz",
        *(f"{n}.md" for n in range(5)),
        "0.parquet",
    ]
    assert set(rows[0]) == {"text", "kind", "id", "score", "source", "quadmix_source", "quadmix_file"}
    assert (rows[0]["id"], rows[0]["source"], rows[-1]["source"]) == ("0", None, "mine")
    assert CorpusSpec.from_json(json.loads(json.dumps(index.spec.to_json()))) == index.spec


def test_every_way_of_naming_sources_gives_the_same_corpus(corpus):
    paths = {name: corpus / name for name in ("web", "notes", "books")}
    expected = rows_of(indexed(corpus, by_folder=True))
    assert rows_of(indexed(source=[f"{name}={path}" for name, path in paths.items()])) == expected
    assert rows_of(indexed(*paths.values(), by_folder=True)) == rows_of(indexed(sources=paths)) == expected
    entries = [{"name": name, "path": [path]} for name, path in paths.items()]
    assert rows_of(indexed(sources=[*entries[:2], entries[2] | {"text": "content"}], text=None)) == expected


def test_a_sources_own_domains_carry_its_name(corpus):
    save(corpus / "more/0.csv", [{"text": "a", "kind": "web"}, {"text": "b", "kind": ""}])
    expected = ("books/books", "books/code", "books/web", "more", "more/web", "notes", "web")
    assert indexed(corpus, by_folder=True, domain="kind").domains == expected
    assert indexed(corpus, by_folder=True, sources={"web": {"domain": "source"}}).domains[-1] == "web/mine"


def test_a_text_column_is_renamed_without_loss(corpus):
    save(corpus / "mail/0.jsonl", [{"text": "subject", "body": {"plain": "the letter"}}])
    row = rows_of(indexed(corpus, by_folder=True, sources={"mail": {"text": "body.plain"}}))[20]
    assert (row["text"], row["original_text"]) == ("the letter", "subject")


def test_a_score_that_a_source_lacks_is_absent_and_not_missing(corpus, tmp_path):
    save(corpus / "web/1.parquet", [WEB[0] | {"text": "no score", "score": float("nan")}])
    flat = quadmix.annotate(corpus, tmp_path / "flat", by_folder=True, text=TEXTS, domains=2, workers=1)["path"]
    for index in (indexed(corpus, by_folder=True, quality="score"), indexed(flat, domain="cluster", quality="score")):
        assert index.missing_scores.tolist() == [1]
        table = build_pool(index, tmp_path / "pool", LocalExecutor(1), start=0, stop=1, seed=0).table
        assert table.absent[:, 0].tolist() == [True] * 25 + [False] * 31
        assert np.isnan(table.scores[:, 0]).tolist() == [True] * 25 + [False] * 30 + [True]


def test_columns_of_different_names_can_be_one_criterion(corpus):
    sources = {"web": {"quality": {"edu": "score"}}, "books": {"quality": {"edu": "id"}}}
    index = indexed(corpus, by_folder=True, sources=sources)
    assert index.criteria == ("edu",) and index.table(0).scores[:, 0].tolist() == list(range(20))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"by_folder": False}, r"0\.md.*--by-folder"),
        ({"text": "text"}, r"0\.jsonl\.gz has no column 'text'.*'content'"),
        ({"quality": "scor"}, "No source has a column 'scor'"),
        ({"domain": "kinds"}, "No source has a column 'kinds'"),
        ({"sources": {"books": {"quality": "score"}}}, r"0\.jsonl\.gz has no column 'score'"),
        ({"sources": {"books": {"txt": "content"}}}, "'books' has the key 'txt'.*Did you mean 'text'"),
        ({"sources": {"books": {"domain": ["a", "b"]}}}, "'books' has a value of the wrong kind"),
        ({"sources": {"boks": {"text": "content"}}}, "'boks' has no path.*Did you mean 'books'"),
        ({"sources": {"books": {"quality": "id:low"}, "web": {"quality": "id"}}}, "points the other way"),
        ({"source": "web={}/notes"}, "Two sources are called 'web'"),
        ({"source": "again={}/web"}, "is in both 'again' and 'web'"),
        ({"source": "{}/web"}, "NAME=PATH"),
        ({"source": "a/b={}/web"}, "cannot name a source"),
    ],
)
def test_a_fault_in_the_sources_is_named(corpus, options, cause):
    options = {name: value.format(corpus) if name == "source" else value for name, value in options.items()}
    with pytest.raises(QuadmixError, match=cause):
        indexed(corpus, **{"by_folder": True} | options)


def test_a_shard_outside_every_folder_is_refused(corpus):
    save(corpus / "loose.jsonl", WEB)
    with pytest.raises(QuadmixError, match=r"lie in none.*loose\.jsonl"):
        indexed(corpus, by_folder=True)


def test_a_sample_of_shards_leaves_out_no_source(corpus):
    save(corpus / "web/1.parquet", WEB)
    assert indexed(corpus, by_folder=True, max_shards=1).domain_documents.tolist() == [20, 5, 30]


def test_inspect_guesses_flags_that_work(corpus):
    flags = quadmix.inspect(corpus, workers=1).flags
    assert flags == "--by-folder --text text --text content --quality score"
    assert json.loads(printed(["inspect", str(corpus), *flags.split(), "--json"]))["documents"] == 55
    for file in corpus.glob("notes/*"):
        file.unlink()
    assert quadmix.inspect(corpus, workers=1).flags == flags


def test_a_recipe_remembers_the_sources_columns(corpus, tmp_path):
    options = {"by_folder": True, "sources": {"books": {"text": "content", "domain": "kind"}}, "quality": "score"}
    recipe = Recipe(("books/books", "books/code", "books/web", "notes", "web"), ("score",), 1, 0, 0, 0, 1)
    first = quadmix.sample(corpus, corpus / "first", recipe=recipe, workers=1, **options)
    assert len(written(first)) == 55
    assert written(quadmix.sample(corpus, tmp_path / "b", recipe=first["recipe"], workers=1)) == written(first)
    named = {name: corpus / name for name in ("web", "notes", "books")}
    assert written(quadmix.sample(source=named, output=tmp_path / "c", recipe=first["recipe"])) == written(first)


@pytest.mark.parametrize("domain", [None, "kind"])
def test_annotates_printed_command_keeps_the_domains(corpus, tmp_path, domain):
    result = quadmix.annotate(corpus, tmp_path / "out", by_folder=True, text=TEXTS, domain=domain, workers=1)
    before, after = indexed(corpus, by_folder=True, domain=domain), indexed(result.path, **result.run_options)
    assert domains(after) == domains(before)
    assert [row["quadmix_file"] for row in rows_of(after)] == [row["quadmix_file"] for row in rows_of(before)]


def test_annotate_like_keeps_the_sources(corpus, tmp_path):
    first = quadmix.annotate(corpus, tmp_path / "A", by_folder=True, text=TEXTS, workers=1)
    assert written(quadmix.annotate(corpus, tmp_path / "B", like=first.path, workers=1)) == written(first)


def test_a_sources_share_is_divided_among_its_domains(corpus, tmp_path):
    options = {"by_folder": True, "text": TEXTS, "domain": "kind", "workers": 1}
    result = quadmix.sample(corpus, tmp_path / "out", recipe={"Books": 0.7, "web": 0.3}, **options)
    sizes = {name: row.tokens_before for name, row in result.domains.items() if name.startswith("books/")}
    expected = {name: 0.7 * size / sum(sizes.values()) for name, size in sizes.items()} | {"notes": 0, "web": 0.3}
    assert len(sizes) == 3 and result.recipe["shares"] == pytest.approx(expected)
    with pytest.raises(QuadmixError, match="no documents in 'books'"):
        quadmix.sample(corpus, tmp_path / "out", recipe={"books": 0.7, "books/web": 0.3}, **options)


def test_weights_and_examples_keep_their_origin_through_annotate(corpus, tmp_path):
    flat = quadmix.annotate(corpus, tmp_path / "A", by_folder=True, text=TEXTS, workers=1)
    origins = [(row["quadmix_source"], row["quadmix_file"]) for row in written(flat)]
    for number, (path, options) in enumerate([(corpus, {"by_folder": True}), (flat.path, {"domain": flat.domain})]):
        options |= {"text": TEXTS, "recipe": {"web": 1}, "format": "weights", "workers": 1}
        rows = written(quadmix.sample(path, tmp_path / str(number), **options))
        assert [(row["quadmix_source"], row["quadmix_file"]) for row in rows] == origins
    index, executor = indexed(flat.path, domain=flat.domain, quality=["score", "word_share"]), LocalExecutor(1)
    recipe = Recipe(index.domains, index.criteria, 1, 0, 0.5, 0, 0)
    census = take_census(index, select_corpus(index, recipe, executor, tmp_path, tokens=None, seed=0), executor, 0)
    assert census["examples"] and {(each["source"], each["source_file"]) for each in census["examples"]} <= set(origins)
    evidence = census | {"recipe": recipe.to_json()}
    assert [list(weights_of(evidence, name)) for name in ("books", "web")] == [["word_share"], ["score", "word_share"]]


def test_sources_are_saved_with_absolute_paths_and_without_secrets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sources = {"path": {"path": "a", "text": "path"}, "b": "https://me:secret@example.org/b.jsonl"}
    config = RunConfig.load({"output": "o", "sources": sources, "source": ["c=c", "c=s3://me:secret@bucket/c"]})
    saved = saved_values(config)
    assert saved["source"] == {"c": [str(tmp_path / "c"), "s3://bucket/c"]}
    assert saved["sources"]["path"] == {"path": str(tmp_path / "a"), "text": "path"}
    line, text = command_line("run", config), to_yaml("run", config)
    assert "secret" not in line + text
    words = shlex.split(line.partition("&&")[2].replace("\\\n", ""))
    for again in (
        RunConfig.load({name: value for name, value in parse(words[1:])[1].items() if name != "json"}),
        RunConfig(**yaml.safe_load(text)),
    ):
        assert [saved_values(again)[name] for name in ("source", "sources")] == [saved["source"], saved["sources"]]


def test_a_run_on_sources_can_be_rescored_and_repeated(tmp_path):
    options = write_planted(tmp_path, documents=400)
    for row in documents(200, 3):
        save(tmp_path / f"pages/{row['id']}.md", row["text"])
    sources = {"planted": {"path": options["corpus"], "quality": "signal"}, "<pages>": tmp_path / "pages"}
    sizes = {"tokens": "4k", "proxy_tokens": "1k", "proxies": 2, "verdict_seeds": 3, "quick": True}
    machine = {"device": "cpu", "workers": 1}
    first = quadmix.run(sources=sources, val_set=options["val_set"], output=tmp_path / "run", **sizes, **machine)
    again = quadmix.rescore(tmp_path / "run", tmp_path / "again", objective="tasks", **machine)
    for result in (first, again):
        assert result["corpus"]["documents"] == 600
        assert re.search(r"&lt;pages&gt;.{0,60}3-\d+\.md", Path(result["report"]).read_text(encoding="utf-8"))
    rows = written({"path": first["dataset"]})
    assert {row["quadmix_source"] for row in rows} <= set(sources)
    saved = tmp_path / "run/config.yaml"
    assert written(quadmix.sample(config=saved, recipe=tmp_path / "run/recipe.json", output=tmp_path / "out")) == rows
