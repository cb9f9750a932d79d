"""The held-out split: items that share a passage or a run of 13 words form a group, and groups take sides whole."""

from collections.abc import Iterable
from contextlib import closing
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import block_array, csr_array
from scipy.sparse.csgraph import connected_components

from quadmix.base.hashing import document_keys
from quadmix.valset.links import RunTable

HELD_OUT_SHARE = 0.2
NO_SIDE = -1  # of an item whose source leaves the split to us; the others have 0 or 1, for held out

_TEMPLATE_PASSAGES = 100  # a run in this many of a task's passages, or in over a tenth of them, is a template
_FEW_PASSAGES = 9  # in a small task, this many may still be variants of one item
_PASSAGE_RUNS = 52  # 64 words; so long a text is a template only if most of the task has it
_EDGE_RUNS = 3  # so few may be an instruction's end and the first words after it, as in "…question: What is"


class Split(NamedTuple):
    """Each field is [items]."""

    passage: NDArray[np.uint64]  # the group's hash
    held_out: NDArray[np.bool_]
    excluded: NDArray[np.bool_]  # not held out, but kept from the search because it overlaps an item that is

    def take(self, items: NDArray[np.intp]) -> "Split":
        return Split(self.passage[items], self.held_out[items], self.excluded[items])


def split_items(
    runs: RunTable,
    passages: NDArray[np.uint64],
    task: NDArray[np.integer],
    given: NDArray[np.int8],
    origin: NDArray[np.integer] | None = None,
) -> Split:
    """Group the items, and hold out a fifth of each task. Sides that are `given` stay.

    With `origin`, the set that each item comes from, only what different sets share is looked for.
    """
    hashes, passage = np.unique(passages, return_inverse=True)
    members, lengths = runs.links(passage)
    if origin is not None:
        across = np.diff((members @ _incidence(passage, origin)).indptr) > 1
        members, lengths = members[across], lengths[across]
    component, members = _group(members, lengths, _incidence(passage, task))
    # A group is named after its lowest hash, mixed again, or else large groups would always be held out.
    _, first, size = np.unique(component, return_index=True, return_counts=True)
    groups = np.where(size > 1, document_keys(0, hashes[first].view(np.int64)), hashes[first])[component][passage]
    held_out = hold_out(groups, task, given)
    held = np.bincount(passage[held_out], minlength=len(hashes))
    overlaps = held + members.T @ (members @ held) > 0
    return Split(groups, held_out, overlaps[passage] & ~held_out)


def keep_sides(
    texts: Iterable[str], before: Split, task: NDArray[np.integer], origin: NDArray[np.integer] | None = None
) -> Split:
    """For items that have their sides: the same held-out items, with whatever overlaps them excluded."""
    with closing(RunTable()) as runs:
        for text in texts:
            runs.add(text)
        after = split_items(runs, before.passage, task, before.held_out.astype(np.int8), origin)
    return after._replace(excluded=after.excluded | before.excluded)


def hold_out(groups: NDArray[np.uint64], task: NDArray[np.integer], given: NDArray[np.int8]) -> NDArray[np.bool_]:
    """Of each task, the groups with the lowest hashes, as near to a fifth of its items as whole groups come.

    Small tasks choose first, because a group that several tasks share has one side in all of them.
    """
    hashes, group = np.unique(groups, return_inverse=True)
    side = np.full(len(hashes), NO_SIDE, np.int8)
    np.maximum.at(side, group, given)
    sizes = np.bincount(task)
    for items in sorted(np.split(group[np.argsort(task)], np.cumsum(sizes[sizes > 0])[:-1]), key=len):
        own, counts = np.unique(items, return_counts=True)
        wanted, held, free = HELD_OUT_SHARE * len(items), counts[side[own] == 1].sum(), side[own] == NO_SIDE
        # A group that would be the whole held-out part, and more, stays in the search.
        eligible = free & (counts <= max(counts[free].min(initial=len(items)), wanted))
        totals = held + np.cumsum([0, *counts[eligible]])
        miss = np.where((totals > 0) & (totals < len(items)), np.abs(totals - wanted), np.inf)
        side[own[free]] = 0
        side[own[eligible][: miss.argmin()]] = 1
    return np.where(given == NO_SIDE, side[group], given) == 1


def _group(members: csr_array, runs: NDArray[np.int64], tasks: csr_array) -> tuple[NDArray[np.intp], csr_array]:
    """Each passage's group, numbered from 0, and the links that are not templates. `tasks` is [passages, tasks]."""
    tasks = block_array([[tasks, np.ones((tasks.shape[0], 1), np.int32)]], format="csr")  # the whole set counts as one
    sizes, shared = tasks.sum(axis=0), (members @ tasks).tocoo()
    half = np.maximum(sizes / 2, 2)
    short = np.minimum(np.clip(sizes / 10, _FEW_PASSAGES, _TEMPLATE_PASSAGES - 1), half)
    has_instruction = np.bincount(shared.col[shared.data > half[shared.col]], minlength=len(sizes)) > 0
    edge = np.where(has_instruction, np.clip(sizes / 50, 2, short), short)
    # How many of a task's passages may share a few runs, a short text and a long one: [3, tasks].
    limits, kind = np.stack([edge, short, half]), np.digitize(runs, [_EDGE_RUNS + 1, _PASSAGE_RUNS])
    while True:
        templates = shared.row[shared.data > limits[kind[shared.row], shared.col]]
        links = members[np.bincount(templates, minlength=len(runs)) == 0]
        component = _components(links)
        counts = (_incidence(component, np.arange(len(component))) @ tasks).tocoo()
        giant = counts.data > np.maximum(half, _FEW_PASSAGES)[counts.col]
        # Most of a task in one group means a template with slots, each of whose fillings is in fewer passages.
        lowered = np.isin(np.arange(len(sizes)), counts.col[giant]) & (limits > _FEW_PASSAGES)
        if not lowered.any():
            break
        limits[lowered] = np.maximum(limits[lowered] / 2, _FEW_PASSAGES)
    # What is giant still is a chain, such as windows of one text. It is split by passage, and loses what overlaps.
    alone = len(component) + np.arange(len(component))
    return np.unique(np.where(np.isin(component, counts.row[giant]), alone, component), return_inverse=True)[1], links


def _components(links: csr_array) -> NDArray[np.intp]:
    first = np.repeat(links.indices[links.indptr[:-1]], np.diff(links.indptr))
    graph = csr_array((links.data, (first, links.indices)), shape=(links.shape[1],) * 2)
    return connected_components(graph, directed=False)[1]


def _incidence(rows: NDArray[np.integer], columns: NDArray[np.integer]) -> csr_array:
    """1 where a pair occurs."""
    return csr_array((np.ones(len(rows), np.int32), (rows, columns))).sign()
