"""What the report shows beyond the result. It is gathered at the end of a run, while the corpus is at hand."""

from importlib.metadata import version
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadmix.experiment.folder import VERSION
from quadmix.experiment.lab import Lab
from quadmix.io.storage import fingerprint
from quadmix.recipe.recipe import Recipe
from quadmix.reporting.census import take_census
from quadmix.reporting.gains import gains_by_group, rivals_of


def gather_evidence(lab: Lab, chosen: Recipe, verdict: dict[str, Any], manifest: dict[str, Any]) -> dict[str, Any]:
    folder, held_out, rivals = lab.folder, lab.target.held_out, rivals_of(verdict)

    def losses(arm: str) -> NDArray[np.float64]:
        name = f"losses-{held_out.fingerprint()}.npy"
        return np.array([np.load(folder.proxy(key) / name) for key in verdict["arms"][arm]["proxies"]])

    def census() -> dict[str, Any]:
        return take_census(
            lab.index, chosen, lab.executor, folder.scratch, tokens=lab.plan.tokens, seed=lab.settings.seed
        )

    return {
        "quadmix": version("quadmix"),
        "recipe": manifest["recipe"],
        "rivals": rivals,
        "gains": gains_by_group(losses(verdict["chosen"]), [losses(rival) for rival in rivals], held_out),
        "contamination": manifest["decontamination"],
    } | folder.cached_step(fingerprint(VERSION, "census", manifest["key"]), census)
