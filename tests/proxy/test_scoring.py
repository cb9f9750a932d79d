import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from benchmarks.plain import proxy as plain
from quadmix.errors import QuadmixError
from quadmix.evaluate.llama import losses_of_sets, token_losses
from quadmix.evaluate.prefixes import grow_forest
from quadmix.proxy.checkpoint import load_checkpoint, save_checkpoint
from quadmix.proxy.head import exact_losses
from quadmix.valset.losses import document_losses


def branching_documents(seed):
    """Documents that repeat, extend and branch off one another, with masks of any pattern."""
    random = np.random.default_rng(seed)
    documents = [random.integers(0, 700, 200), np.array([5, 0])]
    for _ in range(30):
        parent = documents[random.integers(len(documents))]
        start = parent[: random.choice([0, len(parent), random.integers(len(parent))])]
        documents.append(
            np.concatenate([start, random.integers(0, 3, random.integers(0 if len(start) > 1 else 2, 25))])
        )
    masks = [random.random(len(document)) < random.random() / 2 for document in documents]
    for mask in masks:
        mask[0], mask[random.integers(1, len(mask))] = False, True
    return documents, masks


@pytest.mark.parametrize(("seed", "layers", "tied"), [(0, 2, True), (1, 1, True), (2, 3, False), (3, 2, True)])
def test_losses_match_the_padded_formula(sharp_model, make_valset, tmp_path, seed, layers, tied):
    model, valset = sharp_model(layers, tied, seed), make_valset(*branching_documents(seed))
    save_checkpoint(model, tmp_path, "any")
    expected = plain.padded_document_losses(plain.load(tmp_path), valset, 320)
    for scored_model in (model, load_checkpoint(tmp_path)):
        np.testing.assert_allclose(document_losses(valset, token_losses(scored_model, valset)), expected, atol=1e-4)


def test_sets_that_share_text_score_together_as_they_do_apart(sharp_model, make_valset):
    documents, masks = branching_documents(0)
    whole = [np.arange(len(document)) > 0 for document in documents]
    sets = [make_valset(documents, masks), make_valset(documents, whole), make_valset(*branching_documents(1))]
    model = sharp_model(2, True, 0)
    for valset, losses in zip(sets, losses_of_sets(model, sets, "cpu"), strict=True):
        np.testing.assert_allclose(losses, token_losses(model, valset), atol=1e-4)


def test_a_checkpoint_in_fp16_is_read_as_fp32_by_both_loaders(sharp_model, make_valset, tmp_path):
    model, valset = sharp_model(2, False, 0), make_valset(*branching_documents(0))
    save_checkpoint(model, tmp_path, "any", dtype=torch.float16)
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path).dtype == torch.float32
    losses = document_losses(valset, token_losses(load_checkpoint(tmp_path), valset))
    np.testing.assert_allclose(losses, plain.padded_document_losses(plain.load(tmp_path), valset, 320), atol=1e-4)
    assert abs(losses.mean() - document_losses(valset, token_losses(model, valset)).mean()) < 2e-3


def test_a_grouped_attention_checkpoint_from_transformers(make_valset, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=700, num_hidden_layers=2, initializer_range=0.3, **sizes)
    reference = transformers.LlamaForCausalLM(config)
    reference.save_pretrained(tmp_path)
    valset = make_valset(*branching_documents(4))
    losses = document_losses(valset, token_losses(load_checkpoint(tmp_path), valset))
    np.testing.assert_allclose(losses, plain.padded_document_losses(reference, valset, 320), atol=1e-4)


def test_other_llamas_are_left_to_transformers(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(mlp_bias=True, **sizes)).save_pretrained(tmp_path)
    assert load_checkpoint(tmp_path) is None


def test_a_truncated_checkpoint_is_named(sharp_model, tmp_path):
    save_checkpoint(sharp_model(), tmp_path, "any")
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(QuadmixError, match=r"model\.safetensors is damaged"):
        load_checkpoint(tmp_path)


def test_later_tokens_and_other_documents_do_not_move_a_loss(sharp_model, make_valset):
    model, first = sharp_model(), np.arange(1, 41)
    mask = np.arange(40) > 0
    alone = token_losses(model, make_valset([first], [mask]))
    changed = np.concatenate([first[:30], first[30:] + 100])
    together = token_losses(model, make_valset([changed, first, first[::-1]], [mask] * 3))
    np.testing.assert_allclose(together[:29], alone[:29], atol=1e-5)
    np.testing.assert_allclose(together[39:78], alone, atol=1e-5)
    assert np.abs(together[29:39] - alone[29:]).mean() > 0.1


def test_a_shared_passage_is_computed_once(make_valset):
    documents = [np.concatenate([np.arange(100), [200 + question, 7, 8]]) for question in range(5)]
    forest = grow_forest(make_valset(documents, [np.arange(103) == 102] * 5), attention_cost=1e-3)
    assert len(forest.token) == 100 + 5 * 2


@pytest.mark.parametrize(("spread", "shift"), [(0.1, 0), (0.1, 30), (40, 0)])
@pytest.mark.parametrize("threads", [1, 2])  # one thread takes the fused kernel
def test_the_tiled_head_survives_large_logits(spread, shift, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    generator = torch.Generator().manual_seed(0)
    hidden, bias = torch.randn(600, 16, generator=generator), torch.randn(1301, generator=generator)
    weight = torch.randn(1301, 16, generator=generator) * spread + shift
    targets = torch.randint(1301, (600,), generator=generator)
    expected = cross_entropy(hidden.double() @ weight.double().T + bias, targets, reduction="none")
    np.testing.assert_allclose(exact_losses(hidden, weight, bias, targets), expected, atol=1e-4, rtol=1e-5)
