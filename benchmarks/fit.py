"""`quadmix fit` on real runs, beside RegMix's LightGBM and Olmix's law: its ranking of unseen models, and its speed."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

import quadmix
from benchmarks.harness import Row, command, seconds
from benchmarks.plain.fit import fit_log_linear, fit_trees, predict_log_linear, predict_trees, read
from quadmix.mixtures.law import fit_law
from quadmix.mixtures.tables import Runs, read_runs

DRAWS = {32: 20, 64: 20, 512: 1}  # by the number of training runs
SIZES = ("1m", "60m", "1B")
TABLES = {
    "RegMix": ("regmix/train_mixture_1m.csv", "regmix/train_pile_loss_1m.csv"),
    "Olmix DCLM": ("olmix/dclm_ratios.csv", "olmix/dclm_metrics.csv"),
    "Olmix full": ("olmix/full_recomputation_ratios.csv", "olmix/full_recomputation_metrics.csv"),
}
OLMIX_DRAWS = 3


def real_runs(data: Path, table: str) -> Runs:
    mixtures, losses = TABLES[table]
    return read_runs(data / mixtures, data / losses, [])


def draw_runs(regmix: Path, runs: int, seed: int, scratch: Path) -> tuple[Path, Path]:
    """Write the two tables of a random subset of the training runs."""
    chosen = np.random.default_rng(seed).choice(512, runs, replace=False)
    tables = scratch / "mixtures.csv", scratch / "losses.csv"
    for source, table in zip(("train_mixture_1m.csv", "train_pile_loss_1m.csv"), tables, strict=True):
        header, *rows = (regmix / source).read_text().splitlines()
        table.write_text("\n".join([header, *(rows[row] for row in chosen)]))
    return tables


def mean_spearman(predicted: np.ndarray, measured: np.ndarray) -> float:
    return float(np.mean([spearmanr(*pair).statistic for pair in zip(predicted.T, measured.T, strict=True)]))


def measure(data: Path, scratch: Path) -> list[Row]:
    regmix = data / "regmix"
    olmix = [olmix_ranking(data, table, size) for table in ("Olmix DCLM", "Olmix full") for size in (32, 64, None)]
    return [*_ranking(regmix, scratch), *olmix, *_speed(regmix, scratch)]


def _ranking(regmix: Path, scratch: Path) -> list[Row]:
    rows = []
    for runs, draws in DRAWS.items():
        scores = np.empty((len(SIZES), 2, draws))
        for seed in range(draws):
            mixtures, losses = draw_runs(regmix, runs, seed, scratch)
            trees = fit_trees(read(mixtures), read(losses))
            for place, size in enumerate(SIZES):
                unseen, measured = regmix / f"test_mixture_{size}.csv", read(regmix / f"test_pile_loss_{size}.csv")
                result = quadmix.fit(mixtures, losses, predict=unseen, output=scratch / "fit")
                predictions = read(result["files"]["predictions"]), predict_trees(trees, read(unseen))
                scores[place, :, seed] = [mean_spearman(predicted, measured) for predicted in predictions]
        for size, (ours, theirs) in zip(SIZES, scores, strict=True):
            note = f"Spearman {ours.mean():.4f} against {theirs.mean():.4f}"
            if draws > 1:
                note += f"; worst of {draws} draws {ours.min():.4f} against {theirs.min():.4f}"
            work = f"Rank the {size.upper()} models from {runs} runs"
            rows.append(Row(work, 1 - ours.mean(), "(1 − Spearman)", 1 - theirs.mean(), note))
    return rows


def olmix_ranking(data: Path, table: str, size: int | None) -> Row:
    """Fit on a draw of 32 or 64 runs and rank the others; with all runs, rank each of 5 folds from the other four."""
    runs, scores = real_runs(data, table), []
    orders = [np.random.default_rng(seed).permutation(len(runs.ids)) for seed in range(OLMIX_DRAWS)]
    for held in [order[size:] for order in orders] if size else np.array_split(orders[0], 5):
        fitted = np.delete(runs.shares, held, axis=0), np.delete(runs.losses, held, axis=0)
        unseen, measured = runs.shares[held], runs.losses[held]
        predictions = fit_law(*fitted).predict(unseen), predict_log_linear(fit_log_linear(*fitted), unseen)
        scores.append(
            [(mean_spearman(each, measured), spearmanr(each.mean(1), measured.mean(1))[0]) for each in predictions]
        )
    (ours, our_mean), (theirs, their_mean) = np.mean(scores, axis=0)
    note = f"Spearman {ours:.3f} against {theirs:.3f}; of the mean loss, {our_mean:.3f} against {their_mean:.3f}"
    return Row(f"Rank {table}'s models from {size or 'all'} runs", 1 - ours, "(1 − Spearman)", 1 - theirs, note)


def _speed(regmix: Path, scratch: Path) -> list[Row]:
    rows = []
    unseen, output = regmix / "test_mixture_1B.csv", scratch / "fit"
    note = "the baseline neither cross-validates nor searches"
    for runs in (64, 512):
        mixtures, losses = draw_runs(regmix, runs, 0, scratch)
        options = ("--mixtures", mixtures, "--losses", losses, "--predict", unseen, "-o", output)
        wall, peak = min(command("fit", *options) for _ in range(3))
        line = [sys.executable, "-m", "benchmarks.plain.fit", mixtures, losses, unseen, scratch / "plain.csv"]
        plain = seconds(partial(subprocess.run, line, check=True, cwd=Path(__file__).parents[1]))
        rows.append(Row(f"`fit` on {runs} runs, command line", wall, "s", plain, f"{peak:.0f} MB; {note}"))
        call = seconds(partial(quadmix.fit, mixtures, losses, predict=unseen, output=output), repeats=3)
        plain = seconds(partial(fit_trees, read(mixtures), read(losses)))
        rows.append(Row(f"`fit` on {runs} runs, Python", call, "s", plain, note))
    return rows
