import numpy as np
import pyarrow as pa
import pytest

from benchmarks.plain import indexing as plain
from quadmix.corpus.pool import build_pool
from quadmix.execution import LocalExecutor
from quadmix.overlap.matching import collect_runs, overlapping
from quadmix.valset.load import load_valset
from tests.corpus.samples import WORDS, documents, field, index_of, rows_of, save, sentence

RUN = "one two three four five six seven eight nine ten eleven twelve thirteen"


def overlaps(texts, avoid):
    return overlapping(pa.array(texts, pa.large_string()), collect_runs(avoid)).tolist()


def test_thirteen_words_match_whatever_their_case_and_punctuation():
    dressed = ["Before. " + RUN.upper().replace(" ", mark) + "!" for mark in (", ", "\n", "\xa0", "” “", "—")]
    near = [RUN.removeprefix("one "), RUN.replace("six", "sax"), RUN + "th", ""]
    assert overlaps([RUN, *dressed, *near], [f"So {RUN}?"]) == [True] * 6 + [False] * 4
    assert overlaps([RUN[:30], RUN[30:]], [RUN]) == [False, False]
    assert overlaps([RUN], [RUN[:33], RUN[33:]]) == [False]


def test_text_without_spaces_is_matched_by_character():
    poem = "床前明月光，疑是地上霜。举头望明月，低头思故乡。"
    assert overlaps([f"李白写道{poem}", poem[:12]], [poem]) == [True, False]


@pytest.mark.parametrize(
    "text", [" ".join(map(str, range(40))), "( [ { < " * 20, "a b " * 20, "row 1 2 3 col 4 5 6 " * 5]
)
def test_counting_and_symbols_are_no_evidence(text):
    assert overlaps([text], [text]) == [False]


def test_a_shared_instruction_is_no_evidence_but_a_shared_passage_is():
    random = np.random.default_rng(0)
    passage, questions = sentence(random, 80), [sentence(random, 20) for _ in range(300)]
    avoid = [f"{RUN}: {text}" for text in questions[:150]] + [f"{passage} {text}" for text in questions[150:]]
    assert overlaps([RUN, questions[0], passage[100:200]], avoid) == [False, True, True]


@pytest.mark.parametrize("seed", range(5))
def test_overlaps_match_the_plain_version(seed):
    random = np.random.default_rng(seed)
    words = [*WORDS[:10], "Élan", "naïve", "слово", "你", "好", "🙂", "7", "42", "x1", "a" * 70]
    gaps = [" ", " ", ", ", "\n", "’", "\xa0", "。"]

    def spell(chosen):
        return "".join(random.choice([word, word.title()], p=[0.9, 0.1]) + random.choice(gaps) for word in chosen)

    items = [random.choice(words, random.integers(30)).tolist() for _ in range(60)]
    texts = [
        spell(items[random.integers(60)][random.integers(9) :] + items[number][:3]).strip() for number in range(60)
    ]
    avoid = [spell(item) for item in items[:40]]
    expected = [plain.overlaps(text, plain.runs_to_avoid(avoid)) for text in texts]
    assert overlaps(texts, avoid) == expected and 0 < sum(expected) < 60


def test_contaminated_documents_are_listed_and_in_no_table_count_or_pool(tmp_path, small_parts):
    rows = documents(200)
    for row in (0, 41, 199):
        rows[row] |= {"text": f"{row}: {RUN}", "source": "leaked", "score": None}
    path = save(tmp_path / "a.jsonl", rows)
    index = index_of(path, workers=2, avoid=[RUN])
    clean = [row for row in rows if row["source"] != "leaked"]
    assert index.contaminated() == [(str(path), row, rows[row]["id"]) for row in (0, 41, 199)]
    assert rows_of(index) == clean and index.domains == ("books", "code", "web")
    assert index.domain_tokens.tolist() == np.bincount(field(index, "domain"), field(index, "tokens")).tolist()
    assert (index.missing_scores.tolist(), index.contaminated_documents, index.empty_documents) == ([0], 3, 0)
    assert len(build_pool(index, tmp_path / "pool", LocalExecutor(1), start=0, stop=1, seed=0).table) == 197
    assert rows_of(index_of(path)) == rows


def test_the_real_overlaps_with_core_are_caught_and_nothing_else(shared_data):
    core = load_valset("core", eval_bundle=shared_data / "eval_bundle", cap=0)
    index = index_of(shared_data / "corpus", workers=2, avoid=core.texts(), quality=[])
    pages = ["13408#0", "13427", "16168", "16289#0", "19640#0", "24001#0", "25348", "26186"]
    expected = {"speeches/state_union/1961-Kennedy#2", *(f"wikipedia/{page}" for page in pages)}
    assert {document.id for document in index.contaminated()} == expected
