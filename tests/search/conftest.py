import numpy as np
import pytest

from quadmix.corpus.table import DocumentTable
from quadmix.search.limits import ShareLimits
from quadmix.search.objective import Objective
from quadmix.search.problem import Problem
from quadmix.search.space import Space
from quadmix.search.unigram import UnigramModel
from quadmix.selection.in_memory import Documents
from quadmix.valset.valset import ValSet

DOMAINS, CRITERIA, VOCABULARY = ("large", "middle", "small"), ("first", "second"), 3000


class World:
    """Identically distributed documents, in which no recipe differs from another by its token counts."""

    def __init__(self, budget_share=0.1, min_share=None, max_share=None, size=3000):
        random = np.random.default_rng(0)
        lengths = random.integers(10, 50, size).astype(np.int32)
        self.offsets = np.cumsum([0, *lengths])
        self.store = (random.zipf(1.2, self.offsets[-1]) % VOCABULARY).astype(np.uint16)
        domain = random.choice(3, size, p=[0.7, 0.25, 0.05]).astype(np.int32)
        scores, keys = random.random((size, 2), np.float32), random.integers(0, 2**63, size).astype(np.uint64)
        table = DocumentTable(domain, scores, lengths, keys, np.arange(size), DOMAINS, CRITERIA)
        self.documents, self.budget = Documents.from_table(table, 0), round(budget_share * lengths.sum())
        supply = self.documents.domain_tokens / self.budget
        self.space = Space(DOMAINS, CRITERIA, supply, ShareLimits.parse(min_share, max_share, DOMAINS, 4 * supply), 4)
        self.valset = ValSet(
            tokens=(random.zipf(1.2, 2000) % VOCABULARY).astype(np.uint16),
            scored=np.arange(2000) % 5 > 0,
            offsets=np.arange(0, 2001, 5),
            task=np.repeat([0, 1, 2], [200, 150, 50]).astype(np.int32),
            held_out=np.zeros(400, bool),
            tasks=("a", "b", "c"),
            categories=("x", "x", "y"),
            metadata={},
        )
        self.sizes = sizes = {"supply": supply, "tokens": self.budget, "vocabulary": VOCABULARY, "max_repeats": 4}
        unigram = UnigramModel(self.documents, self.store, self.offsets[:-1], [self.valset], **sizes)
        self.problem = Problem(self.space, unigram, self.valset, Objective.parse("documents", None, self.valset))

    def shares(self, copies):
        return np.bincount(self.documents.domain, copies * self.documents.tokens) / self.budget


@pytest.fixture
def make_world():
    return World
