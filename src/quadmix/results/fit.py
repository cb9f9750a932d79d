"""The result of `fit` as lines and tables: the mixture, then how well the law fits, then the proposals."""

from collections.abc import Callable, Mapping

from quadmix import results
from quadmix.base.sizes import format_size
from quadmix.results.tables import Parts, figure, table_of

_ROWS_SHOWN = 20  # of losses, and of proposals

# A column's heading, the key that it needs, and its cell.
_COLUMNS: tuple[tuple[str, str, Callable[[Mapping[str, float]], str]], ...] = (
    ("Share", "share", lambda row: f"{100 * row['share']:.1f}"),
    ("Range", "low", lambda row: f"{100 * row['low']:.1f}–{100 * row['high']:.1f}"),
    ("Natural", "natural_share", lambda row: f"{100 * row['natural_share']:.1f}"),
    ("Best run", "best_run_share", lambda row: f"{100 * row['best_run_share']:.1f}"),
    ("Runs", "runs", lambda row: f"{row['runs']:,}"),
    ("Repeats", "repeats", lambda row: f"{row['repeats']:.2f}"),
)


def fit_parts(result: results.FitResult) -> Parts:
    rows = sorted(result.domains.items(), key=lambda item: -item[1]["share"])
    columns = {heading: cell for heading, key, cell in _COLUMNS if key in rows[0][1]}
    yield table_of(
        f"The {'best' if result.runs else 'natural'} mixture, in % of tokens",
        ["Domain", *columns],
        [[domain, *(cell(row) for cell in columns.values())] for domain, row in rows],
    )
    if "supply" in result:
        tokens, most = format_size(result.supply["tokens"]), result.supply["max_repeats"]
        yield f"Natural is the share of the domains' tokens. Repeats are passes in a run of {tokens}, {most:g} at most."
    else:
        yield "Natural is the runs' mean mixture. Repeats are neither known nor capped without --domain-tokens."
    if result.runs:
        yield from _fit(result)
    if "proposals" in result:
        yield from _proposals(result)
    yield from (f"Note: {note}" for note in result.notes)
    if "files" in result:
        yield f"Wrote {', '.join(result.files.values())}"


def _fit(result: results.FitResult) -> Parts:
    objective, best_run, nearest = result.objective, result.best_run, result.nearest_run
    yield (
        f"Predicted loss: {objective['predicted']:.4f} for the best mixture, {objective['predicted_at_mean']:.4f} for "
        f"the mean, {best_run['predicted']:.4f} for the best run ({best_run['id']!r}, measured "
        f"{figure(best_run['measured'], '.4f')}{'' if best_run['within_limits'] else ', outside the limits'})."
    )
    yield (
        f"The best mixture is a prediction: train it once before a large run. It differs from the nearest run "
        f"({nearest['id']!r}) in {nearest['distance']:.0%} of its tokens; runs usually differ from their nearest in "
        f"{nearest['usual_distance']:.0%}."
    )
    losses, title = list(result.losses.items()), f"Cross-validated fit on {result.runs} runs"
    if len(losses) > _ROWS_SHOWN:
        losses.sort(key=lambda item: (-item[1]["weight"], item[1]["r2"] or 0))
        title += f": {_ROWS_SHOWN} of {len(losses):,} losses, by weight and then worst first (--json has all)"
    fits = [
        [task, f"{fit['weight']:.1%}", *map(figure, (fit["spearman"], fit["r2"], fit["rmse"]), (".3f", ".3f", ".3g"))]
        for task, fit in [("weighted mean", objective | {"weight": 1}), *losses[:_ROWS_SHOWN]]
    ]
    yield from ("", table_of(title, ["Loss", "Weight", "Spearman", "R²", "RMSE"], fits))


def _proposals(result: results.FitResult) -> Parts:
    def largest(shares: dict[str, float]) -> str:
        return ", ".join(f"{domain} {shares[domain]:.0%}" for domain in sorted(shares, key=lambda d: -shares[d])[:3])

    rows = [(run, largest(shares)) for run, shares in result.proposals.items()]
    more = f" ({_ROWS_SHOWN} of {len(rows):,})" * (len(rows) > _ROWS_SHOWN)
    yield table_of("Mixtures to train next" + more, ["Run", "Largest shares"], rows[:_ROWS_SHOWN])
    if "files" in result:
        yield f"Train those in {result.files['proposals']}, add their losses, and fit {result.files['runs']} next."
    else:
        yield "-o writes them in full, as a table that fit reads back."
