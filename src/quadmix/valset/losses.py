"""From token losses to the figures that are reported: means, bits per byte and paired differences.

Each is a ratio of sums over documents. Its standard error is by the delta method, clustered by passage.
"""

from dataclasses import dataclass
from math import log, nan
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quadmix.base.arrays import Floats
from quadmix.valset.valset import ValSet, offsets_of
from quadmix.valset.variance import residual_scale

Ratio = tuple[Floats, Floats]  # numerators and denominators per document, each summed before they are divided


class Estimate(NamedTuple):
    value: float
    standard_error: float  # NaN with fewer than two passages


@dataclass(frozen=True)
class Breakdown:
    """One figure for all documents, for each task and for each category."""

    overall: Estimate
    tasks: dict[str, Estimate]
    categories: dict[str, Estimate]


def document_sums(valset: ValSet, values: NDArray[np.number]) -> Floats:
    """Per document, the sum of `values`, which has one entry per scored token."""
    return np.add.reduceat(values.astype(np.float64), offsets_of(valset.scored_counts())[:-1])


def document_losses(valset: ValSet, token_losses: NDArray[np.floating]) -> Floats:
    """Per document, the mean over its scored tokens, in nats."""
    return document_sums(valset, token_losses) / valset.scored_counts()


def mean(valset: ValSet, values: Floats) -> Breakdown:
    """Means of one value per document. Given the difference of two models' losses, it is their paired difference."""
    return _breakdown(valset, [(values, np.ones(len(valset)))])


def bits_per_byte(valset: ValSet, nats: Floats, sizes: Floats) -> Breakdown:
    """All bits over all bytes, from each document's summed loss and its scored bytes."""
    return _breakdown(valset, [(nats / log(2), sizes)])


def bits_per_byte_difference(valset: ValSet, ours: Ratio, theirs: Ratio) -> Breakdown:
    """The paired difference of two models' `bits_per_byte`. Their tokenizers need not score the very same bytes."""
    return _breakdown(valset, [(ours[0] / log(2), ours[1]), (-theirs[0] / log(2), theirs[1])])


def _breakdown(valset: ValSet, ratios: list[Ratio]) -> Breakdown:
    """The sum of `ratios`, over each group of documents. Tasks and categories without documents are left out."""

    def over(documents: NDArray[np.bool_]) -> Estimate:
        value, influence = 0.0, np.zeros(documents.sum())
        for numerators, denominators in ratios:
            top, bottom = numerators[documents], denominators[documents]
            ratio = top.sum() / bottom.sum()
            value, influence = value + ratio, influence + (top - ratio * bottom) / bottom.sum()
        return Estimate(float(value), _standard_error(influence, valset.passage[documents]))

    present = np.unique(valset.task)
    category = np.array(valset.categories, dtype=object)
    return Breakdown(
        overall=over(np.ones(len(valset), dtype=bool)),
        tasks={valset.tasks[task]: over(valset.task == task) for task in present},
        categories={name: over((category == name)[valset.task]) for name in dict.fromkeys(category[present])},
    )


def _standard_error(influence: Floats, passages: NDArray[np.uint64]) -> float:
    """`influence` is each document's pull on the estimate. The unit is a passage, whose items err together."""
    _, passage, sizes = np.unique(passages, return_inverse=True, return_counts=True)
    pulls = np.bincount(passage, influence) * residual_scale(sizes / sizes.sum())
    return float(np.linalg.norm(pulls)) if len(pulls) > 1 else nan
