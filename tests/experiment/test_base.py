import json
import shutil
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers
import yaml
from huggingface_hub.errors import RemoteEntryNotFoundError

import quadmix
from benchmarks.plain import proxy as plain
from benchmarks.studies.planted import write_planted
from quadmix.config import defaults
from quadmix.config.commands import RunConfig
from quadmix.config.presets import Training, preset
from quadmix.errors import QuadmixError
from quadmix.execution.local import LocalExecutor
from quadmix.experiment.base import open_branches, with_base
from quadmix.experiment.branches import Branches
from quadmix.experiment.folder import RunFolder
from quadmix.proxy import pretrained
from quadmix.proxy.checkpoint import save_checkpoint
from quadmix.proxy.model import Llama
from quadmix.proxy.optimiser import learning_rate
from quadmix.proxy.pretrained_files import pin_model
from quadmix.results.display import to_html
from quadmix.search.learning_rate import TOLERANCE
from quadmix.tokenizer import load_tokenizer

SHAPE = {"vocab_size": 768, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SHAPE |= {"intermediate_size": 32, "max_position_embeddings": 64, "bos_token_id": 0, "eos_token_id": 0}
KINDS = {
    "gpt_neox": {},
    "gpt2": {},  # tied, with a table of positions and dropout
    "llama": {"num_key_value_heads": 1},
    "gemma2": {"head_dim": 8, "num_key_value_heads": 1, "final_logit_softcapping": 0.1},  # and scaled embeddings
    "phi": {},  # a bias in the output layer
}
SIZES = {"tokens": "24k", "proxy_tokens": "6k", "verdict_seeds": 3, "quick": True, "device": "cpu"}


@pytest.fixture(autouse=True)
def _in_this_process(monkeypatch):
    """A worker would take seconds to import transformers."""
    monkeypatch.setattr(LocalExecutor, "map_models", lambda self, function, jobs, device: map(function, jobs))


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return write_planted(tmp_path_factory.mktemp("planted"), documents=1000)


def save_model(folder, planted, kind="gpt_neox"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SHAPE, **KINDS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        model.get_output_embeddings().weight.normal_(std=0.3)  # it stays frozen, so it must tell tokens apart
    model.save_pretrained(folder)
    shutil.copy(planted["tokenizer"], folder)
    return folder


def pretrain(folder, planted):
    """Teach it the corpus's word frequencies, with one channel that favours the useful domain's words."""
    table, tokenizer, model = pq.read_table(planted["corpus"]), load_tokenizer(planted["tokenizer"]), plain.load(folder)
    useful = table.filter(np.array(table["domain"]) == "useful")
    tokens = [tokenizer.encode(part["text"].to_pylist())[0] for part in (table, useful)]
    ratio = np.log(np.bincount(tokens[1], minlength=768) + 5) - np.log(np.bincount(tokens[0], minlength=768) / 4 + 5)
    model.get_output_embeddings().weight.data[:, 0] = torch.from_numpy(3 * ratio)
    plain.eager_training(model, tokens[0][: 60 * 16 * 33].reshape(60, 16, 33), np.linspace(2e-2, 0, 60))
    model.save_pretrained(folder)
    return folder


def branches_of(folder, executor=None):
    return open_branches(with_base(RunConfig(base=folder, quick=True)), executor or LocalExecutor(1), "cpu")


@pytest.mark.parametrize("kind", KINDS)
def test_training_equals_a_plain_loop_on_the_upper_layers(tmp_path, planted, kind):
    branches = branches_of(save_model(tmp_path, planted, kind))
    stored = (tmp_path / "model.safetensors").read_bytes()
    rows, training = np.random.default_rng(0).integers(0, 50, (12, 17)), Training(1e-2, 64, negatives=None)
    outside, reference = branches.load("cpu"), plain.load(tmp_path)
    losses = branches.continue_training(outside, rows, training, 0)

    for name, parameter in reference.named_parameters():
        parameter.requires_grad_(".1." in name)
    expected = plain.eager_training(reference, np.split(rows, 3), [learning_rate(training, i, 3) for i in range(3)])
    np.testing.assert_allclose(losses, expected, atol=1e-4)
    tokens, untouched = torch.from_numpy(rows), branches.load("cpu").model
    with torch.no_grad():
        ours, theirs, before = (model(tokens).logits for model in (outside.model, reference, untouched))
    assert (ours - theirs).abs().max() < 0.01 * (ours - before).abs().max()
    assert branches.footprint.trained_parameters == sum(p.numel() for p in reference.parameters() if p.requires_grad)
    assert (tmp_path / "model.safetensors").read_bytes() == stored


def test_a_row_is_read_after_the_start_token_and_within_the_context(tmp_path, planted):
    save_model(tmp_path, planted, "gpt2")
    (tmp_path / "tokenizer_config.json").write_text('{"add_bos_token": true, "bos_token": "<|endoftext|>"}')
    branches = branches_of(tmp_path)
    assert (branches.start, branches.footprint.context) == ((0,), 63)
    rows = np.random.default_rng(0).integers(1, 768, (2, 64))
    (loss,) = branches.continue_training(branches.load("cpu"), rows, Training(1e-3, negatives=None), 0)
    tokens = torch.from_numpy(np.insert(rows, 0, 0, axis=1))
    logits = plain.load(tmp_path)(tokens[:, :-1]).logits[:, 1:].flatten(0, 1)
    assert loss == pytest.approx(torch.nn.functional.cross_entropy(logits, tokens[:, 2:].flatten()).item(), abs=1e-4)


def test_a_run_beats_random_and_the_untouched_base(tmp_path, planted, monkeypatch):
    base, run = pretrain(save_model(tmp_path / "model", planted), planted), tmp_path / "run"
    opposite = planted["val_set"].with_name("opposite.jsonl")
    options = planted | SIZES | {"tokenizer": None, "quality": "signal", "base": base, "base_data": opposite}
    assert "proxies" not in quadmix.run(output=run, dry_run=True, **options).estimate["disk_bytes"]
    trained, train = [], Branches.train
    monkeypatch.setattr(Branches, "train", lambda *given: trained.append((given[1].tokens, given[4])) or train(*given))
    result = quadmix.run(output=run, proxies=4, **options)

    verdict, record = result.verdict, result["base"]
    assert verdict.comparisons["random"].low > 0 and verdict.comparisons["base"].low > 0
    bound = result.search["max_regression"]["general"]
    assert bound["binding"] and not bound["measured"] and result.domains["useful"].share_after < 0.95
    assert verdict["selections"]["base"]["role"] == "untrained" and len(verdict["rungs"]) == 1
    losses = {row["rate"]: row["loss"] for row in record["probe"]["rates"]}
    assert losses[record["learning_rate"]] < record["probe"]["untouched"] + TOLERANCE
    assert record["learning_rate"] < max(losses)
    forgot = record["forgetting"]["arms"]
    assert forgot[verdict.chosen]["low"] > 0 and forgot[verdict.chosen]["rise"] > forgot["random"]["rise"]
    branches = [folder for tokens, folder in trained if tokens]
    assert len(branches) == len(set(branches)) and not list(run.rglob("*.safetensors"))
    assert str(base) in to_html(result) and str(base) in Path(result.report).read_text()
    assert yaml.safe_load((run / "config.yaml").read_text())["tokenizer"] == str(base)
    scored = quadmix.score(base, val_set=planted["val_set"], held_out_of=run)
    assert verdict.arms["base"].loss == pytest.approx(scored.val_loss, abs=1e-4)

    trained.clear()
    assert quadmix.run(output=run, config=run / "config.yaml")["base"] == record and not trained
    again = quadmix.rescore(run, val_set=opposite, output=tmp_path / "again")
    assert again["base"]["learning_rate"] == record["learning_rate"]
    assert again.domains["useful"].share_after < result.domains["useful"].share_after
    save_model(base, planted, "llama")
    with pytest.raises(QuadmixError, match="has changed since that run"):
        quadmix.rescore(run, output=tmp_path / "changed")


def test_compare_continues_a_quadmix_checkpoint_at_the_given_rate(tmp_path, planted):
    shape = replace(preset("tiny")[0], vocabulary=768)
    save_checkpoint(Llama(shape), tmp_path / "model", planted["tokenizer"])
    (shares := tmp_path / "useful.json").write_text('{"useful": 1}')
    options = planted | SIZES | {"tokenizer": None, "quality": None, "tokens": "12k", "learning_rate": "3e-3"}
    result = quadmix.compare(recipe=shares, base=tmp_path / "model", output=tmp_path / "run", **options)
    assert (result["base"]["learning_rate"], result["base"]["probe"]) == (3e-3, None)
    assert result.verdict.arms["useful"].loss < result.verdict.arms["random"].loss


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": defaults.TOKENIZER}, "not trained with the tokenizer"),
        ({"proxy": "1m"}, "--proxy does not go with --base"),
        ({"trainer": "python train.py"}, "--trainer does not go with --base"),
        ({"base": None, "base_data": "core"}, "--base-data is for proxies that continue"),
        ({"learning_rate": 0}, "--learning-rate cannot be"),
    ],
)
def test_options_that_conflict_are_refused(tmp_path, planted, options, message):
    given = planted | {"base": save_model(tmp_path / "model", planted), "output": tmp_path / "run"}
    with pytest.raises(QuadmixError, match=message):
        quadmix.run(**given | options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 2**17, "intermediate_size": 2**22}, r"needs about [\d,.]+ GB"),
        ({"quantization_config": {"quant_method": "gptq"}}, "is quantised"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "no code of its own"),
        ({"vocab_size": 100}, "fewer than the tokenizer"),
    ],
)
def test_a_model_is_refused_from_its_config(tmp_path, planted, changes, message):
    config = save_model(tmp_path, planted) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(QuadmixError, match=message):
        branches_of(tmp_path)


def test_pickled_weights_are_refused(tmp_path, planted):
    (save_model(tmp_path, planted) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(QuadmixError, match="pickled weights are never loaded"):
        branches_of(tmp_path)


def test_only_as_many_proxies_run_at_once_as_fit(tmp_path, planted, monkeypatch):
    needed = branches_of(save_model(tmp_path, planted)).footprint.needed_bytes
    monkeypatch.setattr(pretrained, "_machine_bytes", lambda: int(3.5 * needed))
    branches_of(tmp_path, executor := LocalExecutor(8))
    assert executor.slots("cpu") == 3


def test_a_hub_model_keeps_its_commit_when_the_run_resumes(tmp_path, planted, monkeypatch):
    commits, fetched = {None: "first"}, []
    for commit in ("first", "second"):
        plain.load(save_model(tmp_path / commit, planted)).save_pretrained(tmp_path / commit, max_shard_size="60kB")
        (tmp_path / commit / "model.safetensors").unlink(missing_ok=True)

    def download(name, file, revision=None):
        if not (path := tmp_path / commits.get(revision, revision) / file).exists():
            raise RemoteEntryNotFoundError.__new__(RemoteEntryNotFoundError)
        fetched.append(file)
        return str(path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    config = RunConfig(base="owner/model", output=tmp_path / "run", tokenizer=planted["tokenizer"])
    pinned = with_base(config).base
    assert pinned == "owner/model@first"
    assert not any("safetensors" in file for file in fetched)
    commits[None] = "second"
    assert with_base(config).base == "owner/model@second"
    with RunFolder(tmp_path / "run").claim({"settings": {"base": pinned}}):
        assert with_base(config).base == pinned
    shards = {path.name for path in pin_model(pinned).weights().glob("*.safetensors")}
    assert len(shards) > 1 and shards < set(fetched)
