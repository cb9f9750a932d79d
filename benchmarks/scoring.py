"""Scoring the default CORE set with the `1m` preset, beside padding to 2,048 with full logits."""

from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import Row, command, seconds
from benchmarks.limit import matrix_rate, scoring_flop
from benchmarks.plain import proxy as plain
from quadmix.config import defaults
from quadmix.config.presets import PRESETS
from quadmix.evaluate.llama import token_losses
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
    return [*rows, Row("The same in a running program", wall, "s", per_document * len(small))]
