"""The search's own arithmetic: its time at the default sizes, and its optima beside a plain local search's.

The corpus is made up, so that it can have any number of domains, and proxies are simulated. `studies.optima` compares
the optima on real text.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.harness import Row, seconds
from benchmarks.plain import search as plain
from quadmix.corpus.table import DocumentTable
from quadmix.search import guided
from quadmix.search.limits import ShareLimits
from quadmix.search.objective import Objective
from quadmix.search.optimise import optimise
from quadmix.search.problem import Measured, Problem, Recommendation
from quadmix.search.space import Candidate, Space
from quadmix.search.surrogate import Surrogate
from quadmix.search.unigram import UnigramModel
from quadmix.selection.in_memory import Documents
from quadmix.valset.valset import ValSet, offsets_of

NOTHING = Measured([], np.empty((0, 0)))


@dataclass(frozen=True)
class Sample:
    """What `UnigramModel` is built from."""

    documents: Documents
    store: np.ndarray
    starts: np.ndarray
    target: ValSet
    general: ValSet | None
    supply: np.ndarray
    tokens: int
    vocabulary: int

    def problem(self, max_regression: float = 1e9, threads: int = 1) -> Problem:
        documents, general = self.documents, self.general
        limits = ShareLimits.parse(None, None, documents.domains, 4 * self.supply)
        space = Space(documents.domains, documents.criteria, self.supply, limits, 4.0)
        unigram = self.model(UnigramModel, [self.target] if general is None else [self.target, general])
        weights = None if general is None else np.full(len(general), 1 / len(general))
        objective = Objective.parse("documents", None, self.target)
        return Problem(space, unigram, self.target, objective, max_regression, weights, threads)

    def model(self, kind: type, valsets: object) -> UnigramModel:
        sizes = {"supply": self.supply, "tokens": self.tokens, "vocabulary": self.vocabulary, "max_repeats": 4.0}
        return kind(self.documents, self.store, self.starts, valsets, **sizes)

    def plain_optimum(self, space: Space, seed: int = 0) -> Candidate:
        unigram, weights = self.model(plain.PlainUnigramModel, self.target), np.full(len(self.target), 1.0)
        return plain.optimise(space, unigram, weights / weights.sum(), np.random.default_rng(seed))


def made_up(
    domains: int,
    criteria: int,
    documents: int,
    length: int,
    *,
    seed: int = 0,
    vocabulary: int = 50_000,
    items: int = 8000,
) -> Sample:
    """Each document mixes common words, its domain's topic and one of the target's five.

    The first score tells much about the last part, the second a little, and the rest nothing. Another `seed` gives
    other documents of the same corpus.
    """
    fixed, random = np.random.default_rng(0), np.random.default_rng([1, seed])
    sizes, relevance = fixed.lognormal(0, 1, domains), fixed.normal(0, 0.5, domains)
    zipf = 1 / np.arange(1, vocabulary + 1)
    ranks = np.searchsorted(np.cumsum(zipf), fixed.random(2**20) * zipf.sum())
    topics = np.array([fixed.permutation(vocabulary)[ranks[: 2**15]] for _ in range(25)], np.uint16)
    bags = np.concatenate([ranks.astype(np.uint16), topics.ravel()])

    def text(random: np.random.Generator, lengths: np.ndarray, own: np.ndarray, aim: np.ndarray, part: np.ndarray):
        """Half common words, `part` of the topic `aim`, and the rest of the topic `own`."""
        pieces = np.column_stack([lengths // 2, random.binomial(lengths // 2, 2 * part)])
        pieces = np.column_stack([pieces, lengths - pieces.sum(1)])
        bag = 2**20 + 2**15 * np.column_stack([random.integers(-32, 0, len(own)), aim, own])
        chunks = np.array_split(np.arange(len(own)), len(own) // 2000 + 1)
        firsts = (np.repeat(bag[chunk].ravel(), pieces[chunk].ravel()) for chunk in chunks)
        return np.concatenate(
            [bags[first + random.integers(2**15, size=len(first), dtype=np.int16)] for first in firsts]
        )

    def corpus(random: np.random.Generator, lengths: np.ndarray) -> tuple[np.ndarray, ...]:
        domain = random.choice(domains, len(lengths), p=sizes / sizes.sum()).astype(np.int32)
        scores = random.normal(size=(len(lengths), max(criteria, 2))).astype(np.float32)
        logits = relevance[domain] + scores[:, :2] @ [1.0, 0.3] + random.normal(-3, 0.5, len(lengths))
        aims = random.integers(5, size=len(lengths))
        return domain, scores[:, :criteria], text(random, lengths, 5 + domain % 20, aims, 0.5 / (1 + np.exp(-logits)))

    def valset(tokens: np.ndarray, task: np.ndarray) -> ValSet:
        names, offsets = tuple(f"task{n}" for n in range(task.max() + 1)), np.arange(0, len(tokens) + 1, 16)
        return ValSet(
            tokens, np.arange(len(tokens)) % 16 > 0, offsets, task.astype(np.int32), task < 0, names, names, {}
        )

    task = np.arange(items) % 5
    target = valset(
        text(fixed, np.full(items, 16), 5 + fixed.integers(20, size=items), task, np.full(items, 0.4)), task
    )
    general = valset(corpus(fixed, np.full(items // 2, 16))[2], np.zeros(items // 2, int))
    lengths = np.maximum(random.lognormal(np.log(length) - 0.32, 0.8, documents), 4).astype(np.int32)
    domain, scores, store = corpus(random, lengths)
    names = tuple(f"domain{m}" for m in range(domains)), tuple(f"score{n}" for n in range(criteria))
    keys = random.integers(0, 2**63, documents).astype(np.uint64)
    table = DocumentTable(domain, scores, lengths, keys, np.arange(documents), *names)
    sample, tokens = Documents.from_table(table, 0), documents * length // 40
    return Sample(
        sample, store, offsets_of(lengths)[:-1], target, general, 20 * sizes / sizes.sum(), tokens, vocabulary
    )


def gain(problem: Problem, candidate: Candidate) -> float:
    """Over a random selection, in the unigram model's nats on the problem's documents."""
    selection = problem.unigram.select_recipe(problem.space.recipe(candidate))
    return -float(Surrogate(problem, NOTHING).goal().losses(problem, selection)[0])


def whole_search(problem: Problem, proxies: int) -> Recommendation:
    """A proxy's losses are simulated: the unigram model's, a bonus for the second score, and noise."""
    random, goal, measured = np.random.default_rng(0), Surrogate(problem, NOTHING).goal(), NOTHING
    losses = np.empty((0, len(goal.coefficients) - 1))
    for count in guided.rounds(proxies):
        recipes = guided.propose(problem, measured, count, random)
        selections = map(problem.unigram.select_recipe, recipes)
        new = np.array([goal.losses(problem, each)[1:] - each.quality[:, 1].sum() / 10 for each in selections])
        losses = np.vstack([losses, new + random.normal(0, 0.005, new.shape)])
        measured = Measured(measured.recipes + recipes, losses[:, :-1], losses[:, -1])
    return guided.recommend(problem, measured, random)


def compare_optima(name: str, seen: list[Sample], unseen: list[Sample]) -> list[Row]:
    """Each optimiser on each of the `seen` samples, judged there and on the matching `unseen` one."""
    gains, times = np.zeros((2, 2, len(seen))), np.zeros(2)
    for number, samples in enumerate(zip(seen, unseen, strict=True)):
        ours, other = (sample.problem() for sample in samples)
        found = []
        times[0] += seconds(lambda: found.append(optimise(ours, Surrogate(ours, NOTHING).goal()).candidate))  # noqa: B023
        times[1] += seconds(lambda: found.append(samples[0].plain_optimum(ours.space)))  # noqa: B023
        gains[:, :, number] = [[gain(problem, candidate) for candidate in found] for problem in (ours, other)]
    note = "unigram gain over random: {:.3f} against {:.3f} nats; on unseen documents, {:.3f} against {:.3f}"
    return [
        Row(
            f"One optimum: {name}", times[0] / len(seen), "s", times[1] / len(seen), note.format(*gains.mean(2).ravel())
        )
    ]


def measure(data: Path, scratch: Path) -> list[Row]:
    rows, threads = [], len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with threadpool_limits(1, "blas"):
        small = made_up(3, 2, 500, 50, items=100)
        whole_search(small.problem(), 4), small.plain_optimum(small.problem().space)  # compiles the kernels
        for domains, criteria, documents, proxies in ((14, 4, 32_000, 16), (500, 10, 200_000, 96)):
            sample = made_up(domains, criteria, documents, 1000, items=documents // 16)
            wall = seconds(lambda: whole_search(sample.problem(0.1, threads), proxies))  # noqa: B023
            work = f"A search's arithmetic: {domains} domains, {criteria} criteria, {proxies} proxies"
            rows.append(Row(work, wall, "s", note=f"a sample of {documents // 1000}M tokens, counting included"))
        for domains in (22, 100):
            seen, unseen = ([made_up(domains, 5, 32_000, 1000, seed=seed, items=2000)] for seed in (0, 1))
            rows += compare_optima(f"{domains} domains, 5 criteria", seen, unseen)
    return rows
