"""The fourth stage: apply the chosen recipe to the whole corpus, and write the dataset and `recipe.json`.

The report's census is taken from the writer's selection, and saved before the dataset appears. So the corpus is
sorted once, even if the run is killed between the dataset and the report.
"""

from dataclasses import dataclass, replace
from typing import Any

from quadmix.corpus.pool import discard_derived
from quadmix.dataset.write import write_dataset
from quadmix.experiment.folder import RECIPE, VERSION
from quadmix.experiment.prepare import PreparedRun
from quadmix.io.storage import fingerprint
from quadmix.recipe.recipe import Recipe
from quadmix.reporting.census import take_census
from quadmix.results import SampleResult
from quadmix.selection.streaming import Selection, select_corpus


@dataclass(frozen=True)
class Written:
    manifest: SampleResult
    census: dict[str, Any]


def write(recipe: Recipe, run: PreparedRun) -> Written:
    index, folder, executor, config = run.runner.index, run.runner.folder, run.runner.executor, run.config
    discard_derived(folder.path / "pools")  # all proxies are trained
    recipe, draw = replace(recipe, targets=run.protected.records), {"tokens": run.plan.tokens, "seed": config.seed}

    def census(selection: Selection | None, dataset_key: str) -> dict[str, Any]:
        def compute() -> dict[str, Any]:
            # A finished dataset whose census was lost has no selection. The draw is seeded, so it can be repeated.
            drawn = selection or select_corpus(index, recipe, executor, folder.scratch, **draw)
            return take_census(index, drawn, executor, config.seed)

        return folder.cached_step(fingerprint(VERSION, "census", dataset_key), compute)

    options: dict[str, Any] = {**draw, "format": config.format, "decontaminated": config.decontaminate}
    options["by_domain"] = config.by_domain
    manifest = write_dataset(index, recipe, folder.path / "dataset", executor, **options, on_selection=census)
    folder.write_editable(RECIPE, Recipe.from_json(manifest["recipe"]).to_json())
    written = Written(SampleResult(manifest), census(None, manifest["key"]))
    folder.clear_scratch()
    return written
