from typing import Annotated

import typer
from typer import Option

import quadmix
from quadmix.cli import options
from quadmix.cli.output import call
from quadmix.cli.summary import show_plan, show_run
from quadmix.config import defaults
from quadmix.config.presets import PRESETS
from quadmix.search.methods import METHODS

app = typer.Typer()


@app.command()
def run(
    corpus: options.Corpus,
    output: options.Output,
    text: options.Text = None,
    domain: options.Domain = None,
    quality: options.Quality = None,
    preset: options.Preset = None,
    max_shards: options.MaxShards = None,
    skip_bad_shards: options.SkipBadShards = False,
    val_set: options.ValSets = None,
    tokens: options.Tokens = None,
    quick: Annotated[bool, Option("--quick", help="A small proxy, few of them, and a smaller validation set.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan, its time and its disk; train nothing.")] = False,
    method: Annotated[str, Option(metavar="|".join(METHODS), help="How recipes are chosen.")] = "guided",
    proxies: Annotated[int | None, Option(help="Recipes to measure. Default: by device.")] = None,
    proxy: Annotated[str | None, Option(metavar="PRESET", help=f"One of {', '.join(PRESETS)}.")] = None,
    proxy_tokens: Annotated[str | None, Option(metavar="N", help="Tokens that each proxy trains on.")] = None,
    softmax: Annotated[str, Option(metavar="sampled|exact", help="In training; scoring is always exact.")] = "sampled",
    verdict_proxy: options.VerdictProxy = None,
    verdict_seeds: options.VerdictSeeds = None,
    objective: options.Objective = "documents",
    task_weight: options.TaskWeight = None,
    min_share: options.MinShare = None,
    max_share: options.MaxShare = None,
    max_repeats: Annotated[float, Option(help="Most copies of a document.")] = defaults.MAX_REPEATS,
    decontaminate: options.Decontaminate = True,
    eval_bundle: options.EvalBundle = None,
    val_source: options.ValSource = None,
    num_samples_per_task: options.Cap = None,
    block_size: options.BlockSize = defaults.BLOCK_SIZE,
    strategy: options.Strategy = None,
    format: options.Format = "parquet",
    tokenizer: options.Tokenizer = defaults.TOKENIZER,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    workers: options.Workers = None,
    ray: options.Ray = None,
    as_json: options.Json = False,
) -> None:
    """Find a recipe, check it against baselines and write the dataset. Run it again to resume."""
    given = {name: value for name, value in locals().items() if value is not None}
    call(quadmix.run, given, show_plan if dry_run else show_run)
