"""From the columns that benchmarks and users choose to the standard ones that `items` reads.

Columns are known by their names, or given by `--val-column`. Where a label could count from 0 or from 1, the file is
read a second time to see which fits every row. What stays ambiguous is refused, never guessed.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import takewhile
from string import ascii_uppercase
from typing import Any, NamedTuple

from quadmix.errors import QuadmixError
from quadmix.valset import gold
from quadmix.valset.items import CONTEXTS, CONTINUATIONS, Row, RowError, as_text, filled, option_list, option_texts

_PASSAGES = ("article", "body", "story", "paragraph", "background", "support", "contexts", "premise")
_QUESTIONS = ("ctx", "problem", "goal", "question_stem")
_OTHER_CONTEXTS = {*_PASSAGES, *_QUESTIONS, "text", "sentence"}
_ANSWERS = (
    *CONTINUATIONS,
    *("canonical_solution", "solution", "correct_answer", "best_answer", "answers", "target"),
    *("final_decision", "long_answer"),
)
_INDEXES = ("answer_index", "answer_idx", "label_index", "gold_index", "correct_index", "correct_idx")
_LABELS = (
    *("gold", "label", "answer", "answerkey", "answer_key", *_INDEXES, "target", "cop", "correct", "correct_answer"),
    *("correct_option", "correct_choice", "correct_answer_num"),
)
OPTION_LISTS = ("choices", "options", "context_options", "endings", "candidates", "alternatives", "answer_choices")
WRONG_LISTS = ("distractors", "incorrect_answers", "wrong_answers")
SOLUTIONS = ("chain_of_thought", "cot_content", "solution", "rationale", "explanation", "exp", "long_answer")
_CHATS = ("conversations", "messages")
# Columns in a series, such as A and B or option_1 and option_2, by what their names start with.
_OPTION_SERIES = ("", "option", "opt", "op", "choice", "answer", "ans", "mc_answer", "sol", "ending", "alternative")
_WRONG_SERIES = ("distractor", "incorrect_answer", "wrong_answer")
_BASES = {
    ("goal", "sol1", "label"): gold.FROM_0,  # PIQA
    ("premise", "choice1", "label"): gold.FROM_0,  # COPA
    ("sentence", "option1", "answer"): gold.FROM_1,  # WinoGrande
    ("context", "answera", "label"): gold.FROM_1,  # Social IQa
}
_LABEL_BASES = {"gold_from_1": gold.FROM_1} | dict.fromkeys(("gold", *_INDEXES), gold.FROM_0)
_DESCRIBING_ROLES = ("task", "category", "delimiter", "passage_id", "held_out")
# The columns that a role replaces, when the user gives it a column.
_REPLACED = {
    "text": (*CONTEXTS, *_PASSAGES, *_QUESTIONS, *_ANSWERS, *_LABELS, *OPTION_LISTS, *_CHATS, "code", "sentence"),
    "messages": _CHATS,
    "passage": _PASSAGES,
    "context": (*CONTEXTS, *_PASSAGES, *_QUESTIONS, *_CHATS, "text"),
    "continuation": (*_ANSWERS, *_LABELS[1:], *(set(OPTION_LISTS) - {"context_options"}), *_CHATS, "code"),
    "choices": (*OPTION_LISTS, *_CHATS),
    "gold": _LABELS,
    "gold_from_1": _LABELS,
} | dict.fromkeys(_DESCRIBING_ROLES, ())
ROLES = tuple(_REPLACED)
_READ = {*ROLES, *CONTEXTS, *_ANSWERS, *_LABELS, *OPTION_LISTS, "code", "sentence"}


class _Options(NamedTuple):
    texts: list[str]
    names: Sequence[str]  # their own labels
    base: str | None  # how the layout counts them, where that is known
    column: str  # the first that holds any


class Layout:
    """Reads one file's rows. `rows` gives them afresh, for when only the whole file shows what a label means."""

    def __init__(self, rows: Callable[[], Iterable[Row]], columns: Mapping[str, str] | None = None) -> None:
        self.rows = rows
        self.columns = {role: [path.strip() for path in paths.split(",")] for role, paths in (columns or {}).items()}
        if unknown := [role for role in self.columns if role not in ROLES]:
            raise QuadmixError(f"--val-column has no role {unknown[0]!r}. Use {', '.join(ROLES)}.")
        self.mapped = {path.lower().split(".")[0] for paths in self.columns.values() for path in paths}
        replacing = {role: paths for role, paths in self.columns.items() if _REPLACED[role]}
        self.replaced = {name for role, paths in replacing.items() for name in (*_REPLACED[role], *map(_plain, paths))}

    def names_an_item(self, header: Iterable[str]) -> bool:
        names = set(map(_plain, header))
        if names & {"text", "context_options", *_CHATS} or (self.mapped and set(map(_plain, self.mapped)) <= names):
            return True
        return bool(names & {*CONTEXTS, *_PASSAGES, *_QUESTIONS, "sentence"} and names & {*_ANSWERS, *_LABELS, "code"})

    def unread(self, names: Iterable[str]) -> list[str]:
        """The columns that no layout takes for an option, an answer or the main context."""
        names = [name for name in names if _plain(name) not in _READ and name not in self.mapped]
        series = _series(tuple(map(_plain, names)))
        read = {name for start in (*_OPTION_SERIES, *_WRONG_SERIES) for name in series.get(start, ())}
        return [name for name in names if _plain(name) not in read]

    def standard(self, row: Row) -> Row:
        """The row with its context, and its continuation or its choices and gold, under those names."""
        if not self.columns and _is_standard(row):
            return row
        row = self._renamed(row)
        if "text" in self.columns or any(row.get(name) is not None for name in _CHATS):
            return row
        options = self._options(row)
        _gather_context(row, bool(options))
        if options and (index := self._gold(row, options)) is not None:
            return _choice(row, options, index)
        return _answered({"context": ""} | row if "continuation" in self.columns else row)

    def _renamed(self, row: Row) -> Row:
        given = {}
        for role, paths in self.columns.items():
            values = [_at(row, path) for path in paths]
            if role == "context" and len(values) > 1:  # the first of several is the passage
                given["passage"] = values.pop(0)
            given[role] = values[0] if len(values) == 1 else [value for value in values if value not in (None, "")]
        row = {_plain(name): value for name, value in row.items()}
        if given:
            row = {name: value for name, value in row.items() if name not in self.replaced} | given
        if isinstance(question := row.get("question"), dict) and "stem" in question:  # ARC as its authors give it
            row |= {"question": question["stem"], "choices": question.get("choices")}
        return row

    def _options(self, row: Row) -> _Options | None:
        for name in OPTION_LISTS:
            # Other lists than the first three may be anything, unless a label goes with them.
            if row.get(name) is not None and (name in OPTION_LISTS[:3] or _labels(row)):
                return _Options(*option_list(row[name], name), gold.FROM_0, name)
        if isinstance(row.get("answers"), list) and _labels(row).keys() - set(_ANSWERS):
            return _Options(*option_list(row["answers"], "answers"), None, "answers")
        series = _series(tuple(row))
        for start in () if "continuation" in self.columns else _OPTION_SERIES:
            names = list(series.get(start, ()))
            while names and row[names[-1]] in (None, ""):  # a table has columns for its longest question
                names.pop()
            if len(names) > 1:
                return _Options([as_text(row[name], name) for name in names], names, _base(row, names[0]), names[0])
        return None

    def _gold(self, row: Row, options: _Options) -> int | None:
        """The option that all of the row's labels name. None where the columns were no options after all."""
        labels, agreed = _labels(row), None
        if is_series := options.column not in (*OPTION_LISTS, "answers"):
            labels = labels or filled(row, CONTINUATIONS)
        for name, label in labels.items():
            if not (found := gold.readings(label, options.texts, options.names)):
                continue
            is_number = gold.is_number(label)
            base = _LABEL_BASES.get(name, options.base)
            # The bundles' `gold` always counts from 0, and a 0 can count no other way.
            stated = is_number and name in ("gold", "gold_from_1") and "gold" not in self.columns
            plain = stated or found.keys() == {gold.FROM_0} or (not is_number and len(set(found.values())) == 1)
            if plain and not stated:
                base = gold.FROM_0
            fitting = set() if plain else self._fitting.get((options.column, name, is_number), set())
            named = gold.candidates(found, fitting, base, stated or name in _INDEXES or not isinstance(label, str))
            agreed = named if agreed is None else agreed & named
        if agreed and len(agreed) == 1:
            return agreed.pop()
        said = " and ".join(f"{name} is {label!r}" for name, label in labels.items())
        if agreed:
            meanings = " or ".join(repr(options.texts[index]) for index in sorted(agreed))
            raise RowError(
                f"{said}, which does not name one option: it may mean {meanings}",
                "Give numbers as --val-column gold=COLUMN if they count from 0, or as gold_from_1=COLUMN. "
                "Otherwise add a column gold that counts from 0",
            )
        answers = (name in _ANSWERS and not gold.looks_like_label(labels[name], options.texts) for name in labels)
        if is_series and agreed is None and all(answers):
            return None
        if not labels:
            raise RowError("it has options but no gold", "Name the label's column with --val-column gold=COLUMN")
        raise RowError(f"{said}, which does not name one of its {len(options.texts)} options; count gold from 0")

    @cached_property
    def _fitting(self) -> dict[tuple[str, str, bool], set[str]]:
        """By options' column, label's column and whether the label is a number: the readings that fit every row."""
        fitting: dict[tuple[str, str, bool], set[str]] = {}
        for row in self.rows():
            try:
                options = self._options(row := self._renamed(row))
            except RowError:  # it is refused in its turn, with its number
                continue
            for name, label in _labels(row).items():
                if options and (found := gold.readings(label, options.texts, options.names)):
                    key = options.column, name, gold.is_number(label)
                    fitting.setdefault(key, set(found)).intersection_update(found)
        return fitting


def worked_solution(row: Row, item: str) -> str:
    """The row's reasoning, unless it is part of the `item`'s text already."""
    for name in SOLUTIONS:
        if isinstance(text := row.get(name), str) and text.strip() not in item:
            return text.strip()
    return ""


def _is_standard(row: Row) -> bool:
    """Whether the row has just the standard columns, with plain values, so that there is nothing to work out."""
    types = {name: type(value) for name, value in row.items() if name not in _DESCRIBING_ROLES}
    if types == {"query": str, "choices": list, "gold": int}:
        return 0 <= row["gold"] < len(row["choices"]) and set(map(type, row["choices"])) == {str}
    return types in ({"context": str, "continuation": str}, {"text": str})


@lru_cache(4096)
def _plain(name: str) -> str:
    return re.sub(r"[ -]", "_", name.strip().lower())


def _at(row: Row, path: str) -> Any:
    """The value at a name such as `answers.text.0`. A column whose own name has dots comes first."""
    value: Any = row
    for step in [path.lower()] if path.lower() in row else path.lower().split("."):
        if isinstance(value, dict) and step in (fields := {name.lower(): inner for name, inner in value.items()}):
            value = fields[step]
        elif isinstance(value, list) and step.isdecimal():
            value = value[int(step)] if int(step) < len(value) else None
        elif value is not None:
            raise RowError(f"it has the fields {list(row)}, but no {path}", "Check --val-column")
    return value


@lru_cache(256)
def _series(names: tuple[str, ...]) -> dict[str, list[str]]:
    """Columns whose names end in a, b, … or 0, 1, … or 1, 2, …, by their common start."""
    ends: dict[str, dict[str, str]] = {}
    for name in names:
        if parts := re.fullmatch(r"(.*?)_?\(?([a-z]|\d+)\)?", name):
            ends.setdefault(parts[1], {})[parts[2]] = name
    series = {}
    for start, found in ends.items():
        for order in ("abcdefghijklmnopqrstuvwxyz", map(str, range("0" not in found, 100))):
            if len(own := [found[end] for end in takewhile(found.__contains__, order)]) > (start not in _WRONG_SERIES):
                series[start] = own
    return series


def _base(row: Row, first: str) -> str | None:
    """How numbers count the options of a series that starts with this column, for the benchmarks that have one."""
    if first.endswith("0"):
        return gold.FROM_0
    return next((base for columns, base in _BASES.items() if row.keys() >= set(columns)), None)


def _labels(row: Row) -> Row:
    return filled(row, ["gold_from_1"]) or filled(row, ["gold"]) or filled(row, _LABELS)


def _joined(value: Any, name: str) -> str:
    if isinstance(value, dict) and "contexts" in value:  # PubMedQA
        value = value["contexts"]
    return "\n".join(as_text(part, name) for part in value) if isinstance(value, list) else as_text(value, name)


def _gather_context(row: Row, has_options: bool) -> None:
    """Moves the other names for a passage and a question to `passage` and `question`."""
    if (first := row.get("question")) in ("cause", "effect") and isinstance(row.get("premise"), str):  # COPA
        row["question"] = row.pop("premise").rstrip(".") + (" because" if first == "cause" else " therefore")
    for name in ("passage", "context"):
        if isinstance(row.get(name), dict | list):
            row[name] = _joined(row[name], name)
    if row.keys().isdisjoint(_OTHER_CONTEXTS):
        return
    known = list(map(str, filled(row, CONTEXTS).values()))
    asked, text = str(row.get("question") or row.get("query") or ""), str(row.get("text"))
    # Beside a question a text is its passage, unless it is the whole item once more.
    text_is_context = asked not in text if asked else has_options and not known
    passages = (*_PASSAGES, *["text"] * text_is_context, *["sentence"] * bool(has_options or asked))
    for target, names in (("question", () if asked or row.get("prompt") else _QUESTIONS), ("passage", passages)):
        parts = [_joined(row[name], name) for name in names if row.get(name)]
        parts = [part for part in parts if not any(part in other for other in known)]
        if parts:
            row[target] = "\n".join([*parts, *([str(row[target])] if row.get(target) else [])])


def _choice(row: Row, options: _Options, index: int) -> Row:
    if options.column == "context_options":
        return row | {"gold": index}
    before, blank, after = str(row.get("sentence") or "").partition("_")
    if blank and options.column == "option1":  # WinoGrande
        row = {"delimiter": ""} | row | {"continuation": after}
        return row | {"context_options": [before + text for text in options.texts], "gold": index}
    return row | {"choices": options.texts, "gold": index}


def _answered(row: Row) -> Row:
    """A row without options: its answer as the continuation, or as the first choice if it also gives wrong ones."""
    is_program = isinstance(code := row.get("code"), str) and ("\n" in code or "test_list" in row)
    if is_program and row.keys().isdisjoint(_ANSWERS):
        row = {"delimiter": "\n", "prompt": None if any(map(row.get, CONTEXTS)) else row.get("text")} | row  # MBPP
        row["solution"] = code
    if "passage" in row and row.keys() <= {"passage", "question", "label", "idx"} and row.get("label") in (0, 1):
        row["answer"] = bool(row["label"])  # BoolQ in SuperGLUE
    names = ("continuation", "solution", *_ANSWERS) if "problem" in row else _ANSWERS  # MATH has both
    name = next(iter(filled(row, names)), None)
    if name is None or not any(row.get(name) is not None for name in CONTEXTS):
        return row
    answer = _first(row[name])
    if isinstance(answer, bool):
        return row | {"choices": ["no", "yes"], "gold": int(answer)}
    if name == "final_decision" and answer in (decisions := ["yes", "no", "maybe"]):
        return row | {"choices": decisions, "gold": decisions.index(answer)}
    wrong = [row[column] for start in _WRONG_SERIES for column in _series(tuple(row)).get(start, ())]
    wrong += [text for column in WRONG_LISTS if isinstance(row.get(column), list) for text in row[column]]
    if wrong := [text for text in wrong if text not in (None, "")]:
        return row | {"choices": [answer, *wrong], "gold": 0}
    if name not in ("continuation", "completion") and (index := gold.letter_index(answer)) is not None:
        return _lettered(row, name, index) or row | {"continuation": answer}
    return row | {"continuation": as_text(answer, name)}


def _first(answer: Any) -> Any:
    """The first of the accepted answers, as SQuAD, TriviaQA and NQ-open give them."""
    if isinstance(answer, dict) and answer.keys() & {"text", "value"}:
        return _first(answer.get("text", answer.get("value")))
    return _first(answer[0] if answer else "") if isinstance(answer, list) else answer


def _lettered(row: Row, name: str, index: int) -> Row | None:
    """For an answer that is a letter: the row with the options that its question lists. None if the letter is text."""
    query, letters = "\n".join(str(row[name]) for name in CONTEXTS if row.get(name)), ""
    for count in range(max(2, index + 1), 27):
        if not option_texts(query, list(ascii_uppercase[:count])):
            break
        letters = ascii_uppercase[:count]
    if letters:
        return row | {"choices": list(letters), "gold": index}
    lists = [column for column, value in row.items() if isinstance(value, list | dict) and len(value) > max(index, 1)]
    lists += [",".join(columns) for columns in _series(tuple(row)).values() if len(columns) > max(index, 1)]
    if lists := [column for column in lists if column not in _ANSWERS]:
        raise RowError(
            f"{name} is the letter {row[name]!r}, and its options may be in {lists[0]}",
            f"Give --val-column choices={lists[0]}, or --val-column continuation={name} to score the letter",
        )
    return None
