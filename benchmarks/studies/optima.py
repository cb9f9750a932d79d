"""The optimiser beside the plain local search on real text: each sees half of the corpus, and is judged on both."""

from pathlib import Path

from benchmarks.harness import Row
from benchmarks.search import Sample, compare_optima
from benchmarks.studies.bench import open_run
from quadmix.selection.in_memory import Documents


def measure(data: Path, scratch: Path) -> list[Row]:
    with open_run(data, scratch / "optima") as run:
        pool, proxy = run.runner.pool("whole", (0.0, 1.0)), run.plan.search_proxy
        documents, sizes = Documents.from_table(pool.table, 0), (run.space.supply, proxy.tokens, proxy.shape.vocabulary)
        halves = [side == (pool.draw * parts % 1 < 0.5) for parts in (1, 2) for side in (True, False)]
        samples = [
            Sample(documents.take(half), pool.tokens, pool.offsets[:-1][half], run.target.search, None, *sizes)
            for half in halves
        ]
        return compare_optima("real text, CORE", samples, [samples[number ^ 1] for number in range(len(samples))])
