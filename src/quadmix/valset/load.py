"""From what the user names to a set that is ready to score."""

from collections.abc import Sequence
from pathlib import Path

from quadmix import defaults
from quadmix.tokenizer import load_tokenizer
from quadmix.valset.bundle import bundle_items, bundle_tasks
from quadmix.valset.draw import draw
from quadmix.valset.encode import encode, fit_to_block
from quadmix.valset.valset import ValSet


def load_valset(
    names: str | Sequence[str],
    *,
    tokenizer: str = defaults.TOKENIZER,
    eval_bundle: Path | None = None,
    cap: int | None = None,
    block_size: int = defaults.BLOCK_SIZE,
    seed: int = 0,
    source: str | None = None,
    strategy: str | None = None,
) -> ValSet:
    tasks = bundle_tasks(Path(eval_bundle or "eval_bundle"))
    drawn = draw(bundle_items(tasks), 5000 if cap is None else cap, seed)
    valset = encode(drawn, load_tokenizer(tokenizer), {task.label: task.category for task in tasks}, {"source": "core"})
    return fit_to_block(valset, block_size).with_strategy(strategy or "continuation")
