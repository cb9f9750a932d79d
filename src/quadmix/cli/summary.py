"""A run's result and a dry run's plan, for the terminal."""

from datetime import timedelta
from typing import Any

import typer

from quadmix.base.messages import printable
from quadmix.base.sizes import format_size
from quadmix.cli.output import figure, print_table
from quadmix.reporting.reference import reference_of


def show_run(result: dict[str, Any], verdict_last: bool = False) -> None:
    verdict, search, plan = result["verdict"], result["search"], result["plan"]
    reference, gains = reference_of(verdict)
    if not verdict_last:
        typer.echo(printable(verdict["summary"]) + "\n")
    print_table(
        f"Held-out loss: {verdict['documents']:,} items, {plan['verdict_seeds']} seeds, {plan['verdict_proxy']} proxy",
        ("Selection", "Loss", f"Above {printable(reference)}", "95% interval"),
        [(name, f"{arm['loss']:.3f}", *_gain(gains.get(name))) for name, arm in verdict["arms"].items()],
    )
    print_table(
        "Share of tokens",
        ("Domain", "Corpus", "Dataset"),
        [(name, f"{row['share_before']:.1%}", f"{row['share_after']:.1%}") for name, row in result["domains"].items()],
    )
    typer.echo("Spread across recipes / noise across seeds (near 1 tells nothing apart):")
    for strategy, figures in search["signal_and_noise"].items():
        typer.echo(f"  {strategy:<13}{_ratio(figures)}")
    if (fit := search["cross_validation"]["spearman"]) is not None:
        typer.echo(f"The fit ranks proxies that it has not seen at Spearman {fit:.2f}.")
    if (unseen := verdict["unseen_share"]) < 0.999:
        typer.echo(f"The search had seen {1 - unseen:.0%} of the verdict's documents; --proxy-tokens is that large.")
    typer.echo("A small proxy's loss is evidence about a large model, not proof.")
    typer.echo(f"The search used this set's items. For a clean final evaluation, use those in {result['held_out_ids']}")
    typer.echo(f"\nDataset: {result['dataset']} ({result['documents']:,} documents, {result['tokens']:,} tokens)")
    typer.echo(f"Recipe:  {result['recipe']}\nReport:  {result['report']}")
    if verdict_last:
        typer.echo("\n" + printable(verdict["summary"]))


def show_plan(result: dict[str, Any]) -> None:
    plan, corpus, valset, cost = result["plan"], result["corpus"], result["val_set"], result["estimate"]
    disk = ", ".join(f"{name} {size / 1e9:.3g} GB" for name, size in cost["disk_bytes"].items())
    typer.echo(
        f"Output:   {format_size(plan['tokens'])} of {format_size(corpus['tokens'])} tokens\n"
        f"Target:   {valset['name']}, {valset['search_documents']:,} items, {valset['held_out_documents']:,} held out\n"
        f"Search:   {plan['method']}, {plan['proxies']} {plan['search_proxy']} proxies of "
        f"{format_size(plan['proxy_tokens'])} tokens, from {plan['pool_share']:.3g} of the corpus\n"
        f"Verdict:  {plan['verdict_proxy']} proxies on {plan['verdict_seeds']} seeds\n"
        f"Training: about {timedelta(seconds=cost['seconds'])} for {cost['trainings']} proxies, "
        f"{cost['at_once']} at once on {plan['device']}\n"
        f"Disk:     {disk}"
    )


def _gain(arm: dict[str, float] | None) -> tuple[str, str]:
    return (f"{arm['gain']:+.3f}", f"{arm['low']:+.3f} to {arm['high']:+.3f}") if arm else ("", "")


def _ratio(figures: dict[str, Any]) -> str:
    return f"{figures['spread']:.3f} / {figures['noise']:.3f} = {figure(figures['ratio'], '.1f')}"
