"""`quadmix run`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quadmix.corpus.spec import describe_corpus
from quadmix.execution import open_executor
from quadmix.experiment import pipeline
from quadmix.experiment.folder import RunFolder
from quadmix.experiment.settings import Settings


def run(
    corpus: str | Path | Sequence[str | Path],
    output: str | Path,
    *,
    text: str | None = None,
    domain: str | None = None,
    quality: Sequence[str] | None = None,
    preset: str | None = None,
    max_shards: int | None = None,
    dry_run: bool = False,
    device: str = "auto",
    workers: int | None = None,
    ray: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Find a recipe for `corpus`, check it against baselines and write the dataset. Call it again to resume.

    `options` are the fields of `quadmix.experiment.settings.Settings`, such as `val_set`, `tokens` and `quick`.
    """
    settings, folder = Settings(**options), RunFolder(Path(output).absolute())
    spec = describe_corpus(
        corpus,
        text=text,
        domain=domain,
        quality=quality,
        preset=preset,
        max_shards=max_shards,
        seed=settings.seed,
        quick=settings.quick,
        exclude=folder.path,
    )
    with open_executor(workers, ray) as executor:
        lab = pipeline.prepare(spec, settings, folder, executor, pipeline.choose_device(device, executor, bool(ray)))
        return pipeline.dry_run(lab) if dry_run else pipeline.conduct(lab)
