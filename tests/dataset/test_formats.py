"""Each format is read back, by its layout and by its real reader where that is installed."""

import gzip
import hashlib
import json
import struct
from datetime import date
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

from quadmix.errors import QuadmixError
from quadmix.recipe.recipe import Recipe

pytestmark = pytest.mark.usefixtures("many_shards")
EVERYTHING = Recipe(("all",), (), 0, 0, 1, 0, 0)


@pytest.fixture(scope="module")
def encode(tokenizer):
    reference = tokenizers.Tokenizer.from_file(str(tokenizer.path))
    return lambda texts: [encoding.ids for encoding in reference.encode_batch(texts)]


@pytest.fixture
def rows(sample):
    """The Parquet output. Formats cut shards differently, but all but nanochat keep this order."""
    return pq.read_table(sample("reference")["path"])


def files(result, suffix):
    return sorted(Path(result["path"]).glob(f"*{suffix}"))


def megatron_documents(index):
    data = index.read_bytes()
    magic, version, code, count, bounds = struct.unpack_from("<9sQBQQ", data)
    assert (magic, version, bounds, len(data)) == (b"MMIDIDX\0\0", 1, count + 1, 34 + 20 * count + 8)
    assert np.frombuffer(data, "<i8", offset=34 + 12 * count).tolist() == list(range(count + 1))
    spans = zip(np.frombuffer(data, "<i4", count, 34), np.frombuffer(data, "<i8", count, 34 + 4 * count), strict=True)
    tokens = index.with_suffix(".bin").read_bytes()
    return [np.frombuffer(tokens, {8: "<u2", 4: "<i4"}[code], *span).tolist() for span in spans]


def olmo_documents(path, dtype):
    tokens, lines = np.fromfile(path, dtype), gzip.decompress(path.with_suffix(".csv.gz").read_bytes()).split()
    return [tokens[slice(*map(int, line.split(b",")))].tolist() for line in lines]


def test_parquet_has_the_inputs_rows_and_a_recount_matches_the_manifest(sample, documents, encode):
    result = sample(tokens="150k")
    table = pq.read_table(result["path"])
    assert table.to_pylist() == documents.take(table["id"]).to_pylist()
    lengths = np.array([len(ids) for ids in encode(table["text"].to_pylist())])
    assert (len(table), lengths.sum()) == (result["documents"], result["tokens"])
    assert result["tokens"] == pytest.approx(150_000, rel=0.005)
    for name, counts in result["domains"].items():
        assert counts["tokens_after"] == lengths[table["source"].to_numpy() == name].sum()
    assert len(result["files"]) > 3
    for entry in result["files"]:
        path = Path(result["path"], entry["name"])
        assert entry["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
        assert entry["documents"] == pq.read_metadata(path).num_rows
    assert {"path": result["path"]} | json.loads(Path(result["path"], "_manifest.json").read_text()) == result


def test_jsonl_has_the_same_rows(sample, rows):
    lines = b"".join(path.read_bytes() for path in files(sample(format="jsonl"), ".jsonl")).splitlines()
    assert list(map(json.loads, lines)) == rows.to_pylist()


def test_jsonl_spells_out_types_that_json_lacks(sample, tmp_path):
    odd = {
        "raw": [b"\xff"],
        "cost": [Decimal("1.50")],
        "day": [date(2020, 1, 2)],
        "seen": pa.array([1], "timestamp[ns]"),
    }
    pq.write_table(pa.table({"text": ["a"], "place": [float("nan")], **odd}), tmp_path / "odd.parquet")
    [path] = files(sample(corpus=tmp_path / "odd.parquet", recipe=EVERYTHING, format="jsonl"), ".jsonl")
    spelt = {"raw": "/w==", "cost": "1.50", "day": "2020-01-02", "seen": "1970-01-01 00:00:00.000000001"}
    assert json.loads(path.read_bytes()) == {"text": "a", "place": None, **spelt}


def test_token_files_hold_each_document_and_an_end_of_text(sample, rows, encode):
    expected = [[*ids, 0] for ids in encode(rows["text"].to_pylist())]
    assert [ids for path in files(sample(format="megatron"), ".idx") for ids in megatron_documents(path)] == expected
    assert [ids for path in files(sample(format="olmo"), ".npy") for ids in olmo_documents(path, "<u2")] == expected


def test_ids_above_65535_round_trip(sample, tokenizer, tmp_path):
    large = tokenizers.Tokenizer.from_file(str(tokenizer.path))
    large.add_tokens([f"<extra {number}>" for number in range(20_000)])
    large.save(str(tmp_path / "tokenizer.json"))
    text = "before <extra 19999> after"
    expected = [[*large.encode(text).ids, 0]]
    assert max(expected[0]) > 65_535
    pq.write_table(pa.table({"text": [text]}), tmp_path / "one.parquet")
    options = {"corpus": tmp_path / "one.parquet", "recipe": EVERYTHING, "tokenizer": str(tmp_path / "tokenizer.json")}
    assert megatron_documents(*files(sample(format="megatron", **options), ".idx")) == expected
    assert olmo_documents(*files(sample(format="olmo", **options), ".npy"), "<u4") == expected
    [tokens] = files(sample(format="datatrove", **options), ".ds")
    assert [np.fromfile(tokens, "<u4").tolist()] == expected
    assert Path(f"{tokens}.metadata").read_text().startswith(f"{tmp_path}|4\n")


def test_weights_list_every_documents_copies_without_text(sample, rows):
    result = sample(format="weights")
    weights = pq.read_table(result["path"]).to_pydict()
    assert "text" not in weights
    assert weights["id"] == list(range(3000))
    assert weights["copies"] == np.bincount(rows["id"], minlength=3000).tolist()
    assert np.dot(weights["copies"], weights["tokens"]) == result["tokens"]
    assert np.abs(np.subtract(weights["copies"], weights["expected_copies"])).max() < 1
    assert pq.read_table(weights["file"][2345])["id"][weights["row"][2345]].as_py() == 2345


def test_an_unknown_format_is_refused_before_anything_is_written(sample, tmp_path):
    with pytest.raises(QuadmixError, match="'csv' is not a choice for --format"):
        sample(format="csv")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_datasets_reads_the_folder(sample, rows, format, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    loaded = datasets.load_dataset(sample(format=format)["path"], cache_dir=str(tmp_path / "cache"))
    assert list(loaded) == ["train"]
    assert loaded["train"].select_columns(["id", "text"]).to_list() == rows.select(["id", "text"]).to_pylist()


def test_megatron_core_reads_its_files(sample, rows, encode):
    reader = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    result = sample(format="megatron")
    shards = [reader.IndexedDataset(str(path.with_suffix(""))) for path in files(result, ".idx")]
    read = [shard[number].tolist() for shard in shards for number in range(len(shard))]
    assert read == [[*ids, 0] for ids in encode(rows["text"].to_pylist())]
    assert sum(len(shard.document_indices) - 1 for shard in shards) == result["documents"]
    assert sum(shard.sequence_lengths.sum() for shard in shards) == result["tokens"] + result["documents"]


def test_datatrove_reads_its_files(sample, rows, encode, tokenizer):
    reader = pytest.importorskip("datatrove.utils.dataset")
    result, expected = sample(format="datatrove"), [[*ids, 0] for ids in encode(rows["text"].to_pylist())]
    read = []
    for path in files(result, ".ds"):
        name, count, _ = Path(f"{path}.metadata").read_text().split("\n")
        assert name == f"{tokenizer.name}|2"
        shard = reader.DatatroveFileDataset(str(path), int(count) - 1, return_positions=True)[0]
        read += [ids.tolist() for ids in np.split(shard["input_ids"], np.flatnonzero(shard["positions"] == 0)[1:])]
    assert read == expected


def test_olmo_core_reads_its_files(sample, rows, encode, tmp_path):
    data, utils = pytest.importorskip("olmo_core.data"), pytest.importorskip("olmo_core.data.utils")
    result = sample(format="olmo")
    paths = list(map(str, files(result, ".npy")))
    vocabulary = data.TokenizerConfig(vocab_size=50_277, eos_token_id=result["end_of_text"], pad_token_id=1)
    config = data.NumpyFSLDatasetConfig(paths=paths, tokenizer=vocabulary, sequence_length=1, work_dir=str(tmp_path))
    assert len(config.build()) == result["tokens"] + result["documents"]
    spans = [(path, *span) for path in paths for span in utils.iter_document_indices(path, use_array_if_local=False)]
    read = [utils.load_array_slice(*span, config.get_dtype()).tolist() for span in spans]
    assert read == [[*ids, 0] for ids in encode(rows["text"].to_pylist())]
