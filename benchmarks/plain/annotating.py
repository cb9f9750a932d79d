"""The annotators, one document at a time, with regular expressions, counters and the libraries' own calls."""

import math
import re
import zlib
from collections import Counter
from collections.abc import Callable, Hashable
from itertools import pairwise

_IDEOGRAPH = "[\u3041-\u3096\u30a1-\u30fa\u3400-\u4dbf\u4e00-\u9fff]"
_TOKEN = re.compile(rf"{_IDEOGRAPH}|[^\W{_IDEOGRAPH[1:-1]}]+|[^\w\s]+")
_BLANKS = "".join(map(chr, range(33)))


def tokens(text: str) -> list[str]:
    """Right for text without combining marks, and without letters beyond the Basic Multilingual Plane."""
    return _TOKEN.findall(text.lower())


def is_word(token: str) -> bool:
    return any(map(str.isalpha, token))


def statistics(text: str) -> dict[str, float]:
    found = tokens(text)
    runs = list(zip(found, found[1:], found[2:], strict=False))
    total = finished = unfinished = 0
    for line in (line.strip(_BLANKS) for line in text.split("\n")):
        total += len(line.encode())
        unfinished = len(line.encode()) + (unfinished if "a" <= line[:1] <= "z" else 0)
        if line.rstrip("\"')]*”’»」』）").endswith(tuple(".!?。！？।؟۔։።")):
            finished, unfinished = finished + unfinished, 0
    return {
        "word_share": sum(map(is_word, found)) / max(len(found), 1),
        "sentence_share": finished / max(total, 1),
        "unrepeated_share": len(set(runs)) / len(runs) if runs else 1,
    }


def hashed(gram: str, buckets: int = 1 << 16) -> int:
    return zlib.crc32(gram.encode()) % buckets


def similarity(
    target: list[str], corpus: list[str], bucket: Callable[[str], Hashable] = hashed, buckets: int = 1 << 16
) -> Callable[[str], float]:
    def grams(text: str) -> list[Hashable]:
        found = tokens(text)
        return [bucket(gram) for gram in [*found, *map(" ".join, pairwise(found))]]

    in_target, in_corpus = (Counter(gram for text in texts for gram in grams(text)) for texts in (target, corpus))
    target_size, corpus_size = in_target.total(), in_corpus.total()

    def ratio(gram: Hashable) -> float:
        usual = (in_corpus[gram] + 1) / (corpus_size + buckets)
        return math.log((0.9 * in_target[gram] / target_size + 0.1 * usual) / usual)

    ratios = {gram: ratio(gram) for gram in in_target}
    average = sum(count * ratio(gram) for gram, count in in_corpus.items()) / corpus_size

    def score(text: str) -> float:
        found = grams(text)
        return (sum(ratios.get(gram, math.log(0.1)) for gram in found) + 100 * average) / (len(found) + 100)

    return score


def value(target: dict[tuple[int, ...], float], sample: list[list[int]]) -> Callable[[list[int]], float]:
    """`target` has the weight of each token and bigram; texts are token ids."""

    def grams(text: list[int]) -> list[tuple[int, ...]]:
        return [*zip(text), *pairwise(text)]

    def frequencies(texts: list[list[int]]) -> dict[tuple[int, ...], float]:
        counts = Counter(gram for text in texts for gram in grams(text))
        return {gram: counts[gram] / sum(map(len, texts)) for gram in target}

    def gain(text: list[int]) -> float:
        total = 0.0
        for gram, times in Counter(grams(text)).items():
            if gram in target:
                count = 1e6 * (0.7 * selection[gram] + 0.3 * corpus[gram]) + (1 if len(gram) == 1 else 3)
                total += sum(target[gram] / (count + earlier) for earlier in range(times))
        return total

    def score(text: list[int]) -> float:
        return 1e6 * (gain(text) + 100 * average) / (len(text) + 100)

    size, corpus = sum(map(len, sample)), frequencies(sample)
    selections = [selection := corpus]
    average = sum(map(gain, sample)) / size
    for _ in range(10):
        best: list[list[int]] = []
        for text in sorted(sample, key=score, reverse=True):
            if sum(map(len, best)) < 0.05 * size:
                best.append(text)
        selections.append(frequencies(best))
        selection = {gram: sum(each[gram] for each in selections) / len(selections) for gram in target}
        average = sum(map(gain, sample)) / size
    return score


def classify(folder: str, texts: list[str], max_tokens: int = 512) -> list[list[float]]:
    """Logits."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        inputs = (tokenizer(text, truncation=True, max_length=max_tokens, return_tensors="pt") for text in texts)
        return [model(**one).logits[0].tolist() for one in inputs]


def ask(folder: str, prompts: list[str]) -> list[float]:
    """The probability that the answer starts with "yes", in any spelling."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

    config, tokenizer = AutoConfig.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    model = (AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM).from_pretrained(
        folder, dtype=torch.float32
    )
    yes = [token for piece, token in tokenizer.get_vocab().items() if re.fullmatch("[Ġ▁]?[Yy]es", piece)]
    start = {"decoder_input_ids": torch.tensor([[config.decoder_start_token_id]])} if config.is_encoder_decoder else {}
    answers = []
    for prompt in prompts:
        if tokenizer.chat_template:
            turn = [{"role": "user", "content": prompt}]
            inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
        else:
            inputs = tokenizer(prompt, return_tensors="pt")
        with torch.no_grad():
            answers.append(model(input_ids=inputs["input_ids"], **start).logits[0, -1].softmax(0)[yes].sum().item())
    return answers
