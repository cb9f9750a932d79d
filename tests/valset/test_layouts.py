"""From a row to its items."""

import csv
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from quadmix.errors import QuadmixError
from quadmix.valset.rows import read_items
from tests.valset.samples import write_jsonl


def read(tmp_path, *rows, **options):
    return list(read_items(write_jsonl(tmp_path / "rows.jsonl", rows), "task", **options))


def test_the_source_is_the_item_and_every_text_of_its_row(tmp_path):
    row = {"ID": "q1", "task": "geo", "question": "Sky?", "choices": ["red", "blue"], "gold": 1, "x": {"y": [["why"]]}}
    (item,) = read(tmp_path, row)
    assert item.source.split("\x1f") == ["Sky? blue", "Sky?", "red", "blue", "why"]


def test_each_turn_has_the_whole_chat_as_its_source(tmp_path):
    turns = [{"role": role, "content": f"{role} {n}"} for n in (1, 2) for role in ("user", "assistant")]
    items = read(tmp_path, {"messages": turns}, {"messages": turns[:1]}, {"question": "Open?", "answer": ""})
    assert [item.source.split("\x1f") for item in items] == [
        ["assistant 1", "user 1", "user 2", "assistant 2"],
        ["assistant 2", "user 1", "assistant 1", "user 2"],
        ["", "user 1"],
        ["Open?"],
    ]


def test_wrong_options_are_joined_as_the_right_one_is(tmp_path):
    lettered = "Sky?\nA. red\nB. blue\nC. green\nAnswer:"
    items = read(
        tmp_path,
        {"query": "Sky? ", "choices": [" red", "blue"], "gold": 1},
        {"query": lettered, "choices": ["A", "B", "C"], "gold": 1},
        {"context_options": ["The sky", "The grass"], "continuation": "is blue", "gold": 0},
        {"context": "Sky?", "continuation": "blue"},
    )
    assert [item.wrong for item in items] == [
        (("Sky?", " red"),),
        ((lettered, " red"), (lettered, " green")),
        (("The grass", " is blue"),),
        (),
    ]


Q, SKY = {"question": "Sky?"}, "Sky?| blue|1"
ABCD = Q | {"A": "red", "B": "blue", "C": "tan", "D": "grey"}
ARC = {"text": ["red", "blue"], "label": ["A", "B"]}
# Each with its context, its continuation and the number of its wrong options.
LAYOUTS = {
    "hellaswag": ({"ctx_a": "Sky.", "ctx_b": "it", "ctx": "Sky?", "endings": ["red", "blue"], "label": "1"}, SKY),
    "humaneval": ({"prompt": "def f():\n", "canonical_solution": "    pass\n"}, "def f():\n|    pass\n|0"),
    "mbpp": ({"text": "Write f.", "code": "f = 1", "test_list": ["assert f"]}, "Write f.\n|f = 1|0"),
    "mbpp sanitized": ({"prompt": "Write f.", "code": "f = 1", "test_list": []}, "Write f.\n|f = 1|0"),
    "boolq": (Q | {"passage": "P.", "answer": False}, "P.\nSky?| no|1"),
    "superglue boolq": (Q | {"passage": "P.", "idx": 0, "label": 1}, "P.\nSky?| yes|1"),
    "squad": (Q | {"context": "P.", "answers": {"text": ["blue", "Blue"], "answer_start": [3]}}, "P.\nSky?| blue|0"),
    "squad 2": (Q | {"context": "P.", "answers": {"text": []}}, "P.\nSky?||0"),
    "math": ({"problem": "2+3?", "solution": "It is 5.", "answer": "5"}, "2+3?| It is 5.|0"),
    "gsm8k": (Q | {"answer": "So\n#### 5"}, "Sky?| So\n#### 5|0"),
    "mmlu": (Q | {"choices": ["1", "0"], "answer": 1}, "Sky?| 0|1"),
    "mmlu-pro": (Q | {"options": ["K", "C", "B"], "answer": "B", "answer_index": 1}, "Sky?| C|2"),
    "arc": (Q | {"choices": ARC, "answerKey": "B"}, SKY),
    "arc nested": (
        {"question": {"stem": "Sky?", "choices": [{"text": "red"}, {"text": "blue"}]}, "answerKey": "B"},
        SKY,
    ),
    "openbookqa": ({"question_stem": "Sky?", "choices": ARC, "answerKey": "B"}, SKY),
    "piqa": ({"goal": "Sky?", "sol1": "red", "sol2": "blue", "label": 1}, SKY),
    "winogrande": (
        {"sentence": "The _ is up.", "option1": "sky", "option2": "sea", "answer": "1"},
        "The sky| is up.|1",
    ),
    "copa": ({"premise": "Wet.", "question": "cause", "choice1": "a", "choice2": "b", "label": 1}, "Wet because| b|1"),
    "siqa": (Q | {"context": "P.", "answerA": "blue", "answerB": "red", "label": "1"}, "P.\nSky?| blue|1"),
    "race": (Q | {"article": "P.", "options": ["red", "blue"], "answer": "B"}, "P.\nSky?| blue|1"),
    "sciq": (Q | {"distractor2": "a", "distractor1": "b", "correct_answer": "C", "support": "P."}, "P.\nSky?| C|2"),
    "triviaqa": (Q | {"answer": {"aliases": ["azure"], "value": "blue"}}, "Sky?| blue|0"),
    "nq-open": (Q | {"answer": ["blue", "azure"]}, "Sky?| blue|0"),
    "pubmedqa": (
        Q | {"context": {"contexts": ["P.", "R."]}, "long_answer": "L", "final_decision": "no"},
        "P.\nR.\nSky?| no|2",
    ),
    "svamp": ({"Body": "P.", "Question": "Sum?", "Equation": "( 1 + 1 )", "Answer": "2"}, "P.\nSum?| 2|0"),
    "medqa": (Q | {"options": {"A": "red", "B": "blue"}, "answer": "blue", "answer_idx": "B"}, SKY),
    "medmcqa": (Q | {"opa": "blue", "opb": "red", "cop": 0}, SKY),
    "letters": (ABCD | {"answer": "(b)"}, "Sky?| blue|3"),
    "letter and text": (ABCD | {"answer": "B. blue"}, "Sky?| blue|3"),
    "boolean label": (Q | {"choices": ["Yes", "No"], "answer": False}, "Sky?| No|1"),
    "stem after passage": (
        {"passage": "P.", "question_stem": "Sky?", "choices": ARC, "label": "B"},
        "P.\nSky?| blue|1",
    ),
    "sentence": ({"sentence": "Sky?", "choices": ["red", "blue"], "label": 1}, SKY),
    "code beside an answer": (Q | {"output": "blue", "code": "a\nb"}, "Sky?| blue|0"),
    "fewer options": (ABCD | {"C": None, "D": "", "answer": "B"}, SKY),
    "spaced": (Q | {"Option A": "red", "Option B": "blue", "Correct Answer": "B"}, SKY),
    "column's name": (Q | {"choice1": "red", "choice2": "blue", "correct": "choice2"}, SKY),
    "letter as output": (Q | {"option_a": "red", "option_b": "blue", "output": "B"}, SKY),
    "options in the question": (
        {"input": "Sky?\n(A) red\n(B) blue", "target": "(A)"},
        "Sky?\n(A) red\n(B) blue| red|1",
    ),
    "a letter that is text": ({"question": "Vitamin?", "answer": "C"}, "Vitamin?| C|0"),
    "numbers that are no options": ({"question": "a+b?", "a": 3, "b": 4, "answer": 7}, "a+b?| 7|0"),
    "text as passage": (Q | {"text": "P.", "answer": "blue"}, "P.\nSky?| blue|0"),
    "text as whole item": (Q | {"text": "Sky? blue", "answer": "blue"}, "Sky?| blue|0"),
    "labelled text": ({"text": "Fine.", "label": 1, "code": "en", "body": "x"}, "|Fine.|0"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(tmp_path, name):
    (item,) = read(tmp_path, LAYOUTS[name][0])
    assert f"{item.context}|{item.continuation}|{len(item.wrong)}" == LAYOUTS[name][1]


def answers(tmp_path, *rows, **options):
    return [item.continuation.strip() for item in read(tmp_path, *rows, **options)]


@pytest.mark.parametrize("row", [ABCD, Q | {"choices": ["red", "blue", "tan", "grey"]}])
def test_the_whole_file_settles_how_numbers_count(tmp_path, row):
    assert answers(tmp_path, row | {"answer": 2}, row | {"answer": 0}) == ["tan", "red"]
    assert answers(tmp_path, row | {"answer": 2}, row | {"answer": 4}) == ["blue", "grey"]
    assert answers(tmp_path, row | {"n": 2}, columns={"gold": "n"}) == ["tan"]
    assert answers(tmp_path, row | {"n": 2}, columns={"gold_from_1": "n"}) == ["blue"]
    with pytest.raises(QuadmixError, match="row 2: answer is 4"):
        read(tmp_path, row | {"answer": 0}, row | {"answer": 4})


def test_the_whole_file_settles_whether_labels_are_letters_or_texts(tmp_path):
    vitamins, colours = Q | {"options": ["K", "C", "B"], "answer": "B"}, Q | {"options": ["red", "blue"]}
    assert answers(tmp_path, vitamins, colours | {"answer": "A"}) == ["C", "red"]
    assert answers(tmp_path, vitamins, colours | {"answer": "red"}) == ["B", "red"]
    assert answers(tmp_path, Q | {"options": [1, 9], "answer": 1}, Q | {"options": [7, 9], "answer": 9}) == ["1", "9"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (ABCD | {"answer": 2}, "may mean 'blue' or 'tan'.*gold_from_1"),
        (ABCD | {"answer": "E"}, "does not name one of its 4"),
        (ABCD | {"answer": "A, C"}, "does not name one of its 4"),
        (ABCD | {"answer": 5}, "does not name one of its 4"),
        (ABCD | {"label": -1}, "does not name one of its 4"),
        (ABCD | {"answer": "A", "answer_index": 1}, "answer is 'A' and answer_index is 1"),
        (Q | {"options": ["K", "C", "B"], "answer": "B"}, "may mean 'C' or 'B'"),
        (Q | {"alt_a": "red", "alt_b": "blue", "answer": "B"}, "choices=alt_a,alt_b"),
        (Q | {"picks": ["red", "blue"], "answer": "B"}, "choices=picks"),
        (Q | {"choices": ["red", "blue"]}, "gold=COLUMN"),
        ({"frage": "Sky?", "antwort": "blue"}, r"\['frage', 'antwort'\].*--val-column ROLE=COLUMN"),
    ],
)
def test_an_unclear_row_is_refused_with_the_remedy(tmp_path, row, cause):
    with pytest.raises(QuadmixError, match=cause):
        read(tmp_path, row)


def test_the_users_own_columns(tmp_path):
    row = {"Doc": {"Ask": "Sky?", "say": ["blue"]}, "p": "P.", "x": "red", "y": "blue", "k": "B", "answer": "no"}
    for columns, expected in [
        ({"context": "doc.ask", "continuation": "doc.say.0", "task": "x"}, ("Sky?", " blue", "red")),
        ({"context": "p,Doc.Ask", "choices": "x,y", "gold": "k"}, ("P.\nSky?", " blue", "task")),
        ({"passage": "p"}, ("P.", " no", "task")),
        ({"text": "p"}, ("", "P.", "task")),
    ]:
        (item,) = read(tmp_path, row, columns=columns)
        assert (item.context, item.continuation, item.task) == expected
    for columns, cause in [({"text": "doc.none"}, "but no doc.none"), ({"reply": "p"}, "no role 'reply'")]:
        with pytest.raises(QuadmixError, match=cause):
            read(tmp_path, row, columns=columns)


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        (ABCD | {"answer": "B"}, None),
        ({"ctx": "Sky?", "endings": '["red", "blue"]', "label": 1}, None),
        ({"q": "Sky?", "o": '["red", "blue"]', "n": 2}, {"context": "q", "choices": "o", "gold": "n"}),
    ],
)
def test_tables_have_the_same_layouts(tmp_path, row, columns):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row, row.values()])
    assert [item[:2] for item in read_items(tmp_path / "a.csv", "task", columns=columns)] == [("Sky?", " blue")]


def test_a_long_text_that_the_model_does_not_see_is_named_once(tmp_path, caplog):
    row = Q | {"answer": "blue", "reading": "A long passage. " * 9, "explanation": "A long reason. " * 9}
    read(tmp_path, row, row)
    assert len(caplog.messages) == 1 and "passage=reading" in caplog.text


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_half_a_character_is_replaced_and_nothing_else(tmp_path, name):
    draw, parts = random.Random(0), {"\ud83d!": "\ufffd!", "-\ude00": "-\ufffd", "\ud83dé": "\ufffdé"}
    parts |= {part: part for part in ("🙂", "\\ud83d", "\\", "a dozen plain letters")}
    rows = [draw.choices(list(parts), k=2000) for _ in range(20)]
    (tmp_path / name).write_text("\n".join(json.dumps({"text": "".join(row)}) for row in rows))
    texts = [item.continuation for item in read_items(tmp_path / name, "task")]
    assert texts == ["".join(map(parts.get, row)) for row in rows]


def test_a_changed_parquet_page_is_refused(tmp_path):
    path, texts = tmp_path / "a.parquet", ["a first", "middle text", "z last"]
    pq.write_table(pa.table({"text": texts}), path, compression="none", write_page_checksum=True)
    path.write_bytes(path.read_bytes().replace(b"middle", b"muddle"))
    with pytest.raises(QuadmixError, match=r"a\.parquet cannot be read.*checksum"):
        list(read_items(path, "task"))


@pytest.mark.parametrize(
    "row",
    [
        {"query": "Pick one: ", "choices": ["1", "0", " a"], "gold": 1, "category": "c"},
        {"query": "A. red\nB. blue\nAnswer:", "choices": ["A", "B"], "gold": 1},
        {"context": "A. red\nB. blue\n", "continuation": "B", "delimiter": ""},
        {"context": "", "continuation": "alone"},
        {"text": "Some text", "task": "other"},
    ],
)
def test_standard_columns_are_read_alike_with_and_without_a_search_for_the_layout(tmp_path, row):
    quick, searched = read_items(write_jsonl(tmp_path / "rows.jsonl", [row, row | {"number": 7}]), "task")
    assert quick == searched._replace(id=quick.id)
