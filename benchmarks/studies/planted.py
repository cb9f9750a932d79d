"""A made-up corpus and target in which the right answer is known."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

DOMAINS = ("other_a", "other_b", "other_c", "useful")
_WORDS = [f"{a}{b}{c}" for a in "bdgklmnprs" for b in "aeiou" for c in ("la", "mo", "ri", "tu", "ne", "ka", "so", "vi")]


def _text(random: np.random.Generator, length: int, on_topic: float) -> str:
    """The target's words are the first half of `_WORDS`."""
    half = len(_WORDS) // 2
    ranks = (half * random.random(length) ** 2).astype(int)
    return " ".join(_WORDS[rank] for rank in ranks + half * (random.random(length) > on_topic))


def write_tokenizer(texts: list[str], folder: Path, size: int = 768) -> str:
    """A small vocabulary makes each proxy take a fraction of a second."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    settings = {"special_tokens": ["<|endoftext|>"], "initial_alphabet": alphabet, "show_progress": False}
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=size, **settings))
    tokenizer.save(path := str(folder / "tokenizer.json"))
    return path


def write_planted(folder: Path, seed: int = 0, documents: int = 3000) -> dict[str, object]:
    """Only the domain `useful` and the score `signal` bring more of the target's words. Returns options for `run`."""
    random = np.random.default_rng(seed)
    domain, signal = random.choice(DOMAINS, documents), random.random(documents)
    on_topic = np.where(domain == "useful", 0.3, 0.02) + 0.4 * signal
    texts = [_text(random, random.integers(40, 120), share) for share in on_topic]
    table = {"text": texts, "domain": domain, "noise": random.random(documents), "signal": signal}
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(table), folder / "corpus.parquet")
    for name, share in (("target", 1.0), ("opposite", 0.0)):
        items = [
            {"task": "ab"[item % 3 == 0], "context": _text(random, 8, share), "continuation": _text(random, 6, share)}
            for item in range(300)
        ]
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, items)))
    return {
        "corpus": folder / "corpus.parquet",
        "domain": "domain",
        "quality": ["noise", "signal"],
        "val_set": folder / "target.jsonl",
        "tokenizer": write_tokenizer(texts, folder),
    }
