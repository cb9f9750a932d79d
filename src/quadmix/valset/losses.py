"""From token losses to the figures that are reported: means, standard errors and paired differences."""

from dataclasses import dataclass
from math import log, nan
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quadmix.valset.valset import ValSet, offsets_of

Floats = NDArray[np.float64]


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
    return ratio(valset, values, np.ones(len(valset)))


def bits_per_byte(valset: ValSet, nats: Floats, sizes: Floats) -> Breakdown:
    """All bits over all bytes, from each document's summed loss and its scored bytes."""
    return ratio(valset, nats / log(2), sizes)


def ratio(valset: ValSet, numerators: Floats, denominators: Floats) -> Breakdown:
    """Σ numerators / Σ denominators over documents. Tasks and categories without documents are left out."""

    def over(documents: NDArray[np.bool_]) -> Estimate:
        return _clustered_ratio(numerators[documents], denominators[documents], valset.passage[documents])

    present = np.unique(valset.task)
    category = np.array(valset.categories, dtype=object)
    return Breakdown(
        overall=over(np.ones(len(valset), dtype=bool)),
        tasks={valset.tasks[task]: over(valset.task == task) for task in present},
        categories={name: over((category == name)[valset.task]) for name in dict.fromkeys(category[present])},
    )


def _clustered_ratio(numerators: Floats, denominators: Floats, passages: NDArray[np.uint64]) -> Estimate:
    """Items of one passage err together, so the passage is the unit of the standard error."""
    value = numerators.sum() / denominators.sum()
    residuals = np.bincount(np.unique(passages, return_inverse=True)[1], numerators - value * denominators)
    count = len(residuals)
    error = np.sqrt(count / (count - 1) * (residuals**2).sum()) / denominators.sum() if count > 1 else nan
    return Estimate(float(value), float(error))
