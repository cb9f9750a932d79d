import pickle
import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from benchmarks.plain import duplicates as plain
from quadmix.corpus.describe import describe_corpus
from quadmix.corpus.duplicates import buckets, find, hashes, partitions, rates
from quadmix.corpus.index import index_corpus
from quadmix.corpus.pool import build_pool
from quadmix.execution import LocalExecutor
from tests.corpus.samples import WORDS, domains, field, rows_of, save, sentence

SCRIPTS = {
    "Latin": (WORDS, " "),
    "Cyrillic": ([first + vowel + last for first in "бвгдклм" for vowel in "аеиоу" for last in "нпрст"], " "),
    "Chinese": ([chr(0x4E00 + number) for number in range(500)], ""),
    "Thai": ([first + vowel + last for first in "กขคงจชด" for vowel in "าะอ" for last in "นมยรล"], ""),
}


@pytest.fixture
def small_spans(monkeypatch, small_parts):
    """Makes a few hundred documents take several jobs in every round."""
    monkeypatch.setattr(find, "SPAN_ROWS", 160)


class Pickling(LocalExecutor):
    """Jobs travel as they do to a cluster."""

    def map(self, function, jobs):
        return super().map(lambda job: pickle.loads(pickle.dumps(function))(pickle.loads(pickle.dumps(job))), jobs)


def index_of(folder, dedup, quality=("score", "@copies"), executor=None, avoid=()):
    spec = describe_corpus(folder, domain="source", quality=quality)
    return index_corpus(spec, executor or LocalExecutor(1), avoid=avoid, dedup=dedup)


def corpus(folder, texts, shards=3, **columns):
    columns = {"id": range(len(texts)), "source": ["web"] * len(texts), "score": [1.0] * len(texts)} | columns
    rows = [dict(zip(["text", *columns], row, strict=True)) for row in zip(texts, *columns.values(), strict=True)]
    for number, share in enumerate(np.array_split(np.arange(len(rows)), shards)):
        save(folder / f"{number}.{('parquet', 'jsonl', 'jsonl.gz')[number % 3]}", [rows[row] for row in share])
    return rows


def ids(index):
    return [row["id"] for row in rows_of(index)]


def edited(random, words, count, vocabulary=WORDS):
    words = list(words)
    for position in random.choice(len(words), count, replace=False):
        words[position] = random.choice(vocabulary)
    return words


def as_texts(texts):
    return pa.array(texts, pa.large_string())


def test_the_hash_is_murmur3_and_depends_on_the_text_alone():
    random = np.random.default_rng(0)
    texts = ["The quick brown fox jumps over the lazy dog", *(sentence(random, 20)[:size] for size in range(70))]
    texts += ["a\0", "a\0\0", "é你🙂" * 9]
    found = hashes.text_hashes(as_texts(["before", *texts])[1:]).T.tolist()
    assert found[0] == [0xE34BBC7BBC071B6C, 0x7A433CA9C49A9347]  # the published value
    assert found == [hashes.text_hashes(as_texts([text]))[:, 0].tolist() for text in texts]
    flipped = ["x" * at + "y" + "x" * (size - at - 1) for size in range(50) for at in range(size)]
    assert all(len(set(half)) == len(flipped) for half in hashes.text_hashes(as_texts(flipped)).tolist())


def test_hashes_that_agree_in_one_half_are_not_copies():
    positions, counts = buckets.identical(np.array([[7, 1, 0], [7, 2, 1], [8, 1, 2], [7, 1, 3]], np.uint64))
    assert (positions.tolist(), counts.tolist()) == ([0, 3], [2, -2])


@pytest.mark.parametrize("seed", range(3))
def test_exact_agrees_with_a_dictionary(tmp_path, small_spans, seed):
    random = np.random.default_rng(seed)
    distinct = ["", *(sentence(random, random.integers(1, 12)) for _ in range(200))]
    texts = [distinct[int(200 * draw**2)] for draw in random.random(400)]
    scores = [None if draw < 0.3 else float(draw) for draw in random.random(400)]
    rows = corpus(tmp_path, texts, score=scores, source=random.choice(["web", "code"], 400).tolist())
    copies = plain.exact(texts, [score is None for score in scores])

    index = index_of(tmp_path, "exact", ("@copies:low", "score"), Pickling(1 + seed))
    assert ids(index) == list(copies)
    assert (-field(index, "scores")[:, 0]).tolist() == list(copies.values())
    assert domains(index) == [rows[row]["source"] for row in copies]
    assert index.domain_documents.tolist() == np.bincount(field(index, "domain")).tolist()
    assert index.domain_tokens.tolist() == np.bincount(field(index, "domain"), field(index, "tokens")).tolist()
    assert index.missing_scores.tolist() == [0, sum(scores[row] is None for row in copies)]
    assert (index.empty_documents, index.duplicate_documents) == (texts.count(""), sum(copies.values()) - len(copies))

    every = index_of(tmp_path, "off")
    assert field(every, "scores")[:, 1].tolist() == [texts.count(text) for text in texts if text]
    assert every.duplicate_documents == 0 and every.fingerprint != index_of(tmp_path, "exact").fingerprint


def test_no_text_is_in_two_pools(tmp_path):
    random = np.random.default_rng(0)
    corpus(tmp_path / "corpus", [sentence(random, 9) for _ in range(20)] * 10)
    index = index_of(tmp_path / "corpus", "exact")
    pools = [
        build_pool(index, tmp_path / str(at), LocalExecutor(1), start=at, stop=at + 0.5, seed=0) for at in (0, 0.5)
    ]
    texts = [tokens.tobytes() for pool in pools for tokens in np.split(pool.tokens, pool.offsets[1:-1])]
    assert len(texts) == len(set(texts)) == 20


def test_a_domain_of_nothing_but_copies_is_named(tmp_path, caplog):
    corpus(tmp_path, ["one", "two", "two", "one"], 2, source=["web", "web", "mirror", "mirror"])
    index = index_of(tmp_path, "exact")
    assert index.domains == ("web",) and domains(index) == ["web", "web"] and "mirror" in caplog.text
    assert rates.duplicate_rates(index, LocalExecutor(1))["domains"]["mirror"]["exact"] == 1


def test_a_contaminated_document_is_nobodys_copy(tmp_path):
    random = np.random.default_rng(0)
    page, item = sentence(random, 400), sentence(random, 20)
    corpus(tmp_path, [f"{page} {item}", f"{page} {item}", page, page + " end"], 2)
    index = index_of(tmp_path, "near", avoid=[item])
    assert ids(index) == [2] and field(index, "scores")[:, 1].tolist() == [2]
    assert (index.contaminated_documents, index.duplicate_documents, index.empty_documents) == (2, 1, 0)
    assert ids(index_of(tmp_path, "near")) == [0]


@pytest.mark.parametrize("script", SCRIPTS)
def test_near_finds_the_similar_pairs_and_no_others(tmp_path, script):
    (vocabulary, space), random = SCRIPTS[script], np.random.default_rng(1)
    originals = [random.choice(vocabulary, random.integers(70, 300)).tolist() for _ in range(300)]
    variants = [
        edited(random, words, len(words) // (11 if number % 2 else 65), vocabulary)
        for number, words in enumerate(originals)
    ]
    similarity = np.array([plain.jaccard(*pair) for pair in zip(originals, variants, strict=True)])
    corpus(tmp_path, [space.join(words) for words in originals + variants])
    kept = np.isin(np.arange(600), ids(index_of(tmp_path, "near")))
    assert kept[:300].all() and min((similarity >= 0.85).sum(), (similarity < 0.5).sum()) > 50
    assert kept[300:][similarity >= 0.85].mean() < 0.05 and kept[300:][similarity < 0.5].all()


@pytest.mark.parametrize("words", [12, 60, 600])
def test_signatures_agree_as_often_as_independent_permutations_would(words):
    random = np.random.default_rng(words)
    pages = [random.choice(WORDS, words + words // 4).tolist() for _ in range(400)]
    one, other = (hashes.signatures(as_texts([" ".join(page[:end]) for page in pages])) for end in (words, None))
    expected = plain.jaccard(pages[0][:words], pages[0])
    agreement = (one == other).mean(axis=1)
    assert agreement.mean() == pytest.approx(expected, abs=0.008)
    assert agreement.std() == pytest.approx(np.sqrt(expected * (1 - expected) / hashes.PERMUTATIONS), rel=0.15)


def test_near_ignores_case_and_punctuation_but_keeps_short_texts_apart(tmp_path):
    line = "It was the best of times, it was the worst of times."
    corpus(tmp_path, [line, re.sub(r"\W+", "\n", line.upper()), "...", "!!!", "a b", "a c", "a b"])
    assert ids(index_of(tmp_path, "near")) == [0, 2, 3, 4, 5]


def test_a_chain_of_small_edits_does_not_join_its_ends(tmp_path, small_spans):
    words = np.random.default_rng(0).choice(WORDS, 1000).tolist()
    windows = [words[start : start + 200] for start in range(0, 800, 10)]
    corpus(tmp_path, [" ".join(window) for window in windows])
    index = index_of(tmp_path, "near")
    kept = ids(index)
    assert all(max(plain.jaccard(window, windows[row]) for row in kept) > 0.6 for window in windows)
    assert min(np.diff(kept)) > 1 and field(index, "scores")[:, 1].sum() == len(windows)


def test_boilerplate_joins_nothing_and_a_large_family_becomes_its_best_scored_member(tmp_path, small_spans):
    random = np.random.default_rng(0)
    frame, page = sentence(random, 130), random.choice(WORDS, 300)
    family = [" ".join(edited(random, page, 1)) for _ in range(200)]
    texts = [f"{frame} {sentence(random, 70)}" for _ in range(200)] + family + family[:50]
    corpus(tmp_path, texts, score=[1.0] * 200 + [None] * 120 + [1.0] * 130)
    index = index_of(tmp_path, "near", executor=Pickling(2))
    assert ids(index) == [*range(200), 320] and field(index, "scores")[-1, 1] == 250


def test_a_bucket_gives_pairs_in_proportion_to_its_size():
    def pairs(size):
        records = np.stack([np.full(size, 9), np.arange(size)[::-1]], axis=1).astype(np.uint64)
        return Counter(zip(*(side.tolist() for side in buckets.candidate_pairs(records)), strict=True))

    assert pairs(5) == Counter((later, earlier) for later in range(5) for earlier in range(later))
    assert pairs(1000).total() < 4000


def near_corpus(folder, count=150, seed=0):
    """A fifth of web are near copies and a tenth are exact ones. Books has none."""
    random = np.random.default_rng(seed)
    pages = [sentence(random, 50) for _ in range(count * 17 // 10)]
    texts = pages + [page + " more" for page in pages[: count // 5]] + pages[: count // 10]
    sources = ["web"] * (count * 7 // 10) + ["books"] * count + ["web"] * (count * 3 // 10)
    order = random.permutation(len(texts))
    corpus(folder, [texts[row] for row in order], source=[sources[row] for row in order])


def test_a_killed_pass_resumes_and_added_shards_reuse_the_signatures(tmp_path, small_spans, monkeypatch):
    near_corpus(tmp_path / "whole")
    expected, written, write = ids(index_of(tmp_path / "whole", "near")), [], partitions.write

    def dying(path, *arguments):
        write(path, *arguments)
        written.append(path)
        if path.name in ("hashes-1", "groups-0", "bands-1", "candidates-3", "pairs-0"):
            raise KeyboardInterrupt

    near_corpus(tmp_path / "killed")
    with monkeypatch.context() as patch:
        patch.setattr(partitions, "write", dying)
        for _ in range(5):
            with pytest.raises(KeyboardInterrupt):
                index_of(tmp_path / "killed", "near")
        index = index_of(tmp_path / "killed", "near")
    assert ids(index) == expected and len(written) == len(set(written))
    assert not (index.copies.folder / "work").exists()

    signed, signatures = [], hashes.signatures
    monkeypatch.setattr(hashes, "signatures", lambda texts: (signed.extend(texts.to_pylist()), signatures(texts))[1])
    index.copies.file(1).write_bytes(b"")
    assert ids(index_of(tmp_path / "killed", "near")) == expected and not signed
    save(tmp_path / "killed" / "new.jsonl", [rows_of(index)[0] | {"id": -1}])
    assert ids(index_of(tmp_path / "killed", "near")) == expected and len(signed) == 1


@pytest.mark.parametrize("dedup", ["off", "exact", "near"])
def test_rates_are_the_same_in_every_mode(tmp_path, dedup):
    near_corpus(tmp_path)
    found = rates.duplicate_rates(index_of(tmp_path, dedup, ["score"]), LocalExecutor(1))
    assert found["domains"]["web"] == {"documents": 150, "exact": 0.1, "near": 0.2}
    assert found["domains"]["books"] == {"documents": 150, "exact": 0, "near": 0}
    assert (found["left_out"], found["near_is_estimated"]) == ({"off": 0, "exact": 15, "near": 45}[dedup], False)


def test_the_estimate_is_unbiased_where_a_sample_alone_would_miss_most_copies(tmp_path, monkeypatch):
    monkeypatch.setattr(rates, "COUNTED_DOCUMENTS", 0)
    near_corpus(tmp_path, 1500)
    index = index_of(tmp_path, "exact")
    for size, error in ((10**6, 1e-9), (600, 0.07)):
        monkeypatch.setattr(rates, "SAMPLE_DOCUMENTS", size)
        found = rates.duplicate_rates(index, Pickling(1))
        assert found["near_is_estimated"] and found["domains"]["books"]["near"] == 0
        assert found["domains"]["web"]["near"] == pytest.approx(0.2, abs=error)
