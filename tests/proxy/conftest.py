import numpy as np
import pytest
import torch

from quadmix.config.presets import Shape
from quadmix.proxy.model import Llama
from quadmix.valset.valset import ValSet


@pytest.fixture
def sharp_model():
    """Large weights, so that a wrong position or mask moves the loss by far more than rounding does."""

    def build(layers=2, tied=True, seed=0):
        model = Llama(Shape(layers=layers, width=32, heads=2, mlp_width=48, context=16, vocabulary=700, tied=tied))
        generator = torch.Generator().manual_seed(seed)
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, mean=float(parameter.dim() == 1), std=0.25, generator=generator)
        return model

    return build


@pytest.fixture
def make_valset():
    def build(documents, masks):
        return ValSet(
            tokens=np.concatenate(documents).astype(np.uint16),
            scored=np.concatenate(masks).astype(bool),
            offsets=np.cumsum([0, *map(len, documents)]),
            task=np.zeros(len(documents), np.int32),
            held_out=np.zeros(len(documents), bool),
            tasks=("task",),
            categories=("category",),
            metadata={},
        )

    return build
