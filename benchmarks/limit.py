"""The machine's limit for proxies: the arithmetic that the work needs, at the rate of one large matrix product."""

from functools import cache

import torch

from benchmarks.harness import seconds
from quadmix.config.presets import Shape
from quadmix.evaluate.prefixes import grow_forest
from quadmix.proxy.arithmetic import product
from quadmix.valset.valset import ValSet


@cache
@torch.no_grad()
def matrix_rate(dtype: torch.dtype, device: str = "cpu") -> float:
    """FLOP per second."""
    size = 2048 if device == "cpu" else 8192
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    return 2 * size**3 / seconds(lambda: product(matrix, matrix)[0, 0].item(), repeats=10)


def training_flop(shape: Shape, classes: float) -> float:
    """Per token, forward and backward. A query sees half of the context on average."""
    return 6 * (shape.body_parameters + classes * shape.width + shape.layers * shape.context * shape.width)


def scoring_flop(shape: Shape, valset: ValSet) -> float:
    """Shared prefixes count once, and the last layer has only keys and values where nothing is scored."""
    forest, layer = grow_forest(valset, shape.attention_cost), shape.body_parameters / shape.layers
    keys_and_values = 2 * shape.width**2
    everywhere = len(forest.token) * ((shape.layers - 1) * layer + keys_and_values)
    where_scored = len(forest.predictor) * (layer - keys_and_values + shape.vocabulary * shape.width)
    pairs = (shape.layers - 1) * forest.depth.sum() + forest.depth[forest.predictor].sum()
    return 2 * float(everywhere + where_scored + 2 * shape.width * pairs)
