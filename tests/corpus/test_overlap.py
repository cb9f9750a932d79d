import numpy as np

from quadmix.corpus.pool import build_pool
from quadmix.execution import LocalExecutor
from quadmix.valset.load import protected_texts
from tests.corpus.samples import documents, field, index_of, rows_of, save

RUN = "one two three four five six seven eight nine ten eleven twelve thirteen"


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


def test_the_real_overlaps_with_core_are_caught_and_little_else(shared_data):
    core = protected_texts("core", eval_bundle=shared_data / "eval_bundle")
    index = index_of(shared_data / "corpus", workers=2, avoid=core, quality=[])
    pages = ["13408#0", "13427", "16168", "16289#0", "19640#0", "24001#0", "25348", "26186"]
    expected = {"speeches/state_union/1961-Kennedy#2", *(f"wikipedia/{page}" for page in pages)}
    found = {document.id for document in index.contaminated()}
    assert expected <= found and len(found) < 20
