import numpy as np
import pytest
import torch

from benchmarks.plain import valset as plain
from quadmix.evaluate import kernels
from quadmix.evaluate.huggingface import OutsideModel
from quadmix.evaluate.prefixes import grow_forest
from quadmix.evaluate.tree_attention import TreeAttention
from quadmix.proxy.kernels import gated
from quadmix.valset.losses import document_losses
from tests.proxy.test_scoring import branching_documents
from tests.valset.test_score import save_model


@pytest.fixture(params=[1, 2], ids=["our kernels", "pytorch's kernels"])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(("seed", "group", "spread"), [(0, 1, 1), (1, 3, 1), (2, 2, 40)])
def test_tree_attention_equals_a_dense_mask(threads, make_valset, seed, group, spread):
    forest = grow_forest(make_valset(*branching_documents(seed)), attention_cost=1e-3)
    node, generator = np.arange(len(forest.end)), torch.Generator().manual_seed(seed)
    query, key, value = (torch.randn(heads, len(node), 8, generator=generator) for heads in (2 * group, 2, 2))
    visible = torch.from_numpy((node <= node[:, None]) & (node[:, None] < forest.end))
    scores = spread * query.double() @ key.double().repeat_interleave(group, 0).mT
    expected = scores.where(visible, -torch.inf).softmax(2) @ value.double().repeat_interleave(group, 0)
    for asking in (node, np.unique(forest.predictor), node[-1:]):
        found = TreeAttention(asking, forest.roots, forest.end)(query, key, value, spread)
        np.testing.assert_allclose(found[asking], expected.transpose(0, 1)[asking], atol=1e-5 * spread)


def test_long_prompts_share_their_first_example_where_attention_skips_branches(make_valset):
    documents = [[1] * 100 + [2 + n] * 901 for n in range(12)]
    valset = make_valset(documents, [[False] * 1000 + [True]] * 12)
    assert np.diff(grow_forest(valset, 1 / 1728).roots).tolist() == [1000] * 12
    assert np.diff(grow_forest(valset, 1 / 1728, kernels.CHUNK).roots).tolist() == [4600, 4600, 1900]


def test_the_gate_holds_for_any_size_of_value():
    gate = torch.cat([torch.linspace(-20, 20, 101), torch.tensor([-1e4, -200.0, 200.0, 1e4])])
    expected = torch.nn.functional.silu(gate) * gate.flip(0)
    np.testing.assert_allclose(gated(gate.numpy(), gate.flip(0).numpy()), expected, rtol=1e-5, atol=1e-20)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral", "qwen2", "qwen3"])
def test_a_packed_pass_leaves_the_model_as_it_was(threads, make_valset, tmp_path, kind):
    sizes = {"vocab_size": 700, "num_key_value_heads": 1, "intermediate_size": 50}
    model, (documents, masks) = save_model(tmp_path, kind, **sizes), branching_documents(5)
    outside, valset = OutsideModel(str(tmp_path)), make_valset(documents, masks)
    expected = plain.document_losses(model, zip(documents, masks, strict=True))
    assert document_losses(valset, outside.token_losses(valset)) == pytest.approx(expected, abs=1e-4)
    assert plain.document_losses(outside.model, [(documents[0], masks[0])]) == pytest.approx(expected[:1], abs=1e-5)


def test_bfloat16_is_packed_too(make_valset, tmp_path):
    save_model(tmp_path, "llama", vocab_size=700, initializer_range=0.05)
    valset = make_valset(*branching_documents(6))
    exact, rough = (OutsideModel(str(tmp_path), dtype=dtype).token_losses(valset) for dtype in ("float32", "bfloat16"))
    np.testing.assert_allclose(rough, exact, atol=0.02)
