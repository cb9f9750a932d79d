"""The exact loss of a Llama on a validation set, with no more arithmetic than the scored tokens need."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quadmix.evaluate.prefixes import Forest, grow_forest
from quadmix.proxy.arithmetic import attend
from quadmix.proxy.head import TokenScores, score_outputs
from quadmix.proxy.model import Block, Llama, rotate
from quadmix.valset.valset import ValSet, offsets_of

_BATCH_NODES = {"cpu": 2048, "cuda": 65_536}
_QUERY_BLOCK = {"cpu": 128, "cuda": 2048}  # a block skips the keys that come after it


def token_losses(
    model: Llama, valset: ValSet, device: str = "cpu", advance: Callable[[float], None] | None = None
) -> NDArray[np.float32]:
    """Nats at each scored token, in the set's order."""
    return token_scores(model, device, valset, False, advance).losses


@torch.inference_mode()
def token_scores(
    model: Llama, device: str, valset: ValSet, greedy: bool, advance: Callable[[float], None] | None
) -> TokenScores:
    forest = grow_forest(valset, model.to(device).shape.attention_cost)
    # A token that several documents score after the same text is scored once.
    pairs, pair_of = np.unique(forest.predictor << 32 | valset.tokens[valset.scored], return_inverse=True)
    outputs = _hidden_states(model, replace(forest, predictor=pairs >> 32), device)
    targets = torch.from_numpy(pairs & 0xFFFFFFFF).to(device)
    losses, likeliest = score_outputs(outputs, (model.head, None), targets, greedy, advance)
    if advance:
        advance(len(pair_of) - len(pairs))
    return TokenScores(losses[pair_of], None if likeliest is None else likeliest[pair_of])


def losses_of_sets(model: Llama, valsets: Sequence[ValSet], device: str) -> list[NDArray[np.float32]]:
    """`token_losses` of each, in one pass, since two strategies of a target have most of their text in common."""
    tokens, scored = (np.concatenate([getattr(each, name) for each in valsets]) for name in ("tokens", "scored"))
    offsets = offsets_of(np.concatenate([np.diff(each.offsets) for each in valsets]))
    task = np.zeros(len(offsets) - 1, np.int32)
    losses = token_losses(model, ValSet(tokens, scored, offsets, task, task > 0, ("",), ("",), {}), device)
    return np.split(losses, np.cumsum([each.scored.sum() for each in valsets])[:-1])


def _hidden_states(model: Llama, forest: Forest, device: str) -> Iterator[tuple[NDArray[np.int64], Tensor]]:
    """Per batch of trees: places among the scored tokens, and the final hidden state that predicts each."""
    turns = model.turns(int(forest.depth.max()) + 1)
    by_node, bounds = forest.predictions()
    for trees in forest.batches(_BATCH_NODES[device]):
        roots = forest.roots[trees, None]
        nodes, _ = _rows(forest.roots[trees], forest.roots[trees + 1])
        wanted, real = _rows(bounds[trees], bounds[trees + 1])
        places = by_node[wanted]
        end = forest.end[nodes] - roots
        arrays = (forest.token[nodes], forest.depth[nodes], end, forest.predictor[places] - roots, real)
        token, depth, *layout = (torch.from_numpy(array).to(device) for array in arrays)
        yield places[real], _forward(model, token, turns[depth], *layout)


def _rows(starts: NDArray[np.int64], stops: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Ranges as the rows of a matrix, and which entries are real. A short row repeats its last entry."""
    entries = starts[:, None] + np.arange((stops - starts).max())
    return np.minimum(entries, stops[:, None] - 1), entries < stops[:, None]


def _forward(model: Llama, token: Tensor, turns: Tensor, end: Tensor, asking: Tensor, real: Tensor) -> Tensor:
    """`token`, `turns` and `end` are [trees, nodes]. `asking` [trees, predictors] picks nodes, where `real`."""
    node = torch.arange(token.shape[1], device=token.device)
    tree = torch.arange(len(token), device=token.device)[:, None]
    step = _QUERY_BLOCK[token.device.type]

    def visible(queries: Tensor, keys: int) -> Tensor:
        return (node[:keys] <= queries[..., None]) & (queries[..., None] < end[:, None, :keys])

    spans = [(start, min(start + step, len(node))) for start in range(0, len(node), step)]
    masks = [visible(node[start:stop], stop) for start, stop in spans]
    # The first layer's projections depend on the token alone, so each distinct one is projected once.
    distinct, which = token.unique(return_inverse=True)
    stream = model.embedding[token]
    *earlier, last = cast(Iterable[Block], model.blocks)
    for layer, block in enumerate(earlier):
        normed = block.attention_norm(stream if layer else model.embedding[distinct])
        parts = [block.project(normed, weight) for weight in (block.query, block.key, block.value)]
        if layer == 0:
            parts = [part.index_select(0, which.flatten()).unflatten(0, which.shape) for part in parts]
        query, key, value = rotate(parts[0], turns), rotate(parts[1], turns), parts[2]
        blocks = [
            attend(query[:, start:stop], key[:, :stop], value[:, :stop], mask)
            for (start, stop), mask in zip(spans, masks, strict=True)
        ]
        stream = block.finish(stream, torch.cat(blocks, dim=1))

    # Nothing reads the last layer's output except the head, so it needs queries only at the predictors.
    normed = last.attention_norm(stream)
    query = rotate(last.project(normed[tree, asking], last.query), turns[tree, asking])
    key, value = rotate(last.project(normed, last.key), turns), last.project(normed, last.value)
    attended = attend(query, key, value, visible(asking, len(node)))
    return model.norm(last.finish(stream[tree, asking][real], attended[real]))
