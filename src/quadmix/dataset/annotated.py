"""What the manifest of an annotated corpus says of its clusters and its targets.

A recipe must not be applied to other clusters: those fitted afresh hold other documents, even under the same names.
And a target's own items get the highest similarity and value, so whatever ranks by those scores must keep them out.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from quadmix.base.names import folded
from quadmix.config.defaults import MANIFEST
from quadmix.corpus.spec import CorpusSpec
from quadmix.errors import QuadmixError
from quadmix.io.record import ANNOTATED, UNREADABLE
from quadmix.io.storage import read_json
from quadmix.recipe.recipe import Recipe
from quadmix.recipe.targets import TargetRecord, read_record, target_records

SIMILARITY, VALUE = "target_similarity", "target_value"  # how the columns' names end


def annotated_manifest(folder: Path) -> dict[str, Any]:
    """Empty unless `annotate` wrote the folder."""
    with suppress(*UNREADABLE):
        if (manifest := read_json(folder / MANIFEST))["kind"] == ANNOTATED:
            return manifest
    return {}


def manifests_of(spec: CorpusSpec) -> dict[Path, dict[str, Any]]:
    """For each folder that holds shards."""
    return {folder: annotated_manifest(folder) for folder in sorted({Path(shard).parent for shard in spec.shards})}


def targets_in(manifests: Iterable[dict[str, Any]]) -> list[TargetRecord]:
    """The sets that similarity was measured to. Version 1 has them only in its options for `run`."""
    records, unset = [], {"val_set": (), "eval_bundle": None, "val_source": None, "seed": 0}
    for manifest in manifests:
        if "targets" in manifest:
            records += [read_record(TargetRecord, stored, "An annotation's target") for stored in manifest["targets"]]
        elif manifest:
            records += target_records(unset | manifest.get("run_options", {}))
    return [record for n, record in enumerate(records) if record not in records[:n]]


def scored_targets(spec: CorpusSpec) -> list[TargetRecord]:
    """The sets that the corpus's criteria were fitted to."""
    criteria = [*spec.quality, *(criterion for source in spec.sources for criterion in source.quality)]
    scored = any(folded(criterion.column).endswith((SIMILARITY, VALUE)) for criterion in criteria)
    return targets_in(manifests_of(spec).values()) if scored else []


def clusters_of(spec: CorpusSpec) -> dict[str, Path]:
    """The fingerprint of each set of clusters in the domain column, with a folder that has them."""
    return {
        key: folder
        for folder, manifest in manifests_of(spec).items()
        for column, key in manifest.get("clusters", {}).items()
        if folded(column) == folded(spec.domain or "")
    }


def check_clusters(spec: CorpusSpec, recipe: Recipe) -> None:
    if known := str(recipe.columns.get("clusters") or "").split():
        for key, folder in clusters_of(spec).items():
            if key not in known:
                raise QuadmixError(
                    f"The clusters in {folder} are not those that the recipe was made for, even if their names are. "
                    "Annotate again with --like FOLDER, naming the annotated corpus of the recipe. To match domains "
                    'by name alone, remove "clusters" from the recipe\'s "columns".'
                )
