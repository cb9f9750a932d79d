"""What a dataset holds, document by document: how much of it repeats, and examples of what was kept and dropped."""

from functools import partial
from itertools import compress, groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from quadmix.corpus.index import CorpusIndex
from quadmix.corpus.kept import pool_draws
from quadmix.execution import Executor
from quadmix.io.tables.files import FILE_COLUMN, SOURCE_COLUMN
from quadmix.selection.streaming import Selection

_MANY_COPIES = 5  # this many and more are counted together
_EXAMPLE_DOMAINS, _EXAMPLES, _EXAMPLE_CHARACTERS = 30, 3, 500  # examples are per domain, both kept and dropped


class _Pick(NamedTuple):
    priority: float  # the lowest are shown, which makes them a uniform sample
    part: int
    row: int
    domain: int
    copies: int
    tokens: int
    rank: float


def take_census(index: CorpusIndex, selection: Selection, executor: Executor, seed: int) -> dict[str, Any]:
    """One pass over the index. Only the examples' text is read."""
    shares = np.maximum(index.domain_tokens / index.domain_tokens.sum(), selection.tokens / selection.tokens.sum())
    shown = np.argsort(-shares, kind="stable")[:_EXAMPLE_DOMAINS].tolist()
    by_copies, distinct = np.zeros((2, _MANY_COPIES + 1), np.int64), np.zeros(len(index.domains), np.int64)
    scored = np.zeros((len(index.domains), len(index.criteria)), bool)
    picks: dict[tuple[int, bool], list[_Pick]] = {}
    count = partial(_count, index, selection, shown, seed)
    for part_by_copies, part_distinct, part_scored, found in executor.map(count, range(len(index.parts))):
        by_copies += part_by_copies
        distinct += part_distinct
        scored |= part_scored
        for pick in found:
            group = pick.domain, pick.copies > 0
            picks[group] = sorted([*picks.get(group, []), pick])[:_EXAMPLES]

    ordered = sorted((pick for group in picks.values() for pick in group), key=attrgetter("part", "row"))
    jobs = [list(group) for _, group in groupby(ordered, attrgetter("part"))]
    return {
        "repeats": [
            {"copies": f"{copies}+" if copies == _MANY_COPIES else str(copies), "documents": documents, "tokens": size}
            for copies, (documents, size) in enumerate(by_copies.T.tolist())
            if copies and documents
        ],
        "distinct_tokens": dict(zip(index.domains, distinct.tolist(), strict=True)),
        "absent_criteria": {
            name: list(compress(index.criteria, ~row))
            for name, row in zip(index.domains, scored, strict=True)
            if not row.all()
        },
        "examples": [example for examples in executor.map(partial(_read, index), jobs) for example in examples],
    }


def _count(
    index: CorpusIndex, selection: Selection, shown: list[int], seed: int, part: int
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.bool_], list[_Pick]]:
    """Documents and written tokens by number of copies, each domain's distinct tokens and criteria, and examples."""
    table, copies, ranks = index.table(part), selection.copies(part), selection.ranks(part)
    bins, sizes, kept = np.minimum(copies, _MANY_COPIES), table.tokens.astype(np.float64), copies > 0
    by_copies = np.array([np.bincount(bins, weights, _MANY_COPIES + 1) for weights in (None, sizes * copies)], np.int64)
    distinct = np.bincount(table.domain, sizes * kept, len(index.domains)).astype(np.int64)
    scored = np.zeros((len(index.domains), len(index.criteria)), bool)
    scored[table.domain] = True if table.absent is None else ~table.absent  # alike throughout a part
    priorities, picks = pool_draws(table.key, seed), []  # a streamed corpus keeps the lowest draws' text on disk
    for domain in shown:
        members = np.flatnonzero(table.domain == domain)
        for side in (members[kept[members]], members[~kept[members]]):
            for i in side[np.argsort(priorities[side])[:_EXAMPLES]]:
                figures = int(table.row[i]), domain, int(copies[i]), int(table.tokens[i]), float(ranks[i])
                picks.append(_Pick(float(priorities[i]), part, *figures))
    return by_copies, distinct, scored, picks


def _read(index: CorpusIndex, picks: list[_Pick]) -> list[dict[str, Any]]:
    part, rows = picks[0].part, np.array([pick.row for pick in picks])
    shard = index.parts[part].shard
    # The rows of an annotated corpus or a dataset keep the origin that they had.
    carried = [name for name in (SOURCE_COLUMN, FILE_COLUMN) if name in index.schema.names]
    batch = pa.concat_batches(list(index.read(part, rows, [index.spec.text, *carried])))
    texts = pc.utf8_slice_codeunits(index.texts(batch), 0, _EXAMPLE_CHARACTERS + 1).to_pylist()
    return [
        {
            "domain": index.domains[pick.domain],
            "source": str(origin.get(SOURCE_COLUMN) or ""),
            "source_file": str(origin.get(FILE_COLUMN) or ""),
            **dict(zip(("file", "row"), shard.origin(pick.row), strict=True)),
            **{name: getattr(pick, name) for name in ("copies", "tokens", "rank")},
            "text": text[:_EXAMPLE_CHARACTERS] + "…" * (len(text) > _EXAMPLE_CHARACTERS),
        }
        for pick, text, origin in zip(picks, texts, batch.select(carried).to_pylist(), strict=True)
    ]
