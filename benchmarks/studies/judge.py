"""The larger model that the studies are judged by: a Llama without a prior, trained once on a whole written dataset."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch

from quadmix.config.commands import RunConfig
from quadmix.config.defaults import TOKENIZER
from quadmix.config.presets import Shape, Training
from quadmix.corpus.scan import tokenize
from quadmix.evaluate.evaluator import LossEvaluator
from quadmix.experiment.plan import Scale
from quadmix.experiment.target import Target, load_target
from quadmix.io.storage import save_array
from quadmix.proxy.checkpoint import save_checkpoint
from quadmix.proxy.train import train
from quadmix.tokenizer import load_tokenizer
from quadmix.valset.valset import ValSet

SHAPE = Shape(layers=2, width=128, heads=4, mlp_width=256, context=128)
TRAINING = Training(learning_rate=3e-3, negatives=512)
BUDGET = 3_000_000
CORE_TOKENS = 180_000


def judged_target(config: RunConfig, scored_tokens: int = CORE_TOKENS) -> Target:
    """A fifth of the tokens is held out."""
    return load_target(config, Scale("tiny", 0, {}, 0, scored_tokens))


def train_judge(dataset: Path, seed: int, folder: Path) -> None:
    """One pass over the dataset's documents end to end, cut into rows that are then shuffled."""
    torch.set_num_threads(1)
    texts = pq.read_table(sorted(dataset.glob("*.parquet")), columns=["text"])["text"].combine_chunks()
    tokens, offsets = tokenize(texts.cast("large_string"), TOKENIZER)
    tokens = np.insert(tokens, offsets[1:], load_tokenizer(TOKENIZER).end_of_text)
    rows = np.lib.stride_tricks.sliding_window_view(tokens, SHAPE.context + 1)[:: SHAPE.context]
    model, losses = train(np.random.default_rng(seed).permutation(rows), SHAPE, TRAINING, seed)
    save_checkpoint(model, folder, TOKENIZER)
    save_array(folder / "training_loss.npy", losses)


def judge_losses(valset: ValSet, folder: Path) -> np.ndarray:
    """Each item's loss under the model in `folder`, which keeps them."""
    if not (path := folder / f"losses-{valset.fingerprint()}.npy").exists():
        torch.set_num_threads(1)
        save_array(path, LossEvaluator().evaluate(folder, [valset], "cpu")[0])
    return np.load(path)
