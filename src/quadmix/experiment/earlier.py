"""What `rescore` takes over from a finished run: its targets, and the items that its searches have seen."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quadmix.base.messages import without_secrets
from quadmix.base.names import Names, as_list
from quadmix.config.commands import RunConfig
from quadmix.errors import QuadmixError
from quadmix.experiment.folder import DESCRIPTION, RunFolder
from quadmix.experiment.seen import without_seen
from quadmix.experiment.target import Target
from quadmix.recipe.recipe import Recipe
from quadmix.recipe.targets import TargetRecord, version1_targets
from quadmix.reporting.page import EVIDENCE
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
        return without_seen(target, seen, config, f"The search in {self.folder.path}", "Start a new run.")


def _resolved(sets: Names | None) -> list[Path]:
    return [Path(name).expanduser().resolve() for name in as_list(sets or "core")]
