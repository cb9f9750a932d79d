"""The validation set as a run uses it: a part to search on, and a part that only the verdict sees."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadmix.base.names import as_list
from quadmix.config.commands import RunConfig
from quadmix.config.options import split_rung
from quadmix.config.presets import preset
from quadmix.errors import QuadmixError
from quadmix.experiment.plan import Scale
from quadmix.search.objective import Objective
from quadmix.valset.load import load_uncapped, load_valset
from quadmix.valset.spans import Spans, default_spans, given_spans
from quadmix.valset.valset import STRATEGIES, ValSet

_FEWEST_TOKENS = 8  # that are scored of an item's context or solution; about as many as an open answer has


@dataclass(frozen=True)
class Target:
    strategies: dict[str, ValSet]  # the search part under each loss strategy; the first is the one that is optimised
    held_out: ValSet
    objective: Objective
    cap: int | None
    clean_ids: list[str]  # of all held-out items, also those past the cap
    spans: dict[str, str]  # what each task is scored on
    scored_tokens: int | None  # the scale's, from which other sets take their size

    @property
    def search(self) -> ValSet:
        return next(iter(self.strategies.values()))


def load_target(config: RunConfig, scale: Scale) -> Target:
    options: dict[str, Any] = {
        **config.loading(),
        "tokenizer": config.tokenizer,
        "seed": config.seed,
        "strategy": config.strategy,
    }
    sets = as_list(config.val_set)

    @cache
    def load(cap: int | None, block_size: int) -> ValSet:
        """Without what scoring does not need, so that a worker's copy stays small."""
        valset = load_valset(sets, cap=cap, block_size=block_size, **options)
        return replace(valset, protected=None, held_out_ids=None, solution=None)  # type: ignore[arg-type]

    # A proxy is never scored on positions further out than it was trained on.
    # All rungs are scored on the same tokens, so that their gains compare. The default's larger one has the room.
    search_block = min(config.block_size, scale.context or preset(config.proxy or scale.proxy)[0].context)
    contexts = [preset(split_rung(rung)[0])[0].context for rung in as_list(config.verdict_proxy)]
    verdict_block = min(config.block_size, *contexts) if contexts else search_block
    whole, cap = load_uncapped(sets, **options), config.num_samples_per_task
    spans = given_spans(whole) if config.strategy else default_spans(whole)
    if cap is None and scale.scored_tokens:
        cap = _cap_for(whole, spans, scale.scored_tokens, search_block)
    search, held_out = load(cap, search_block), load(cap, verdict_block)
    # An item of one set may overlap another set's held-out item that the cap left out.
    excluded = set(whole.item_id[whole.excluded])
    searched = [i for i in search.side(held_out=False) if search.item_id[i] not in excluded]
    search, held_out = search.take(np.array(searched, dtype=np.intp)), held_out.take(held_out.side(held_out=True))
    if scale.read_tokens and config.num_samples_per_task is None:
        search, held_out = (
            thin_items(part, np.minimum(_lengths(part, spans), search_block), scale.read_tokens, config.seed)
            for part in (search, held_out)
        )
    if not len(search) or len(np.unique(held_out.passage)) < 2:
        raise QuadmixError(
            f"The validation set gives {len(search)} items to search on and {len(held_out)} to hold out, too few for "
            "a verdict. Give a set of 20 or more items that share no passage and no 13 words in a row."
        )
    objective = Objective.parse(config.objective, config.task_weight, search)
    for part in (search, held_out):
        objective.task_weights(part)
    # A cap above OpenHermes's own brings items that its sample lacks.
    clean_ids = dict.fromkeys([*(whole.held_out_ids or whole.item_id[whole.held_out]), *held_out.ids()])
    per_item = _tokens_per_item([search, held_out], spans, scale.scored_tokens) or config.block_size
    if spans.documents:
        chosen = spans.apply(search, search_block, per_item, config.seed)
        strategies = {"auto": chosen, "continuation": _thinned(search, chosen, config.seed)}
    else:
        strategies = _strategies(search, config.seed)
    if scale.read_tokens:  # a second strategy would read every context again
        strategies = dict([next(iter(strategies.items()))])
    held_out = spans.apply(held_out, verdict_block, per_item, config.seed)
    return Target(strategies, held_out, objective, cap, list(clean_ids), spans.names, scale.scored_tokens)


def thin_items(valset: ValSet, lengths: NDArray[np.int64], tokens: int, seed: int) -> ValSet:
    """As many random items of each task, two at least, as keep the sum of their `lengths` within `tokens`."""
    order = np.lexsort((np.random.default_rng(seed).random(len(valset)), valset.task))
    rank = np.empty(len(valset), np.int64)
    rank[order] = np.arange(len(valset)) - np.searchsorted(valset.task[order], valset.task[order])
    each = np.searchsorted(np.cumsum(np.bincount(rank, lengths)), tokens, "right")
    return valset.take(np.flatnonzero(rank < max(2, int(each))))


def _lengths(valset: ValSet, spans: Spans) -> NDArray[np.int64]:
    """Each item's tokens once its span is applied, before it is cut to a block."""
    own = zip(valset.ids(), np.diff(valset.offsets).tolist(), strict=True)
    return np.array([len(spans.documents[name][0]) if name in spans.documents else size for name, size in own], int)


def _sampled(valset: ValSet, spans: Spans) -> NDArray[np.bool_]:
    """The documents that are scored on a sample of a span."""
    return np.array([name in spans.documents for name in valset.ids()])


def _tokens_per_item(parts: list[ValSet], spans: Spans, scored_tokens: int | None) -> int | None:
    """The sampled documents share what the answers leave of `scored_tokens`."""
    if scored_tokens is None:
        return None
    sampled = np.concatenate([_sampled(part, spans) for part in parts])
    spare = scored_tokens - np.concatenate([part.scored_counts() for part in parts])[~sampled].sum()
    return max(_FEWEST_TOKENS, int(spare // max(1, sampled.sum())))


def _cap_for(valset: ValSet, spans: Spans, scored_tokens: int, block_size: int) -> int | None:
    """The largest number of items per task that keeps to `scored_tokens`; None if all of them do."""
    sizes = np.bincount(valset.task)
    counts = np.where(_sampled(valset, spans), _FEWEST_TOKENS, valset.scored_counts())
    lengths = np.bincount(valset.task, np.minimum(counts, block_size)) / np.maximum(sizes, 1)
    caps = np.arange(20, max(sizes.max(), 20) + 10, 10)
    fitting = caps[np.minimum(caps[:, None], sizes) @ lengths <= scored_tokens]
    return None if len(fitting) == len(caps) else int(fitting.max(initial=20))


def _strategies(valset: ValSet, seed: int) -> dict[str, ValSet]:
    """`valset` under the name of its own strategy, then under the other one."""
    variants = {name: valset.with_strategy(name) for name in STRATEGIES}
    same = [name for name, variant in variants.items() if np.array_equal(variant.scored, valset.scored)]
    sets = {same[-1] if same else "mixed": valset}
    others = {name: variant for name, variant in variants.items() if name not in same and variant.scored_counts().all()}
    return sets | {name: _thinned(variant, valset, seed) for name, variant in others.items()}


def _thinned(other: ValSet, optimised: ValSet, seed: int) -> ValSet:
    """Another strategy only shows how well it would tell recipes apart, so a third as many tokens are enough."""
    per_document, counts = max(1, int(optimised.scored.sum()) // (3 * len(other))), other.scored_counts()
    steps = (np.random.default_rng(seed).random((len(other), 1)) + np.arange(per_document)) / per_document
    picked = (np.cumsum(counts) - counts)[:, None] + (steps * counts[:, None]).astype(np.int64)
    scored = np.zeros_like(other.scored)
    scored[np.flatnonzero(other.scored)[picked]] = True
    return replace(other, scored=scored)
