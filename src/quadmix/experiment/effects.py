"""What else moved: each arm of the verdict against random, on general text and on the target's wrong options.

Both are further validation sets for the headline's proxies, so any evaluator serves. They are scored on three seeds,
and hold at most three eighths as many tokens as the target. The statistics are in `search.effects`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadmix.base.arrays import Floats
from quadmix.evaluate.answers import Prompt, as_documents, encode, judge
from quadmix.evaluate.tasks import Question, tasks_of_set
from quadmix.experiment.folder import RunFolder
from quadmix.experiment.general import GeneralText, general_tokens
from quadmix.experiment.ladder import ALSO_SCORED_SEEDS
from quadmix.experiment.prepare import PreparedRun
from quadmix.experiment.verdict import Judged
from quadmix.search.effects import intervals, is_topic_only, option_differences, paired
from quadmix.search.verdict import RANDOM
from quadmix.tokenizer import load_tokenizer
from quadmix.valset.valset import ValSet, offsets_of


@dataclass(frozen=True)
class Choices:
    """Held-out questions with wrong options, as `eval` asks them."""

    questions: list[Question]
    prompts: list[Prompt]  # one per option
    items: ValSet  # one per question
    weights: Floats  # [questions], as in the verdict

    @property
    def valset(self) -> ValSet:
        named = replace(as_documents(self.prompts), tasks=("options",), categories=("options",), item_id=None)  # type: ignore[arg-type]
        return named.with_metadata(**self.items.metadata | {"name": "options"})

    def measures(self, losses: Floats) -> Floats:
        """From each option's mean loss, [3, questions]: the right one's loss, the margin, and whether it was chosen."""
        counts = [prompt.scored for prompt in self.prompts]
        answers = judge(self.questions, self.prompts, np.repeat(losses, counts), None)
        right = answers.losses[np.arange(len(self.questions)), [question.gold for question in self.questions]]
        return np.stack([right, answers.margin, answers.correct])


@dataclass(frozen=True)
class EffectSets:
    general: GeneralText | None
    choices: Choices | None

    @cached_property
    def valsets(self) -> dict[str, ValSet]:
        return {name: part.valset for name, part in (("general", self.general), ("options", self.choices)) if part}

    def keep_in(self, folder: RunFolder) -> tuple[Path, ...]:
        return tuple(map(folder.keep_valset, self.valsets.values()))


def effect_sets(run: PreparedRun) -> EffectSets:
    """They are known before the verdict, so that a proxy which keeps no weights can be scored as it is trained."""
    context = run.plan.verdict_proxy.shape.context
    return EffectSets(run.runner.reserve.part(True, run.target.scored_tokens, context), _choices(run, context))


def planned(run: PreparedRun) -> list[ValSet]:
    """For a dry run: sets of about the size of `effect_sets`. It reads no document."""
    held_out, choices = run.target.held_out, _choices(run, run.plan.verdict_proxy.shape.context)
    count = max(2, round(general_tokens(run.target.scored_tokens) / held_out.scored_counts().mean()))
    return [held_out.take(np.arange(count) % len(held_out)), *([choices.valset] if choices else [])]


def add_effects(run: PreparedRun, sets: EffectSets, judged: Judged) -> None:
    """Put `effects` into the verdict's record, for the arms that were not stopped."""
    verdict, paths = judged.record, sets.keep_in(run.runner.folder)
    arms = {arm: own[:ALSO_SCORED_SEEDS] for arm, own in judged.trials.items() if not verdict.arms[arm].stopped}
    trials = [replace(trial, valsets=paths) for own in arms.values() for trial in own]
    edges = offsets_of(np.array([len(own) for own in arms.values()]))[1:-1]
    losses = {
        name: dict(zip(arms, np.split(of_set, edges), strict=True))
        for name, of_set in zip(sets.valsets, run.runner.run(trials, "What else moved"), strict=True)
    }
    # A trainer that reports one mean per task gives every option the same loss.
    means_only = "options" in losses and not np.ptp(losses["options"][RANDOM], axis=1).any()
    options = _options(sets.choices, losses["options"]) if sets.choices and not means_only else None
    chosen = verdict["chosen"]
    ahead = chosen != RANDOM and verdict["comparisons"][RANDOM]["low"] > 0
    topic_only = bool(ahead and options and is_topic_only(options["arms"][chosen]))
    verdict["effects"] = {
        "seeds": len(arms[RANDOM]),
        "general": _general(sets.general, losses["general"]) if sets.general else None,
        "options": options,
        "task_means_only": means_only or not verdict.get("covers_items", True),
        "topic_only": topic_only,
    }
    if options and topic_only:  # in the summary, so that the gain is never shown without it
        right, wrong = (options["arms"][chosen][name]["gain"] for name in ("right", "wrong"))
        verdict["summary"] += (
            f" Within noise, wrong options gain as much over random as right ones ({wrong:+.3f} and {right:+.3f} "
            "nats), so the gain is a fit of topic and vocabulary."
        )


def _choices(run: PreparedRun, context: int) -> Choices | None:
    """They take a quarter of the target's scored tokens at most, and each task an equal part of that.

    Tasks with labels for answers are left out where there are others: a proxy picks the commoner word.
    """
    target, tokenizer = run.target, load_tokenizer(run.config.tokenizer)
    held_out, weights = target.held_out, target.objective.task_weights(target.held_out)
    usable = np.array([len(options) > 1 for options in held_out.options]) & (weights > 0)[held_out.task]
    worded = usable & np.array([target.spans[task].startswith("answer") for task in held_out.tasks])[held_out.task]
    rows = np.random.default_rng(run.config.seed).permutation(np.flatnonzero(worded if worded.any() else usable))
    if len(rows) < 2:
        return None
    items = held_out.take(rows[np.argsort(held_out.task[rows], kind="stable")])  # the order of `tasks_of_set`
    asked = items.with_metadata(tokenizer=run.config.tokenizer)
    questions = [question for task in tasks_of_set(asked) for question in task.questions]
    prompts = encode(questions, tokenizer, [tokenizer.end_of_text], context)
    sizes = np.array([len(question.options) for question in questions])
    firsts = offsets_of(sizes)[:-1]
    scored = np.add.reduceat([prompt.scored for prompt in prompts], firsts)
    read = scored + [len(prompts[first].tokens) - prompts[first].scored for first in firsts]  # one context for all
    # A pretrained model spends as much on a token of context as on a scored one, so both are bounded.
    costs = np.maximum(
        4 * scored / (target.scored_tokens or np.inf), 2 * read / (len(target.search.tokens) + len(held_out.tokens))
    )
    kept = _affordable(costs, items.task)
    items = items.take(np.flatnonzero(kept))
    own = target.objective.document_weights(items)
    return Choices(list(compress(questions, kept)), list(compress(prompts, np.repeat(kept, sizes))), items, own)


def _affordable(costs: Floats, task: NDArray[np.int32]) -> NDArray[np.bool_]:
    """The first items of each task, which is sorted, up to a cost of 1 in all. Two at least."""
    spent = np.cumsum(costs) - costs
    order = np.argsort(spent - spent[np.searchsorted(task, task)], kind="stable")
    return np.isin(np.arange(len(costs)), order[: max(2, int(np.searchsorted(np.cumsum(costs[order]), 1, "right")))])


def _general(general: GeneralText, losses: dict[str, Floats]) -> dict[str, Any]:
    valset, random = general.valset, losses[RANDOM]
    differences = {arm: paired(random, own) for arm, own in losses.items() if arm != RANDOM}

    def over(weights: Floats) -> dict[str, Any]:
        gains = intervals(list(differences.values()), weights, valset.task, valset.passage)
        return {
            "documents": len(np.unique(valset.passage[weights > 0])),
            "random_loss": float(random.mean(0) @ weights / weights.sum()),
            "arms": dict(zip(differences, gains, strict=True)),
        }

    domains = {name: over(general.weights * (valset.task == task)) for task, name in enumerate(valset.tasks)}
    return over(general.weights) | {"scored_tokens": int(valset.scored.sum()), "domains": domains}


def _options(choices: Choices, losses: dict[str, Floats]) -> dict[str, Any]:
    items, weights = choices.items, choices.weights
    measures = {arm: np.array([choices.measures(seed) for seed in own]) for arm, own in losses.items()}
    random = measures.pop(RANDOM)

    def gains(own: Floats) -> dict[str, Any]:
        differences = option_differences(random, own)
        found = intervals(list(differences.values()), weights, items.task, items.passage)
        return dict(zip(differences, found, strict=True))

    _, margin, accuracy = (random.mean(0) @ weights).tolist()
    return {
        "questions": len(items),
        "tasks": [items.tasks[task] for task in np.unique(items.task)],
        "chance": float(weights @ [1 / len(question.options) for question in choices.questions]),
        "random_accuracy": accuracy,
        "random_margin": margin,
        "arms": {arm: gains(own) for arm, own in measures.items()},
    }
