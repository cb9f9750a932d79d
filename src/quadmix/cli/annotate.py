import shlex
from typing import Annotated, Any

import typer
from typer import Option

import quadmix
from quadmix.annotators.models import KINDS
from quadmix.cli import options
from quadmix.cli.output import call, print_table
from quadmix.config import defaults

app = typer.Typer()


@app.command()
def annotate(
    corpus: options.Corpus,
    output: options.Output,
    text: options.Text = None,
    domain: Annotated[
        str | None, Option(metavar="COL", help="The corpus's own domain column. Then no clusters are found by default.")
    ] = None,
    max_shards: options.MaxShards = None,
    skip_bad_shards: options.SkipBadShards = False,
    domains: Annotated[int | None, Option(help=f"Clusters to find; 0 for none. Default: {defaults.DOMAINS}.")] = None,
    domain_model: Annotated[
        str | None, Option(metavar="[COL=]KIND:MODEL", help="Take domains from a model, or from nvidia.")
    ] = None,
    statistics: Annotated[bool, Option(help="Add the built-in text statistics.")] = True,
    scorer: Annotated[
        list[str] | None,
        Option(
            metavar="[COL=]KIND:MODEL[#LABEL]",
            help=f"Add a model's score. KIND is one of {', '.join(KINDS)}. Or give fineweb-edu or dclm.",
        ),
    ] = None,
    model_tokens: Annotated[int, Option(help="Most tokens that a transformer reads.")] = defaults.MODEL_TOKENS,
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Run code that comes with a model.")] = False,
    val_set: options.ValSets = None,
    val_source: options.ValSource = None,
    eval_bundle: options.EvalBundle = None,
    tokenizer: options.Tokenizer = defaults.TOKENIZER,
    prefix: Annotated[str, Option(help="Put this before the name of each new column.")] = "",
    seed: options.Seed = 0,
    device: options.Device = "auto",
    workers: options.Workers = None,
    ray: options.Ray = None,
    as_json: options.Json = False,
) -> None:
    """Add a domain and quality scores to a corpus. Run it again to resume.

    With a --val-set, one of the scores is the similarity to that set.
    """
    call(quadmix.annotate, locals(), _show)


def _show(result: dict[str, Any]) -> None:
    if domains := result["domains"]:
        rows = [(name, f"{count:,}", f"{count / sum(domains.values()):.1%}") for name, count in domains.items()]
        print_table("Documents by domain", ("Domain", "Documents", "Share"), rows)
    empty = f", of which {result['empty']:,} have no text," if result["empty"] else ""
    typer.echo(f"{result['documents']:,} documents{empty} are in {result['path']}. Next:")
    typer.echo(f"quadmix run {shlex.quote(result['path'])} {result['flags']} -o RUN")
