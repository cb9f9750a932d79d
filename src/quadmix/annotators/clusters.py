"""Domains without a model: k-means clusters of TF-IDF vectors, each named by its most distinctive words.

Words are hashed, and the 20,000 commonest in a sample form the vocabulary. Assigning a text is one sparse matmul.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numba
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.sparse import csr_array

from quadmix.annotators.annotator import Annotate, BuiltInOptions, Columns
from quadmix.annotators.kmeans import Matrix, find_centres, sums_by
from quadmix.annotators.saved import Arrays, load_or_fit, saved_file
from quadmix.annotators.words import Hashes, Offsets, Texts
from quadmix.base.progress import log

OTHER = "other"  # the domain of a text that has none of the vocabulary's words
_BUCKETS = 1 << 20
_SHIFT = np.uint64(65 - _BUCKETS.bit_length())
_ONE = np.uint64(1)
_VOCABULARY = 20_000
_NAME_WORDS, _NAME_CANDIDATES = 3, 40
# They tell kinds of text apart well, but say little in a name.
_STOP_WORDS = """about all also and any are been but can could did does each for from had has have her here him his how
into its just many may more much not one other our out said shall she should some than that the their them then there
these they this unto upon very was were what when which who will with would you your"""

Ints = NDArray[np.int32]


@dataclass(frozen=True)
class Clusters:
    count: int

    @property
    def columns(self) -> dict[str, pa.DataType]:
        return {"cluster": pa.string()}

    @property
    def settings(self) -> dict[str, Any]:
        return {"annotator": "clusters", "count": self.count}

    def fit(self, sample: Texts, seed: int, work: Path) -> Annotate:
        return load_or_fit(saved_file(work, "clusters"), lambda: fit_clusters(sample, self.count, seed), Centres)


def annotator(options: BuiltInOptions) -> Clusters | None:
    return Clusters(options.clusters) if options.clusters else None


class Centres:
    def __init__(self, vocabulary: NDArray[np.int64], weights: Matrix, names: NDArray[np.uint8]) -> None:
        """`vocabulary` holds hash buckets, `weights` the centres times each word's IDF, and `names` UTF-8 lines."""
        self.word_ids, self.names = _word_ids(vocabulary), names.tobytes().decode().splitlines()
        self.weights = weights.reshape(len(vocabulary), len(self.names))

    def __call__(self, texts: Texts) -> Columns:
        similarity = _frequencies(texts, self.word_ids, len(self.weights)) @ self.weights
        # The last column wins only where no centre is closer than 0.
        nearest = np.pad(similarity, [(0, 0), (0, 1)], constant_values=1e-20).argmax(axis=1)
        return [pa.array([*self.names, OTHER]).take(nearest)]


def _word_ids(vocabulary: NDArray[np.int64]) -> Ints:
    """[buckets], each word's index in the vocabulary, or -1."""
    word_ids = np.full(_BUCKETS, -1, np.int32)
    word_ids[vocabulary] = np.arange(len(vocabulary))
    return word_ids


def fit_clusters(sample: Texts, count: int, seed: int) -> Arrays:
    """The arguments of `Centres`."""
    everything = _frequencies(sample, np.arange(_BUCKETS, dtype=np.int32), _BUCKETS)
    text_counts = np.bincount(everything.indices, minlength=_BUCKETS)  # texts that have each word
    shared = np.flatnonzero(text_counts >= 2)
    vocabulary = shared[np.argsort(-text_counts[shared], kind="stable")[:_VOCABULARY]]
    word_ids = _word_ids(vocabulary)
    if not len(vocabulary):
        log.warning("No two documents share a word, so all are in the domain %r.", OTHER)
        return {"vocabulary": vocabulary, "weights": np.zeros((0, 0), np.float32), "names": np.zeros(0, np.uint8)}

    idf = np.log((len(sample) + 1) / text_counts[vocabulary]).astype(np.float32)
    rows = _frequencies(sample, word_ids, len(vocabulary))
    rows = rows[np.diff(rows.indptr) > 0]
    rows.data *= idf[rows.indices]
    rows.data /= np.repeat(np.sqrt(np.add.reduceat(rows.data**2, rows.indptr[:-1])), np.diff(rows.indptr))
    centres = find_centres(rows, count, seed)
    labels = (rows @ centres.T).argmax(axis=1)
    centres = centres[np.unique(labels)]
    if len(centres) < count:
        log.warning("The corpus has too few distinct documents for %d domains, and gets %d.", count, len(centres))
    names = np.frombuffer("\n".join(_names(sample, word_ids, rows, labels)).encode(), np.uint8)
    return {"vocabulary": vocabulary, "weights": np.ascontiguousarray((centres * idf).T), "names": names}


def _names(sample: Texts, word_ids: Ints, rows: csr_array, labels: NDArray[np.intp]) -> list[str]:
    """The words whose mean weight inside a cluster most exceeds that in any other."""
    means = sums_by(labels, rows) / np.unique(labels, return_counts=True)[1][:, None]
    runner_up = np.sort(means, axis=0)[-2] if len(means) > 1 else 0
    hashes = sample.tokens.hashes
    tokens = np.flatnonzero(hashes & _ONE)
    example = np.zeros(rows.shape[1] + 1, np.int64)  # a token of each word; the last entry takes the unknown ones
    example[word_ids[hashes[tokens] >> _SHIFT]] = tokens
    names: list[str] = []
    stop_words = set(_STOP_WORDS.split())
    for number, lead in enumerate(means - runner_up):
        words = [sample.spell(token) for token in example[np.argsort(-lead, kind="stable")[:_NAME_CANDIDATES]]]
        words.sort(key=lambda word: word in stop_words or (word.isascii() and len(word) < 3) or len(word) > 20)
        stems: dict[str, str] = {}
        for word in words:
            stems.setdefault(word.removesuffix("s"), word)
        name = "-".join(list(stems.values())[:_NAME_WORDS])
        names.append(f"{name}-{number}" if name in (*names, OTHER) else name)
    return names


def _frequencies(texts: Texts, word_ids: Ints, vocabulary: int) -> csr_array:
    """[texts, vocabulary], the square root of each word's count."""
    hashes, offsets, _ = texts.tokens
    counts, words = np.empty(len(hashes), np.float32), np.empty(len(hashes), np.int32)
    ends = np.zeros(len(offsets), np.int32)
    _count(hashes, offsets, word_ids, np.full(vocabulary, -1, np.int32), counts, words, ends)
    return csr_array((np.sqrt(counts[: ends[-1]]), words[: ends[-1]], ends), (len(texts), vocabulary))


@numba.njit(cache=True, nogil=True)
def _count(
    hashes: Hashes, offsets: Offsets, word_ids: Ints, latest: Ints, counts: Matrix, words: Ints, ends: Ints
) -> None:
    """`latest` holds each word's last entry, which is this text's if it lies past the end of the text before."""
    size = 0
    for text in range(len(offsets) - 1):
        for token in hashes[offsets[text] : offsets[text + 1]]:
            word = word_ids[token >> _SHIFT]
            if token & _ONE and word >= 0:
                if latest[word] < ends[text]:
                    latest[word], words[size], counts[size] = size, word, 0
                    size += 1
                counts[latest[word]] += 1
        ends[text + 1] = size
