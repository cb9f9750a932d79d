"""Options that mean the same wherever they apply."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from quadmix.dataset.formats import FORMATS

Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]
Seed = Annotated[int, Option(min=0, help="Seed of every random choice.")]
Workers = Annotated[int | None, Option(min=1, help="Jobs at once. Default: all cores, or all GPUs.")]
Device = Annotated[str, Option(help="auto, cpu or cuda.")]
Tokenizer = Annotated[str, Option(help="A Hub model, or a folder or file with a tokenizer.json.")]
EvalBundle = Annotated[Path | None, Option(help="The CORE eval bundle's folder. Default: ./eval_bundle, or download.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Run on the Ray cluster at this address.")]
Output = Annotated[Path, Option("--output", "-o", help="The folder to write.")]

Corpus = Annotated[list[str], Argument(help="Files, folders, globs, fsspec URLs, or essential-web.")]
Text = Annotated[str | None, Option(metavar="COL", help="The text column. Default: text.")]
Domain = Annotated[str | None, Option(metavar="COL", help="The domain column. Default: one domain.")]
Quality = Annotated[list[str] | None, Option(metavar="COL[:low]", help="A score column; :low if lower is better.")]
Preset = Annotated[str | None, Option(help="A known corpus layout, in place of the column options.")]
MaxShards = Annotated[int | None, Option(min=1, help="Use a seeded sample of this many shards.")]
SkipBadShards = Annotated[
    bool, Option("--skip-bad-shards", help="Leave out corrupt or truncated shards, and list them, instead of stopping.")
]
Tokens = Annotated[str | None, Option(metavar="N", help="The size of the output, such as 30B or 1.2M.")]

MinShare = Annotated[list[str] | None, Option(metavar="[DOMAIN=]SHARE", help="The least share, such as web=10%.")]
MaxShare = Annotated[list[str] | None, Option(metavar="[DOMAIN=]SHARE", help="The largest share, such as web=0.5.")]
TaskWeight = Annotated[list[str] | None, Option(metavar="[TASK=]WEIGHT", help="A task's weight. Default: 1 each.")]

ValSets = Annotated[
    list[str] | None,
    Option("--val-set", metavar="SET", help="core, openhermes, a path or a Hub URL. Repeat it to join sets."),
]
Decontaminate = Annotated[bool | None, Option(help="Leave out documents that overlap the targets.")]
ValSource = Annotated[str | None, Option("--val-source", metavar="hub|local", help="The source to try first.")]
Cap = Annotated[
    int | None,
    Option("--num-samples-per-task", min=0, help="Most items per task; 0 means all. Default: the set's own."),
]
BlockSize = Annotated[int, Option("--block-size", min=2, help="Most tokens in a validation document.")]
Strategy = Annotated[
    str | None,
    Option("--strategy", metavar="continuation|whole", help="The tokens that are scored. Default: the set's own."),
]
Format = Annotated[str, Option("--format", help=f"One of {', '.join(FORMATS)}.")]

Objective = Annotated[str | None, Option(metavar="documents|tasks|categories", help="What counts equally in the loss.")]
VerdictProxy = Annotated[str | None, Option(metavar="PRESET", help="A larger proxy for the verdict.")]
VerdictSeeds = Annotated[int | None, Option(help="Fresh seeds for each arm of the verdict, 3 or more.")]
