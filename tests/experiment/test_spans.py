"""What a run scores of each task by default."""

import json
import re
from dataclasses import replace
from functools import cache
from random import Random

import numpy as np
import pytest

import quadmix
from quadmix.config.commands import RunConfig
from quadmix.experiment.plan import scale_for
from quadmix.experiment.target import load_target
from quadmix.tokenizer import load_tokenizer
from quadmix.valset.load import load_valset
from quadmix.valset.spans import choose_spans

WORDS = [a + b for a in ("sun", "rain", "fire", "snow", "sea", "moon") for b in ("", "light", "fall", "bird", "wood")]
INSTRUCTION = "Read this and decide what holds.\nPassage:"


@cache
def vocabulary():
    """Words of one token each."""
    texts = (load_tokenizer().text(np.array([token])) for token in range(2000, 5000))
    return [text[1:] for text in texts if re.fullmatch(" [a-z]{4,}", text)]


def words(seed, count=12):
    return " ".join(Random(str(seed)).choices(vocabulary(), k=count))


def rows(answer, count=60, length=12, **more):
    return [
        {"context": f"{INSTRUCTION} {words(n, length)}\nAnswer:", "continuation": answer(n)} | more
        for n in range(count)
    ]


def yes_or_no(n):
    return ("yes", "no")[n % 2]


def open_answer(n):
    return words(f"answer {n}", 4)


def scored_texts(valset, tokenizer):
    pieces = (np.split(values, valset.offsets[1:-1]) for values in (valset.tokens, valset.scored))
    return {name: tokenizer.text(own[mask]) for name, own, mask in zip(valset.ids(), *pieces, strict=True)}


@pytest.fixture
def write(tmp_path):
    def write(rows):
        (tmp_path / "mine.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return tmp_path / "mine.jsonl"

    return write


def target_of(path, scored_tokens=32_000, **options):
    config = RunConfig(val_set=path, quick=True, **options)
    return load_target(config, replace(scale_for(config, "cpu"), scored_tokens=scored_tokens))


@pytest.mark.parametrize(
    ("answer", "count", "span"),
    [
        (yes_or_no, 20, "context"),
        (lambda n: "maybe" if n < 2 else yes_or_no(n), 40, "context"),
        (lambda n: WORDS[n % 30], 150, "context"),  # many classes
        (lambda n: "ABCDEFGHIJKLMNOPQRSTUVWXYZ"[n % 26], 30, "context"),
        (lambda n: f"${n * 37:,}.50", 60, "context"),
        (open_answer, 60, "answer"),
        (lambda n: open_answer(n // 2), 60, "answer"),  # twins share an answer
        (lambda n: f"{n} {open_answer(n)}", 60, "answer"),
        (lambda n: WORDS[n % 30] if n < 150 else open_answer(n), 160, "answer"),  # common answers, and rare ones
    ],
)
def test_only_labels_and_numbers_give_way_to_the_context(write, answer, count, span):
    assert choose_spans(load_valset(write(rows(answer, count)))).names == {"mine": span}


def test_a_context_is_scored_without_its_template_in_both_parts(write, tokenizer):
    target = target_of(write(rows(yes_or_no)))
    texts = scored_texts(target.search, tokenizer) | scored_texts(target.held_out, tokenizer)
    assert len(texts) == 60 and list(target.strategies) == ["auto", "continuation"]
    for name, text in texts.items():
        own = words(int(name.removeprefix("mine/")) - 1)
        assert text.strip() == own


def test_a_passage_with_many_questions_is_no_template(write, tokenizer):
    items = [
        {"passage": words(n % 4, 30), "question": words(-n - 1, 4), "answer": yes_or_no(n // 4)} for n in range(40)
    ]
    tokens, mask = choose_spans(load_valset(write(items))).documents["mine/1"]
    assert words(0, 30)[10:] in tokenizer.text(tokens[mask])


@pytest.mark.parametrize(("answer", "span"), [(str, "context and solution"), (open_answer, "answer and solution")])
def test_a_worked_solution_is_scored_where_a_row_has_one(write, tokenizer, answer, span):
    items = [row | {"chain_of_thought": f"Add {n} eggs." * (n % 2)} for n, row in enumerate(rows(answer))]
    target = target_of(path := write(items))
    texts = scored_texts(target.search, tokenizer) | scored_texts(target.held_out, tokenizer)
    assert target.spans == {"mine": span}
    assert all(texts[f"mine/{n + 1}"].endswith(f"Add {n} eggs.") == n % 2 for n in range(60))
    assert scored_texts(load_valset(path), tokenizer)["mine/2"] == " " + answer(1)


@pytest.mark.parametrize("form", ["valset", "pt", "parquet"])
def test_a_built_set_keeps_its_mask_and_its_solutions(write, tmp_path, form):
    source = load_valset(path := write(rows(str, rationale="Count them.")))
    quadmix.build_valset(path, output_dir=tmp_path / "built", format=form)
    built = load_valset(next((tmp_path / "built").glob(f"*.{form}")))
    assert np.array_equal(built.scored, source.scored) and set(built.solution) == {"Count them."}


@pytest.mark.parametrize(("strategy", "span"), [("continuation", "answer"), ("whole", "text")])
def test_a_given_strategy_keeps_the_sets_mask(write, strategy, span):
    target = target_of(path := write(rows(yes_or_no, explanation="It says so.")), strategy=strategy)
    plain = load_valset(path, strategy=strategy)
    assert target.spans == {"mine": span}
    assert target.search.fingerprint() == plain.take(plain.side(held_out=False)).fingerprint()


def test_the_cap_does_not_change_a_span(write):
    path = write(rows(lambda n: WORDS[n % 30], 150, task="classes") + rows(open_answer, task="open")[::-1])
    assert target_of(path, num_samples_per_task=20).spans == {"classes": "context", "open": "answer"}


def test_long_contexts_are_sampled_throughout_and_keep_to_the_block_and_the_budget(write, tokenizer):
    items = [{"context": f"{words(n, 150)} {words(-n - 1, 150).upper()}", "answer": yes_or_no(n)} for n in range(100)]
    target = target_of(path := write(items), scored_tokens=2000)
    for part in (target.search, target.held_out):
        assert np.diff(part.offsets).max() <= 128 and not part.scored[part.offsets[:-1]].any()
        assert set(part.scored_counts()) == {20}
    texts = scored_texts(target.search, tokenizer).values()
    assert sum(map(str.islower, texts)) > 10 and sum(map(str.isupper, texts)) > 10
    assert target_of(path, scored_tokens=2000).search.fingerprint() == target.search.fingerprint()
    assert target_of(path, scored_tokens=400).cap == 50
