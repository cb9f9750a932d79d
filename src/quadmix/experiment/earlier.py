"""What `rescore` takes over from a finished run: its targets, and the items that its searches have seen."""

from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from quadmix.base.messages import without_secrets
from quadmix.base.names import Names, as_list
from quadmix.config.commands import RunConfig
from quadmix.errors import QuadmixError
from quadmix.experiment.folder import DESCRIPTION, RunFolder
from quadmix.experiment.target import Target
from quadmix.overlap.matching import ngram_hashes
from quadmix.recipe.recipe import Recipe
from quadmix.recipe.targets import TargetRecord, version1_targets
from quadmix.reporting.page import EVIDENCE
from quadmix.valset.load import load_uncapped
from quadmix.valset.store import SUFFIX, read_valset


@dataclass(frozen=True)
class EarlierRun:
    folder: RunFolder
    result: dict[str, Any]
    description: dict[str, Any]
    targets: tuple[TargetRecord, ...]  # its own, and those of every run that it was rescored from
    commands: list[str]

    @classmethod
    def read(cls, folder: RunFolder) -> "EarlierRun":
        result, description, evidence = folder.read_finished(DESCRIPTION, EVIDENCE)
        if "search" not in result:
            raise QuadmixError(
                f"{folder.path} holds a comparison, which has no search to take over. For another target, run "
                "`quadmix compare` with that --val-set."
            )
        # The report's copy of the recipe, since the user may edit recipe.json. Version 1 records no targets.
        targets = Recipe.from_json(evidence["recipe"]).targets or version1_targets(
            description["settings"], evidence["commands"]
        )
        return cls(folder, result, description, targets, list(map(without_secrets, evidence["commands"])))

    def with_its_spans(self, config: RunConfig) -> RunConfig:
        """Version 1 scored labels like any answer, and on the same target it still does."""
        same_target = _resolved(self.description["settings"]["val_set"]) == _resolved(config.val_set)
        if config.strategy or self.description["quadmix_run"] > 1 or not same_target:
            return config
        return replace(config, strategy="whole" if self.result["val_set"]["strategy"] == "whole" else "continuation")

    def without_seen(self, target: Target, config: RunConfig) -> Target:
        """`target`, less the held-out and clean items that an earlier search saw, whole or in part."""
        # A search's proxy has a file of losses for each set that any search has scored it on.
        proxies = (self.folder.proxy(key) for key in self.result["search"]["proxies"])
        keys = {path.stem.removeprefix("losses-") for proxy in proxies for path in proxy.glob("losses-*.npy")}
        keys -= {valset.fingerprint() for valset in target.strategies.values()}
        files = [path for path in self.folder.path.glob(f"valsets/*{SUFFIX}") if path.stem in keys]
        sets = [read_valset(path).with_metadata(tokenizer=config.tokenizer) for path in files]
        seen = {text for valset in sets if valset.metadata["name"] != "general text" for text in valset.texts()}
        searched = list({text for valset in target.strategies.values() for text in valset.texts()})
        if not (seen := seen - set(searched)):
            return target
        options = config.loading() | {"tokenizer": config.tokenizer, "seed": config.seed}
        whole = load_uncapped(as_list(config.val_set), **options)
        ids, texts = whole.ids() + target.held_out.ids(), whole.texts() + target.held_out.texts()
        # A saved set may list ids whose text it lacks. Those cannot be checked, so they are not clean.
        clean = set(ids) - set(compress(ids, _shared(texts, seen, searched)))
        held_out = target.held_out.take(np.flatnonzero([name in clean for name in target.held_out.ids()]))
        if len(np.unique(held_out.passage)) < 2:
            raise QuadmixError(
                f"The search in {self.folder.path} has seen nearly all the items that this set holds out, so no "
                "verdict can rest on them. Start a new run."
            )
        target.objective.task_weights(held_out)
        return replace(target, held_out=held_out, clean_ids=[name for name in target.clean_ids if name in clean])


def _resolved(sets: Names | None) -> list[Path]:
    return [Path(name).expanduser().resolve() for name in as_list(sets or "core")]


def _shared(texts: list[str], seen: set[str], searched: list[str]) -> list[bool]:
    """Which texts are among `seen`, or share an n-gram with one.

    Items on both sides of the split share only a template's n-grams, so those of `searched` items do not count.
    """
    distinctive = np.setdiff1d(ngram_hashes(sorted(seen))[0], ngram_hashes(searched)[0])
    hashes, ends = ngram_hashes(texts)
    hits = np.diff(np.searchsorted(np.flatnonzero(np.isin(hashes, distinctive)), ends), prepend=0)
    return [count > 0 or text in seen for count, text in zip(hits.tolist(), texts, strict=True)]
