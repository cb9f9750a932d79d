"""No held-out item shares 13 words with an item of the search, templates apart."""

from collections import Counter
from random import Random

import numpy as np
import pytest

from quadmix.config.commands import RunConfig
from quadmix.experiment.plan import scale_for
from quadmix.experiment.target import load_target
from quadmix.valset.draw import draw
from quadmix.valset.items import pair
from quadmix.valset.load import load_valset
from tests.valset.samples import write_jsonl


def words(seed, count):
    random = Random(seed)
    return " ".join("".join(random.choices("abcdefghij", k=5)) for _ in range(count))


def variants(stories, each, opening=""):
    """As in SVAMP: one story is asked about in several ways, with other words around it."""
    return [
        f"{opening}{words(f'{story}/{n}', 2)} {words(story, 20)} {words(f'{n}?{story}', 6)}"
        for n in range(each)
        for story in range(stories)
    ]


def split_of(texts, cap=0, **columns):
    items = [pair(text, None, str(n))._replace(id=str(n)) for n, text in enumerate(texts)]
    items = [item._replace(**{name: values[n] for name, values in columns.items()}) for n, item in enumerate(items)]
    drawn = draw(items, cap, 0)
    return drawn.split.take(np.argsort([int(item.id) for item in drawn.items]))


def ngrams(text):
    tokens = text.split()
    return {" ".join(tokens[at : at + 13]) for at in range(len(tokens) - 12)}


def leaks(texts, split):
    searched = set().union(*(ngrams(texts[n]) for n in np.flatnonzero(~split.held_out & ~split.excluded)))
    return sum(bool(ngrams(texts[n]) & searched) for n in np.flatnonzero(split.held_out))


@pytest.mark.parametrize(("stories", "each"), [(75, 4), (10, 3), (20, 15)])
def test_variants_of_a_story_stay_on_one_side_and_are_one_passage(stories, each):
    split = split_of(texts := variants(stories, each))
    assert leaks(texts, split) == 0 and not split.excluded.any()
    assert split.held_out.sum() == len(texts) / 5 and len(set(split.passage)) == stories


@pytest.mark.parametrize("seed", range(8))
def test_any_texts_split_without_a_leak_however_the_ngrams_are_batched(seed, monkeypatch):
    random = Random(seed)
    pieces = [words(n, random.randint(5, 30)) for n in range(random.choice([150, 400, 2000]))]
    texts = [" ".join(random.sample(pieces, 2)) for _ in range(150)]
    split = split_of(texts, task=(tasks := random.choices("ab", k=150)))
    assert leaks(texts, split) == 0 and 15 < split.held_out.sum() < 45
    monkeypatch.setattr("quadmix.valset.split._BATCH_CHARACTERS", 3000)
    monkeypatch.setattr("quadmix.valset.split._RECORDS_AT_ONCE", 500)
    assert np.array_equal(split_of(texts, task=tasks), split)


def test_a_group_has_one_side_in_every_task_and_each_task_holds_out_a_fifth():
    texts, tasks = variants(50, 3), np.array(["small"] * 10 + ["large"] * 140)
    split = split_of(texts, task=tasks.tolist())
    assert leaks(texts, split) == 0 and not split.excluded.any()
    assert split.held_out[:10].sum() == 2 and split.held_out[10:].sum() == 28


@pytest.mark.parametrize("count", [20, 60, 400])
@pytest.mark.parametrize("length", [15, 80])
def test_an_instruction_joins_no_items(count, length):
    openings = ["What is", "What did", "Who is", "How many"]
    texts = [f"{words('rule', length)} {openings[n % 4]} {words(n, 8)}" for n in range(count)]
    split = split_of([*texts[1:], words(0, 20)])
    assert split.held_out.sum() == count / 5 and len(set(split.passage)) == count and not split.excluded.any()


def test_stories_are_grouped_under_an_instruction():
    split = split_of(variants(20, 3, opening=words("rule", 20) + " "))
    assert sorted(Counter(split.passage).values()) == [3] * 20


def test_a_template_with_slots_leaves_both_sides_whole():
    random = Random(0)
    texts = [" ".join(f"{words(slot, 12)} w{random.randrange(20)}x" for slot in range(3)) for _ in range(300)]
    split = split_of(texts)
    assert 50 <= split.held_out.sum() <= 70 and split.excluded.sum() < 30


def test_a_long_passage_is_no_template_though_a_fifth_of_the_items_have_it():
    texts = [f"{words(n % 5, 80)} {words(f'{n}?', 8)}" for n in range(100)]
    split = split_of(texts)
    assert leaks(texts, split) == 0 and split.held_out.sum() == 20


def test_a_chain_of_windows_is_split_and_the_search_loses_what_overlaps():
    book = words("book", 4000).split()
    texts = [" ".join(book[at : at + 40]) for at in range(0, 3960, 20)]
    split = split_of(texts)
    assert leaks(texts, split) == 0 and split.held_out.sum() == 40 and 0 < split.excluded.sum() <= 80


def test_given_sides_stay_and_the_search_loses_what_overlaps_them():
    texts, given = variants(20, 3), [n < 4 for n in range(60)]
    split = split_of(texts, held_out=given)
    assert split.held_out.tolist() == given and np.flatnonzero(split.excluded).tolist() == [
        *range(20, 24),
        *range(40, 44),
    ]
    assert not split_of(texts, cap=30, held_out=given).excluded.any()


def test_joined_sets_are_kept_apart_whatever_the_cap_and_all_clean_ids_are_listed(tmp_path):
    texts = variants(60, 2)
    files = [write_jsonl(tmp_path / f"{n}.jsonl", [{"text": text} for text in texts[n * 60 :][:60]]) for n in range(2)]
    whole = load_valset(files)
    assert leaks(texts, whole) == 0 and whole.held_out.sum() == 24 and len(set(whole.passage)) == 60
    settings = RunConfig(val_set=files, num_samples_per_task=20)
    target = load_target(settings, scale_for(settings, "cpu"))
    assert len(target.held_out) == 8 and target.clean_ids == whole.item_id[whole.held_out].tolist()
    assert set(target.search.ids()) <= set(whole.item_id[whole.side(held_out=False)])
