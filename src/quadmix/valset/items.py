"""From a row with standard columns to items: the text that a model reads, and the text on which it is scored.

Each kind of row has an extractor: multiple choice, language modelling, schema, context and answer, chat or plain text.
`layouts` first brings other columns to the standard ones.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from functools import cache, lru_cache
from operator import ne
from string import ascii_uppercase
from typing import Any, NamedTuple

from quadmix.valset.gold import FROM_0, candidates, readings

Row = dict[str, Any]


class Item(NamedTuple):
    """The model reads `context + continuation`. A space between the two starts the continuation."""

    context: str
    continuation: str
    passage: str  # items with the same passage stay on one side of the held-out split
    task: str = ""
    id: str = ""
    held_out: bool | None = None  # where the source has made the split
    assistant_turn: bool = False
    source: str = ""  # the whole item, then each text field of its row, with U+001F between them
    wrong: tuple[tuple[str, str], ...] = ()  # the context and continuation of each wrong option
    solution: str = ""  # how the answer is reached, where the row gives that apart from the answer


# Those of a row's columns that it has are joined, a line each, in this order.
CONTEXTS = ("passage", "context", "instruction", "input", "prompt", "query", "question")
CONTINUATIONS = ("continuation", "completion", "answer", "response", "output")


class RowError(ValueError):
    """What is wrong with a row. The reader adds the file and the row's number."""

    def __init__(self, fault: str, remedy: str = "Mend or remove the row") -> None:
        super().__init__(fault)
        self.remedy = remedy


NAME_THE_COLUMNS = "Name your columns with --val-column ROLE=COLUMN, such as --val-column continuation=reply"


def filled(row: Row, names: Iterable[str]) -> Row:
    """Those of the named columns that are neither null nor empty, in the order of `names`."""
    return {name: row[name] for name in names if name in row and row[name] not in (None, "")}


def pair(context: str, delimiter: str | None, continuation: str, passage: str = "") -> Item:
    context, continuation = _join(context, delimiter, continuation)
    return Item(context, continuation, passage or passage_of(context or continuation))


def _join(context: str, delimiter: str | None, continuation: str) -> tuple[str, str]:
    """Without a delimiter, one space is put where the join has no white space of its own."""
    if delimiter is None:
        delimiter = " " if context[-1:].strip() and continuation[:1].strip() else ""
    if delimiter in ("", " ") and not context.endswith(" "):  # the usual case, without a copy
        return context, continuation if continuation.startswith(" ") else delimiter + continuation
    # A space that two of the three parts supply is one space. Doubled, it would be a token of its own.
    lead = context.removesuffix(" ") + delimiter if delimiter.startswith(" ") else context + delimiter
    if continuation.startswith(" "):
        lead = lead.removesuffix(" ")
    context = lead.rstrip(" ")
    return context, lead[len(context) :] + continuation


_QUESTION = re.compile(r"\n(?:Question|Q|Preceding questions|Final question):")
_PASSAGE_LABELS = ("Context:", "Passage:")
_SHORTEST_UNLABELLED_PASSAGE = 120  # characters; less than this before a question is an instruction


def passage_of(text: str) -> str:
    """What stands before the first question, where that is a passage. Otherwise the whole text."""
    question = _QUESTION.search(text)
    if question and (question.start() >= _SHORTEST_UNLABELLED_PASSAGE or text.startswith(_PASSAGE_LABELS)):
        return text[: question.start()].rstrip()
    return text


def may_be_instruction(item: Item) -> bool:
    """Whether the item's passage is only an opening that nothing marks as a passage."""
    text = item.context or item.continuation
    return text != item.passage and text.startswith(item.passage) and not text.startswith(_PASSAGE_LABELS)


def multiple_choice(row: Row, delimiter: str | None) -> Iterator[Item]:
    (query, passage), choices = _context(row), _field(row, "choices", "options")
    if not query:
        raise RowError("it has no query")
    choices, labels = option_list(choices, "choices")
    gold = _gold(row, choices, labels)
    if listed := option_texts(query, choices):
        choices = [text or choice for text, choice in zip(listed, choices, strict=True)]
    joined = [_join(query, delimiter, choice) for choice in choices]
    context, continuation = joined.pop(gold)
    # Equal contexts become one string, as the set keeps every option.
    wrong = tuple([(context if own == context else own, end) for own, end in joined])
    yield Item(context, continuation, passage or passage_of(context or continuation), wrong=wrong)


def language_modeling(row: Row, delimiter: str | None) -> Iterator[Item]:
    yield pair(_text(row, "context").strip(), delimiter, _text(row, "continuation"))


def schema(row: Row, delimiter: str | None) -> Iterator[Item]:
    options = _texts(_field(row, "context_options"), "context_options")
    gold, continuation = _gold(row, options), _text(row, "continuation")
    joined = [_join(option, delimiter, continuation) for option in options]
    # Schemas come as twins that open alike and differ in a word or two.
    yield Item(*joined.pop(gold), passage=" ".join(options[0].split()[:5]), wrong=tuple(joined))


def context_pair(row: Row, delimiter: str | None) -> Iterator[Item]:
    (context, passage), continuation = _context(row), _text_or_empty(row, *CONTINUATIONS)
    if row.get("loss_strategy") == "full_sequence":  # the published sets' name for scoring the context too
        context, continuation = "", _text_or_empty(row, "text") or context + continuation
    yield pair(context, delimiter, continuation, passage)


def chat(row: Row, delimiter: str | None) -> Iterator[Item]:
    """One item per assistant turn, without its prompt."""
    if "conversations" not in row and "messages" not in row:
        raise RowError("it has no conversations or messages")
    turns = row.get("conversations") or row.get("messages") or []
    prompt = ""
    for turn in turns if isinstance(turns, list) else [None]:
        if not isinstance(turn, dict) or not isinstance(role := turn.get("from") or turn.get("role"), str):
            raise RowError("a conversation must be a list of turns, each with from and value, or role and content")
        role = role.strip().lower()
        if role in ("gpt", "assistant", "chatgpt", "model", "bot"):
            content = _content(turn)
            yield Item("", content, prompt or content, assistant_turn=True)
        elif role in ("human", "user") and not prompt:
            prompt = _content(turn)


def plain_text(row: Row, delimiter: str | None) -> Iterator[Item]:
    text = _text_or_empty(row, "text")
    yield Item("", text, passage_of(text))


Extractor = Callable[[Row, str | None], Iterator[Item]]

# A row is of the first kind for which it has one column from each group.
_KINDS: tuple[tuple[Extractor, tuple[tuple[str, ...], ...]], ...] = (
    (chat, (("conversations", "messages"),)),
    (schema, (("context_options",),)),
    (multiple_choice, (("choices", "options"), CONTEXTS)),
    (context_pair, (CONTEXTS, CONTINUATIONS)),
    (plain_text, (("text",),)),
)


@lru_cache(256)
def _kind(names: frozenset[str]) -> Extractor | None:
    return next((extractor for extractor, groups in _KINDS if not any(map(names.isdisjoint, groups))), None)


def extractor_for(row: Row) -> Extractor:
    present = frozenset([name for name, value in row.items() if value is not None])
    if extractor := _kind(present) or _kind(frozenset(row)):  # a null text is an empty item, not a wrong file
        return extractor
    raise RowError(
        f"it has the fields {list(row)}, but needs text; or context and continuation; or query, choices and gold; "
        "or conversations or messages",
        NAME_THE_COLUMNS,
    )


def option_texts(query: str, choices: list[str]) -> list[str] | None:
    """Where the choices are just A, B, …: the options' texts, from the last series of lettered lines in the query."""
    if not 1 < len(choices) <= 26 or any(
        map(ne, (choice.strip(" ().:").upper() for choice in choices), ascii_uppercase)
    ):
        return None
    for patterns in _option_labels():
        end, texts = len(query), []
        for pattern in reversed(patterns[: len(choices)]):
            if not (label := pattern.match(query, 0, end)):
                break
            texts.append(query[label.end() : end])
            end = label.start(1)
        else:
            texts[0] = re.split(r"\n|\sAnswer:", texts[0])[0]
            return [text.strip() for text in reversed(texts)]
    return None


@cache
def _option_labels() -> list[list[re.Pattern[str]]]:
    """For each letter, what matches a text up to its last label: with one option a line, or else all on one line."""
    return [
        [re.compile(rf"(?ms).*({before}\(?{letter}(?:\.\)|[.):])[ \t]*)") for letter in ascii_uppercase]
        for before in (r"^[ \t]*", r"(?<!\S)")
    ]


def option_list(value: Any, name: str) -> tuple[list[str], list[str]]:
    """The options' texts, and their own labels where they have any."""
    labels: Any = []
    if isinstance(value, dict) and "text" in value:  # ARC's and CommonsenseQA's layout on the Hub
        labels, value = value.get("label") or [], value["text"]
    elif isinstance(value, dict):  # by label; Parquet fills in those that only other rows have
        labels = [label for label in value if value[label] is not None]
        value = [value[label] for label in labels]
    elif isinstance(value, list) and set(map(type, value)) == {dict}:
        labels, value = [option.get("label") for option in value], [option.get("text") for option in value]
    texts = _texts(value, name)
    return texts, [str(label) for label in labels][: len(texts)] if isinstance(labels, list) else []


def _gold(row: Row, choices: list[str], labels: Sequence[str] = ()) -> int:
    """`gold` and `label` count from 0. They, or `answer`, may also give the option's letter or text."""
    if type(value := row.get("gold")) is int and 0 <= value < len(choices):
        return value
    name = next((name for name in ("gold", "label", "answer", "answerkey") if row.get(name) is not None), "gold")
    value = _field(row, name)
    named = candidates(readings(value, choices, labels), set(), FROM_0, name == "gold" or not isinstance(value, str))
    if len(named) != 1:
        raise RowError(f"{name} is {value!r}, which does not name one of its {len(choices)} options; count gold from 0")
    return named.pop()


def _context(row: Row) -> tuple[str, str]:
    """The context, and the passage where a column of its own holds one."""
    parts = {name: as_text(value, name) for name, value in filled(row, CONTEXTS).items()}
    passage = parts.get("passage") or parts.get("context") or ""
    return "\n".join(parts.values()), passage if len(parts) > 1 else ""


def _content(turn: Row) -> str:
    content = turn.get("value") or turn.get("content") or ""  # a turn that only calls a tool has none
    if isinstance(content, list):
        parts = (part.get("text") if isinstance(part, dict) else part for part in content)
        return "".join(as_text(part or "", "each part of a turn") for part in parts)
    return as_text(content, "a turn's content")


def _field(row: Row, *names: str) -> Any:
    for name in names:
        if (value := row.get(name)) is not None:
            return value
    raise RowError(f"it has no {' or '.join(names)}")


def _text(row: Row, name: str) -> str:
    return as_text(_field(row, name), name)


def _text_or_empty(row: Row, *names: str) -> str:
    return next((as_text(value, name) for name, value in filled(row, names).items()), "")


def _texts(values: Any, name: str) -> list[str]:
    if not isinstance(values, list):
        raise RowError(f"{name} must be a list")
    return [value if type(value) is str else as_text(value, f"each of {name}") for value in values]


def as_text(value: Any, name: str) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if type(value) not in (str, int, float, Decimal):
        raise RowError(f"{name} must be text, not {type(value).__name__}")
    return str(value)
