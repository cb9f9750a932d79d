"""`quadmix fit` on RegMix's real runs, beside RegMix's LightGBM: how well unseen models are ranked, and how fast."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

import quadmix
from benchmarks.harness import Row, command, seconds
from benchmarks.plain.fit import fit_trees, predict_trees, read

DRAWS = {32: 20, 64: 20, 512: 1}  # by the number of training runs
SIZES = ("1m", "60m", "1B")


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
    return [*_ranking(regmix, scratch), *_speed(regmix, scratch)]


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
