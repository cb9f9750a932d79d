"""The validation set as a run uses it: a part to search on, and a part that only the verdict sees."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from quadmix.base.names import as_list
from quadmix.config.commands import RunConfig
from quadmix.config.presets import preset
from quadmix.errors import QuadmixError
from quadmix.experiment.plan import Scale
from quadmix.search.objective import Objective
from quadmix.valset.load import load_uncapped, load_valset
from quadmix.valset.valset import STRATEGIES, ValSet


@dataclass(frozen=True)
class Target:
    strategies: dict[str, ValSet]  # the search part under each loss strategy; the first is the one that is optimised
    held_out: ValSet
    objective: Objective
    cap: int | None
    clean_ids: list[str]  # of all held-out items, also those past the cap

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
        valset = load_valset(sets, cap=cap, block_size=block_size, **options)
        return replace(valset, protected=None, held_out_ids=None)  # a worker's copy stays small

    # A proxy is never scored on positions further out than it was trained on.
    names = (config.proxy or scale.proxy, config.verdict_proxy or config.proxy or scale.proxy)
    search_block, verdict_block = (min(config.block_size, preset(name)[0].context) for name in names)
    whole, cap = load_uncapped(sets, **options), config.num_samples_per_task
    if cap is None and scale.scored_tokens:
        cap = _cap_for(whole, scale.scored_tokens, search_block)
    search, held_out = load(cap, search_block), load(cap, verdict_block)
    # An item of one set may overlap another set's held-out item that the cap left out.
    excluded = set(whole.item_id[whole.excluded])
    searched = [i for i in search.side(held_out=False) if search.item_id[i] not in excluded]
    search, held_out = search.take(np.array(searched, dtype=np.intp)), held_out.take(held_out.side(held_out=True))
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
    return Target(_strategies(search, config.seed), held_out, objective, cap, list(clean_ids))


def _cap_for(valset: ValSet, scored_tokens: int, block_size: int) -> int | None:
    """The largest number of items per task that keeps to `scored_tokens`; None if all of them do."""
    sizes = np.bincount(valset.task)
    lengths = np.bincount(valset.task, np.minimum(valset.scored_counts(), block_size)) / np.maximum(sizes, 1)
    caps = np.arange(20, max(sizes.max(), 20) + 10, 10)
    fitting = caps[np.minimum(caps[:, None], sizes) @ lengths <= scored_tokens]
    return None if len(fitting) == len(caps) else int(fitting.max(initial=20))


def _strategies(valset: ValSet, seed: int) -> dict[str, ValSet]:
    """The other strategy only shows how well it would tell recipes apart, so a sample of its tokens is enough."""
    variants = {name: valset.with_strategy(name) for name in STRATEGIES}
    same = [name for name, variant in variants.items() if np.array_equal(variant.scored, valset.scored)]
    sets = {same[-1] if same else "mixed": valset}
    per_document = max(1, int(valset.scored.sum()) // (3 * len(valset)))
    for name, variant in variants.items():
        if name not in same and (counts := variant.scored_counts()).all():
            steps = (np.random.default_rng(seed).random((len(valset), 1)) + np.arange(per_document)) / per_document
            picked = (np.cumsum(counts) - counts)[:, None] + (steps * counts[:, None]).astype(np.int64)
            scored = np.zeros_like(variant.scored)
            scored[np.flatnonzero(variant.scored)[picked]] = True
            sets[name] = replace(variant, scored=scored)
    return sets
