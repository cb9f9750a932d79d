"""What the manifest of an annotated corpus says of its clusters, so that a recipe is not applied to other ones.

Clusters that are fitted afresh hold other documents, even where they get the same names.
"""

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


def annotated_manifest(folder: Path) -> dict[str, Any]:
    """Empty unless `annotate` wrote the folder."""
    with suppress(*UNREADABLE):
        if (manifest := read_json(folder / MANIFEST))["kind"] == ANNOTATED:
            return manifest
    return {}


def clusters_of(spec: CorpusSpec) -> dict[str, Path]:
    """The fingerprint of each set of clusters in the domain column, with a folder that has them."""
    return {
        key: folder
        for folder in sorted({Path(shard).parent for shard in spec.shards})
        for column, key in annotated_manifest(folder).get("clusters", {}).items()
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
