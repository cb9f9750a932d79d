from pathlib import Path
from typing import Annotated, Any

import typer

import quadmix
from quadmix.cli.options import Json, MaxShare, MinShare, Output, Seed, TaskWeight
from quadmix.cli.output import call, figure, print_table

app = typer.Typer()


@app.command()
def fit(
    mixtures: Annotated[Path, typer.Option(metavar="CSV", help="A run id and each domain's share, for each run.")],
    losses: Annotated[Path, typer.Option(metavar="CSV", help="A run id and each loss, for each run.")],
    output: Output,
    predict: Annotated[Path | None, typer.Option(metavar="CSV", help="Mixtures whose losses to predict.")] = None,
    min_share: MinShare = None,
    max_share: MaxShare = None,
    task_weight: TaskWeight = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Find the best mixture from runs trained elsewhere (RegMix's or Olmix's tables)."""
    call(quadmix.fit, locals(), _show)


def _show(result: dict[str, Any]) -> None:
    objective, best_run, nearest = result["objective"], result["best_run"], result["nearest_run"]
    print_table(
        f"Cross-validated fit on {result['runs']} runs",
        ["Loss", "Spearman", "R²", "RMSE"],
        (
            [task, figure(fit["spearman"], ".3f"), figure(fit["r2"], ".3f"), figure(fit["rmse"], ".3g")]
            for task, fit in [*result["losses"].items(), ("weighted mean", objective)]
        ),
    )
    print_table(
        "The best mixture beside the measured runs, in % of tokens",
        ["Domain", "Share", "Mean", "Best run", "Range"],
        (
            [
                domain,
                *(f"{100 * shares[key]:.1f}" for key in ("share", "mean_share", "best_run_share")),
                f"{100 * shares['least_measured']:.1f}–{100 * shares['most_measured']:.1f}",
            ]
            for domain, shares in result["domains"].items()
        ),
    )
    typer.echo(
        f"Predicted loss: {objective['predicted']:.4f} for the best mixture, {objective['predicted_at_mean']:.4f} for "
        f"the mean, {best_run['predicted']:.4f} for the best run ({best_run['id']!r}, measured "
        f"{figure(best_run['measured'], '.4f')}{'' if best_run['within_limits'] else ', outside the limits'}).\n"
        f"The best mixture is a prediction: train it once before a large run. It differs from the nearest run "
        f"({nearest['id']!r}) in {nearest['distance']:.0%} of its tokens; runs usually differ from their nearest in "
        f"{nearest['usual_distance']:.0%}."
    )
    for note in result["notes"]:
        typer.echo(f"Note: {note}")
    typer.echo(f"Wrote {', '.join(result['files'].values())}")
