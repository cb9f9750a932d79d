from itertools import pairwise

import numpy as np
import pyarrow.parquet as pq
import pytest

import quadmix
from benchmarks.plain import annotating as plain
from quadmix.annotators import value
from quadmix.config.defaults import TOKENIZER
from quadmix.errors import QuadmixError
from quadmix.valset.load import load_uncapped
from tests.annotators.topics import documents, sentence
from tests.corpus.samples import save

WORDS = 40


def flat(texts):
    return np.concatenate(texts).astype(np.uint16), np.cumsum([0, *map(len, texts)])


def as_features(weights):
    target = np.zeros(value.BIGRAMS + WORDS)
    for gram, weight in weights.items():
        target[value.BIGRAMS + gram[0] if len(gram) == 1 else value._bigram(*np.uint64(gram))] = weight
    return target


@pytest.mark.parametrize("seed", range(3))
def test_values_are_those_of_the_plain_version(seed):
    random = np.random.default_rng(seed)
    texts = [random.integers(random.integers(2, WORDS), size=random.integers(0, 90)).tolist() for _ in range(120)]
    items = random.integers(WORDS, size=50).tolist()
    weights = {gram: random.random() for gram in [*zip(items), *pairwise(items)]}
    fitted = value.fit_table(as_features(weights), *flat(texts[:100]))
    found = value.values(fitted["table"], fitted["average"].item(), *flat(texts))
    assert found == pytest.approx(list(map(plain.value(weights, texts[:100]), texts)), rel=1e-4)


def test_what_the_selection_lacks_is_worth_most_and_repeats_are_worth_less():
    sample = [[0] * 50 + [1] * 50] * 50
    fitted = value.fit_table(as_features({(1,): 0.5, (2,): 0.25, (3,): 0.25}), *flat(sample))
    texts = [[0, 0], [1, 1], [2, 2], [2, 3]]
    assert (np.diff(value.values(fitted["table"], 0.0, *flat(texts))) > 0).all()


def test_version_1_of_the_saved_table_keeps_its_layout():
    assert value._features(np.array([5, 50_000, 5], np.uint16)).tolist() == [524293, 574288, 524293, 97302, 317185]


def test_a_task_of_labels_is_valued_by_its_contexts(tmp_path):
    random = np.random.default_rng(0)
    items = [{"context": sentence(random, "space", 30), "continuation": " yes" if n % 2 else " no"} for n in range(60)]
    corpus = save(tmp_path / "a.jsonl", [*documents(90), {"text": "Well, yes no yes no. " * 30, "topic": "labels"}])
    quadmix.annotate(corpus, tmp_path / "out", val_set=save(tmp_path / "target.jsonl", items), domains=0)
    table = pq.read_table(tmp_path / "out").sort_by([("target_value", "descending")])
    topics = table["topic"].to_pylist()
    assert set(topics[: topics.count("space")]) == {"space"} and topics[-1] == "labels"


def test_a_large_task_does_not_drown_a_small_one(tmp_path, monkeypatch):
    monkeypatch.setattr(value, "TASK_ITEMS", 2)
    rows = [{"task": "large", "text": f"{n} cat"} for n in range(8)] + [{"task": "small", "text": "A dog"}]
    valset = load_uncapped(save(tmp_path / "target.jsonl", rows), tokenizer=TOKENIZER)
    weights = value.Value.to(valset, TOKENIZER).target[value.BIGRAMS :]
    assert sorted(weights[weights > 0]) == pytest.approx([1 / 3, 2 / 3])


def test_like_refuses_a_tokenizer_that_has_changed(tmp_path):
    from benchmarks.studies.planted import write_planted

    options = write_planted(tmp_path / "a", documents=60)
    given = {name: options[name] for name in ("val_set", "tokenizer")}
    first = quadmix.annotate(options["corpus"], tmp_path / "first", domains=0, **given)
    again = quadmix.annotate(options["corpus"], tmp_path / "again", like=first.path)
    assert pq.read_table(again.path) == pq.read_table(first.path)
    (tmp_path / "a" / "tokenizer.json").unlink()
    write_planted(tmp_path / "b", seed=1, documents=60)
    (tmp_path / "b" / "tokenizer.json").rename(tmp_path / "a" / "tokenizer.json")
    with pytest.raises(QuadmixError, match="its value would differ"):
        quadmix.annotate(options["corpus"], tmp_path / "other", like=first.path)
