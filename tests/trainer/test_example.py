"""A whole run with the example trainer, from the command line, killed and resumed.

Importing transformers takes seconds, and a run has some twenty proxies. So the command is a relay: for the first proxy
it becomes the example, and for the others this process, which has the import already, runs the example's file.
"""

import json
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from quadmix.trainer.backend import TrainerEvaluator
from quadmix.trainer.checkpoint import keep_checkpoint
from quadmix.valset.load import load_valset
from quadmix.valset.store import read_valset
from tests.trainer.conftest import is_running, wait_until

transformers = pytest.importorskip("transformers")

EXAMPLE = Path(__file__).parents[2] / "examples" / "transformers_trainer.py"
RELAY = """
import json, os, pathlib, sys, time
spool = pathlib.Path(__file__).parent
if not (spool / "first").exists():
    (spool / "first").touch()
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
request = spool / f"{os.getpid()}.request"
request.with_suffix("").write_text(json.dumps(sys.argv[1:]))
request.with_suffix("").rename(request)
while request.exists():
    time.sleep(0.02)
"""


def plain_losses(model, valset):
    losses = []
    for item in (valset.take(np.array([number])) for number in range(len(valset))):
        tokens = torch.from_numpy(item.tokens.astype(np.int64))[None]
        losses.append(model(tokens, labels=tokens.where(torch.from_numpy(item.scored), -100)).loss.item())
    return losses


def test_a_run_with_the_example_resumes_after_a_kill_and_ends_in_a_verdict(planted, tmp_path, monkeypatch):
    (tmp_path / "relay.py").write_text(RELAY)
    folder, trainer = tmp_path / "run", shlex.join([sys.executable, str(tmp_path / "relay.py"), str(EXAMPLE)])
    words = [sys.executable, "-m", "quadmix", "run", planted["corpus"], "-o", folder, "--trainer", trainer, "--json"]
    for name in planted.keys() - {"corpus", "quick", "quality"}:
        words += [f"--{name.replace('_', '-')}", str(planted[name])]
    words += ["--quick", "--quality", "signal"]

    def next_request(run):
        wait_until(lambda: run.poll() is not None or any(tmp_path.glob("*.request")), 900)
        return next(tmp_path.glob("*.request"), None)

    def train(request):
        monkeypatch.setattr(sys, "argv", json.loads(request.read_text()))
        runpy.run_path(sys.argv[0], run_name="__main__")
        return Path(sys.argv[sys.argv.index("--job") + 1]).parent.name.split("-")[0]

    with subprocess.Popen(words) as run:
        try:
            interrupted = train(request := next_request(run))  # its checkpoint is there, but it has not exited
        finally:
            run.kill()
    wait_until(lambda: not is_running(int(request.stem)))
    request.unlink()
    (first,) = (path.parent for path in folder.glob("proxies/*/trial.json"))

    trained = []
    with (tmp_path / "out").open("w") as out, subprocess.Popen(words, stdout=out) as run:
        try:
            while request := next_request(run):
                trained.append(train(request))
                request.unlink()
        finally:
            run.kill()
    assert run.returncode == 0 and not (folder / ".quadmix-scratch").exists()
    assert interrupted in trained and first.name not in trained and len(set(trained)) == len(trained)
    result = json.loads((tmp_path / "out").read_text())
    arms = result["verdict"]["arms"]
    assert first.name in result["search"]["proxies"] and "step 0 of 2" in (first / "trainer.log").read_text()
    assert arms["recommended"]["loss"] < arms["random"]["loss"] and "95% interval" in result["verdict"]["summary"]

    model = transformers.AutoModelForCausalLM.from_pretrained(first)
    for saved in first.glob("losses-*.npy"):
        valset = read_valset(folder / "valsets" / f"{saved.stem.removeprefix('losses-')}.valset")
        assert np.load(saved)[:5] == pytest.approx(plain_losses(model, valset.take(np.arange(5))), abs=1e-4)


def test_another_architecture_in_several_files_is_scored_as_transformers_scores_it(planted, tmp_path):
    valset = load_valset([str(planted["val_set"])], tokenizer=planted["tokenizer"], cap=3)
    shape = {"n_positions": 64, "n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=768, **shape)).eval()
    model.save_pretrained(tmp_path / "output", max_shard_size="100KB")
    keep_checkpoint(tmp_path / "output", tmp_path / "kept")
    assert len(list(tmp_path.glob("kept/*.safetensors"))) > 1
    (losses,) = TrainerEvaluator(planted["tokenizer"], "megatron").evaluate(tmp_path / "kept", [valset], "cpu")
    assert losses == pytest.approx(plain_losses(model, valset), abs=1e-4)
