from pathlib import Path
from typing import Annotated

import typer

import quadmix
from quadmix.cli import options
from quadmix.cli.output import call
from quadmix.cli.summary import show_run

app = typer.Typer()


@app.command()
def rescore(
    run: Annotated[Path, typer.Argument(help="A finished run's folder.")],
    output: options.Output,
    val_set: options.ValSets = None,
    objective: options.Objective = None,
    task_weight: options.TaskWeight = None,
    min_share: options.MinShare = None,
    max_share: options.MaxShare = None,
    verdict_proxy: options.VerdictProxy = None,
    verdict_seeds: options.VerdictSeeds = None,
    decontaminate: options.Decontaminate = None,
    eval_bundle: options.EvalBundle = None,
    val_source: options.ValSource = None,
    num_samples_per_task: options.Cap = None,
    strategy: options.Strategy = None,
    device: options.Device = "auto",
    workers: options.Workers = None,
    ray: options.Ray = None,
    as_json: options.Json = False,
) -> None:
    """Choose a recipe for a new target or objective from a run's saved proxies. Other options keep the run's values."""
    call(quadmix.rescore, locals(), show_run)
