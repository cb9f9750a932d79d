"""Sets on disk: the product's own format, the .pt exchange format, Parquet and the card."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import yaml

from quadmix import build_valset, valset_info
from quadmix.errors import QuadmixError
from quadmix.valset import store
from quadmix.valset.load import load_valset
from tests.valset.samples import chats, documents, published_pt, saved, scored_texts, write_jsonl

PAIRS = [(f"Lamp {n} broke, so ", "room went dark.") for n in range(10)]


@pytest.mark.parametrize("strategy", ["continuation", "whole"])
@pytest.mark.parametrize("format", ["valset", "pt", "parquet"])
def test_round_trip(tmp_path, bundle, format, strategy):
    result = build_valset("core", eval_bundle=bundle, format=format, strategy=strategy, output_dir=tmp_path / "out")
    original = load_valset("core", eval_bundle=bundle, strategy=strategy)
    again = load_valset(result["path"], strategy=strategy if format == "parquet" else None)
    assert documents(again) == documents(original)
    assert (again.tasks, again.categories) == (original.tasks, original.categories)
    assert again.held_out.tolist() == original.held_out.tolist()
    assert format == "parquet" or again.ids() == original.ids()
    assert (result["documents"], result["scored_tokens"]) == (35, original.scored.sum())


def test_the_first_stored_version_still_opens():
    valset = store.read_valset(Path(__file__).with_name("version1.valset"))
    assert (valset.ids(), scored_texts(valset)) == (["geo/1", "sums/2"], [" Paris", " 2"])


def test_a_newer_version_is_refused(tmp_path, bundle, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(store, "VERSION", 99)
        store.save_valset(load_valset(bundle), tmp_path / "new.valset")
    with pytest.raises(QuadmixError, match="newer quadmix"):
        load_valset(tmp_path / "new.valset")


def test_pt_files_have_the_documented_names_and_layout(tmp_path, bundle):
    file = write_jsonl(tmp_path / "chats.jsonl", chats(7))
    build_valset("core", eval_bundle=bundle, format="pt", output_dir=tmp_path)
    build_valset("openhermes", input=file, val_source="local", format="pt", block_size=64, output_dir=tmp_path)
    core = torch.load(tmp_path / "core_22tasks_tokenized.pt")
    hermes = torch.load(tmp_path / "openhermes_10k_assistant_tokenized.pt")
    assert set(core) == {"token_ids", "loss_mask", "task_labels", "metadata"} == {*hermes, "task_labels"}
    assert "task_labels" not in hermes and core["task_labels"] == ["copa"] * 10 + ["jeopardy"] * 20 + ["winograd"] * 5
    for content, shape, strategy in (
        (core, (35, 2048), "continuation_only"),
        (hermes, (7, 64), "assistant_only_all_tokens"),
    ):
        assert (content["token_ids"].dtype, content["loss_mask"].dtype) == (torch.int64, torch.bool)
        assert content["token_ids"].shape == content["loss_mask"].shape == shape
        assert (content["metadata"]["tokenizer"], content["metadata"]["strategy"]) == ("gpt-neox-20b", strategy)
        assert content["metadata"]["source"]
    assert torch.equal(hermes["loss_mask"], hermes["token_ids"] != 0)


def test_a_published_pt_is_kept_as_it_is_and_its_faults_are_named(tmp_path):
    path = tmp_path / "theirs_tokenized.pt"
    pairs = [*PAIRS, *[(f"{word}? Answer: ", f") {word}") for word in ("Ann", "Bob", "Cy")], ("nothing scored", "")]
    path.write_bytes(published_pt(pairs, ["copa"] * 10 + ["lsat"] * 4))
    valset = load_valset(path)
    assert scored_texts(valset)[0] == "room went dark." and valset.held_out[:10].sum() == 2
    faults = {fault["kind"]: fault["documents"] for fault in valset_info(path)["faults"]}
    assert faults == {"split_space": 13, "stray_label": 3, "unnatural_tokens": 13, "dropped": 1}
    mended = load_valset(build_valset(path, format="parquet", output_dir=tmp_path / "out")["path"])
    assert scored_texts(mended)[0] == " room went dark."
    assert len(load_valset(path, cap=5)) == 8


def test_lengths_come_from_the_mask(tmp_path):
    (tmp_path / "a.pt").write_bytes(published_pt([("a", " b<|endoftext|>"), ("", "c<|endoftext|>d")]))
    assert load_valset(tmp_path / "a.pt").texts() == ["a b<|endoftext|>", "c<|endoftext|>d"]


@pytest.mark.parametrize("format", ["valset", "pt"])
def test_another_tokenizer_gets_fresh_tokens(tmp_path, bundle, other_tokenizers, format):
    path = build_valset(bundle, format=format, output_dir=tmp_path / "out")["path"]
    other = other_tokenizers["pieces"]
    assert load_valset(path, tokenizer=other).fingerprint() == load_valset(bundle, tokenizer=other).fingerprint()
    back = build_valset(bundle, format=format, tokenizer=other, output_dir=tmp_path / "out")["path"]
    assert load_valset(back).fingerprint() == load_valset(bundle).fingerprint()


def test_tokens_that_cannot_be_trusted_are_refused(tmp_path, other_tokenizers):
    path = tmp_path / "a.pt"
    for name, cause in ((str(tmp_path), "cannot be loaded"), (other_tokenizers["gaps"], "is not in it")):
        path.write_bytes(published_pt(PAIRS, tokenizer=name))
        with pytest.raises(QuadmixError, match=cause):
            load_valset(path)
    path.write_bytes(saved({"token_ids": torch.arange(9, 14)[None], "loss_mask": torch.tensor([[0, 1, 0, 1, 0]])}))
    assert load_valset(path).scored.tolist() == [False, True, False, True]
    with pytest.raises(QuadmixError, match="several spans"):
        load_valset(path, tokenizer=other_tokenizers["gaps"])


def test_a_pt_that_would_run_code_is_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "trap.pt").write_bytes(saved({"token_ids": Trap()}))
    with pytest.raises(QuadmixError, match="could run code"):
        load_valset(tmp_path / "trap.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (saved([1]), "holds a list"),
        (saved({"token_ids": torch.ones(2, 3)}), "no 'loss_mask'"),
        (saved({"token_ids": torch.ones(2, 3), "loss_mask": torch.ones(2, 3)}), "not integers"),
        (saved({"token_ids": torch.ones(2, 3), "loss_mask": torch.ones(2, 4)}), r"loss_mask is \(2, 4\)"),
        (saved({"token_ids": -torch.ones(2, 3).long(), "loss_mask": torch.ones(2, 3)}), "negative"),
        (saved({"token_ids": torch.ones(200, 30)})[:900], "damaged"),
    ],
    ids=range(6),
)
def test_a_malformed_pt_is_refused(tmp_path, content, cause):
    (tmp_path / "a.pt").write_bytes(content)
    with pytest.raises(QuadmixError, match=cause):
        load_valset(tmp_path / "a.pt")


def test_parquet_and_its_card(tmp_path):
    file = write_jsonl(tmp_path / "mine.jsonl", [{"task": "<script>|x", "context": "It is", "continuation": "so"}])
    result = build_valset(file, format=["parquet", "pt"], output_dir=tmp_path / "out")
    row = pq.read_table(result["path"]).to_pylist()[0]
    assert (row["task"], row["context"], row["continuation"]) == ("<script>|x", "It is", " so")
    _, front, body = Path(result["card"]).read_text(encoding="utf-8").split("---\n", 2)
    assert yaml.safe_load(front)["configs"][0]["data_files"] == [{"split": "validation", "path": "mine.parquet"}]
    assert "mine_tokenized.pt" in body and "<script>" not in body and str(tmp_path) not in body


def test_only_earlier_exports_are_replaced(tmp_path, bundle):
    (tmp_path / "README.md").write_text("mine")
    options = {"eval_bundle": bundle, "output_dir": tmp_path, "format": ["valset", "pt", "parquet"], "block_size": 32}
    first = build_valset("core", **options)
    before = [Path(path).read_bytes() for path in first["files"].values()]
    assert build_valset("core", **options) == first
    assert [Path(path).read_bytes() for path in first["files"].values()] == before
    assert (tmp_path / "README.md").read_text() == "mine" and first["card"].endswith("core.README.md")
    with pytest.raises(QuadmixError, match="is the input"):
        build_valset(first["path"], num_samples_per_task=1, output_dir=tmp_path)
    Path(first["files"]["pt"]).write_bytes(theirs := published_pt(PAIRS))
    with pytest.raises(QuadmixError, match="not written by quadmix"):
        build_valset("core", **options)
    assert Path(first["files"]["pt"]).read_bytes() == theirs


def test_info_counts_and_marks(bundle):
    info = valset_info("core", eval_bundle=bundle)
    valset = load_valset(bundle).with_tasks(["jeopardy"])
    assert info["tasks"]["jeopardy"]["scored_share"] == np.mean(valset.scored)
    assert info["categories"]["World knowledge"]["held_out"] == 4
    assert info["examples"][0]["text"] == "Lamp 0 broke, so⟦ room 0 went dark.⟧"
    assert info["faults"] == []


def test_the_command_line_builds_without_pytorch_and_prints_text_as_text(tmp_path):
    write_jsonl(tmp_path / "mine.jsonl", [{"task": "[red]\x1b[2J", "text": "one \x1b]0;two"}])

    def quadmix(*arguments):
        line = [sys.executable, "-X", "importtime", "-m", "quadmix", "valset", *arguments]
        return subprocess.run(line, cwd=tmp_path, capture_output=True, encoding="utf-8", check=True)

    built = quadmix("build", "mine.jsonl", "--json")
    assert " torch" not in built.stderr
    shown = quadmix("info", json.loads(built.stdout)["path"]).stdout
    assert "[red]" in shown and "one⟦" in shown and "\x1b" not in shown
