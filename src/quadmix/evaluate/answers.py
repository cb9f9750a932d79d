"""From questions to the tokens that are scored, and from those tokens' scores to answers."""

from collections.abc import Sequence
from functools import reduce
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from quadmix.base.arrays import Floats
from quadmix.evaluate.tasks import Question
from quadmix.tokenizer import Tokenizer
from quadmix.valset.valset import ValSet, offsets_of

Tokens = NDArray[np.unsignedinteger]


class Answers(NamedTuple):
    """One model's values for each question."""

    correct: Floats  # 1 or 0
    margin: Floats  # the wrong options' mean loss less the right one's; NaN for a completion
    share: Floats  # the right option's probability over that of all options; for a completion, its probability
    losses: Floats  # [questions, options], nats per scored token; NaN where there is no option or no such token


class Prompt(NamedTuple):
    tokens: Tokens
    scored: int  # tokens at the end


def encode(
    questions: Sequence[Question], tokenizer: Tokenizer, start: Sequence[int], context: int | None
) -> list[Prompt]:
    """A prompt per option: the whole text is tokenised, `start` goes before it, and the last `context` tokens stay."""
    texts = []
    for question in questions:
        examples = "".join(question.examples)
        texts += [examples + lead + continuation for lead, continuation in question.options]
        if question.kind == "language_modeling":
            texts.append((examples + question.options[0][0]).strip())
    tokens, offsets = tokenizer.encode(texts)
    opening = np.array(start, tokens.dtype)
    encoded = (np.concatenate([opening, tokens[low:high]]) for low, high in pairwise(offsets.tolist()))
    prompts = []
    for question in questions:
        options = list(islice(encoded, len(question.options)))
        if question.kind == "schema":
            scored = [max(len(reduce(_common_start, (option[::-1] for option in options))), 1)] * len(options)
        else:
            unanswered = next(encoded) if question.kind == "language_modeling" else options[0]
            shared = len(reduce(_common_start, options, unanswered))
            if not question.allows_empty or len(options) == 1:
                shared = min(shared, *(len(option) - 1 for option in options))
            scored = [len(option) - shared for option in options]
        for option, count in zip(options, scored, strict=True):
            kept = option[-context:] if context else option
            prompts.append(Prompt(kept, min(count, len(kept) - 1)))
    return prompts


def _common_start(a: Tokens, b: Tokens) -> Tokens:
    length = min(len(a), len(b))
    return a[: np.append(a[:length] != b[:length], True).argmax()]


def as_documents(prompts: Sequence[Prompt]) -> ValSet:
    """The prompts that have something to score. There must be one."""
    kept = [prompt for prompt in prompts if prompt.scored]
    return ValSet(
        tokens=np.concatenate([tokens for tokens, _ in kept]),
        scored=np.concatenate([np.arange(len(tokens)) >= len(tokens) - scored for tokens, scored in kept]),
        offsets=offsets_of(np.array([len(tokens) for tokens, _ in kept])),
        task=np.zeros(len(kept), np.int32),
        held_out=np.zeros(len(kept), bool),
        tasks=("",),
        categories=("",),
        metadata={},
    )


def judge(
    questions: Sequence[Question],
    prompts: Sequence[Prompt],
    token_losses: NDArray[np.float32],
    likeliest: NDArray[np.bool_] | None,
) -> Answers:
    """`token_losses` and `likeliest` have an entry per scored token. Only completions need the second."""
    counts = np.array([prompt.scored for prompt in prompts])
    owner, sizes = np.repeat(np.arange(len(counts)), counts), np.array([len(each.options) for each in questions])
    present = np.arange(sizes.max()) < sizes[:, None]  # [questions, options], in the order of `prompts`
    totals, losses = np.full(present.shape, np.inf), np.full(present.shape, np.nan)
    totals[present] = np.bincount(owner, token_losses, len(counts))
    losses[present] = totals[present] / np.where(counts, counts, np.nan)
    gold = np.arange(sizes.max()) == np.array([each.gold for each in questions])[:, None]

    # Python's `min`, which nanochat uses, keeps a first entry that is NaN and passes over any later one.
    chosen = np.where(np.isnan(losses[:, 0]), 0, np.nan_to_num(losses, nan=np.inf).argmin(axis=1))
    correct, share = gold[np.arange(len(gold)), chosen], softmax(-totals, axis=1)[gold]
    wrong = ~gold & ~np.isnan(losses)
    margin = np.sum(losses, axis=1, where=wrong) / np.where(wrong.any(axis=1), wrong.sum(axis=1), np.nan) - losses[gold]
    if likeliest is not None:
        completion = np.array([each.kind == "language_modeling" for each in questions])
        flawless = (np.bincount(owner, ~likeliest, len(counts)) == 0)[offsets_of(sizes)[:-1]]
        correct, share = np.where(completion, flawless, correct), np.where(completion, np.exp(-totals[:, 0]), share)
    return Answers(correct.astype(np.float64), margin, share, losses)
