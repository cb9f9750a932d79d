"""A plain optimiser of recipes: a random local search that rates each move with the unigram model, domain by domain.

It tries 120 moves per domain, and each sums over all domains, so its cost is quadratic in their number.
"""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import lru_cache

import numpy as np
from numba import njit
from numpy.typing import NDArray
from scipy.sparse import csr_array

from quadmix.base.arrays import Floats
from quadmix.recipe.equations import sampling_curve
from quadmix.search.space import Candidate, Space
from quadmix.search.unigram import SelectionStats
from quadmix.selection.in_memory import Documents
from quadmix.valset.valset import ValSet

_MOVES_PER_DOMAIN = 120
_SMOOTHING = 0.3  # added to each token's count
_RANKING_NOISE = 0.1  # nats × √(documents selected): how much a new ranking moves a domain's rating by chance


class PlainUnigramModel:
    """Rates recipes on a sample of the pool. Each domain's rating is kept, as a search changes few at a time."""

    def __init__(
        self,
        documents: Documents,
        store: NDArray[np.unsignedinteger],
        starts: NDArray[np.int64],
        valset: ValSet,
        *,
        supply: Floats,
        tokens: int,
        vocabulary: int,
        max_repeats: float,
    ) -> None:
        """`starts` are the offsets of `documents` in `store`. `supply` is each domain's tokens in the corpus over the
        budget, and `tokens` the size of a proxy's training data."""
        words, word = np.unique(valset.tokens[valset.scored], return_inverse=True)
        scored = valset.scored_counts()
        item = np.repeat(np.arange(len(valset)), scored)
        self._items = csr_array((1 / scored[item], (item, word)), shape=(len(valset), len(words)))
        word_of = np.full(vocabulary, -1, np.int32)
        word_of[words] = np.arange(len(words))

        available = documents.domain_tokens.sum() / supply.sum()  # the budget, scaled to the sample
        self._tokens, self._vocabulary = min(tokens, available), vocabulary
        self._kept, self._supply, self._max_repeats = min(self._tokens / available, 0.999), supply, max_repeats
        self.ranking_noise = _RANKING_NOISE / np.sqrt(max(1.0, len(documents) / supply.sum()))
        self._domains = []
        for domain in range(len(supply)):
            members = np.flatnonzero((documents.domain == domain) & (documents.tokens > 0))
            table = _count_words(np.asarray(store), starts[members], documents.tokens[members], word_of, len(words))
            counts, containing = (
                np.bincount(table[1], each, len(words)).astype(np.float32) for each in (table[2], None)
            )
            self._domains.append((documents.take(members), table, counts, containing))
        self._ranked = lru_cache(maxsize=4 * len(supply) + 16)(self._rank_domain)
        self._rated = lru_cache(maxsize=16 * len(supply) + 64)(self._rate_domain)

    def token_weights(self, document_weights: Floats) -> Floats:
        """[..., validation documents] to [..., words], such that a weighted loss is a product with `token_losses`."""
        return document_weights @ self._items

    def token_losses(self, selection: SelectionStats) -> NDArray[np.float32]:
        """Each word's expected loss over the draw: it is either absent, or has its expected count given presence."""
        found = -np.expm1(selection.log_missed)
        gain = found * np.log1p(selection.counts / (_SMOOTHING * found + 1e-20))
        return np.float32(np.log(self._tokens / _SMOOTHING + self._vocabulary)) - gain

    def select(self, weights: Floats, curves: Floats) -> SelectionStats:
        """`weights` is α, and `curves` is λ, ω, η and ε, [domains, 4]."""
        rows = enumerate(zip(weights.tolist(), curves.tolist(), strict=True))
        parts = [self._rated(domain, tuple(alpha), tuple(curve)) for domain, (alpha, curve) in rows]
        columns = [np.array([getattr(part, field.name) for part in parts]) for field in fields(SelectionStats)]
        return SelectionStats(columns[0], columns[1], columns[2], columns[3].sum(0), columns[4].sum(0))

    def _rank_domain(self, domain: int, alpha: tuple[float, ...]) -> tuple[NDArray[np.intp], Floats]:
        """The domain's documents, best first, and the ranks [documents + 1] that bound them."""
        documents = self._domains[domain][0]
        ranks = documents.ranks(np.tile(alpha, (len(self._supply), 1)))
        order = np.argsort(ranks)
        return order, np.concatenate([[0.0], ranks[order]])

    def _rate_domain(self, domain: int, alpha: tuple[float, ...], curve: tuple[float, ...]) -> SelectionStats:
        documents, table, all_counts, all_containing = self._domains[domain]
        steepness, threshold, boost, floor = curve
        order, bounds = self._ranked(domain, alpha)
        taken = min(int(np.searchsorted(bounds, threshold)), len(order))
        chosen, before, sizes = order[:taken], bounds[:taken], np.diff(bounds[: taken + 1])
        # The document on the cut counts in part, so that a rating moves smoothly with ω.
        inside = np.minimum(threshold - before, sizes)
        copies = sampling_curve(before + inside / 2, steepness, threshold, boost, floor, self._max_repeats)
        extra = (copies - floor) * inside / sizes

        supply = self._supply[domain]
        scale = supply * self._tokens / max(1, documents.domain_tokens[domain])
        missed_floor = np.log1p(-self._kept * min(floor, 1.0))
        missed = np.log1p(-self._kept * np.minimum(extra + floor, 1.0)) - missed_floor
        counts, log_missed = all_counts * np.float32(scale * floor), all_containing * np.float32(missed_floor)
        _add_documents(counts, log_missed, *table, chosen, extra * scale, missed)
        amounts = supply * sizes
        again = np.maximum(extra + floor - 1, 0) @ amounts + max(floor - 1, 0) * (supply - amounts.sum())
        quality = (extra * amounts) @ np.nan_to_num(documents.percentiles[chosen] - 0.5)
        return SelectionStats(floor * supply + extra @ amounts, quality, again, counts, log_missed)


@njit(cache=True, nogil=True)
def _count_words(
    store: NDArray[np.unsignedinteger],
    starts: NDArray[np.int64],
    lengths: NDArray[np.int32],
    word_of: NDArray[np.int32],
    words: int,
) -> tuple[NDArray[np.int64], NDArray[np.uint32], NDArray[np.float32]]:
    """Sparse rows of documents × words: offsets, words and counts."""
    offsets, size = np.zeros(len(starts) + 1, np.int64), np.minimum(lengths, words).sum()
    word, count = np.empty(size, np.uint32), np.zeros(size, np.float32)
    entry = np.full(words, -1, np.int64)  # where each word was last written
    filled = 0
    for document in range(len(starts)):
        for token in store[starts[document] : starts[document] + lengths[document]]:
            found = word_of[token]
            if found >= 0:
                if entry[found] < offsets[document]:
                    entry[found] = filled
                    word[filled] = found
                    filled += 1
                count[entry[found]] += 1
        offsets[document + 1] = filled
    return offsets, word[:filled].copy(), count[:filled].copy()


@njit(cache=True, nogil=True)
def _add_documents(
    counts: NDArray[np.float32],
    log_missed: NDArray[np.float32],
    offsets: NDArray[np.int64],
    word: NDArray[np.uint32],
    count: NDArray[np.float32],
    chosen: NDArray[np.intp],
    copies: Floats,
    missed: Floats,
) -> None:
    for index, document in enumerate(chosen):
        times, miss = np.float32(copies[index]), np.float32(missed[index])
        for entry in range(np.uint64(offsets[document]), np.uint64(offsets[document + 1])):
            counts[word[entry]] += times * count[entry]
            log_missed[word[entry]] += miss


def move(space: Space, candidate: Candidate, random: np.random.Generator, size: float) -> Candidate:
    """Change one thing about one domain. `size` 1 is a bold step."""
    domain, other = random.integers(len(space.domains), size=2)
    if random.random() < 0.7:  # larger domains matter more
        domain = np.searchsorted(np.cumsum(candidate.shares[:-1]), random.random())
    name = ("shares", "weights", "spread", "boost", "sharpness")[np.searchsorted(_MOVES, random.random())]
    values = getattr(candidate, name).copy()
    if name == "shares":  # a transfer between two domains leaves the others' ratings valid
        low, high, pair = space.limits.low, space.limits.high, values[domain] + values[other]
        least, most = max(low[domain], pair - high[other]), min(high[domain], pair - low[other])
        step = size * random.normal() * (np.sqrt(values[domain] * values[other]) / 2 + 0.02 * pair)
        if domain != other:
            values[domain] = max(min(values[domain] + step, most), least)
            values[other] = max(pair - values[domain], 0.0)
    elif name == "weights":
        row = np.maximum(values[domain] + size * random.normal(size=len(space.criteria)) / 2, 0)
        values[domain] = row / row.sum() if row.any() else values[domain]
        if candidate.spread[domain] > 0.9:  # new weights would not show
            spread = candidate.spread.copy()
            spread[domain] = random.uniform(0.3, 0.9)
            candidate = replace(candidate, spread=spread)
    else:
        values[domain] = min(max(values[domain] + size * random.normal() / 2, 0.0), 1.0)
    return replace(candidate, **{name: values})


_MOVES = np.cumsum([0.4, 0.3, 0.2, 0.07])  # how often each field of a candidate moves; the last takes the rest


def optimise(space: Space, unigram: PlainUnigramModel, item_weights: Floats, random: np.random.Generator) -> Candidate:
    """Lower the loss of the validation set's items, whose weights have sum 1."""
    weights = unigram.token_weights(item_weights).astype(np.float32)

    def rate(candidate: Candidate) -> float:
        selection = unigram.select(candidate.weights, space.curves(candidate))
        return float(weights @ unigram.token_losses(selection))

    # A filter that helps a little in every domain is hard to reach one domain at a time, so each is also a start.
    starts = [space.natural(), *(space.plain(space.natural_shares, row) for row in np.eye(len(space.criteria)))]
    return _local_search(min(starts, key=rate), space, rate, unigram.ranking_noise, random)


def _local_search(
    start: Candidate, space: Space, rate: Callable[[Candidate], float], noise: float, random: np.random.Generator
) -> Candidate:
    """Try small changes, bold ones first, and keep each that lowers the rating.

    Ranking a domain anew picks other documents of the sample, which may rate better by chance. So such a change must
    gain more than `noise`.
    """
    best, lowest = start, rate(start)
    for size in np.geomspace(1.0, 0.2, _MOVES_PER_DOMAIN * len(space.domains)):
        candidate = move(space, best, random, size)
        margin = noise if candidate.shares is best.shares else noise / 20
        if (rating := rate(candidate)) < lowest - margin:
            best, lowest = candidate, rating
    return best
