"""General text: corpus documents that no proxy trains on, as validation sets with one task per domain.

A seeded draw reserves about a thousand documents, half for the search and half for the verdict. It costs one pass over
the index and the reading of those documents. They are kept from the proxies only: the dataset may hold them.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quadmix.base.arrays import Floats
from quadmix.base.hashing import uniform
from quadmix.corpus.index import CorpusIndex
from quadmix.corpus.kept import pool_draws
from quadmix.corpus.scan import tokenize
from quadmix.errors import QuadmixError
from quadmix.execution import Executor
from quadmix.io.storage import fingerprint
from quadmix.valset.store import SUFFIX, read_valset, save_valset
from quadmix.valset.valset import ValSet, offsets_of, task_fields

VERSION = 1
_DOCUMENTS = 1024  # in both parts together
_DOMAINS = 512  # only this many, the largest, have general text
_STORED = 1024  # tokens of each document
_LEAD = 32  # tokens of context before the scored ones of a passage
_LEAST_SCORED = 16  # of a document; with fewer, its context would cost more than its score
_CANDIDATE = np.dtype([("key", "u8"), ("domain", "i4"), ("tokens", "i8"), ("part", "i8"), ("row", "i8")])


@dataclass(frozen=True)
class GeneralText:
    valset: ValSet  # an item is a passage, and `valset.passage` is its document
    weights: Floats  # [items], with sum 1: each domain has its share of the corpus's tokens


@dataclass(frozen=True)
class Reserve:
    documents: ValSet  # `passage` is a document's key, and `held_out` marks the verdict's
    domain_tokens: dict[str, int]  # of the corpus

    @cached_property
    def keys(self) -> tuple[int, ...]:
        return tuple(sorted(self.documents.passage.tolist()))

    def part(self, held_out: bool, scored_tokens: int | None, context: int) -> GeneralText | None:
        """The search's part or the verdict's, in passages of `context` tokens at most. None if the corpus has too few.

        `scored_tokens` is the target's, as `Scale` gives it.
        """
        documents = self.documents.take(self.documents.side(held_out))
        if len(documents) < 2:
            return None
        sizes = np.array([self.domain_tokens[name] for name in documents.tasks], np.float64)
        quotas = _allocate(sizes) * general_tokens(scored_tokens)
        lead, passages = min(_LEAD, context // 2), []
        for task, quota in enumerate(quotas):
            chosen = np.flatnonzero(documents.task == task)[: max(2, int(quota // _LEAST_SCORED))]
            for i in chosen.tolist():
                first, stop = documents.offsets[i : i + 2].tolist()
                scored = min(max(1, round(quota / len(chosen))), max(stop - first - lead, (stop - first) // 2))
                count = -(-scored // (context - lead))
                edges = min(first + lead, stop - scored) + np.arange(count + 1) * scored // count
                passages += [(i, max(first, edges[n] - lead), edges[n], edges[n + 1]) for n in range(count)]
        owner, starts, scored_from, ends = np.array(passages).T
        valset = documents.take_spans(owner, starts, ends)
        position = np.arange(len(valset.tokens)) - np.repeat(valset.offsets[:-1], ends - starts)
        valset.scored[:] = valset.answer[:] = position >= np.repeat(scored_from - starts, ends - starts)
        counts = valset.scored_counts()
        return GeneralText(valset, counts * (sizes / sizes.sum() / np.bincount(valset.task, counts))[valset.task])


def open_reserve(index: CorpusIndex, folder: Path, executor: Executor, seed: int) -> Reserve:
    """It depends on the index and the seed alone. A rescore whose target leaves out other documents changes a few."""
    path = folder / f"{fingerprint(VERSION, index.fingerprint, seed)}{SUFFIX}"
    sizes = dict(zip(index.domains, index.domain_tokens.tolist(), strict=True))
    with suppress(QuadmixError, FileNotFoundError):  # an absent or damaged one is drawn again
        return Reserve(read_valset(path), sizes)
    save_valset(documents := _read(index, *_draw(index, executor, seed), executor, seed), path)
    return Reserve(documents, sizes)


def general_tokens(scored_tokens: int | None) -> int:
    """The scored tokens of one part: an eighth of the target's."""
    return scored_tokens // 8 if scored_tokens else 2**16


def is_reserved(keys: NDArray[np.uint64], reserved: tuple[int, ...]) -> NDArray[np.bool_]:
    """`reserved` is sorted. `np.isin` would sort all the keys of a pool."""
    known = np.array(reserved, np.uint64)
    return np.searchsorted(known, keys, "left") != np.searchsorted(known, keys, "right")


def _allocate(sizes: Floats) -> Floats:
    """Half by size, which steadies the overall loss, and half equally, which steadies a small domain's."""
    return (sizes / sizes.sum() + 1 / len(sizes)) / 2


def _draw(index: CorpusIndex, executor: Executor, seed: int) -> tuple[NDArray[np.void], NDArray[np.bool_]]:
    """The reserved documents, by domain and then in random order, and which of them are the verdict's.

    A domain gives 2% of its documents at most. A small one may give 8, up to a tenth of its documents and tokens.
    """
    documents, largest = index.domain_documents, np.argsort(-index.domain_tokens, kind="stable")[:_DOMAINS]
    wanted = np.zeros(len(documents), np.int64)
    wanted[largest] = np.maximum(4, _DOCUMENTS * _allocate(index.domain_tokens[largest].astype(np.float64)))
    wanted = np.minimum(wanted, np.maximum(documents // 50, np.minimum(8, documents // 10)))
    rates = np.where(wanted > 0, (2 * wanted + 16) / documents, 0)  # with room for chance
    # A streamed corpus keeps the text of the lowest pool draws on disk. A pool of those still loses 2% at most.
    ceilings = np.clip(50 * wanted / documents, 0.05, 1)
    sample = partial(_candidates, index, ceilings, rates / ceilings, seed)
    found = np.concatenate(list(executor.map(sample, range(len(index.parts)))))
    found = found[np.argsort(uniform(found["key"], seed, "reserve"))]
    taken: list[int] = []
    for domain in np.flatnonzero(wanted):
        room, own = index.domain_tokens[domain] // 10, list[int]()
        for i in np.flatnonzero(found["domain"] == domain).tolist():
            if len(own) < wanted[domain] and found["tokens"][i] <= room:
                own.append(i)
                room -= found["tokens"][i]
        taken += own[: len(own) // 2 * 2]  # in pairs, so that both parts have the same domains
    return found[taken], np.arange(len(taken)) % 2 == 1


def _candidates(index: CorpusIndex, ceilings: Floats, rates: Floats, seed: int, part: int) -> NDArray[np.void]:
    table = index.table(part)
    drawn = uniform(table.key, seed, "reserve") < rates[table.domain]
    rows = np.flatnonzero(drawn & (pool_draws(table.key, seed) < ceilings[table.domain]) & (table.tokens > 1))
    found = np.full(len(rows), part, _CANDIDATE)
    for name in ("key", "domain", "tokens", "row"):
        found[name] = getattr(table, name)[rows]
    return found


def _read(
    index: CorpusIndex, found: NDArray[np.void], held_out: NDArray[np.bool_], executor: Executor, seed: int
) -> ValSet:
    order = np.lexsort((found["row"], found["part"]))
    jobs = [found[order][found["part"][order] == part] for part in np.unique(found["part"])]
    pieces = [piece for of_part in executor.map(partial(_read_part, index, seed), jobs) for piece in of_part]
    pieces = [pieces[i] for i in np.argsort(order)]
    offsets = offsets_of(np.array([len(piece) for piece in pieces], np.int64))
    return ValSet(
        tokens=np.concatenate(pieces) if pieces else np.empty(0, np.uint16),
        scored=~np.isin(np.arange(offsets[-1]), offsets),
        offsets=offsets,
        held_out=held_out,
        passage=found["key"].copy(),
        metadata={"name": "general text", "source": "corpus", "tokenizer": index.tokenizer, "strategy": "continuation"},
        **task_fields([index.domains[domain] for domain in found["domain"]], {}),
    )


def _read_part(index: CorpusIndex, seed: int, found: NDArray[np.void]) -> list[NDArray[np.unsignedinteger]]:
    """A span of each document, from a random start, since the first lines of books and of code are boilerplate."""
    part, pieces = int(found["part"][0]), []
    for batch in index.read(part, found["row"], [index.spec.text]):
        tokens, offsets = tokenize(index.texts(batch), index.tokenizer)
        pieces += np.split(tokens, offsets[1:-1])
    if [len(piece) for piece in pieces] != found["tokens"].tolist():
        raise QuadmixError(f"{index.parts[part].path} changed since it was indexed. Run the command again.")
    starts = uniform(found["key"], seed, "reserve start") * np.maximum(found["tokens"] - 4 * _LEAD, 0)
    return [piece[start : start + _STORED].copy() for piece, start in zip(pieces, starts.astype(int), strict=True)]
