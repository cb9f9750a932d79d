"""The check that a device trains and scores as the CPU does in fp32. It takes a few seconds, with a tiny model."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from quadmix.config.presets import Shape, Training
from quadmix.errors import QuadmixError
from quadmix.evaluate.llama import token_losses
from quadmix.proxy.check import PLAIN, Steps, check_agreement
from quadmix.proxy.model import Llama
from quadmix.proxy.train import Network, made_up_rows, train, train_network
from quadmix.valset.valset import ValSet

_SHAPE = Shape(layers=2, width=64, heads=2, mlp_width=128, context=96, vocabulary=1024)
_SCORE_GAP = 1e-3  # nats; scoring is in fp32


def compare_with_cpu(device: str) -> dict[str, float]:
    """The largest difference in nats, for training and for scoring. Raises if either is beyond rounding."""
    rows, model = made_up_rows(_SHAPE, 24), Llama(_SHAPE)

    def logits(tokens: Tensor) -> Tensor:
        return model(model.embedding[tokens], model.turns(_SHAPE.context)) @ model.head.T

    def steps(training: Training, on: str, dtype: torch.dtype | None = None) -> Steps:
        state: dict[str, Tensor] = {}
        return train(rows, _SHAPE, training, 0, on, dtype=dtype, state=state, speedups=PLAIN)[1], state

    exact, sampled = (Training(1e-3, 4 * _SHAPE.context, negatives) for negatives in (None, 128))
    state: dict[str, Tensor] = {}
    by_autograd = train_network(Network(model, None, None, logits, 4), rows, exact, 0, None, torch.float32, state)
    with torch.no_grad():
        tokens = torch.from_numpy(rows)
        expected = cross_entropy(logits(tokens[:, :-1]).mT, tokens[:, 1:], reduction="none").flatten().numpy()
    try:
        pairs = (
            ((by_autograd, state), steps(exact, device)),
            (steps(sampled, "cpu", torch.float32), steps(sampled, device)),
        )
        training = max(check_agreement(*pair) for pair in pairs)
        if not (scoring := float(np.abs(token_losses(model, as_valset(rows), device) - expected).max())) <= _SCORE_GAP:
            raise QuadmixError(f"the scores differ by {scoring:.2g} nats")
    except QuadmixError as error:
        remedy = "Update PyTorch" if device == "cpu" else "Check the card and its driver, or give --device cpu"
        raise QuadmixError(f"The device {device} disagrees with plain PyTorch on the CPU: {error}. {remedy}.") from None
    return {"training": training, "scoring": scoring}


def as_valset(rows: np.ndarray) -> ValSet:
    """Each row is a document, scored from its second token on."""
    count, length = rows.shape
    labels = np.zeros(count, np.int32), np.zeros(count, bool), ("made up",), ("made up",)
    scored = np.tile(np.arange(length) > 0, count)
    return ValSet(rows.ravel().astype(np.uint16), scored, length * np.arange(count + 1), *labels, {})
