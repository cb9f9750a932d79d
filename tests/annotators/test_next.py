"""The `run` command that `annotate` prints."""

import shlex
import sys

import pytest

import quadmix
from benchmarks.studies.planted import write_planted
from quadmix.config.commands import RunConfig
from quadmix.errors import QuadmixError
from tests.corpus.samples import documents, save
from tests.terminal import printed


def test_the_printed_command_searches_for_the_same_target(tmp_path, monkeypatch):
    planted = write_planted(tmp_path / "it's here", documents=100)
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "a.jsonl", [{"text": row["text"], "my kind": row["source"]} for row in documents(40)])
    target = {"val_set": [str(planted["val_set"])], "tokenizer": str(planted["tokenizer"]), "seed": 3}
    given = [
        "--val-set",
        str(planted["val_set"].relative_to(tmp_path)),
        "--tokenizer",
        target["tokenizer"],
        "--seed",
        "3",
    ]
    given += ["--val-source", "local", "--eval-bundle", "it's here", "--domain", "my kind"]
    runs = []
    monkeypatch.setattr(quadmix, "run", lambda **options: (runs.append(vars(RunConfig.load(options))), sys.exit())[0])
    for words in (["a.jsonl", "-o", "one", *given], ["one", "-o", "two", "--domains", "0", "--prefix", "new_"]):
        shown = printed(["annotate", *words])
        with pytest.raises(SystemExit):
            printed(shlex.split(shown.splitlines()[-1])[1:])
        assert {name: runs[-1][name] for name in target} == target
        assert (runs[-1]["val_source"], str(runs[-1]["eval_bundle"])) == ("local", str(tmp_path / "it's here"))
        assert runs[-1]["domain"] == "my kind" and "target_similarity" in runs[-1]["quality"]
    assert len(runs) == 2


def test_the_corpus_s_own_domain_is_guessed_named_or_refused(tmp_path):
    corpus = save(tmp_path / "a.jsonl", documents(40))
    assert quadmix.annotate(corpus, tmp_path / "guessed", domains=0)["run_options"]["domain"] == "source"
    both = quadmix.annotate(corpus, tmp_path / "both", domain="id", domains=2)
    assert both["domain"] == "id" and "cluster" not in both["quality"] and len(both["domains"]) > 1
    assert not quadmix.annotate(corpus, tmp_path / "own", domain="source")["domains"]
    with pytest.raises(QuadmixError, match="no column 'sauce'"):
        quadmix.annotate(corpus, tmp_path / "wrong", domain="sauce")


def test_a_target_s_column_mapping_is_used_and_passed_on(tmp_path):
    target = save(tmp_path / "t.jsonl", [{"frage": row["id"], "antwort": row["text"]} for row in documents(20, 1)])
    mapping = {"context": "frage", "continuation": "antwort"}
    result = quadmix.annotate(
        save(tmp_path / "a.csv", documents(9)), tmp_path / "out", val_set=target, val_column=mapping
    )
    assert result["run_options"]["val_column"] == mapping
    assert "--val-column context=frage --val-column continuation=antwort" in result["flags"]
