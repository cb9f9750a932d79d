"""The result of `fit` as lines and tables."""

from quadmix import results
from quadmix.results.display import Parts, _figure, _table


def fit_parts(result: results.FitResult) -> Parts:
    objective, best_run, nearest = result.objective, result.best_run, result.nearest_run
    fits = [
        [task, _figure(fit["spearman"], ".3f"), _figure(fit["r2"], ".3f"), _figure(fit["rmse"], ".3g")]
        for task, fit in [*result.losses.items(), ("weighted mean", objective)]
    ]
    yield _table(f"Cross-validated fit on {result.runs} runs", ["Loss", "Spearman", "R²", "RMSE"], fits)
    shares = [
        [
            domain,
            *(f"{100 * row[key]:.1f}" for key in ("share", "mean_share", "best_run_share")),
            f"{100 * row['least_measured']:.1f}–{100 * row['most_measured']:.1f}",
        ]
        for domain, row in result.domains.items()
    ]
    title = "The best mixture beside the measured runs, in % of tokens"
    yield _table(title, ["Domain", "Share", "Mean", "Best run", "Range"], shares)
    yield (
        f"Predicted loss: {objective['predicted']:.4f} for the best mixture, {objective['predicted_at_mean']:.4f} for "
        f"the mean, {best_run['predicted']:.4f} for the best run ({best_run['id']!r}, measured "
        f"{_figure(best_run['measured'], '.4f')}{'' if best_run['within_limits'] else ', outside the limits'})."
    )
    yield (
        f"The best mixture is a prediction: train it once before a large run. It differs from the nearest run "
        f"({nearest['id']!r}) in {nearest['distance']:.0%} of its tokens; runs usually differ from their nearest in "
        f"{nearest['usual_distance']:.0%}."
    )
    yield from (f"Note: {note}" for note in result.notes)
    if "files" in result:
        yield f"Wrote {', '.join(result.files.values())}"
