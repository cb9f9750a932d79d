"""What an annotation takes over from an earlier one: the one that --like names, or the one in its output folder.

It takes the fitted clusters and models of the target, so that domains and scores keep their meaning, and the files of
shards that have not changed.
"""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from quadmix.annotators.saved import saved_file
from quadmix.config.defaults import MANIFEST
from quadmix.dataset.annotated import annotated_manifest
from quadmix.dataset.folder import VERSION, describe_file
from quadmix.errors import QuadmixError
from quadmix.io.output import check_version
from quadmix.io.storage import atomic

Json = dict[str, Any]

# Options that --like repeats. Permission to run a model's code is never among them.
REPEATED = ("text", "by_folder", "domain", "domains", "domain_model", "statistics", "scorer", "model_tokens", "prefix")
_INCIDENTAL = ("fitted_to", "device", "trust_remote_code", "tokenizer")


@dataclass(frozen=True)
class Earlier:
    folder: Path
    manifest: Json  # empty if there is nothing to take over

    @classmethod
    def like(cls, folder: Path) -> "Earlier":
        check_version(folder / MANIFEST, VERSION)
        if not (manifest := annotated_manifest(folder)):
            raise QuadmixError(f"{folder} is not an annotated corpus. Give --like an output folder of `annotate`.")
        if "options" not in manifest:
            raise QuadmixError(
                f"{folder} was annotated before quadmix saved its clusters and similarity model. Repeat the command "
                "that wrote it, which saves them, and then this one."
            )
        return cls(folder, manifest)

    @property
    def options(self) -> Json:
        return {name: value for name, value in self.manifest.get("options", {}).items() if name in REPEATED}

    @property
    def annotators(self) -> list[Json]:
        return self.manifest.get("annotators", [])

    def find(self, settings: Json) -> Json:
        """The earlier annotator that had these settings; empty if none did."""
        return next((known for known in self.annotators if _essential(known) == _essential(settings)), {})

    def check_repeated(self, settings: Sequence[Json]) -> None:
        for known in self.annotators:
            if _essential(known) not in map(_essential, settings):
                raise QuadmixError(
                    f"This would not annotate like {self.folder}: its {known.get('model', known['annotator'])} would "
                    "differ. Leave out the option that changes it, or restore the model's files."
                )

    def copy_fitted(self, settings: Sequence[Json], work: Path) -> None:
        """Put the models that `settings` take over where their annotators look for them."""
        for name in (own["annotator"] for own in settings if self.has_fitted(own)):
            path = saved_file(self.folder, name)
            if not path.is_file() or describe_file(path) not in self.manifest["files"]:
                raise QuadmixError(f"{path} is missing or has changed. Restore it, or start afresh with --refit.")
            with atomic(saved_file(work, name)) as partial:
                shutil.copyfile(path, partial)

    def has_fitted(self, settings: Json) -> bool:
        return "fitted_to" in settings and self.find(settings).get("fitted_to") == settings["fitted_to"]

    def files_from(self, input_key: str) -> list[Json]:
        """The manifest's entries for one shard, if all of those files are as they were written."""
        entries = self._files_by_input.get(input_key, [])
        for entry in entries:
            path = self.folder / Path(entry["name"]).name
            if not (path.is_file() and describe_file(path).items() <= entry.items()):
                return []
        return entries

    @cached_property
    def _files_by_input(self) -> dict[str, list[Json]]:
        return {key: list(own) for key, own in groupby(self.manifest.get("files", []), lambda file: file.get("input"))}


def _essential(settings: Json) -> Json:
    return {name: value for name, value in settings.items() if name not in _INCIDENTAL}
