"""What a trainer is given, and what is made of the files that it leaves."""

import gzip
import json
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import tokenizers
import torch

from quadmix.config.presets import Shape
from quadmix.errors import QuadmixError
from quadmix.proxy.checkpoint import save_checkpoint
from quadmix.proxy.model import Llama
from quadmix.proxy.stream import draw_stream
from quadmix.tokenizer import load_tokenizer
from quadmix.trainer import data
from quadmix.trainer.backend import TrainerEvaluator
from quadmix.trainer.checkpoint import check_tokenizer, keep_checkpoint
from quadmix.trainer.losses import are_task_means, read_losses, write_items
from quadmix.valset.load import load_valset


@pytest.fixture(scope="module")
def name(planted):
    return planted["tokenizer"]


@pytest.fixture(scope="module")
def valset(planted):
    return load_valset([str(planted["val_set"])], tokenizer=planted["tokenizer"], cap=3)


@pytest.mark.parametrize("tokens", [3000, 30_000])  # the selection is cut; it falls short
@pytest.mark.parametrize("format", ["parquet", "jsonl", "nanochat", "megatron", "olmo", "datatrove"])
def test_the_files_hold_what_a_built_in_proxy_reads(planted, name, format, tokens, tmp_path, monkeypatch):
    monkeypatch.setattr(data, "_SHARD_TOKENS", tokens // 2)
    monkeypatch.setattr(data, "_BATCH_TOKENS", tokens // 5)
    tokenizer, random = load_tokenizer(name), np.random.default_rng(0)
    store, offsets = tokenizer.encode(pq.read_table(planted["corpus"])["text"].to_pylist()[:100])
    keys, copies = random.integers(2**63, size=100, dtype=np.uint64), 3 * random.random(100)
    stream = draw_stream(store, offsets, keys, copies, tokens=tokens, context=50, end_of_text=0, seed=1)
    read = np.append(stream[:][:, :-1], stream[:][-1, -1])
    files = data.write_data(stream, tmp_path / "data", format, name, 1)
    assert len(files) > 1 and files == sorted(files)
    if format in ("megatron", "olmo", "datatrove"):
        written = np.concatenate([np.fromfile(file, np.uint16) for file in files])
        assert np.array_equal(written[: len(read)], read) and len(written) < len(read) + 50 and written[-1] == 0
        if format == "olmo":
            bounds = gzip.decompress(files[0].with_suffix(".csv.gz").read_bytes()).split()
            assert all(written[int(line.split(b",")[1]) - 1] == 0 for line in bounds)
        return
    if format == "jsonl":
        texts = [json.loads(line)["text"] for file in files for line in file.read_bytes().splitlines()]
    else:
        trained = files[:-1] if format == "nanochat" else files
        texts = [text for file in trained for text in pq.read_table(file)["text"].to_pylist()]
    expected = tokenizer.text(read[read != 0])
    assert "".join(texts).startswith(expected) and len("".join(texts)) < len(expected) + 300


def test_a_format_that_cannot_carry_the_data_is_refused(name, tmp_path):
    with pytest.raises(QuadmixError, match="holds no text"):
        data.check_format("weights", name)
    lossy = tokenizers.Tokenizer.from_file(name)
    lossy.normalizer = tokenizers.normalizers.Lowercase()
    lossy.save(lowering := str(tmp_path / "tokenizer.json"))
    with pytest.raises(QuadmixError, match="does not keep the text"):
        data.check_format("parquet", lowering)
    data.check_format("megatron", lowering)


def test_items_say_what_is_scored_in_tokens_and_in_text(name, tmp_path):
    rows = [{"task": "t", "context": f"Größe {n} 你好", "continuation": f" naïve {n}"} for n in range(3)]
    (tmp_path / "set.jsonl").write_text("\n".join(map(json.dumps, rows)))
    valset = load_valset([str(tmp_path / "set.jsonl")], tokenizer=name)
    write_items(tmp_path / "items", [valset, valset.with_strategy("whole")], name)
    items = [json.loads(line) for line in (tmp_path / "items").read_bytes().splitlines()]
    assert [item["task"] for item in items] == ["t"] * 3 + ["t#2"] * 3
    for item, row in zip(items, rows, strict=False):
        ((start, stop),) = item["spans"]
        scored = load_tokenizer(name).text(np.array(item["tokens"])[item["scored"]])
        assert item["text"][start:stop] == scored == row["continuation"] and item["text"][:start] == row["context"]
    assert items[-1]["scored"] == list(range(1, len(items[-1]["tokens"])))


def reported(tmp_path, valset, given):
    (tmp_path / "losses.json").write_text(given if isinstance(given, str) else json.dumps(given))
    return read_losses(tmp_path / "losses.json", [valset])[0]


def test_losses_reach_their_own_items(valset, tmp_path):
    valset = valset.take(np.array([0, 3, 1, 4, 2, 5]))
    own = np.arange(6.0)
    lists = {task: own[valset.task == n].tolist() for n, task in reversed(list(enumerate(valset.tasks)))}
    assert np.array_equal(reported(tmp_path, valset, lists), own) and not are_task_means(valset, own)
    means = reported(tmp_path, valset, {"a": 2, "b": 3.5})
    assert means.tolist() == [{"a": 2, "b": 3.5}[valset.tasks[task]] for task in valset.task]
    assert are_task_means(valset, np.array([own, means]))
    assert np.isnan(reported(tmp_path, valset, '{"a": NaN, "b": null}')).all()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ('{"a": 1, "b"', "is not JSON"),
        ([1, 2], "must map each task"),
        ({"a": 1}, "lacks 'b'"),
        ({"a": 1, "b": 1, "train_loss": 1}, "'train_loss', which is no task"),
        ({"a": 1, "bb": 1}, "Did you mean 'b'"),
        ({"a": 1, "b": "1.5"}, "not a number"),
        ({"a": 1, "b": True}, "not a number"),
        ({"a": 1, "b": {"loss": 1}}, "not a number"),
        ({"a": 1, "b": -2.5}, "below 0"),
        ({"a": [1, 2, 3], "b": [1, 2]}, "2 losses for the 3 items of 'b'"),
        ({"a": [1, 2, 3], "b": 1}, "one kind for all"),
    ],
)
def test_wrong_losses_are_named(valset, tmp_path, given, message):
    with pytest.raises(QuadmixError, match=message):
        reported(tmp_path, valset, given)


def test_only_a_tokenizer_that_gives_the_same_ids_passes(name, valset, tmp_path):
    check_tokenizer(tmp_path, name, valset, required=False)
    with pytest.raises(QuadmixError, match=r"has no tokenizer\.json"):
        check_tokenizer(tmp_path, name, valset, required=True)
    padded = tokenizers.Tokenizer.from_file(name)
    padded.add_special_tokens(["<pad>"])
    padded.enable_padding(length=99)
    padded.save(str(tmp_path / "tokenizer.json"))
    check_tokenizer(tmp_path, name, valset, required=True)
    swapped, unmerged = (json.loads(load_tokenizer(name).path.read_bytes()) for _ in range(2))
    ids = swapped["model"]["vocab"]
    ids["X"], ids["Y"] = ids["Y"], ids["X"]
    unmerged["model"]["merges"] = []
    for other in (swapped, unmerged):  # both have the vocabulary's size
        (tmp_path / "tokenizer.json").write_text(json.dumps(other))
        with pytest.raises(QuadmixError, match="another tokenizer"):
            check_tokenizer(tmp_path, name, valset, required=False)


def checkpoint(folder, spoil=1.0, **changes):
    model = Llama(replace(Shape(1, 32, 2, 32, context=64, vocabulary=768), **changes), 0)
    with torch.no_grad():
        model.norm.weight *= spoil
    save_checkpoint(model, folder, "")
    return folder


def test_a_model_that_cannot_read_the_items_is_not_scored(name, valset, tmp_path):
    evaluate = TrainerEvaluator(name, "megatron").evaluate
    assert evaluate(checkpoint(tmp_path), [valset], "cpu")[0] == pytest.approx(np.log(768), rel=0.2)
    for blown_up in (np.nan, 1e4):
        assert np.isnan(evaluate(checkpoint(tmp_path, blown_up), [valset], "cpu")).all()
    with pytest.raises(QuadmixError, match="has 512 tokens"):
        evaluate(checkpoint(tmp_path, vocabulary=512), [valset], "cpu")
    with pytest.raises(QuadmixError, match="reads 8 tokens"):
        evaluate(checkpoint(tmp_path, context=8), [valset], "cpu")


def test_only_safetensors_weights_are_kept(tmp_path):
    output = checkpoint(tmp_path / "output")
    for name in ("optimizer.safetensors", "pytorch_model.bin", "modeling.py"):
        (output / name).touch()
    keep_checkpoint(output, tmp_path / "kept")
    assert sorted(path.name for path in (tmp_path / "kept").iterdir()) == ["config.json", "model.safetensors"]
    (output / "model.safetensors").unlink()
    with pytest.raises(QuadmixError, match="a pickle is never loaded"):
        keep_checkpoint(output, tmp_path / "none")
