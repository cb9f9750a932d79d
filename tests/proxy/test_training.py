from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.plain import proxy as plain
from quadmix.config.presets import PRESETS, Shape, Training
from quadmix.errors import QuadmixError
from quadmix.proxy import arithmetic, negatives
from quadmix.proxy import train as trainer
from quadmix.proxy.checkpoint import load_checkpoint, load_optimiser_state, save_checkpoint
from quadmix.proxy.head import sampled_gradients, softmax_gradients
from quadmix.proxy.model import Llama
from quadmix.proxy.negatives import NegativeSampler
from quadmix.proxy.optimiser import Optimiser, learning_rate

SHAPE = Shape(layers=2, width=32, heads=2, mlp_width=48, context=40, vocabulary=600)
EXACT = Training(learning_rate=3e-3, min_batch_tokens=320, negatives=None)


def zipf_rows(rows, seed=0):
    return np.random.default_rng(seed).zipf(1.3, (rows, SHAPE.context + 1)) % SHAPE.vocabulary


def test_the_1m_preset_has_the_published_size():
    assert round(PRESETS["1m"].body_parameters / 1e6, 1) == 1.3
    assert round(sum(weight.numel() for weight in Llama(PRESETS["1m"]).parameters()) / 1e6, 1) == 14.2


@pytest.mark.parametrize("pass_tokens", [2048, 120])
def test_exact_training_follows_the_eager_baseline(tmp_path, monkeypatch, pass_tokens):
    monkeypatch.setitem(trainer._PASS_TOKENS, "cpu", pass_tokens)
    rows = zipf_rows(80)
    save_checkpoint(Llama(SHAPE, seed=3), tmp_path, "any")
    reference = plain.load(tmp_path)
    rates = [learning_rate(EXACT, step, 10) for step in range(10)]
    expected = plain.eager_training(reference, np.split(rows, 10), rates)

    model, losses = trainer.train(rows, SHAPE, EXACT, seed=3, dtype=torch.float32)
    np.testing.assert_allclose(losses, expected, atol=1e-4)
    reference.save_pretrained(tmp_path / "trained")
    for ours, theirs in zip(model.parameters(), load_checkpoint(tmp_path / "trained").parameters(), strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_the_schedule_warms_up_for_four_percent_and_never_stalls():
    factors = [learning_rate(Training(1.0), step, 100) for step in range(100)]
    assert factors[:4] == [0.25, 0.5, 0.75, 1.0]
    assert 0 < factors[-1] < 0.02
    assert learning_rate(Training(1.0), 0, 1) == 1
    assert [learning_rate(Training(1.0, warm_up=0.5, decay=False), step, 4) for step in range(4)] == [0.5, 1, 1, 1]
    assert [learning_rate(Training(1.0, warm_up=0), step, 4) for step in range(4)] == [1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("tied", [True, False])
def test_training_on_from_a_checkpoint_and_its_state_equals_one_run(tmp_path, tied):
    rows, shape, training = zipf_rows(64), replace(SHAPE, tied=tied), replace(EXACT, warm_up=0, decay=False)
    whole, _ = trainer.train(rows, shape, training, 0, dtype=torch.float32)
    first, _ = trainer.train(rows[:32], shape, training, 0, dtype=torch.float32, state=(state := {}))
    save_checkpoint(first, tmp_path, "any", state)
    start = load_checkpoint(tmp_path)
    state = load_optimiser_state(tmp_path, start)
    second, _ = trainer.train(rows[32:], shape, training, 0, dtype=torch.float32, start=start, state=state)
    torch.testing.assert_close(second.state_dict(), whole.state_dict())
    with pytest.raises(QuadmixError, match="does not fit"):
        load_optimiser_state(tmp_path, Llama(replace(shape, layers=1)))


@pytest.mark.parametrize("negatives", [None, 64])
def test_frozen_weights_stay_and_the_rest_learn(negatives):
    model = Llama(replace(SHAPE, tied=False))
    frozen = [model.embedding, model.head, *model.blocks[0].parameters()]
    before = [weight.requires_grad_(False).clone() for weight in frozen]
    rows = np.tile(zipf_rows(8), (10, 1))
    losses = trainer.train_network(trainer.llama_network(model), rows, replace(EXACT, negatives=negatives), 0)
    assert all(map(torch.equal, before, frozen)) and losses[-1] < losses[0] - 0.03


def test_a_body_that_takes_tokens_and_gives_logits_trains_alike():
    model, rows = Llama(SHAPE), zipf_rows(40)

    def body(tokens):
        return model(model.embedding[tokens], model.turns(SHAPE.context)) @ model.head.T

    losses = trainer.train_network(trainer.Network(model, None, None, body, 3), rows, EXACT, 0, dtype=torch.float32)
    np.testing.assert_allclose(losses, trainer.train(rows, SHAPE, EXACT, 0, dtype=torch.float32)[1], atol=1e-4)


def test_a_proxy_with_a_prior_starts_as_the_unigram_model():
    rows = zipf_rows(400)
    frequencies = np.bincount(rows[:, 1:].ravel()) / rows[:, 1:].size
    _, losses = trainer.train(rows, replace(SHAPE, tied=False), Training(0.0, 320, None, prior=True), seed=0)
    assert losses.mean() == pytest.approx(-np.log(frequencies[rows[:, 1:]]).mean(), abs=0.03)


def test_a_seed_gives_the_same_weights():
    training = replace(EXACT, negatives=32)
    first, again, other = (trainer.train(zipf_rows(40), SHAPE, training, seed)[0] for seed in (1, 1, 2))
    assert all(map(torch.equal, first.parameters(), again.parameters()))
    assert not torch.equal(first.embedding, other.embedding)


@pytest.mark.parametrize("groups", [1, 3])
def test_the_sampled_gradients_average_to_the_exact_ones(monkeypatch, groups):
    monkeypatch.setattr(negatives, "_GROUP_TOKENS", 6 // groups)
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(size, generator=generator) / 2 for size in ((6, 8), (600, 8)))
    targets = np.array([7, 3, 7, 599, 0, 0])
    hidden.requires_grad_(), weight.requires_grad_()
    torch.nn.functional.cross_entropy(hidden @ weight.T, torch.from_numpy(targets)).backward()

    sampler = NegativeSampler(np.random.default_rng(0).uniform(0.1, 1, 600), 150, seed=0)
    for_hidden, for_weight = torch.zeros(6, 8), torch.zeros(600, 8)
    with torch.no_grad():
        for _ in range(1000):
            draw = map(torch.from_numpy, sampler.draw(targets))
            for_hidden += sampled_gradients(hidden.view(groups, -1, 8), weight, *draw, 1 / 6000, for_weight)[1].view(
                6, 8
            )
    others = np.setdiff1d(np.arange(600), targets)
    assert (for_hidden - hidden.grad).norm() < 0.01 * hidden.grad.norm()
    assert (for_weight - weight.grad)[others].norm() < 0.1 * weight.grad[others].norm()


def test_the_heads_bf16_arithmetic_stays_near_fp32():
    generator = torch.Generator().manual_seed(0)
    hidden, weight, bias = (
        torch.randn(size, generator=generator) / 2 for size in ((2, 300, 16), (2, 600, 16), (2, 600))
    )
    targets, results = torch.randint(600, (2, 300), generator=generator), []
    for dtype in (torch.float32, torch.bfloat16):
        for_weight = torch.zeros(2, 600, 16)
        results.append((*softmax_gradients(hidden.to(dtype), weight, bias, targets, 0.1, for_weight), for_weight))
    for full, half in zip(*results, strict=True):
        assert (half.float() - full).norm() < 0.02 * full.norm()


def test_the_sampled_softmax_trains_like_the_exact_one():
    rows = zipf_rows(400)
    exact, sampled = (trainer.train(rows, SHAPE, replace(EXACT, negatives=count), 0)[1] for count in (None, 64))
    assert exact[-5:].mean() < exact[0] - 1
    assert sampled[-5:].mean() == pytest.approx(exact[-5:].mean(), abs=0.05)


@pytest.mark.parametrize("negatives", [None, 64])
def test_bf16_trains_like_fp32(negatives):
    training, dtypes = replace(EXACT, negatives=negatives), (torch.float32, torch.bfloat16)
    full, half = (trainer.train(zipf_rows(120), SHAPE, training, 0, dtype=dtype)[1] for dtype in dtypes)
    np.testing.assert_allclose(half, full, atol=0.03)


def test_attention_in_blocks_matches_pytorchs(monkeypatch):
    monkeypatch.setattr(arithmetic, "_QUERY_BLOCK", 16)
    generator = torch.Generator().manual_seed(0)
    *parts, upstream = (torch.randn(2, 3, 41, 8, generator=generator).requires_grad_() for _ in range(4))
    ours = arithmetic._causal_blocks(*parts)
    theirs = torch.nn.functional.scaled_dot_product_attention(*parts, is_causal=True)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(out, parts, upstream) for out in (ours, theirs)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sampled", [False, True])
def test_a_pass_never_reads_a_value_from_the_device(monkeypatch, sampled, dtype):
    """A CUDA graph could not record it otherwise. Tensors on the meta device have no values to read."""
    monkeypatch.setattr(negatives, "_GROUP_TOKENS", 80)
    model, rows = Llama(SHAPE).to("meta"), zipf_rows(8)
    optimiser = Optimiser(dict(model.named_parameters()), {}, [], model.head)
    gradients, targets = [parameter.grad for parameter in model.parameters()], rows[:, 1:].ravel()
    draw = NegativeSampler(np.ones(600), 64, 0).draw(targets) if sampled else [targets[None]]
    arrays = (torch.from_numpy(array).to("meta") for array in (rows[:, :-1], *draw))
    trainer.add_gradients(trainer.llama_network(model), optimiser, dtype, torch.zeros((), device="meta"), 0.1, *arrays)
    assert all(parameter.grad is kept for parameter, kept in zip(model.parameters(), gradients, strict=True))


def test_one_compiled_graph_serves_every_proxy():
    graphs = []
    body = trainer.compiled_body(lambda graph, _: graphs.append(graph) or graph.forward)
    stream = torch.randn(2, 40, 32, generator=torch.Generator().manual_seed(0))
    for seed in range(2):
        model = Llama(SHAPE, seed)
        torch.testing.assert_close(body(model, 9 * stream, model.turns(40)), model(9 * stream, model.turns(40)))
    assert len(graphs) == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("negatives", [None, 64])
def test_a_gpu_trains_like_the_cpu(negatives):
    training = replace(EXACT, negatives=negatives)
    on_cpu, on_gpu = (trainer.train(zipf_rows(400), SHAPE, training, 0, device)[1] for device in ("cpu", "cuda"))
    np.testing.assert_allclose(on_gpu, on_cpu, atol=0.05)


@pytest.mark.parametrize("shape", [(64,), (1,), (3, 43)])
@torch.no_grad()
def test_a_product_is_right_for_any_number_of_rows(shape):
    generator = torch.Generator().manual_seed(0)
    rows, weight = torch.randn(*shape, 32, generator=generator), torch.randn(48, 32, generator=generator)
    torch.testing.assert_close(arithmetic.product(rows, weight, recurs=True), rows @ weight.T)
