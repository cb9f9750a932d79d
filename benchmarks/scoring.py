"""Scoring the default CORE set with the `1m` preset, beside padding to 2,048 with full logits."""

import shutil
import subprocess
import sys
from pathlib import Path

import loky
import numpy as np
import torch

from benchmarks.harness import Row, command, seconds
from benchmarks.limit import matrix_rate, scoring_flop
from benchmarks.plain import proxy as plain
from quadmix.config import defaults
from quadmix.config.presets import PRESETS
from quadmix.evaluate.llama import token_losses
from quadmix.io.storage import cache_dir
from quadmix.proxy.checkpoint import save_checkpoint
from quadmix.proxy.model import Llama
from quadmix.valset.load import load_valset
from quadmix.valset.losses import document_losses

_SAMPLE = 10  # documents that the baseline is timed on; each costs it the same


def measure(data: Path, scratch: Path) -> list[Row]:
    model, bundle = Llama(PRESETS["1m"]), data / "eval_bundle"
    save_checkpoint(model, scratch / "model", defaults.TOKENIZER)
    core = load_valset("core", eval_bundle=bundle)
    sample = core.take(np.random.default_rng(0).choice(len(core), _SAMPLE, replace=False))
    reference = plain.load(scratch / "model")
    expected = plain.padded_document_losses(reference, sample, defaults.BLOCK_SIZE)
    per_document = seconds(lambda: plain.padded_document_losses(reference, sample, defaults.BLOCK_SIZE)) / _SAMPLE
    gap = np.abs(document_losses(sample, token_losses(model, sample)) - expected).max()

    rows = []
    for name, cap in (("all of CORE", 5000), ("CORE at 20 items a task", 20)):
        valset = load_valset("core", eval_bundle=bundle, cap=cap)
        options = ("--eval-bundle", bundle, "--num-samples-per-task", cap, "--device", "cpu")
        wall, peak = command("score", scratch / "model", *options)
        share = scoring_flop(model.shape, valset) / wall / matrix_rate(torch.float32)
        note = f"{len(valset):,} documents, {peak:.0f} MB, {share:.0%} of the limit; sample equal to {gap:.0e}"
        rows.append(Row(f"`score`, `1m`, {name}", wall, "s", per_document * len(valset), note))
    small = load_valset("core", eval_bundle=bundle, cap=20)
    wall = seconds(lambda: token_losses(model, small))
    rows.append(Row("The same in a running program", wall, "s", per_document * len(small)))
    return [*rows, *(beside_busy_processes(name, scratch, bundle, cap) for name, cap in (("score", 100), ("eval", 5)))]


def beside_busy_processes(name: str, scratch: Path, bundle: Path, cap: int) -> Row:
    """A fair share of the machine would take twice the time alone."""
    options = (name, scratch / "model", "--eval-bundle", bundle, "--num-samples-per-task", cap, "--device", "cpu")

    def timed() -> float:
        shutil.rmtree(cache_dir() / "answers", ignore_errors=True)  # `eval` would resume
        return command(*options)[0]

    timed()
    alone = timed()
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(loky.cpu_count())]
    try:
        wall = timed()
    finally:
        for process in busy:
            process.kill()
            process.wait()
    return Row(
        f"`{name}` beside {len(busy)} busy processes", wall, "s", note=f"{wall / alone:.2f}× its {alone:.1f} s alone"
    )
