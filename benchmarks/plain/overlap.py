"""Decontamination, written the obvious way: tuples of strings in sets. Only the choice of pieces is quadmix's."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from quadmix.overlap.pieces import ITEM, distinct_rows, passages, pieces

Tokens = tuple[str, ...]
LABELS = {"question", "answer", "choices", "options", "ii", "iii", "iv"}
UNSPACED = ("THAI", "LAO", "KHMER", "MYANMAR", "HIRAGANA", "KATAKANA")


class Avoided(NamedTuple):
    ngrams: set[Tokens]
    phrases: set[Tokens]
    hints: set[Tokens]


def is_ideograph(token: str) -> bool:
    return unicodedata.name(token[0], "").startswith("CJK UNIFIED")


def is_part(token: str) -> bool:
    return token[0].isalpha() and unicodedata.name(token[0], "").startswith(UNSPACED)


def has_letter(token: str) -> bool:
    return any(map(str.isalpha, token))


def tokens_of(text: str) -> Tokens:
    for _ in range(2):
        text = unicodedata.normalize("NFKD", text).casefold()
    tokens, inside = [""], False
    for character in unicodedata.normalize("NFKD", text):
        category = unicodedata.category(character)
        if category[0] == "M":
            tokens[-1] += character
        elif category != "Cf":
            joins = category[0] in "LN" and not is_ideograph(character) and not is_part(character)
            if joins and inside:
                tokens[-1] += character
            else:
                kept = category[0] in "LN" or category in ("Sm", "So", "Ps", "Pe") or character in "-*/%&\\"
                tokens.append(character if kept else "")
            inside = joins
    return tuple(filter(None, tokens))


def words_of(tokens: Tokens) -> Tokens:
    return tuple(token for token in tokens if token[0].isalnum())


def letters(token: str) -> int:
    return sum(unicodedata.category(one)[0] in "LM" and not unicodedata.combining(one) for one in token)


def unlabelled(words: Tokens) -> Tokens:
    def single(word: str) -> bool:
        return letters(word) + sum(map(str.isdigit, word)) == 1 and not is_ideograph(word) and not is_part(word)

    return tuple(word for word in words if word not in LABELS and not single(word))


def thirds(tokens: Tokens) -> int:
    """The length in thirds of a word."""
    return sum(1 if is_part(token) else 3 for token in tokens)


def ngrams_of(words: Tokens) -> Iterator[Tokens]:
    for start in range(len(words)):
        for end in range(start + 13, min(start + 39, len(words)) + 1):
            if thirds(words[start:end]) >= 39:
                yield words[start:end]
                break


def new_tokens(tokens: Tokens, lag: int) -> list[str]:
    """Those that follow the token `lag` before in a way not yet seen. Among numbers, only single digits count on."""
    first = {}
    for before, token in zip(tokens, tokens[lag:], strict=False):
        digits = len(before + token) == 2 and (before + token).isdigit()
        first.setdefault(0 if before == token else int(token) - int(before) if digits else (before, token), token)
    return list(first.values())


def steps(tokens: Tokens) -> int:
    counted = ([token for token in new_tokens(tokens, lag) if not is_part(token)] for lag in (1, 2))
    return min(sum(max(sum(map(str.isdigit, token)), 1) for token in new) for new in counted)


def characters(words: Tokens) -> int:
    return sum(
        2
        if is_part(word)
        else 4
        if is_ideograph(word)
        else min(letters(word) + 2 * sum(map(str.isdigit, word)) + 1, 10)
        for word in (words[0], *new_tokens(words, 1))
    )


def phrases_of(piece: str, kind: int) -> Iterator[tuple[Tokens, int | None]]:
    """Each with its kind, which is None for a hint."""
    tokens = tokens_of(piece)
    if thirds(tokens[:-1]) < 72:
        signs = sum(not has_letter(token) for token in tokens)
        if signs >= 2 and thirds(tokens) >= 12 and steps(tokens) >= (8, 12, 16)[kind]:
            yield tokens, kind
    else:
        for start in {*range(0, len(tokens) - 24, 4), len(tokens) - 24}:
            window = tokens[start : start + 24]
            if sum(not has_letter(token) for token in window) >= 4 and steps(window) >= 12:
                yield window, ITEM
    words = unlabelled(words_of(tokens))
    if thirds(words) >= 12 and thirds(words[:-1]) < 72 and len(set(filter(has_letter, words))) >= 3:
        if characters(words) >= (36, 44, 60)[kind]:
            yield words, kind
        elif kind == ITEM:
            yield words, None


def collect(texts: Iterable[str]) -> Avoided:
    """Instructions, which 100 rows share, are not exempt."""
    rows = list(distinct_rows(texts))
    ngrams = {ngram for row in rows for text in passages(row) for ngram in ngrams_of(words_of(tokens_of(text)))}
    by_row = [{found for piece in pieces(row).items() for found in phrases_of(*piece)} for row in rows]
    shared = Counter(phrase for found in by_row for phrase in {phrase for phrase, _ in found})
    found = set().union(*by_row)
    return Avoided(
        {ngram for ngram in ngrams if len(set(filter(has_letter, ngram))) >= 7},
        {phrase for phrase, kind in found if kind == ITEM or (kind and shared[phrase] < 5)},
        {phrase for phrase, kind in found if kind is None},
    )


def overlaps(text: str, avoided: Avoided) -> bool:
    def spans(tokens: Tokens) -> set[Tokens]:
        return {tokens[start : start + size] for start in range(len(tokens)) for size in range(4, 73)}

    tokens = tokens_of(text)
    words = unlabelled(words_of(tokens))
    hints = spans(words) & avoided.hints
    return (
        not avoided.ngrams.isdisjoint(ngrams_of(words_of(tokens)))
        or not avoided.phrases.isdisjoint(spans(tokens) | spans(words))
        or len(hints) >= 3
        or any(2 * len(hint) >= len(words) for hint in hints)
    )
