"""The share of each domain's documents that are exact copies, and near copies, whether or not they are left out.

Near copies are counted in a small corpus, and estimated in a large one. A sample alone would miss nearly all of them,
since a copy's original is seldom drawn with it. So the sample is compared with every document's signature.
"""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quadmix.base.hashing import uniform
from quadmix.base.progress import progress
from quadmix.corpus.duplicates import buckets
from quadmix.corpus.duplicates.buckets import Integers, Records
from quadmix.corpus.duplicates.find import Copies, find_copies, load_signatures, priorities, sign_corpus
from quadmix.corpus.duplicates.hashes import Signatures
from quadmix.corpus.index import CorpusIndex
from quadmix.errors import QuadmixError
from quadmix.execution import Executor
from quadmix.io.storage import fingerprint, read_json, write_json
from quadmix.overlap.matching import RULES

COUNTED_DOCUMENTS = 500_000  # in a larger corpus, near copies are estimated
SAMPLE_DOCUMENTS = 50_000  # shared equally among the domains
_LEAST_PER_DOMAIN = 20


def duplicate_rates(index: CorpusIndex, executor: Executor) -> dict[str, Any]:
    """`near` counts the documents that `--dedup near` leaves out beyond the exact copies."""
    whole = index.with_duplicates or index
    documents, exact = whole.domain_documents, find_copies(whole, executor, near=False)
    identical = exact.dropped[:, 0]
    if estimated := index.dedup != "near" and int(documents.sum()) > COUNTED_DOCUMENTS:
        near = _near_shares(whole, exact, executor) * (documents - identical)
    else:
        near = find_copies(whole, executor, near=True).dropped[:, 0] - identical
    counts = zip(whole.domains, documents.tolist(), identical.tolist(), near.tolist(), strict=True)
    return {
        "mode": index.dedup,
        "left_out": index.duplicate_documents,
        "exact": float(identical.sum() / documents.sum()),
        "near": float(near.sum() / documents.sum()),
        "near_is_estimated": estimated,
        "domains": {name: {"documents": n, "exact": same / n, "near": alike / n} for name, n, same, alike in counts},
    }


class _Sample(NamedTuple):
    signatures: Signatures
    priority: Integers
    bands: Records
    starts: Integers


def _near_shares(index: CorpusIndex, exact: Copies, executor: Executor) -> NDArray[np.float64]:
    """[domains]: among distinct texts, the share for which a similar one of better priority exists."""
    file = exact.folder / f"near-{fingerprint(RULES, SAMPLE_DOCUMENTS)}.json"
    with suppress(QuadmixError):  # absent or damaged
        return np.array(read_json(file))
    sign_corpus(index, executor)
    parts, count = range(len(index.parts)), len(index.domains)
    distinct = index.domain_documents - exact.dropped[:, 0]
    shares = max(SAMPLE_DOCUMENTS / count, _LEAST_PER_DOMAIN) / np.maximum(distinct, 1)
    with progress("Estimating near duplicates", 2 * len(parts)) as advance:
        drawn = []
        for piece in executor.map(partial(_draw, index, exact, shares), parts):
            drawn.append(piece)
            advance(1)
        signatures, priority, domain = map(np.concatenate, zip(*drawn, strict=True))
        members = np.arange(len(domain))
        bands = buckets.band_records(signatures, members, members)
        bands = bands[np.argsort(bands[:, 0])]
        starts = np.searchsorted(bands[:, 0] >> np.uint64(44), np.arange((1 << 20) + 1, dtype=np.uint64))
        marked = np.zeros(len(domain), np.bool_)
        for found in executor.map(partial(_compare, index, exact, _Sample(signatures, priority, bands, starts)), parts):
            marked[found] = True
            advance(1)
    write_json(file, np.bincount(domain, marked, count) / np.maximum(np.bincount(domain, minlength=count), 1))
    return np.array(read_json(file))


def _draw(
    index: CorpusIndex, exact: Copies, shares: NDArray[np.float64], part: int
) -> tuple[Signatures, Integers, NDArray[np.int32]]:
    table = index.table(part)
    rows = table.row - index.parts[part].start
    chosen = (uniform(table.key, 0, "near duplicates") < shares[table.domain]) & (exact.of_part(part)[rows] > 0)
    priority = priorities(index.stored(part), exact.starts[part])[rows[chosen]]
    return load_signatures(index, part)[rows[chosen]], priority, table.domain[chosen]


def _compare(index: CorpusIndex, exact: Copies, sample: _Sample, part: int) -> Integers:
    stored = index.stored(part)
    rows = np.flatnonzero(stored.kept & (exact.of_part(part) > 0))
    signatures, numbers = load_signatures(index, part)[rows], np.arange(len(rows))
    records, marked = buckets.band_records(signatures, numbers, numbers), np.zeros(len(sample.priority), np.bool_)
    buckets.mark_outranked(*sample, signatures, records, priorities(stored, exact.starts[part])[rows], marked)
    return np.flatnonzero(marked)
