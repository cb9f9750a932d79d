from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quadmix.valset.draw import draw
from quadmix.valset.items import Item
from quadmix.valset.split import NO_SIDE, hold_out


def items(count, per_passage=1):
    return [Item(f"context {n}", " answer", f"passage {n // per_passage}", "task", str(n)) for n in range(count)]


def ids(drawn):
    return [item.id for item in drawn.items]


def test_the_draw_is_seeded_and_nested():
    pool = items(3000)
    assert ids(draw(pool, 50, 1)) == ids(draw(pool, 50, 1)) != ids(draw(pool, 50, 2))
    assert set(ids(draw(pool, 50, 1))) < set(ids(draw(pool, 1000, 1)))


def test_every_item_is_equally_likely():
    pool = items(600)
    picks = Counter(int(name) // 100 for seed in range(150) for name in ids(draw(pool, 20, seed)))
    assert all(count == pytest.approx(500, abs=80) for count in picks.values())


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 700), st.integers(1, 9), st.integers(0, 100), st.integers(0, 9))
def test_a_side_depends_on_neither_cap_nor_seed(count, per_passage, cap, seed):
    pool = items(count, per_passage)
    everything, drawn = draw(pool, 0, 0), draw(pool, cap, seed)
    assert len(set(ids(drawn))) == min(cap or count, count)
    assert drawn.split.held_out.tolist() == everything.split.held_out[list(map(int, ids(drawn)))].tolist()
    assert not set(drawn.split.passage[drawn.split.held_out]) & set(drawn.split.passage[~drawn.split.held_out])
    assert abs(everything.split.held_out.sum() - count / 5) <= per_passage


def test_a_capped_task_holds_out_a_fifth():
    assert draw(items(1000, 4), 50, 0).split.held_out.sum() == 10


def test_a_passage_with_most_items_stays_in_the_search():
    groups = np.array([1] * 8 + [2, 3], dtype=np.uint64)
    assert hold_out(groups, np.zeros(10, int), np.full(10, NO_SIDE, np.int8)).tolist() == [False] * 8 + [True] * 2


def test_a_shared_instruction_is_not_a_passage(load_rows):
    instruction = "Answer the question with care. " * 6
    assert (
        load_rows([{"context": f"{instruction}\nQ: {n}?", "continuation": "x"} for n in range(20)]).held_out.sum() == 4
    )


def test_one_marked_passage_is_not_split(load_rows):
    assert not load_rows([{"context": f"Passage: a\nQ: {n}?", "continuation": "x"} for n in range(20)]).held_out.any()


def test_columns_can_give_the_passages_or_the_split(load_rows):
    grouped = load_rows([{"text": f"line {n}", "passage_id": n // 4} for n in range(20)])
    assert sorted(grouped.held_out.reshape(5, 4).sum(axis=1)) == [0, 0, 0, 0, 4]
    given_split = load_rows([{"text": f"line {n}", "held_out": n < 3} for n in range(6)])
    assert given_split.held_out.tolist() == [True] * 3 + [False] * 3
