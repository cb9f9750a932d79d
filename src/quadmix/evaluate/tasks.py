"""The questions that are put to a model, as text: from an eval bundle with solved examples, or from a set without."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from random import Random
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quadmix.base.progress import log
from quadmix.errors import QuadmixError
from quadmix.tokenizer import load_tokenizer
from quadmix.valset import items
from quadmix.valset.bundle import BundleTask, bundle_baselines, bundle_entries
from quadmix.valset.encode import decode
from quadmix.valset.rows import read_items
from quadmix.valset.split import split_documents
from quadmix.valset.valset import ValSet

Kind = Literal["multiple_choice", "schema", "language_modeling"]
Option = tuple[str, str]  # the context with its delimiter, and the continuation

_SHUFFLE_SEED, _EXAMPLE_SEED = 1337, 1234  # nanochat's


class Question(NamedTuple):
    kind: Kind
    options: tuple[Option, ...]  # a completion has one
    gold: int
    examples: tuple[str, ...] = ()  # solved, and read first
    # nanochat scores no token of a choice that all others start with, such as 1 beside 10. Only a bundle follows it.
    allows_empty: bool = False


@dataclass(frozen=True)
class Task:
    name: str
    baseline: float  # the accuracy that is centred to 0
    questions: list[Question]
    ids: list[str]  # as a validation set has them, so entries that share a file share their ids
    passage: NDArray[np.uint64]  # [questions], equal where questions err together
    # What a bundle says of the task. A set's own tasks have no examples, and their texts hold the delimiter.
    shots: int = 0
    delimiter: str = ""
    rows: Sequence[items.Row] = ()  # those of the questions, as the source has and orders them


def tasks_of_bundle(
    path: Path, names: Sequence[str] = (), cap: int | None = None, ids: Collection[str] | None = None
) -> list[Task]:
    """The entries in `names`, or all, each with the first `cap` of its shuffled rows.

    As in nanochat, examples come from the rows that the cap leaves. With `ids`, the cap counts only those items, and
    each has the examples that it has in the whole task.
    """
    entries, baselines = bundle_entries(path), bundle_baselines(path)
    labels = [entry.label for entry in entries]
    if unknown := [name for name in names if name not in labels]:
        raise QuadmixError(f"{path} has no task {unknown[0]!r}. Choose from {', '.join(labels)}.")
    if len(set(labels)) < len(labels):
        raise QuadmixError(f"{path} lists a label twice. Give each task its own label.")
    first_labels = {str(entry.file): entry.label for entry in reversed(entries)}
    wanted, tasks = None if ids is None else set(ids), []
    for entry in (entry for entry in entries if not names or entry.label in names):
        sources, numbers, passage = _read(entry)
        rows = [question for _, question in sources]
        order = list(range(len(rows)))
        Random(_SHUFFLE_SEED).shuffle(order)
        named = [f"{first_labels[str(entry.file)]}/{numbers[row]}" for row in order]
        asked = [index for index, name in enumerate(named) if wanted is None or name in wanted][: cap or None]
        if not asked:
            log.warning("%s has no item to evaluate, and is left out.", entry.label)
            continue
        pool = order[: max(cap, entry.shots + 1)] if cap and wanted is None else order
        questions = _with_examples([rows[row] for row in pool], asked, entry.shots)
        if entry.label not in baselines:
            log.warning("%s has no baseline in eval_meta_data.csv, so it is centred on chance.", entry.label)
        baseline = baselines.get(entry.label, _chance(rows))
        kept, source = [named[n] for n in asked], [sources[row][0] for row in sorted(order[n] for n in asked)]
        tasks.append(
            Task(entry.label, baseline, questions, kept, passage[order][asked], entry.shots, entry.delimiter, source)
        )
    return tasks


def tasks_of_set(valset: ValSet, ids: Collection[str] | None = None, cap: int | None = None) -> list[Task]:
    """A set's items, without examples. Those without a context are no questions, and are left out."""
    if ids is not None:
        wanted = set(ids)
        valset = valset.take(np.flatnonzero([name in wanted for name in valset.ids()]))
    lost_options = "split_by_passage" in valset.metadata or valset.metadata.get("tokenised_elsewhere")  # version 1, .pt
    if lost_options and not any(valset.options):
        log.warning(
            "%s has no wrong options, so its items are asked as completions. For multiple choice, give its source.",
            valset.metadata["source"],
        )
    texts = decode(valset, load_tokenizer(valset.metadata["tokenizer"]))
    questions = {}
    for document, (item, options) in enumerate(zip(texts, valset.options, strict=True)):
        if options:
            kind: Kind = "multiple_choice" if len({context for context, _ in options}) == 1 else "schema"
            # A tie goes to the first option, so the right one stands last.
            questions[document] = Question(kind, (*options[1:], options[0]), len(options) - 1)
        elif item.context:
            questions[document] = Question("language_modeling", ((item.context, item.continuation),), 0)
    if unasked := len(valset) - len(questions):
        log.warning("%d items of %s have no context to answer, and are left out.", unasked, valset.metadata["source"])
    tasks = []
    for number, name in enumerate(valset.tasks):
        if members := [at for at in np.flatnonzero(valset.task == number).tolist() if at in questions][: cap or None]:
            asked = [questions[at] for at in members]
            tasks.append(Task(name, _chance(asked), asked, valset.item_id[members].tolist(), valset.passage[members]))
    return tasks


def _read(entry: BundleTask) -> tuple[list[tuple[items.Row, Question]], list[str], NDArray[np.uint64]]:
    """The rows, their numbers and their passages. A set's items will not do: they mend spaces and spell out letters."""
    rows: list[tuple[items.Row, Question]] = []

    def keep(row: items.Row, delimiter: str | None) -> Iterator[items.Item]:
        yield from entry.extractor(row, delimiter)
        try:
            rows.append((row, _question(row, entry)))
        except (KeyError, TypeError, ValueError):
            raise items.RowError(
                "it needs query, choices and gold; or context_options, continuation and gold; or context and "
                "continuation, with gold counted from 0"
            ) from None

    found = list(read_items(entry.file, entry.label, keep, entry.delimiter))
    return rows, [item.id.rpartition("/")[2] for item in found], split_documents(found).passage


def _question(row: items.Row, entry: BundleTask) -> Question:
    if entry.extractor is items.language_modeling:
        option = str(row["context"]).strip() + entry.delimiter, str(row["continuation"])
        return Question("language_modeling", (option,), 0)
    kind: Kind = "schema" if entry.extractor is items.schema else "multiple_choice"
    if kind == "schema":
        options = [(f"{context}{entry.delimiter}", str(row["continuation"])) for context in row["context_options"]]
    else:
        context = f"{row['query']}{entry.delimiter}"
        options = [(context, str(row["choices"][n])) for n in range(len(row["choices"]))]
    return Question(kind, tuple(options), range(len(options)).index(row["gold"]), allows_empty=True)


def _with_examples(pool: list[Question], asked: list[int], shots: int) -> list[Question]:
    @cache  # so that questions share one copy of each
    def solved(index: int) -> str:
        return "".join(pool[index].options[pool[index].gold]) + "\n\n"

    questions = []
    for index in asked:
        others = Random(_EXAMPLE_SEED + index).sample(range(len(pool) - 1), min(shots, len(pool) - 1))
        questions.append(pool[index]._replace(examples=tuple(solved(other + (other >= index)) for other in others)))
    return questions


def _chance(questions: list[Question]) -> float:
    return float(np.mean([1 / len(each.options) if len(each.options) > 1 else 0 for each in questions]))
