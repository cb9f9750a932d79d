"""Scoring on all of a CPU's cores, as independent shares of the documents with one thread each.

PyTorch's own threads meet at the end of every operation, so on a busy machine each waits for whichever has lost its
core. These share the model's weights and never wait for each other.
"""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from quadmix.base.progress import progress
from quadmix.evaluate.models import NamedModel, Scorer, prepend_start
from quadmix.execution import threaded_map
from quadmix.valset.valset import ValSet

_SCORED_COST = 10  # the head's work at a scored token, roughly, in tokens read
_LEAST_SHARE = 30_000  # in the same unit
_SHARES_PER_THREAD = 4  # so that a slow thread takes fewer


def score_tokens(model: NamedModel, valset: ValSet, device: str, dtype: str) -> NDArray[np.float32]:
    """Nats at each scored token, in the set's order."""
    valset, threads = prepend_start(valset, model.start), torch.get_num_threads()
    with progress(f"Scoring {model.name}", int(valset.scored.sum())) as advance:
        if device != "cpu" or not 1 < threads <= len(valset):
            return Scorer(model, device, dtype)(valset, advance=advance).losses
        with _one_thread():
            return _in_shares(Scorer(model, device, dtype), valset, threads, advance)


@contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _in_shares(scorer: Scorer, valset: ValSet, threads: int, advance: Callable[[float], None]) -> NDArray[np.float32]:
    own, share_of = threading.local(), _shares(valset, threads)

    def score(share: int) -> NDArray[np.float32]:
        if not hasattr(own, "scorer"):  # scoring patches a Hugging Face model's modules, so each thread has its own
            tensors = (*scorer.module.parameters(), *scorer.module.buffers())
            own.scorer = copy.deepcopy(scorer, {id(tensor): tensor for tensor in tensors})
        return own.scorer(valset.take(np.flatnonzero(share_of == share)), advance=advance).losses

    shares, of_token = np.unique(share_of), np.repeat(share_of, valset.scored_counts())
    losses = np.empty(len(of_token), np.float32)
    for share, found in zip(shares, threaded_map(score, shares, threads), strict=True):
        losses[of_token == share] = found
    return losses


def _shares(valset: ValSet, threads: int) -> NDArray[np.int64]:
    """Each document's share. Documents that start alike stay together, since they share that work."""
    lengths = np.diff(valset.offsets)
    opening = valset.tokens[valset.offsets[:-1, None] + np.minimum(np.arange(8), lengths[:, None] - 1)]
    order = np.lexsort(opening.T[::-1])
    work = (lengths + _SCORED_COST * valset.scored_counts())[order]
    count = threads * int(np.clip(work.sum() // (threads * _LEAST_SHARE), 1, _SHARES_PER_THREAD))
    return ((work.cumsum() - work) * count // work.sum())[np.argsort(order)]
