"""What a text adds for the target: the drop in the target's loss, per token, when a count model is also trained on it.

The model has first been trained on a good selection, so a text is worth most for what that selection still lacks, and
less for each repeat of an n-gram. Fitting takes a few passes over the sample; scoring is two lookups per token.
"""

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
from quadmix.annotators.words import Offsets, Texts
from quadmix.base.arrays import Floats
from quadmix.corpus.scan import tokenize
from quadmix.dataset.annotated import VALUE
from quadmix.io.storage import fingerprint
from quadmix.tokenizer import load_tokenizer
from quadmix.valset.spans import default_spans
from quadmix.valset.valset import ValSet

Tokens = NDArray[np.unsignedinteger]
Table = NDArray[np.float32]  # [features, 2]: each one's weight in the target, and its smoothed count in the model

BIGRAMS = 1 << 19  # hashed; they are the first features, and the tokens follow
BIGRAM_WEIGHT = 0.25  # beside a token's 1
MODEL_TOKENS = 1e6
SMOOTHING, BIGRAM_SMOOTHING = 1.0, 3.0
SELECTED = 0.05  # of the corpus, as in a run by default
CORPUS_WEIGHT = 0.3  # in the model's counts, since the sample's selection is small and noisy
PRIOR_TOKENS = 100  # of average value, added to each text, or the best would all be texts of a few words
TASK_ITEMS = 500  # a larger task counts as this many items, since a run caps its tasks too
ROUNDS = 10
_SHIFT = np.uint64(65 - BIGRAMS.bit_length())


@dataclass(frozen=True)
class Value:
    key: str  # of the target
    tokenizer: str
    target: Floats | None = None  # [features], its weights; not needed where the model is saved

    @classmethod
    def to(cls, valset: ValSet, tokenizer: str) -> "Value":
        """Weighs the tokens that a run would score in `valset`, with each item counting once."""
        valset = default_spans(valset).uncut(valset)
        items = np.bincount(valset.task)[valset.task]
        weights, scored = np.minimum(items, TASK_ITEMS) / items, valset.scored_counts()
        weights = np.repeat(weights / weights.sum() / scored, scored)
        positions = np.flatnonzero(valset.scored)
        previous, tokens = (valset.tokens[at].astype(np.uint64) for at in (positions - 1, positions))
        bigrams = np.bincount(_bigram(previous, tokens).astype(np.int64), weights, BIGRAMS)
        unigrams = np.bincount(tokens.astype(np.int64), weights, load_tokenizer(tokenizer).vocab_size)
        target = np.concatenate([BIGRAM_WEIGHT * bigrams, unigrams], dtype=np.float64)
        return cls(fingerprint(target.astype(np.float32)), tokenizer, target)

    @property
    def columns(self) -> dict[str, pa.DataType]:
        return {VALUE: pa.float32()}

    @property
    def settings(self) -> dict[str, Any]:
        vocabulary = load_tokenizer(self.tokenizer).fingerprint
        return {"annotator": "value", "target": self.key, "tokenizer": self.tokenizer, "vocabulary": vocabulary}

    def fit(self, sample: Texts, seed: int, work: Path) -> Annotate:
        def arrays() -> Arrays:
            assert self.target is not None
            return fit_table(self.target, *tokenize(sample.strings, self.tokenizer))

        return load_or_fit(saved_file(work, "value"), arrays, partial(_scorer, self.tokenizer))


def annotator(options: BuiltInOptions) -> Value | None:
    if options.target is not None:
        return Value.to(options.target, options.tokenizer)
    known = options.earlier.get("value")
    return Value(known["target"], known["tokenizer"]) if known else None


def fit_table(target: Floats, tokens: Tokens, offsets: Offsets) -> Arrays:
    """The counts of a selection from the sample that is best under its own values, found by Frank-Wolfe steps."""
    lengths, used = np.diff(offsets), np.flatnonzero(target)
    smoothing = np.where(used < BIGRAMS, BIGRAM_SMOOTHING, SMOOTHING)
    table = np.column_stack([target, np.ones(len(target))]).astype(np.float32)

    def frequencies(texts: NDArray[np.intp]) -> Floats:
        return _count(tokens, offsets, texts, len(target))[used] / max(1, lengths[texts].sum())

    corpus = selection = frequencies(np.arange(len(lengths)))
    for step in range(ROUNDS + 1):
        table[used, 1] = MODEL_TOKENS * ((1 - CORPUS_WEIGHT) * selection + CORPUS_WEIGHT * corpus) + smoothing
        gains = _gains(tokens, offsets, table)
        average = gains.sum(keepdims=True) / max(1, lengths.sum())
        order = np.argsort(-_per_token(gains, lengths, average.item()), kind="stable")
        best = order[: np.searchsorted(np.cumsum(lengths[order]), SELECTED * lengths.sum()) + 1]
        selection = selection + (frequencies(best) - selection) / (step + 2)
    return {"table": table, "average": average}


def values(table: Table, average: float, tokens: Tokens, offsets: Offsets) -> Floats:
    """Nats of the target's loss per million tokens of such text."""
    return 1e6 * _per_token(_gains(tokens, offsets, table), np.diff(offsets), average)


def _per_token(gains: Floats, lengths: NDArray[np.int64], average: float) -> Floats:
    return (gains + PRIOR_TOKENS * average) / (lengths + PRIOR_TOKENS)


def _scorer(tokenizer: str, table: Table, average: Floats) -> Annotate:
    features = BIGRAMS + load_tokenizer(tokenizer).vocab_size
    return partial(_value, tokenizer, table.astype(np.float32).reshape(features, 2), average.item())


def _value(tokenizer: str, table: Table, average: float, texts: Texts) -> Columns:
    return [values(table, average, *tokenize(texts.strings, tokenizer))]


@numba.njit(cache=True, nogil=True)
def _bigram(previous: Any, token: Any) -> Any:
    """Of two uint64 ids, or of two arrays of them."""
    return (previous << np.uint64(32) | token) * np.uint64(0x9E3779B97F4A7C15) >> _SHIFT


@numba.njit(cache=True, nogil=True)
def _features(tokens: Tokens) -> NDArray[np.uint32]:
    features = np.empty(max(0, 2 * len(tokens) - 1), np.uint32)
    for i in range(len(tokens)):
        features[i] = BIGRAMS + tokens[i]
    for i in range(1, len(tokens)):
        features[len(tokens) + i - 1] = _bigram(np.uint64(tokens[i - 1]), np.uint64(tokens[i]))
    return features


@numba.njit(cache=True, nogil=True)
def _count(tokens: Tokens, offsets: Offsets, texts: NDArray[np.intp], size: int) -> NDArray[np.int32]:
    counts = np.zeros(size, np.int32)
    for text in texts:
        for feature in _features(tokens[offsets[text] : offsets[text + 1]]):
            counts[feature] += 1
    return counts


@numba.njit(cache=True, nogil=True)
def _gains(tokens: Tokens, offsets: Offsets, table: Table) -> Floats:
    """Each text's sum of weight / count, which is the drop in -weight × log(count) as it raises the counts."""
    gains, own = np.zeros(len(offsets) - 1), np.zeros(len(table), np.float32)
    for text in range(len(gains)):
        features, total = _features(tokens[offsets[text] : offsets[text + 1]]), 0.0
        for feature in features:
            total += table[feature, 0] / (table[feature, 1] + own[feature])
            own[feature] += 1
        for feature in features:
            own[feature] = 0
        gains[text] = total
    return gains
