"""Which tokens of each task a run scores by default.

A small proxy learns a label or a bare number from how often those few words occur in its data, so they would decide the
mixture. Such a task is scored on its context instead, less the template that its items share. A worked solution is
scored wherever a row has one. All is decided on the uncapped set, so both parts and every cap get the same spans.
"""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from quadmix.tokenizer import Tokenizer, load_tokenizer
from quadmix.valset.valset import ValSet, offsets_of

Tokens = NDArray[np.unsignedinteger]
Mask = NDArray[np.bool_]

_LABELLED_SHARE = 0.9  # of a task's items, from which its answers count as labels or as numbers
_LABEL_PASSAGES = 4  # an answer that this many unrelated items have is a label
_FEW_LABELS = 20
_CLOSED_SHARE = 0.99  # more labels must cover this share: an open vocabulary has a tail of rare answers
_NO_WORD = re.compile(r"[\W\d_]*[A-Za-z]?[\W\d_]*")  # a number, symbols or one letter
_DECODED = 500  # about this many answers of a task are read as text
_TEMPLATE_SHARE = 0.2  # of a task's passages, from which three tokens in a row are its template


@dataclass(frozen=True)
class Spans:
    names: dict[str, str]  # each task's span: answer, context or text, perhaps followed by " and solution"
    documents: dict[str, tuple[Tokens, Mask]]  # by id, the items that are not scored on their answer alone; uncut

    def apply(self, valset: ValSet, block_size: int, per_item: int, seed: int) -> ValSet:
        """`valset`, with each of `documents` cut to a block and scored on at most `per_item` tokens of its span."""

        def cut(name: str) -> tuple[Tokens, Mask]:
            random = np.random.default_rng([seed, crc32(name.encode())])
            return _sample(*self.documents[name], block_size, per_item, random)

        return self._replace(valset, cut)

    def uncut(self, valset: ValSet) -> ValSet:
        """`valset`, with each of `documents` scored on all of its span."""
        return self._replace(valset, self.documents.__getitem__)

    def _replace(self, valset: ValSet, document: Callable[[str], tuple[Tokens, Mask]]) -> ValSet:
        if not self.documents:
            return valset
        tokens, masks = (np.split(values, valset.offsets[1:-1]) for values in (valset.tokens, valset.scored))
        for index, name in enumerate(valset.ids()):
            if name in self.documents:
                tokens[index], masks[index] = document(name)
        scored, offsets = np.concatenate(masks), offsets_of(np.array(list(map(len, tokens))))
        return replace(valset, tokens=np.concatenate(tokens), scored=scored, answer=scored, offsets=offsets)


def default_spans(valset: ValSet) -> Spans:
    """What a run scores of an uncapped set, unless it is given a strategy."""
    return choose_spans(valset) if valset.metadata["strategy"] == "continuation" else given_spans(valset)


def given_spans(valset: ValSet) -> Spans:
    """The set's own masks."""
    has_unscored = np.bincount(valset.task, np.diff(valset.offsets) - 1 - valset.scored_counts(), len(valset.tasks))
    names = {task: "answer" if rest else "text" for task, rest in zip(valset.tasks, has_unscored, strict=True)}
    return Spans(names, {})


def choose_spans(valset: ValSet) -> Spans:
    """The default spans of an uncapped set that is scored on its continuations."""
    tokenizer, names = load_tokenizer(valset.metadata["tokenizer"]), given_spans(valset).names
    documents: dict[str, tuple[Tokens, Mask]] = {}
    for task in [task for task, span in names.items() if span == "answer"]:
        items = valset.with_tasks([task])
        tokens, masks = (np.split(values, items.offsets[1:-1]) for values in (items.tokens, items.scored))
        changed = np.zeros(len(items), bool)
        if _has_labels([own[mask] for own, mask in zip(tokens, masks, strict=True)], items.passage, tokenizer):
            contexts = [own[: mask.argmax()] for own, mask in zip(tokens, masks, strict=True)]
            for index, mask in enumerate(_outside_template(contexts, items.passage)):
                if mask.any():  # a context of one token has nothing to predict
                    tokens[index], masks[index], changed[index] = contexts[index], mask, True
            names[task] = "context" if changed.any() else "answer"
        if len(solved := np.flatnonzero(items.solution != "")):
            encoded, offsets = tokenizer.encode(["\n" + text for text in items.solution[solved]])
            for index, solution in zip(solved.tolist(), np.split(encoded, offsets[1:-1]), strict=True):
                tokens[index] = np.concatenate([tokens[index], solution])
                masks[index] = np.concatenate([masks[index], np.arange(len(solution)) > 0])
            names[task], changed[solved] = f"{names[task]} and solution", True
        documents |= {items.item_id[index]: (tokens[index], masks[index]) for index in np.flatnonzero(changed)}
    return Spans(names, documents)


def _has_labels(answers: list[Tokens], passages: NDArray[np.uint64], tokenizer: Tokenizer) -> bool:
    """Whether nearly all answers come from a fixed set of labels, or hold no word."""
    keys = [answer.tobytes() for answer in answers]
    uses = Counter(key for key, _ in set(zip(keys, passages.tolist(), strict=True)))
    read = answers[:: 1 + len(answers) // _DECODED]
    labels = {key for key, count in uses.items() if count >= _LABEL_PASSAGES}
    needed = _LABELLED_SHARE if len(labels) <= _FEW_LABELS else _CLOSED_SHARE
    wordless = np.mean([_NO_WORD.fullmatch(tokenizer.text(answer[:32])) is not None for answer in read])
    return bool(np.mean([key in labels for key in keys]) >= needed or wordless >= _LABELLED_SHARE)


def _outside_template(contexts: list[Tokens], passages: NDArray[np.uint64]) -> list[Mask]:
    """For each context, the tokens after its first that lie in no common trigram; all of them if none does."""
    # A 0 at each end makes a trigram of a two-token label such as "Passage:". An id takes 21 bits.
    padded = [np.concatenate([[0], context.astype(np.int64) + 1, [0]]) for context in contexts]
    trigrams = [ids[:-2] << 42 | ids[1:-1] << 21 | ids[2:] for ids in padded]  # one centred on each token
    one_each = np.unique(passages, return_index=True)[1]  # a passage with many questions is no template
    found, uses = np.unique(np.concatenate([np.unique(trigrams[index]) for index in one_each]), return_counts=True)
    common = np.isin(np.concatenate(trigrams), found[uses >= max(3, _TEMPLATE_SHARE * len(one_each))])
    masks = []
    for centres in np.split(common, np.cumsum(list(map(len, contexts)))[:-1]):
        own, predicted = np.convolve(centres, np.ones(3))[1:-1] == 0, np.arange(len(centres)) > 0
        masks.append(own & predicted if own[1:].any() else predicted)
    return masks


def _sample(tokens: Tokens, span: Mask, block: int, count: int, random: np.random.Generator) -> tuple[Tokens, Mask]:
    """The block around a random token of the span, and up to `count` of the span's tokens in it, evenly spread."""
    positions = np.flatnonzero(span)
    start = max(0, min(random.choice(positions) - block // 2, positions[-1] + 1 - block))
    inside = positions[(positions > start) & (positions < start + block)] - start
    count = min(count, len(inside))
    scored = np.zeros(inside[-1] + 1, bool)
    scored[inside[((random.random() + np.arange(count)) * len(inside) / count).astype(np.intp)]] = True
    return tokens[start : start + len(scored)], scored
