"""Take the sample's noise out of documents' values: keep what their domain and their scores predict.

A recipe sees nothing else of a document, so the rest would not carry over to the corpus. The fit is a ridge regression
with one set of coefficients for all domains, and each domain's departure from it. It costs two passes over the scores.
"""

from itertools import pairwise

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.selection.in_memory import Documents

_PRIOR_DOCUMENTS = 8.0  # for each coefficient: a domain with this many counts as much as the prior


class Smoother:
    def __init__(self, documents: Documents) -> None:
        """`documents` are in order of domain."""
        percentiles, domains = np.nan_to_num(documents.percentiles, nan=0.5), len(documents.domains)
        # Value often rises steeply in a score's top few percent, or falls in its worst.
        curved = [np.log(1.002 - percentiles) + 1, np.log(percentiles + 0.02) + 0.9]
        basis = np.column_stack([np.ones(len(documents)), (percentiles - 0.5) * 12**0.5, *curved]).astype(np.float32)
        self._spans = [slice(*ends) for ends in pairwise(np.searchsorted(documents.domain, range(domains + 1)))]
        self._blocks = [basis[span] for span in self._spans]

        # Documents count by their tokens, and a domain by its effective number of documents (Kish).
        tokens = documents.tokens.astype(np.float64)
        squares = np.maximum(np.bincount(documents.domain, tokens**2, domains), 1)
        self._domain, self._weights = documents.domain, tokens * (documents.domain_tokens / squares)[documents.domain]
        self.documents = np.maximum(documents.domain_tokens.astype(np.float64) ** 2 / squares, 1)  # [domains]
        self._grams = np.array([(basis[span].T * self._weights[span]) @ basis[span] for span in self._spans])
        self._prior = np.r_[1.0, np.full(basis.shape[1] - 1, _PRIOR_DOCUMENTS * basis.shape[1])]
        self._own = np.linalg.inv(self._grams + np.diag(self._prior))
        self._common = np.linalg.inv(self._prior[:, None] * (self._own @ self._grams).sum(0) + np.eye(basis.shape[1]))

    def fit(self, values: Floats, slopes: Floats) -> tuple[Floats, Floats, Floats]:
        """The fitted values plus `slopes` [domains, criteria] × (percentiles − ½), the residuals, and their standard
        deviation in each domain."""
        level = values @ self._weights / self._weights.sum()
        weighted = ((values - level) * self._weights).astype(np.float32)
        moments = np.array([weighted[span] @ block for span, block in zip(self._spans, self._blocks, strict=True)])
        common = self._common @ (self._prior * np.einsum("mij,mj->i", self._own, moments))
        coefficients = common + np.einsum("mij,mj->mi", self._own, moments - self._grams @ common)
        residuals = values - level - self._predict(coefficients)
        deviations = np.sqrt(np.bincount(self._domain, self._weights * residuals**2, len(slopes)) / self.documents)
        coefficients[:, 1 : 1 + slopes.shape[1]] += slopes / 12**0.5
        return level + self._predict(coefficients), residuals, deviations

    def _predict(self, coefficients: Floats) -> Floats:
        rows = zip(self._blocks, coefficients.astype(np.float32), strict=True)
        return np.concatenate([block @ row for block, row in rows], dtype=np.float64)
