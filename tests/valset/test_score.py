import csv
import json
import math
import shutil

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from benchmarks.plain import valset as plain
from quadmix import build_valset, score
from quadmix.config.presets import Shape
from quadmix.errors import QuadmixError
from quadmix.evaluate.check import as_valset
from quadmix.evaluate.huggingface import OutsideModel
from quadmix.evaluate.models import NamedModel
from quadmix.evaluate.packed import ARCHITECTURES
from quadmix.evaluate.threads import score_tokens
from quadmix.proxy.checkpoint import save_checkpoint
from quadmix.proxy.model import Llama
from quadmix.valset.load import load_valset
from quadmix.valset.losses import document_losses
from tests.terminal import printed
from tests.valset.samples import documents, write_jsonl

SMALL = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 400,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def save_model(folder, kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_model(folder, "llama", vocab_size=50_432, max_position_embeddings=2048)


def rows_of(path):
    content = torch.load(path)
    ends = content["loss_mask"].shape[1] - content["loss_mask"].flip(1).int().argmax(1)
    width = int(ends.max()) + 2  # the dense formula, with less of the padding
    return list(zip(content["token_ids"][:, :width], content["loss_mask"][:, :width], strict=True)), ends


def test_an_exported_pt_gives_the_same_loss_by_the_dense_formula(tmp_path, bundle, llama):
    path = build_valset("core", eval_bundle=bundle, format="pt", output_dir=tmp_path)["path"]
    expected = plain.document_losses(llama[1], rows_of(path)[0])
    result = score(llama[0], val_set=path, per_document=tmp_path / "losses.csv")
    assert result["val_loss"] == pytest.approx(np.mean(expected), abs=1e-4)
    assert result["tasks"]["copa"]["loss"] == pytest.approx(np.mean(expected[:10]), abs=1e-4)
    assert result["tasks"]["copa"]["standard_error"] == pytest.approx(np.std(expected[:10], ddof=1) / 10**0.5, rel=1e-3)
    with (tmp_path / "losses.csv").open() as file:
        assert [float(row["loss"]) for row in csv.DictReader(file)] == pytest.approx(expected, abs=1e-4)
    held_out = load_valset(path).held_out
    part = score(llama[0], val_set=path, part="held-out")
    assert part["val_loss"] == pytest.approx(np.mean(np.array(expected)[held_out]), abs=1e-4)


def test_the_published_sample_is_scored_as_it_is(shared_data, llama):
    path = shared_data / "core_22tasks_sample.pt"
    rows, ends = rows_of(path)
    expected = plain.document_losses(
        llama[1], [(ids[:end], mask[:end]) for (ids, mask), end in zip(rows, ends, strict=True)]
    )
    result = score(llama[0], val_set=path)
    assert result["val_loss"] == pytest.approx(np.mean(expected), abs=1e-4)
    assert (result["faults"][0]["kind"], result["faults"][0]["documents"]) == ("split_space", 126)


def test_pythia_on_copa_and_winograd(shared_data, tokenizer):
    name, bundle = "EleutherAI/pythia-70m", shared_data / "eval_bundle"
    result = score(name, eval_bundle=bundle, task=["copa", "winograd"], num_samples_per_task=15)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    pairs, ids = plain.core_pairs(bundle), load_valset("core", eval_bundle=bundle, cap=15).ids()
    for task in ("copa", "winograd"):
        drawn = [pairs[task][int(id.split("/")[1]) - 1] for id in ids if id.startswith(f"{task}/")]
        expected = plain.document_losses(
            model, plain.tokenise(tokenizers.Tokenizer.from_file(str(tokenizer.path)), drawn)
        )
        assert result["tasks"][task]["loss"] == pytest.approx(np.mean(expected), abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {}) for kind in sorted(ARCHITECTURES)),
        ("mistral", {"sliding_window": 8}),
        ("gemma2", {"head_dim": 8, "final_logit_softcapping": 2.0}),  # caps its logits
        ("cohere", {"logit_scale": 0.3}),  # scales them
        ("phi", {}),  # has an output bias
        ("bloom", {}),  # takes no positions
        ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 8}),
        ("mamba", {}),
        ("bert", {"is_decoder": True}),  # has layers inside its head
    ],
)
def test_architectures_match_a_plain_loop(tmp_path, load_rows, other_tokenizers, kind, settings):
    model = save_model(tmp_path / "model", kind, **settings)
    passages = ["The lamp broke, so the room went dark. " * size for size in (1, 3, 3)]
    rows = [{"context": f"{n % 3} {passages[n % 3]}{'so ' * (n % 5)}", "continuation": f"Dog {n}"} for n in range(12)]
    valset = load_rows(rows, tokenizer=other_tokenizers["pieces"])
    outside = OutsideModel(str(tmp_path / "model"))
    for view in (valset, valset.with_strategy("whole")):
        found = document_losses(view, outside.token_losses(view))
        assert found == pytest.approx(plain.document_losses(model, documents(view)), abs=1e-4)


def test_a_token_that_spans_the_join_has_a_finite_loss(tmp_path, llama):
    file = write_jsonl(tmp_path / "a.jsonl", [{"context": "Ans", "delimiter": "", "continuation": "wer"}])
    result = score(llama[0], val_set=file)
    assert result["scored_tokens"] == 1 and 0 < result["val_loss"] < math.inf


def test_bits_per_byte_counts_utf8_bytes(tmp_path, llama, tokenizer):
    file = write_jsonl(tmp_path / "a.jsonl", [{"context": "Say", "continuation": " é 你 🙂"}])
    result = score(llama[0], val_set=file)
    assert result["bits_per_byte"] == pytest.approx(result["val_loss"] * result["scored_tokens"] / math.log(2) / 12)
    assert result["standard_error"] is None


def test_no_cell_of_per_document_is_a_formula(tmp_path, llama):
    tasks = ["=1+1", "@SUM(A1)", "-2+3", "a;=1+1", "a\r=1+1", "plain"]
    file = write_jsonl(tmp_path / "a.jsonl", [{"task": task, "context": "A", "continuation": "dog"} for task in tasks])
    score(llama[0], val_set=file, per_document=tmp_path / "losses.csv")
    with (tmp_path / "losses.csv").open(newline="") as table:
        rows = list(csv.reader(table))[1:]
    assert sorted(row[2] for row in rows) == sorted(["'" + task for task in tasks[:3]] + tasks[3:])
    assert not [cell for row in rows for cell in row if cell.startswith(("=", "+", "-", "@"))]
    assert ',"a;=1+1",' in (tmp_path / "losses.csv").read_text()


def test_several_models_get_paired_differences(tmp_path, bundle, llama, other_tokenizers):
    save_checkpoint(Llama(Shape(1, 16, 2, 32, 8)), tmp_path / "proxy", "EleutherAI/pythia-70m")
    save_model(shutil.copytree(other_tokenizers["pieces"], tmp_path / "other"), "gpt2")
    models = [llama[0], tmp_path / "proxy", tmp_path / "other"]
    result = score(models, eval_bundle=bundle, per_document=tmp_path / "losses.csv")
    with (tmp_path / "losses.csv").open() as file:
        each = np.array([float(row["loss"]) for row in csv.DictReader(file) if row["task"] == "copa"]).reshape(3, 10)
    same, other = (gap["tasks"]["copa"] for gap in result["differences"])
    gaps = each[1] - each[0]
    assert (same["loss"], same["standard_error"]) == pytest.approx((gaps.mean(), gaps.std(ddof=1) / 10**0.5))
    bits = [model["tasks"]["copa"]["bits_per_byte"] for model in result["models"]]
    assert other["loss"] is None and other["bits_per_byte"] == pytest.approx(bits[2] - bits[0])
    line = ["score", *map(str, models), "--eval-bundle", str(bundle)]
    assert "compare only in bits per byte" in printed(line)
    assert json.loads(printed([*line, "--json"]))["val_loss"] == result["val_loss"]


def test_documents_are_cut_to_the_models_context(tmp_path, bundle, other_tokenizers):
    save_model(tmp_path / "short", "gpt2", n_positions=6)
    assert score(tmp_path / "short", val_set=bundle, tokenizer=other_tokenizers["pieces"])["block_size"] == 6


@pytest.mark.parametrize(("kind", "context"), [("gpt2", 6), ("llama", 64)])
def test_a_model_gets_the_start_that_it_was_trained_with(tmp_path, bundle, other_tokenizers, kind, context):
    folder = shutil.copytree(other_tokenizers["pieces"], tmp_path / "model")
    adding = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    adding.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    adding.save(str(folder / "tokenizer.json"))
    model = save_model(folder, kind, max_position_embeddings=context)
    bare = documents(load_valset(bundle, tokenizer=str(folder), block_size=context - 1))
    started = [([1, *ids], [False, *mask]) for ids, mask in bare]
    expected = np.mean(plain.document_losses(model, started))
    assert abs(expected - np.mean(plain.document_losses(model, bare))) > 1e-3
    assert score(folder, val_set=bundle)["val_loss"] == pytest.approx(expected, abs=1e-4)

    save_checkpoint(Llama(Shape(1, 16, 2, 32, 8, vocabulary=400)), tmp_path / "proxy", str(folder))
    proxy = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "proxy")
    found = score(tmp_path / "proxy", val_set=bundle, block_size=context - 1)["val_loss"]
    assert found == pytest.approx(np.mean(plain.document_losses(proxy, bare)), abs=1e-5)


def test_a_models_own_tokenizer_wins(tmp_path, bundle, other_tokenizers):
    save_model(shutil.copytree(other_tokenizers["pieces"], tmp_path / "model"), "gpt2")
    result = score(tmp_path / "model", val_set=bundle, tokenizer=other_tokenizers["gaps"])
    assert result["tokenizer"] == str(tmp_path / "model")


def test_mistakes_are_refused_with_their_cause(tmp_path, bundle, llama, other_tokenizers):
    def refused(cause, model, **options):
        with pytest.raises(QuadmixError, match=cause):
            score(model, val_set=bundle, **options)

    small = {"tokenizer": other_tokenizers["pieces"]}
    refused("no task 'copaa'", llama[0], task="copaa")
    refused("no config.json", tmp_path)
    refused("did not write it", llama[0], per_document=bundle / "core.yaml")
    save_model(tmp_path / "bert", "bert")
    refused("no tokenizer.json", tmp_path / "bert")
    refused("not causal", tmp_path / "bert", **small)
    model = save_model(tmp_path / "gpt2", "gpt2")
    refused("fewer than the tokenizer", tmp_path / "gpt2", tokenizer="EleutherAI/pythia-70m")
    (tmp_path / "gpt2/model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "gpt2/pytorch_model.bin")
    refused("safetensors", tmp_path / "gpt2", **small)
    save_model(tmp_path / "neox", "gpt_neox").base_model.save_pretrained(tmp_path / "headless")
    refused("lacks weights", tmp_path / "headless", **small)


def test_a_models_own_code_is_never_run(tmp_path, bundle, other_tokenizers):
    folder = shutil.copytree(other_tokenizers["pieces"], tmp_path / "custom")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    with pytest.raises(QuadmixError, match="no code of its own"):
        score(folder, val_set=bundle)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["llama", "gpt_neox"])
def test_threads_score_as_one_does(tmp_path, monkeypatch, kind):
    save_model(tmp_path, kind)
    valset, model = as_valset(np.random.default_rng(0).integers(3, 6, (30, 12))), NamedModel(str(tmp_path), "any", None)
    threads, found = torch.get_num_threads(), []
    monkeypatch.setattr("quadmix.evaluate.threads._LEAST_SHARE", 300)
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            found.append(score_tokens(model, valset, "cpu", "float32"))
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(threads)
    np.testing.assert_allclose(*found, atol=1e-5)


def test_a_pytorch_with_an_unsafe_reader_opens_no_pt_file(tmp_path, monkeypatch):
    torch.save({}, tmp_path / "set.pt")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cu128"))
    with pytest.raises(QuadmixError, match=r"Update it to 2\.10"):
        load_valset(str(tmp_path / "set.pt"))
