"""`quadmix run`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quadmix.base.names import Names, as_list
from quadmix.corpus.damage import without_bad_shards
from quadmix.corpus.spec import describe_corpus
from quadmix.execution import open_executor
from quadmix.execution.device import choose_device
from quadmix.experiment import pipeline
from quadmix.experiment.folder import RunFolder
from quadmix.experiment.settings import Settings
from quadmix.reporting.command import command_line


def run(
    corpus: Names,
    output: str | Path,
    *,
    text: str | None = None,
    domain: str | None = None,
    quality: Sequence[str] | None = None,
    preset: str | None = None,
    max_shards: int | None = None,
    skip_bad_shards: bool = False,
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
    sources = as_list(corpus)
    layout: dict[str, Any] = {"text": text, "domain": domain, "quality": quality, "preset": preset}
    layout["max_shards"] = max_shards
    spec = describe_corpus(sources, **layout, seed=settings.seed, quick=settings.quick, exclude=folder.path)
    with open_executor(workers, ray) as executor:
        if skip_bad_shards:
            spec = without_bad_shards(spec, executor)
        job = pipeline.prepare(spec, settings, folder, executor, choose_device(device, executor, bool(ray)))
        if dry_run:
            return pipeline.dry_run(job)
        changed = {name: value for name, value in vars(settings).items() if value != getattr(Settings, name)}
        changed["skip_bad_shards"] = skip_bad_shards or None
        # The kind of device sets the default sizes, so the command names it.
        command = command_line(
            "run", sources, layout | changed | {"device": job.lab.device, "ray": ray, "output": output}
        )
        return pipeline.conduct(job, [command])
