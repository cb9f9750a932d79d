"""General text: which documents are reserved, and the passages that are scored."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.studies.planted import write_planted
from quadmix.config.presets import preset
from quadmix.corpus.describe import describe_corpus
from quadmix.corpus.index import index_corpus
from quadmix.execution import LocalExecutor
from quadmix.experiment.folder import RunFolder
from quadmix.experiment.general import open_reserve
from quadmix.experiment.trials import Engine, TrialRunner, _select
from quadmix.proxy.backend import ProxySpec
from quadmix.search.limits import ShareLimits
from quadmix.search.space import Space


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    options = write_planted(tmp_path_factory.mktemp("planted"), documents=400)
    return pq.read_table(options["corpus"])["text"].to_pylist(), options["tokenizer"]


def runner_of(folder, planted, sizes):
    """Over two shards, with `sizes` documents in each domain."""
    domain = np.random.default_rng(0).permutation(np.repeat([f"d{n:03}" for n in range(len(sizes))], sizes))
    table = pa.table({"text": [f"{planted[0][n % 400]} {n}" for n in range(len(domain))], "domain": domain})
    (folder / "corpus").mkdir()
    for name, part in (("a", table[:30]), ("b", table[30:])):
        pq.write_table(part, folder / "corpus" / f"{name}.parquet")
    index = index_corpus(describe_corpus(folder / "corpus", domain="domain"), LocalExecutor(1), tokenizer=planted[1])
    return TrialRunner(index, int(index.domain_tokens.sum()), 0, RunFolder(folder), LocalExecutor(1), Engine("cpu"))


def test_no_proxy_gets_a_reserved_document_and_small_domains_keep_theirs(tmp_path, planted):
    runner = runner_of(tmp_path, planted, [5, 30, 100, 1000])
    index, documents, pool = runner.index, runner.reserve.documents, runner.pool("all", (0, 1))
    supply = index.domain_tokens / runner.budget
    space = Space(index.domains, (), supply, ShareLimits.parse((), (), index.domains, supply * 4), 4.0)
    proxy = ProxySpec("tiny", *preset("tiny"), 1000)
    copies = _select(runner.trial(space.recipe(space.natural()), 0, proxy, pool, (0, 1), [])).copies
    reserved = np.isin(pool.table.key, documents.passage)
    assert np.array_equal(copies == 0, reserved)
    assert np.bincount(pool.table.domain[reserved]).tolist() == [0, 2, 8, 20]
    assert (np.bincount(pool.table.domain, pool.table.tokens * reserved) <= index.domain_tokens / 10).all()
    spans = np.split(documents.tokens, documents.offsets[1:-1])
    for key, span, task in zip(documents.passage, spans, documents.task, strict=True):
        (at,) = np.flatnonzero(pool.table.key == key)
        assert span.tobytes() in pool.tokens[pool.offsets[at] : pool.offsets[at + 1]].tobytes()
        assert documents.tasks[task] == index.domains[pool.table.domain[at]]
    next((tmp_path / "pools" / "general").iterdir()).write_bytes(b"damaged")
    seeds = [open_reserve(index, tmp_path / "pools" / "general", runner.executor, seed) for seed in (0, 1)]
    assert seeds[0].keys == runner.reserve.keys != seeds[1].keys


@pytest.mark.parametrize("sizes", [[30, 100, 1000], [24] * 500])
def test_the_parts_share_no_document_and_keep_to_their_size_and_the_domains_shares(tmp_path, planted, sizes):
    runner = runner_of(tmp_path, planted, sizes)
    tokens = dict(zip(runner.index.domains, runner.index.domain_tokens, strict=True))
    for scored, context in ((32_000, 128), (None, 48)):
        search, verdict = (runner.reserve.part(held_out, scored, context) for held_out in (False, True))
        assert not set(search.valset.passage) & set(verdict.valset.passage)
        for part in (search, verdict):
            valset, shares = part.valset, np.array([tokens[name] for name in part.valset.tasks])
            assert np.bincount(part.valset.task, part.weights) == pytest.approx(shares / shares.sum())
            assert len(shares) > 0.9 * len(sizes)
            assert np.diff(valset.offsets).max() <= context and valset.scored_counts().min() > 0
            assert not valset.scored[valset.offsets[:-1]].any()
            assert scored is None or valset.scored.sum() < 4400


def test_a_corpus_of_tiny_domains_has_no_general_text(tmp_path, planted):
    runner = runner_of(tmp_path, planted, [15] * 4)
    assert runner.reserve.keys == () and runner.reserve.part(True, None, 128) is None
    assert open_reserve(runner.index, tmp_path / "pools" / "general", runner.executor, 0).keys == ()
