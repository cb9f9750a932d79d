import numpy as np
import pytest

from benchmarks.plain import annotating as plain
from quadmix.annotators import similarity
from quadmix.annotators.clusters import OTHER, Centres, fit_clusters
from quadmix.annotators.similarity import Similarity
from quadmix.annotators.statistics import Statistics, statistics
from tests.annotators.topics import TOPICS, batch, documents

PIECES = ["a", "B", "word", "Éa", "éA", "ж", "Ж", "7", "_", " ", " ", "\n", "\r\n", "\t", "\u00a0", "\0", ".", "?", '"']
PIECES += ["”", ")", "。", "你", "の", "🙂", "-"]


def random_texts(count):
    random = np.random.default_rng(0)
    return ["".join(PIECES[at] for at in random.integers(len(PIECES), size=random.integers(60))) for _ in range(count)]


def test_tokens_are_those_of_the_regular_expression():
    texts = random_texts(500)
    split, expected = batch(texts), [plain.tokens(text) for text in texts]
    flat, hashes = [token for tokens in expected for token in tokens], split.tokens.hashes.tolist()
    assert np.diff(split.tokens.offsets).tolist() == list(map(len, expected))
    assert [split.spell(place) for place in range(len(flat))] == flat
    assert len(set(zip(flat, hashes, strict=True))) == len(set(flat)) == len(set(hashes))
    assert [value % 2 for value in hashes] == list(map(plain.is_word, flat))


def test_a_combining_vowel_stays_in_its_word():
    assert len(batch(["हिन्दी भाषा"]).tokens.hashes) == 2


def test_statistics_match_the_plain_version():
    texts = random_texts(500)
    for name, found in zip(Statistics().columns, statistics(batch(texts)), strict=True):
        np.testing.assert_allclose(found, [plain.statistics(text)[name] for text in texts], rtol=1e-6, err_msg=name)


def test_statistics_by_hand():
    texts = ["Buy now buy now BUY NOW", 'Menu\nHe said "it\nwraps."\n12 | 34']
    words, sentences, unrepeated = statistics(batch(texts))
    assert words.tolist() == pytest.approx([1, 5 / 10])
    assert sentences.tolist() == pytest.approx([0, 18 / 29])
    assert unrepeated.tolist() == pytest.approx([2 / 4, 1])


def test_similarity_matches_exact_counts_where_no_buckets_collide(tmp_path):
    random = np.random.default_rng(0)
    target = [" ".join(random.choice(["a", "b", "c", "?"], 20)) for _ in range(30)]
    corpus = [" ".join(random.choice(["B", "c", "d", "e", "."], random.integers(1, 40))) for _ in range(200)]
    (found,) = Similarity.to(target).fit(batch(corpus), 0, tmp_path)(batch([*corpus, "a ? a", "unseen"]))
    expected = plain.similarity(target, corpus, bucket=str, buckets=similarity.BUCKETS)
    np.testing.assert_allclose(found, [*map(expected, [*corpus, "a ? a", "unseen"])], atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_clusters_find_planted_topics_and_are_named_by_their_words(seed):
    centres = Centres(**fit_clusters(batch([row["text"] for row in documents(200, seed)]), 3, seed))
    unseen = documents(100, 9)
    *names, strange = centres(batch([*(row["text"] for row in unseen), "zzz 123"]))[0].to_pylist()
    assert len(set(names)) == 3 and strange == OTHER
    for name, row in zip(names, unseen, strict=True):
        assert len(words := set(name.split("-"))) == 3 and words <= set(TOPICS[row["topic"]])


@pytest.mark.parametrize(
    ("texts", "domains"),
    [(["only one"], 1), (["1 2", "1 2"], 1), (["same text"] * 5, 1), (["red fox", "blue whale"] * 3, 2)],
)
def test_a_corpus_with_too_few_distinct_texts_gets_fewer_clusters(texts, domains):
    assert len(set(Centres(**fit_clusters(batch(texts), 10, 0))(batch(texts))[0].to_pylist())) == domains
