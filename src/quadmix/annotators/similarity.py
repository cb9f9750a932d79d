"""How much a text is like the target: DSIR's ratio of two bags of hashed unigrams and bigrams (arXiv 2302.03169)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from quadmix.annotators.annotator import Annotate, BuiltInOptions, Columns
from quadmix.annotators.saved import Arrays, load_or_fit, saved_file
from quadmix.annotators.words import Hashes, Offsets, Texts, extend
from quadmix.dataset.annotated import SIMILARITY
from quadmix.io.storage import fingerprint

BUCKETS = 1 << 16
CORPUS_WEIGHT = 0.1  # in the target's model, so that an n-gram which a small target lacks costs a bounded amount
PRIOR_GRAMS = 100  # average n-grams added to each text, or the extremes would all be texts of a few words
_SHIFT = np.uint64(65 - BUCKETS.bit_length())
_TEXTS_AT_ONCE = 4096


@dataclass(frozen=True)
class Similarity:
    key: str  # of the target
    target: NDArray[np.int64] | None = None  # [BUCKETS], its counts; not needed where the model is saved

    @classmethod
    def to(cls, texts: Sequence[str]) -> "Similarity":
        counts = np.zeros(BUCKETS, np.int64)
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            counts += _counts(Texts(pa.array(texts[first : first + _TEXTS_AT_ONCE], pa.large_string())))
        return cls(fingerprint(counts), counts)

    @property
    def columns(self) -> dict[str, pa.DataType]:
        return {SIMILARITY: pa.float32()}

    @property
    def settings(self) -> dict[str, Any]:
        return {"annotator": "similarity", "target": self.key}

    def fit(self, sample: Texts, seed: int, work: Path) -> Annotate:
        return load_or_fit(saved_file(work, "similarity"), partial(self._ratios, sample), _scorer)

    def _ratios(self, sample: Texts) -> Arrays:
        """The log ratio of each bucket of n-grams, and its mean over the corpus. No text can be read from them."""
        assert self.target is not None
        counts = _counts(sample)
        corpus = (counts + 1) / (counts.sum() + BUCKETS)
        target = (1 - CORPUS_WEIGHT) * self.target / max(self.target.sum(), 1) + CORPUS_WEIGHT * corpus
        ratios = np.log(target / corpus)
        average = (ratios * counts).sum(keepdims=True) / max(counts.sum(), 1)
        return {"ratios": ratios.astype(np.float32), "average": average}


def annotator(options: BuiltInOptions) -> Similarity | None:
    if options.target is not None:
        return Similarity.to(options.target.texts())
    known = options.earlier.get("similarity")
    return Similarity(known["target"]) if known else None


def _scorer(ratios: NDArray[np.float32], average: NDArray[np.float64]) -> Annotate:
    return partial(_similarity, ratios.astype(np.float32).reshape(BUCKETS), average.item())


def _similarity(ratios: NDArray[np.float32], average: float, texts: Texts) -> Columns:
    """Nats per n-gram. DSIR's own sum would rank mostly by length."""
    hashes, offsets, _ = texts.tokens
    sums = np.zeros(len(texts))
    _add_ratios(hashes, offsets, ratios, sums)
    grams = np.maximum(2 * np.diff(offsets) - 1, 0)
    return [(sums + PRIOR_GRAMS * average) / (grams + PRIOR_GRAMS)]


def _counts(texts: Texts) -> NDArray[np.int64]:
    counts = np.zeros(BUCKETS, np.int64)
    _add_counts(texts.tokens.hashes, texts.tokens.offsets, counts)
    return counts


@numba.njit(cache=True, nogil=True)
def _add_counts(hashes: Hashes, offsets: Offsets, counts: NDArray[np.int64]) -> None:
    for text in range(len(offsets) - 1):
        tokens = hashes[offsets[text] : offsets[text + 1]]
        for token in tokens:
            counts[token >> _SHIFT] += 1
        for i in range(len(tokens) - 1):
            counts[extend(tokens[i], tokens[i + 1]) >> _SHIFT] += 1


@numba.njit(cache=True, nogil=True)
def _add_ratios(hashes: Hashes, offsets: Offsets, ratios: NDArray[np.float32], sums: NDArray[np.float64]) -> None:
    for text in range(len(sums)):
        tokens, total = hashes[offsets[text] : offsets[text + 1]], 0.0
        for token in tokens:
            total += ratios[token >> _SHIFT]
        for i in range(len(tokens) - 1):
            total += ratios[extend(tokens[i], tokens[i + 1]) >> _SHIFT]
        sums[text] = total
