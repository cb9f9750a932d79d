"""Which tokens are scored."""

import unicodedata

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.plain import valset as plain
from quadmix.errors import QuadmixError
from quadmix.valset import items
from quadmix.valset.draw import draw
from quadmix.valset.encode import encode, fit_to_block
from quadmix.valset.load import load_valset
from tests.valset.samples import documents, scored_texts, write_bundle


def test_bundle_rules(bundle):
    valset = load_valset("core", eval_bundle=bundle)
    assert valset.tasks == ("copa", "jeopardy", "winograd")
    assert valset.categories == ("Commonsense reasoning", "World knowledge", "Language understanding")
    assert [(valset.ids()[at], valset.texts()[at], scored_texts(valset)[at]) for at in (0, 10, 30)] == [
        ("copa/1", "Lamp 0 broke, so room 0 went dark.", " room 0 went dark."),
        ("jeopardy/1", "The number after 0\nAnswer: 1", " 1"),
        ("winograd/1", "Dog 0 barked.", " barked."),
    ]


@pytest.mark.parametrize(("context", "scored"), [("The Ans", " Answer"), ("Ans", "Answer")])
def test_a_token_that_spans_the_join_is_scored(load_rows, context, scored):
    valset = load_rows([{"context": context, "delimiter": "", "continuation": "wer"}])
    assert scored_texts(valset) == [scored]
    assert valset.scored.tolist() == [False, True]


@pytest.mark.parametrize("spaces", ["100", "010", "001", "110", "011", "101", "111"])
def test_it_does_not_matter_which_part_has_the_space(load_rows, spaces):
    first, second, third = (" " * int(digit) for digit in spaces)
    valset = load_rows([{"context": f"It is{first}", "delimiter": second, "continuation": f"{third}Paris"}])
    assert (valset.texts(), scored_texts(valset)) == (["It is Paris"], [" Paris"])


def test_indentation_is_kept(load_rows):
    assert load_rows([{"prompt": "def f():\n", "completion": "    return 1"}]).texts() == ["def f():\n    return 1"]


@pytest.mark.parametrize(
    ("query", "choices", "gold", "answer"),
    [
        ("Passage: He plays the piano. It is loud.\nQuestion: is it soft?", ["no", "yes"], 0, "no"),
        ("Q: Who?\nChoices:\nA.) Ann\nB.) Bob and Cy\nAnswer:", ["A", "B"], 1, "Bob and Cy"),
        ("Was it plan B. or not?\nA. yes\nB. vitamin A. is\nAnswer: ", ["A", "B"], 1, "vitamin A. is"),
        ("Sentence: x\nA. Smith wrote.\nA. Dutch\nB. Thai\nAnswer: ", ["A", "B"], 0, "Dutch"),
        ("Pick: (A) red (B) green Answer:", ["A", "B"], 1, "green"),
        ("Symbol of copper?\nC. is not it", ["C", "Co", "Cu"], 0, "C"),
        ("Which grade is best?", ["A", "B"], 0, "A"),
    ],
)
def test_the_answer_is_the_gold_options_text(load_rows, query, choices, gold, answer):
    assert scored_texts(load_rows([{"query": query, "choices": choices, "gold": gold}])) == [f" {answer}"]


def test_items_whose_gold_is_always_last_keep_their_own_answers(load_rows):
    rows = [{"query": "Pick", "choices": ["no", "never", word], "gold": 2} for word in ("cat", "dog", "hen", "owl")]
    assert scored_texts(load_rows(rows)) == [" cat", " dog", " hen", " owl"]


def test_a_task_with_no_item_or_one(tmp_path, caplog):
    kind = {"icl_task_type": "language_modeling"}
    bundle = write_bundle(tmp_path, {"none": (kind, []), "one": (kind, [{"context": "a", "continuation": "b"}])})
    valset = load_valset(bundle)
    assert (valset.tasks, valset.categories, valset.held_out.tolist()) == (("one",), ("My kind",), [False])
    assert "left out: none" in caplog.text
    with pytest.raises(QuadmixError, match="no text to score"):
        load_valset(write_bundle(tmp_path, {"none": (kind, [])}))


def test_long_documents_lose_context_before_answer(load_rows):
    rows = [
        {"context": "a b c d e f", "continuation": "g h"},
        {"context": "a b", "continuation": "c d e f g h"},
        {"text": "a b c d e f"},
    ]
    valset = load_rows(rows, block_size=4)
    assert valset.texts() == [" e f g h", " b c d e", "a b c d"]
    assert scored_texts(valset) == [" g h", " c d e", " b c d"]
    assert valset.metadata["cut"] == 3


def test_documents_with_nothing_to_score_are_dropped_and_counted(load_rows):
    rows = [{"text": "Yes"}, {"text": " "}, {"text": None}, {"context": "a", "continuation": ""}, {"text": "a b"}]
    valset = load_rows(rows)
    assert (valset.ids(), valset.metadata["dropped"]) == (["mine/5"], 4)


def test_strategies_are_views_of_one_set(load_rows):
    valset = load_rows([{"context": "a b", "continuation": "c"}])
    whole = valset.with_strategy("whole")
    assert scored_texts(whole) == [" b c"]
    assert whole.with_strategy("continuation").fingerprint() == valset.fingerprint() != whole.fingerprint()


@pytest.mark.parametrize("kind", ["pieces", "gaps"])
def test_the_join_is_found_in_other_tokenizers(load_rows, other_tokenizers, kind):
    valset = load_rows([{"context": "The room", "continuation": "é 你 🙂"}], tokenizer=other_tokenizers[kind])
    assert scored_texts(valset) == [" é 你 🙂"]


_TEXT = st.text("ab e\u0301\n你🙂.", min_size=1, max_size=12)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(_TEXT, _TEXT.filter(str.strip)), min_size=1, max_size=4), st.integers(2, 40))
def test_the_scored_span_is_the_shortest_that_holds_the_answer(tokenizer, pairs, block_size):
    made = [items.pair(f"So {context}", " ", answer) for context, answer in pairs]
    whole = encode(draw(made, 0, 0), tokenizer, {}, {"source": "test"})
    cut = fit_to_block(whole, block_size)
    for item, (tokens, mask), (kept, kept_mask) in zip(made, documents(whole), documents(cut), strict=True):
        span = np.array(tokens)[mask]
        answer = unicodedata.normalize("NFC", item.continuation).encode()
        assert tokenizer.decode(span).endswith(answer) and len(tokenizer.decode(span[1:])) < len(answer)
        assert len(kept) == min(len(tokens), block_size) and not kept_mask[0]
        assert np.array(kept)[kept_mask].tolist() == span[: block_size - 1].tolist()


@pytest.fixture(scope="module")
def all_core(shared_data):
    return load_valset("core", eval_bundle=shared_data / "eval_bundle", cap=0)


def test_every_core_item_scores_its_correct_answer(shared_data, all_core, tokenizer):
    pairs = [pair for task in plain.core_pairs(shared_data / "eval_bundle").values() for pair in task]
    assert (len(all_core), len(all_core.tasks)) == (80_995, 21)
    answers = [unicodedata.normalize("NFC", " " + answer.removeprefix(" ")) for _, answer in pairs]
    assert scored_texts(all_core) == answers
    expected = plain.tokenise(tokenizers.Tokenizer.from_file(str(tokenizer.path)), pairs[::40])
    assert documents(all_core.take(np.arange(0, len(pairs), 40))) == [(a[-2048:], b[-2048:]) for a, b in expected]


@pytest.mark.parametrize(("cap", "count"), [(1000, 16_345), (2000, 27_163), (None, 46_926)])
def test_core_caps(shared_data, all_core, cap, count):
    valset = load_valset("core", eval_bundle=shared_data / "eval_bundle", cap=cap, seed=cap or 0)
    assert (len(set(valset.ids())), len(valset.tasks), len(set(valset.categories))) == (count, 21, 5)
    side = dict(zip(all_core.ids(), all_core.held_out, strict=True))
    assert [side[name] for name in valset.ids()] == valset.held_out.tolist()


@pytest.mark.parametrize(
    ("task", "question"),
    [("squad", "\nQuestion:"), ("boolq", "\nQuestion:"), ("agi_eval_lsat_ar", "\nQ:"), ("coqa", None)],
)
def test_core_passages_stay_on_one_side(all_core, task, question):
    valset = all_core.with_tasks([task])
    whole = np.diff(valset.offsets) < 2048
    passages = np.array([text.rpartition(question)[0] if question else text[:400] for text in valset.texts()], object)
    assert not set(passages[valset.held_out & whole]) & set(passages[~valset.held_out & whole])
    assert valset.held_out.mean() == pytest.approx(0.2, abs=0.015)  # half of an LSAT passage is 1.3% of its task
