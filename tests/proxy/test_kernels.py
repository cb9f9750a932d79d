"""The CPU's kernels and its optimiser for tables, against PyTorch's autograd and AdamW."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.plain import proxy as plain
from quadmix.config.presets import Shape, Training
from quadmix.proxy import arithmetic, attention
from quadmix.proxy.checkpoint import load_checkpoint, save_checkpoint
from quadmix.proxy.fused import fused_forward, suits_fused
from quadmix.proxy.kernels import softmax_errors
from quadmix.proxy.model import Llama, rotate
from quadmix.proxy.optimiser import Optimiser, learning_rate
from quadmix.proxy.train import train

SHAPE = Shape(layers=2, width=64, heads=2, mlp_width=40, context=32, vocabulary=640, tied=False)


@pytest.fixture(autouse=True)
def one_thread():
    """As in a worker."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(("context", "heads", "rows"), [(32, 2, 3), (160, 2, 1), (96, 1, 2)])
def test_the_fused_pass_has_the_values_and_gradients_of_the_plain_one(context, heads, rows):
    model, generator = Llama(replace(SHAPE, context=context, heads=heads)), torch.Generator().manual_seed(context)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, float(weight.dim() == 1), 0.2, generator)
    embedded, upstream = (torch.randn(rows, context, 64, generator=generator).requires_grad_() for _ in range(2))
    assert suits_fused(model.shape, embedded)
    inputs = [embedded, *model.blocks.parameters(), model.norm.weight]
    outputs = [forward(model, embedded, model.turns(context)) for forward in (fused_forward, Llama.forward)]
    for ours, theirs in zip(*([out, *torch.autograd.grad(out, inputs, upstream)] for out in outputs), strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize(("context", "heads", "width"), [(32, 2, 32), (160, 2, 32), (96, 1, 64)])
def test_attention_in_bf16_is_within_rounding_of_pytorchs_in_float64(context, heads, width):
    generator, rope = torch.Generator().manual_seed(0), Llama(replace(SHAPE, heads=64 // width)).turns(context)
    projected = torch.randn(2, context, 3, heads, width, generator=generator).requires_grad_()
    upstream = torch.randn(2, context, heads, width, generator=generator)
    query, key, value = projected.unbind(2)
    expected = arithmetic.attend(rotate(query, rope).double(), rotate(key, rope).double(), value.double())
    saved = attention.attend(projected.detach().numpy(), rope.flatten(1).numpy(), bf16=True)
    gradient = attention.attend_backward(upstream.numpy(), rope.flatten(1).numpy(), *saved)
    wanted = expected, *torch.autograd.grad(expected, projected, upstream.double())[0].unbind(2)
    for ours, theirs in zip((saved[0], *np.moveaxis(gradient, 2, 0)), wanted, strict=True):
        assert (torch.from_numpy(ours) - theirs).norm() < 6e-3 * theirs.norm()


def test_softmax_errors_in_bf16_are_within_rounding():
    generator = torch.Generator().manual_seed(0)
    logits, bias = (torch.randn(size, generator=generator).bfloat16() for size in ((7, 96), 96))
    targets, exact = torch.randint(96, (7,), generator=generator), (logits.double() + bias).requires_grad_()
    expected = torch.nn.functional.cross_entropy(exact, targets, reduction="sum")
    loss = softmax_errors(arithmetic.as_array(logits), arithmetic.as_array(bias), targets.numpy())
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(logits.double(), torch.autograd.grad(expected, exact)[0], rtol=2**-7, atol=0)


@pytest.mark.parametrize("spread", [1.0, 300.0])
def test_softmax_errors_are_the_gradient_of_the_cross_entropy(spread):
    generator = torch.Generator().manual_seed(0)
    logits, bias = spread * torch.randn(7, 96, generator=generator), torch.randn(96, generator=generator)
    bias[90:], targets = -torch.inf, torch.randint(90, (7,), generator=generator)
    errors = logits.numpy().copy()
    expected = torch.nn.functional.cross_entropy(logits.requires_grad_() + bias, targets, reduction="sum")
    assert softmax_errors(errors, bias.numpy(), targets.numpy()) == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(errors, torch.autograd.grad(expected, logits)[0], atol=1e-6)
    errors[3, 5] = np.nan
    assert np.isnan(softmax_errors(errors, bias.numpy(), targets.numpy()))


@pytest.mark.parametrize(("lazy", "products"), [(True, 0), (False, 1), (False, 3), (False, 40)])
@pytest.mark.parametrize(("size", "tolerance"), [(1e-5, 2e-3), (1.0, 1e-4)])  # epsilon matters, or clipping does
def test_a_table_follows_dense_adamw(lazy, products, size, tolerance):
    generator = torch.Generator().manual_seed(products)
    ours = torch.nn.Parameter(torch.randn(200, 12, generator=generator))
    theirs, state = torch.nn.Parameter(ours.detach().clone()), {}
    optimiser = Optimiser({"table": ours}, state, [ours], None if lazy else ours)
    reference = torch.optim.AdamW([theirs], betas=(0.9, 0.95), weight_decay=0.1)
    for step in range(80):
        tokens = (200 * torch.rand(9, generator=generator) ** 3).long()
        torch.testing.assert_close(optimiser.look_up(ours, tokens), theirs[tokens], atol=tolerance, rtol=0)
        rows, row, column = (torch.randn(n, generator=generator) for n in ((9, 12), (products, 12), (products, 200)))
        theirs.grad = torch.zeros_like(theirs)
        for gradient in (theirs.grad, optimiser.gradient(ours)):
            gradient.addmm_(column.T, size * row / 10)
            gradient.index_add_(0, tokens, size * rows)
        reference.param_groups[0]["lr"] = rate = learning_rate(Training(1e-2), step, 80)
        torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        reference.step()
        optimiser.step(rate, 0.1)
    optimiser.finish()
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)
    for name, key in (("mean", "exp_avg"), ("square", "exp_avg_sq")):
        assert (state[f"table.{name}"] - reference.state[theirs][key]).norm() < 1e-4 * state[f"table.{name}"].norm()


def test_training_with_all_kernels_follows_the_eager_baseline(tmp_path):
    rows, training = np.random.default_rng(0).zipf(1.3, (80, 33)) % 640, Training(3e-3, 128, None)
    save_checkpoint(Llama(SHAPE, seed=3), tmp_path, "any")
    reference, rates = plain.load(tmp_path), [learning_rate(training, step, 20) for step in range(20)]
    model, losses = train(rows, SHAPE, training, seed=3, dtype=torch.float32)
    np.testing.assert_allclose(losses, plain.eager_training(reference, np.split(rows, 20), rates), atol=1e-4)
    reference.save_pretrained(tmp_path / "trained")
    torch.testing.assert_close(
        model.state_dict(), load_checkpoint(tmp_path / "trained").state_dict(), atol=2e-4, rtol=0
    )


@pytest.mark.parametrize("tied", [True, False])
def test_sampled_training_is_the_same_with_pytorchs_kernels_and_in_bf16(monkeypatch, tied):
    rows, shape = np.random.default_rng(0).zipf(1.3, (60, 33)) % 640, replace(SHAPE, tied=tied)
    fast, half = (train(rows, shape, Training(3e-3, 128, 64), 0, dtype=t)[1] for t in (torch.float32, torch.bfloat16))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr("quadmix.proxy.train.Optimiser", lambda weights, state, *_: Optimiser(weights, state, [], None))
    np.testing.assert_allclose(fast, train(rows, shape, Training(3e-3, 128, 64), 0, dtype=torch.float32)[1], atol=1e-4)
    np.testing.assert_allclose(half, fast, atol=0.03)


@torch.no_grad()
def test_products_survive_the_loss_of_pytorchs_private_operator(monkeypatch):
    monkeypatch.setattr(arithmetic, "_WIDE_ONEDNN", True)
    monkeypatch.setattr(arithmetic, "_onednn_product", lambda *parts: torch.ops.mkldnn.renamed(*parts))
    monkeypatch.setattr(arithmetic, "_onednn_works", arithmetic._onednn_works.__wrapped__)
    assert arithmetic.product(torch.ones(3, 512), torch.ones(2, 512), recurs=True).tolist() == [[512, 512]] * 3
