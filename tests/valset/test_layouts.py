"""From a row to its items."""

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
