"""`--by-domain`: each trainer's own code mixes the domains back to the manifest's shares of tokens."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import quadmix
from quadmix.config.options import FORMATS
from quadmix.corpus.describe import describe_corpus
from quadmix.dataset.blend import folder_names
from quadmix.errors import QuadmixError
from quadmix.recipe.recipe import Recipe

pytestmark = pytest.mark.usefixtures("many_shards")
WORDS = {"../up": " river", "Web": " stone", "web": " market"}  # a token each, which tells the domains apart


@pytest.fixture
def blend(tmp_path):
    """The domains' documents average 3, 30 and 300 tokens, so shares of documents, tokens and ids all differ."""
    random, counts = np.random.default_rng(0), {"../up": (3000, 3), "Web": (1500, 30), "web": (200, 300)}
    rows = [
        {"text": WORDS[name] * int(length), "kind": name}
        for name, (count, mean) in counts.items()
        for length in random.integers(1, 2 * mean, count)
    ]
    pq.write_table(pa.Table.from_pylist(rows), corpus := tmp_path / "words.parquet")
    options = {"recipe": Recipe(tuple(WORDS), (), 0, 0, 0, 0, 1), "domain": "kind", "by_domain": True, "workers": 1}
    options["dedup"] = "off"  # many documents are equal
    return lambda format, output="out": quadmix.sample(corpus, output=tmp_path / output, format=format, **options)


def assert_shares(result, ids, tokenizer, within):
    counts = np.bincount(ids, minlength=tokenizer.vocab_size)[tokenizer.encode(list(WORDS.values()))[0]]
    promised = [result["domains"][name]["tokens_after"] / result["tokens"] for name in WORDS]
    assert counts / counts.sum() == pytest.approx(promised, abs=within)


def test_interleave_datasets_gives_the_manifests_shares(blend, tokenizer, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    result = blend("parquet")
    saved, options = json.loads((tmp_path / "out/_blend.json").read_text()), {"cache_dir": str(tmp_path / "cache")}
    parts = [datasets.load_dataset("parquet", data_files=own, split="train", **options) for own in saved["data_files"]]
    mixed = datasets.interleave_datasets(
        parts, saved["probabilities"], seed=0, stopping_strategy="all_exhausted_without_replacement"
    ).to_dict()["text"]
    assert_shares(result, tokenizer.encode(mixed)[0], tokenizer, 1e-9)
    assert_shares(result, tokenizer.encode(mixed[:3000])[0], tokenizer, 0.06)  # 130 long documents: a prefix is noisy


def test_megatrons_blend_gives_the_manifests_shares(blend, tokenizer, tmp_path):
    builder = pytest.importorskip("megatron.core.datasets.blended_megatron_dataset_builder")
    from megatron.core.datasets import gpt_dataset, utils

    result = blend("megatron")
    config = gpt_dataset.GPTDatasetConfig(
        random_seed=0,
        sequence_length=64,
        blend=utils.get_blend_from_list((tmp_path / "out/_blend.txt").read_text().split()),
        split="1,0,0",
        tokenizer=SimpleNamespace(vocab_size=tokenizer.vocab_size, eod=result["end_of_text"], unique_identifiers={}),
        **dict.fromkeys(("reset_position_ids", "reset_attention_mask", "eod_mask_loss"), False),
    )
    train = builder.BlendedMegatronDatasetBuilder(gpt_dataset.GPTDataset, [1200, 0, 0], lambda: True, config).build()[0]
    assert len(config.blend[0]) > 3  # a domain has several shards
    assert_shares(result, np.concatenate([train[n]["tokens"] for n in range(len(train))]), tokenizer, 0.004)


def test_nanotrons_weights_give_the_manifests_shares(blend, tokenizer, tmp_path):
    reader = pytest.importorskip("datatrove.utils.dataset")
    result, saved = blend("datatrove"), yaml.safe_load((tmp_path / "out/_blend.yaml").read_text())
    ids = []
    for folder, weight in zip(saved["dataset_folder"], saved["dataset_weights"], strict=True):
        part = reader.DatatroveFolderDataset(folder, seq_len=63)
        ids += [part[n]["input_ids"] for n in range(round(1200 * weight))]
    assert_shares(result, np.concatenate(ids), tokenizer, 0.004)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_is_written_apart_with_the_same_bytes_for_any_workers(sample, format):
    one, three = (sample(str(n), workers=n, format=format, by_domain=True, tokens="60k") for n in (1, 3))
    assert one["files"] == three["files"] and one["domains"] == sample(format=format, tokens="60k")["domains"]
    assert {Path(entry["name"]).parent.name for entry in one["files"]} == {"books", "code", "web"}
    assert all(Path(one["path"], entry["name"]).stat().st_size == entry["bytes"] for entry in one["files"])


def test_a_domains_folder_has_its_documents_in_shuffled_order(sample):
    result, together = sample(by_domain=True), pq.read_table(sample("together")["path"]).to_pylist()
    for name, part in result["blend"]["domains"].items():
        ids = pq.read_table(Path(result["path"], part["folder"]))["id"].to_pylist()
        assert ids == [row["id"] for row in together if row["source"] == name] != sorted(ids)
    weights = pq.read_table(Path(sample("weights", by_domain=True, format="weights")["path"], "code"))
    assert sorted(weights["id"].to_pylist()) == list(range(300, 1000))


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from(["a", "A", "con", "a--b", "a\n", "x" * 300]) | st.text("aAé./_- *", max_size=4), unique=True
    )
)
def test_folder_names_are_safe_and_distinct(domains):
    names = folder_names(domains)
    assert max(Counter(map(str.lower, names)).values(), default=1) == 1 and "con" not in names
    assert all(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,47}", name) for name in names)


def test_a_moved_blend_gets_its_new_paths_without_being_written_again(blend, tmp_path):
    shard = tmp_path / "moved" / blend("megatron")["files"][0]["name"]
    (tmp_path / "out").rename(tmp_path / "moved")
    written = shard.stat().st_mtime_ns
    blend("megatron", "moved")
    assert str(shard.with_suffix("")) in (tmp_path / "moved/_blend.txt").read_text().split()
    assert shard.stat().st_mtime_ns == written


def test_domain_folders_are_replaced_but_never_a_users_file(sample, tmp_path):
    sample(by_domain=True)
    (tmp_path / "out/web/mine.jsonl").write_text("{}")
    with pytest.raises(QuadmixError, match=r"mine\.jsonl"):
        sample(by_domain=True, seed=1)
    sample()
    assert {path.name for path in (tmp_path / "out").glob("[!.t]*")} == {"_manifest.json", "web"}
    assert [path.name for path in (tmp_path / "out/web").iterdir()] == ["mine.jsonl"]


def test_a_blend_inside_its_corpus_is_not_read_as_input(sample, corpus, tmp_path):
    copy = shutil.copytree(corpus, tmp_path / "corpus")
    result = sample("corpus/out", corpus=copy, by_domain=True)
    assert len(describe_corpus([copy]).shards) == 5
    assert len(describe_corpus([result["path"]]).shards) == len(result["files"])


@pytest.mark.parametrize("stop", ["code.train-00000.parquet", "_blend.json", "_manifest.json"])
def test_a_blend_that_is_stopped_while_it_is_moved_in_resumes(sample, tmp_path, monkeypatch, stop):
    def failing(path, target):
        if path.name == stop:
            raise KeyboardInterrupt
        return rename(path, target)

    rename = Path.replace
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", failing)
        sample(by_domain=True, tokens="20k")
    assert not (tmp_path / "out/_manifest.json").exists()
    assert sample(by_domain=True, tokens="20k")["files"] == sample("fresh", by_domain=True, tokens="20k")["files"]
