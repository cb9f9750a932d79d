"""What a worker does with one trial: train the proxy, save it, score it."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from quadmix.corpus.pool import Pool, open_pool
from quadmix.errors import QuadmixError
from quadmix.evaluate.llama import token_losses
from quadmix.experiment.plan import Proxy, Window
from quadmix.experiment.trials import Trial
from quadmix.io.storage import save_array, write_json
from quadmix.proxy.checkpoint import load_checkpoint, save_checkpoint
from quadmix.proxy.model import Llama
from quadmix.proxy.stream import draw_stream
from quadmix.proxy.train import batch_rows, train
from quadmix.recipe.budget import UnreachableBudget
from quadmix.selection.in_memory import Documents
from quadmix.tokenizer import load_tokenizer
from quadmix.valset.losses import document_losses
from quadmix.valset.store import read_valset
from quadmix.valset.valset import ValSet


def run_trial(trial: Trial) -> bool:
    """False if the proxy diverged. That is its result: at a lower learning rate, its loss would not be comparable."""
    model, sound = _saved(trial) or _train(trial), True
    for path in trial.unscored:
        valset = read_valset(path)
        losses = None if model is None else document_losses(valset, token_losses(model, valset, trial.device))
        if losses is None or not np.isfinite(losses).all():
            losses, sound = np.full(len(valset), np.nan), False
        save_array(trial.losses_file(path), losses)
    return sound


def _saved(trial: Trial) -> Llama | None:
    """None if the checkpoint is absent or damaged."""
    with suppress(QuadmixError):
        return load_checkpoint(trial.folder)
    return None


def _train(trial: Trial) -> Llama | None:
    """None if the loss is not finite, or ends at over twice that of a uniform guess."""
    pool, inside, documents = _open_window(
        trial.pool, (trial.pool / "pool.json").read_bytes(), trial.window, trial.seed
    )
    recipe, proxy = trial.recipe, trial.proxy
    with suppress(UnreachableBudget):  # near the corpus's limit, a sample may fall a little short
        recipe = documents.fit_budget(recipe, round(trial.selected_share * documents.domain_tokens.sum()))
    copies = np.zeros(len(inside))
    copies[inside] = documents.expected_copies(recipe)
    stream = draw_stream(
        pool.tokens,
        pool.offsets,
        pool.table.key,
        copies,
        tokens=proxy.tokens,
        context=proxy.shape.context,
        end_of_text=load_tokenizer(trial.tokenizer).end_of_text,
        seed=trial.seed,
    )
    model, curve = train(stream, proxy.shape, proxy.training, trial.seed, trial.device)
    record = {"recipe": trial.recipe.to_json(), "seed": trial.seed, "proxy": proxy}
    write_json(trial.folder / "trial.json", record | {"training_loss": curve})
    if not np.isfinite(curve).all() or curve[-1 - len(curve) // 10 :].mean() > 2 * np.log(proxy.shape.vocabulary):
        return None
    save_checkpoint(model, trial.folder, trial.tokenizer)
    return model


@lru_cache(maxsize=1)
def _open_window(folder: Path, stamp: bytes, window: Window, seed: int) -> tuple[Pool, NDArray[np.bool_], Documents]:
    """`stamp` tells a pool from an earlier one in the same folder."""
    pool = open_pool(folder)
    inside = (pool.draw >= window[0]) & (pool.draw < window[1])
    return pool, inside, Documents.from_table(pool.table, seed).take(inside)


def time_proxy(proxy: Proxy, valsets: list[ValSet], device: str) -> float:
    """Seconds to train and score one proxy, scaled up from a few steps and a few documents."""
    shape, rows = proxy.shape, max(1, proxy.tokens // proxy.shape.context)
    per_step = batch_rows(rows, shape, proxy.training)
    training = replace(proxy.training, min_batch_tokens=per_step * shape.context)
    random = np.random.default_rng(0)
    marks: list[float] = []

    def mark(_: float) -> None:
        if device == "cuda":
            torch.cuda.synchronize()
        marks.append(time.perf_counter())

    tokens = random.zipf(1.3, (6 * per_step, shape.context + 1)) % shape.vocabulary
    model, _ = train(tokens, shape, training, 0, device, mark)
    seconds = float(np.median(np.diff(marks))) * rows / per_step
    for valset in valsets:
        # On a GPU, a sample takes nearly as many launches as the whole set.
        step = 1 if device == "cuda" else max(1, len(valset) // 300)
        sample = valset.take(np.arange(0, len(valset), step))
        token_losses(model, sample.take(np.arange(1)), device)
        start = time.perf_counter()
        token_losses(model, sample, device)
        seconds += (time.perf_counter() - start) * len(valset) / len(sample)
    return seconds
