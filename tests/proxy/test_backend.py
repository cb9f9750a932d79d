import shutil
from dataclasses import make_dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.studies.planted import write_planted
from quadmix.config.defaults import TOKENIZER
from quadmix.config.presets import Shape, Training
from quadmix.errors import QuadmixError
from quadmix.io.storage import fingerprint
from quadmix.proxy.backend import LlamaBackend, ProxyData, ProxySpec
from quadmix.proxy.checkpoint import load_checkpoint

SHAPE = Shape(layers=1, width=32, heads=2, mlp_width=32, context=16, vocabulary=256, tied=False)
SPEC = ProxySpec("test", SHAPE, Training(1e-2, min_batch_tokens=64, negatives=None, prior=True), 2000)
# Each token follows from the one before, which a unigram model cannot learn.
TABLE = SimpleNamespace(key=np.arange(400, dtype=np.uint64))
POOL = SimpleNamespace(tokens=(1 + np.arange(6000) % 15).astype(np.uint16), offsets=np.arange(401) * 15, table=TABLE)
DATA = ProxyData(POOL, np.ones(400), TOKENIZER)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return folder, LlamaBackend().train(SPEC, DATA, 0, folder, "cpu").losses


def test_a_branch_starts_from_the_weights_of_its_base_and_leaves_them_alone(base, tmp_path):
    folder, losses = base
    before, spec = (folder / "model.safetensors").read_bytes(), replace(SPEC, start=folder, tokens=500)
    branch = LlamaBackend().train(spec, DATA, 1, tmp_path / "branch", "cpu").losses
    assert branch[0] == pytest.approx(losses[-1], abs=0.2) and branch[-1] < branch[0] < losses[0] / 2
    frozen = replace(spec, training=replace(spec.training, learning_rate=0.0), shape=replace(SHAPE, context=8))
    LlamaBackend().train(frozen, DATA, 1, tmp_path / "frozen", "cpu")
    torch.testing.assert_close(*(load_checkpoint(each).state_dict() for each in (tmp_path / "frozen", folder)))
    assert (folder / "model.safetensors").read_bytes() == before


def test_a_start_that_does_not_fit_is_refused(base, tmp_path):
    spec, other = replace(SPEC, start=base[0]), str(write_planted(tmp_path, documents=60)["tokenizer"])
    with pytest.raises(QuadmixError, match="proxy's shape"):
        LlamaBackend().train(replace(spec, shape=replace(SHAPE, layers=2)), DATA, 0, tmp_path, "cpu")
    with pytest.raises(QuadmixError, match="trained with the tokenizer"):
        LlamaBackend().train(spec, DATA._replace(tokenizer=other), 0, tmp_path, "cpu")
    with pytest.raises(QuadmixError, match="no safetensors"):
        fingerprint(replace(SPEC, start=tmp_path).key)


def test_the_key_follows_the_starting_weights_and_is_as_stored_without_them(base, tmp_path):
    training = make_dataclass("Training", ["learning_rate", "min_batch_tokens", "negatives", "prior"])(
        1e-2, 64, None, True
    )
    stored = make_dataclass("Stored", ["preset", "shape", "training", "tokens"])("test", SHAPE, training, 2000)
    assert fingerprint(SPEC.key) == fingerprint(stored)
    LlamaBackend().train(replace(SPEC, tokens=100), DATA, 0, tmp_path / "other", "cpu")
    starts = base[0], shutil.copytree(base[0], tmp_path / "moved"), tmp_path / "other"
    first, moved, other = (fingerprint(replace(SPEC, start=start).key) for start in starts)
    assert first == moved and len({first, other, fingerprint(SPEC.key)}) == 3


def test_a_base_at_a_constant_rate_hands_its_optimiser_state_to_a_branch(base, tmp_path):
    constant = replace(SPEC, training=replace(SPEC.training, decay=False), tokens=500)
    LlamaBackend().train(constant, DATA, 0, tmp_path / "base", "cpu")
    state = tmp_path / "base" / "optimiser.safetensors"
    saved, branch = (
        state.read_bytes(),
        replace(constant, training=replace(SPEC.training, warm_up=0), start=state.parent),
    )
    kept = LlamaBackend().train(branch, DATA, 1, tmp_path / "kept", "cpu").losses
    assert state.read_bytes() == saved and not (tmp_path / "kept" / state.name).exists()
    assert (
        len({fingerprint(replace(each, start=None).key) for each in (constant, branch, replace(SPEC, tokens=500))}) == 3
    )
    state.unlink()
    fresh = LlamaBackend().train(branch, DATA, 1, tmp_path / "fresh", "cpu").losses
    assert kept[0] == fresh[0] and kept[1] != fresh[1]
