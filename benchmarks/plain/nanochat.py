"""nanochat's best-fit packing, on lengths alone, and its tokenizer."""

from bisect import bisect, insort
from collections import Counter
from collections.abc import Iterable

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

ROW_TOKENS, BUFFER = 2049, 1000
_WORDS = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,2}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)


def pack(documents: Iterable[tuple[int, str]], warm_up: int = 0) -> tuple[Counter[str], Counter[str]]:
    """From documents' tokens and domains: each domain's trained and cropped tokens, after the first `warm_up`."""
    buffer: list[tuple[int, int, str]] = []  # by length, with the start token; among equals the oldest is last
    trained, cropped, room = Counter[str](), Counter[str](), ROW_TOKENS
    for number, (tokens, domain) in enumerate(documents):
        insort(buffer, (tokens + 1, -number, domain))
        if len(buffer) == BUFFER:
            length, _, taken = buffer.pop(max(bisect(buffer, (room, 1, "")) - 1, 0))  # else the shortest
            used = min(length, room)
            room = room - used or ROW_TOKENS
            if number >= warm_up:
                trained[taken] += used - 1
                cropped[taken] += length - used
    return trained, cropped


def train_tokenizer(texts: Iterable[str]) -> Tokenizer:
    """Byte-level BPE with 32,768 tokens, on GPT-4's words but with at most two digits together."""
    tokenizer, as_bytes = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_WORDS), "isolated"), as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=32_768, initial_alphabet=as_bytes.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer
