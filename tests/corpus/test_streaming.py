"""Remote corpora: what is fetched, in how many requests, and from which commit."""

import io
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import quadmix
from quadmix.config.commands import RunConfig
from quadmix.corpus.damage import without_bad_shards
from quadmix.corpus.describe import describe_corpus
from quadmix.corpus.duplicates import rates
from quadmix.corpus.index import index_corpus
from quadmix.corpus.kept import Keep
from quadmix.corpus.pool import build_pool
from quadmix.corpus.sizing import estimate_index
from quadmix.dataset.costs import corpus_costs
from quadmix.errors import QuadmixError
from quadmix.execution import LocalExecutor
from quadmix.experiment import reading
from quadmix.experiment.folder import DESCRIPTION, RESULT, RunFolder
from quadmix.experiment.plan import make_plan, scale_for
from quadmix.io import hub as hub_files
from quadmix.io import ranges
from quadmix.io.tables import arrow, delimited, jsonl, parquet
from quadmix.recipe.recipe import Recipe
from tests.corpus.samples import documents, index_of, rows_of, save
from tests.hub import serve_hub

URL, ONE = "hf://datasets/me/set", LocalExecutor(1)
NAMES = ["parquet", "jsonl", "jsonl.zst", "csv", "arrow"]
describe = partial(describe_corpus, domain="source", quality="score")
ROWS = [documents(1500, seed) for seed in range(3)]


@pytest.fixture
def hub(tmp_path, tokenizer, monkeypatch):
    """Files of 100 to 400 kB stand for ones of several requests."""
    monkeypatch.setenv("QUADMIX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("QUADMIX_COPY_LIMIT", "0")
    for name, size in {"REQUEST": 64_000, "PEEK": 8000, "_GAP": 8000, "_LEAST": 500}.items():
        monkeypatch.setattr(ranges, f"{name}_BYTES", size)
    with serve_hub(tmp_path / "hub") as hub:
        yield hub


def publish(hub, kind="parquet", repeats=1):
    for number, rows in enumerate(ROWS):
        path, table = hub.root / f"me/set/{number}.{kind}", pa.Table.from_pylist(rows * repeats)
        if kind == "arrow":
            path.parent.mkdir(parents=True, exist_ok=True)
            with pa.ipc.new_stream(path, table.schema) as file:
                file.write_table(table, 200)
        else:
            save(path, table if kind == "parquet" else rows * repeats, row_group_size=200 * repeats)
    return sum(path.stat().st_size for path in (hub.root / "me/set").iterdir())


def fetches(hub):
    return sum("/resolve/" in path for _, path in hub.requests)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 3000), max_size=12), st.lists(st.tuples(st.integers(0, 3100), st.integers(0, 900))))
def test_any_reads_give_the_file_s_bytes_whatever_was_expected(bounds, reads):
    data = np.random.default_rng(0).bytes(3000)
    with pytest.MonkeyPatch.context() as patch:
        for name, size in {"REQUEST": 400, "_GAP": 100, "_LEAST": 50}.items():
            patch.setattr(ranges, f"{name}_BYTES", size)
        reader, plain = ranges.RangeReader(object(), 3000, lambda start, stop: data[start:stop]), io.BytesIO(data)
        reader.expect(bounds[: len(bounds) // 2 * 2])
        for start, count in reads:
            assert (reader.seek(start), reader.read(count)) == (plain.seek(start), plain.read(count))


@pytest.mark.parametrize("kind", NAMES)
def test_one_pass_serves_the_index_the_pools_and_the_rates(hub, tmp_path, kind, monkeypatch):
    size = publish(hub, kind)
    if kind == "csv":  # its header is looked for in the first megabytes
        monkeypatch.setattr(ranges, "REQUEST_BYTES", size)
    index = index_corpus(describe(URL), LocalExecutor(2), dedup="exact", signatures=True, keep=Keep(3, 0.5))
    local = index_corpus(describe(hub.root / "me/set"), ONE, dedup="exact")
    assert rates.duplicate_rates(index, ONE) == rates.duplicate_rates(local, ONE)
    for stop in 0.2, 0.5, 0.6:
        assert hub.bytes_sent < 1.05 * size + 3 * 65536  # Arrow reads that much for a Parquet footer
        assert fetches(hub) <= size / 64_000 + 3 * 4
        ours, theirs = (
            build_pool(each, tmp_path / name, ONE, start=0.1, stop=stop, seed=3)
            for name, each in (("remote", index), ("local", local))
        )
        assert np.array_equal(ours.tokens, theirs.tokens) and np.array_equal(ours.table.key, theirs.table.key)
    assert hub.bytes_sent > 1.5 * size  # the last pool is wider than what was kept


def test_text_is_kept_again_only_for_a_wider_share_or_if_it_is_damaged(hub, small_parts, tmp_path):
    save(hub.root / "me/set/a.jsonl", ROWS[0][:300])
    kept = []
    for share in 0.3, 0.2, 0.6, 0.6:
        index = index_corpus(describe(URL), ONE, keep=Keep(0, share))
        kept.append((file := index.parts[0].kept_text).stat().st_ino)
        before, _ = fetches(hub), build_pool(index, tmp_path / "pool", ONE, start=0, stop=share, seed=0)
        assert fetches(hub) == before
    assert kept[0] == kept[1] != kept[2] == kept[3]
    file.write_bytes(b"PAR1")
    assert next(index.read(0, [5], ["text"]))["text"].to_pylist() == [ROWS[0][5]["text"]]
    assert Keep(0, 0.6).is_in(index_corpus(describe(URL), ONE, keep=Keep(0, 0.6)).parts[0].kept_text)


@pytest.mark.parametrize(("room", "passes"), [(0, 2), (0.5, 5 / 3), (1, 1)])
def test_the_copy_takes_the_room_that_it_is_given(hub, monkeypatch, tmp_path, room, passes):
    size = publish(hub, "jsonl")
    monkeypatch.setenv("QUADMIX_COPY_LIMIT", f"{size * room / 1000 + 1} kB")
    recipe = Recipe(("all",), (), 0, 0, 1, 0, 0)
    remote = quadmix.sample(URL, recipe=recipe, output=tmp_path / "a", workers=1)
    assert hub.bytes_sent / size == pytest.approx(passes, abs=0.05)
    assert remote["files"] == quadmix.sample(hub.root / "me/set", recipe=recipe, output=tmp_path / "b")["files"]
    monkeypatch.setenv("QUADMIX_COPY_LIMIT", "lots")
    with pytest.raises(QuadmixError, match="QUADMIX_COPY_LIMIT is 'lots'"):
        index_of(URL)


def test_a_few_rows_fetch_only_their_row_group(hub):
    size, index = publish(hub, repeats=8), index_of(URL)
    hub.bytes_sent = 0
    assert next(index.read(0, [1700])).to_pylist() == [ROWS[0][200]]
    assert hub.bytes_sent < size / 3 / 7 + 70_000


@pytest.mark.parametrize("kind", ["parquet", "jsonl.gz", "jsonl.zst", "arrow"])
def test_a_network_fault_in_the_middle_of_a_shard_does_not_make_it_a_bad_one(hub, monkeypatch, kind):
    publish(hub, kind)
    monkeypatch.setattr(ranges, "REQUEST_BYTES", 20_000)
    read_range = hub_files.read_range

    def failing(url, commit, start, stop):
        return b"" if start < 30_000 <= stop else read_range(url, commit, start, stop)

    monkeypatch.setattr(hub_files, "read_range", failing)
    with pytest.raises(QuadmixError, match=r"0 bytes arrived.*network"):
        without_bad_shards(describe(URL), ONE)


def test_a_branch_that_moves_changes_neither_a_command_nor_a_resumed_run(hub, tmp_path):
    save(hub.root / "me/set/a.jsonl", old := ROWS[0][:50])
    save(hub.root / "me/set/b.jsonl", old)
    hub.commit("me/set")
    index, folder = index_of(URL), RunFolder(tmp_path / "run")
    with folder.claim({"commits": hub_files.commits_of(index.spec.shards)}):
        pass
    save(hub.root / "me/set/a.jsonl", new := ROWS[1][:50])
    assert rows_of(index) == old + old and rows_of(index_of(URL)) == new + old
    with reading.at_commits_of(folder):
        assert index_of(URL).fingerprint == index.fingerprint
    folder.write(RESULT, folder.read(DESCRIPTION))
    for rescoring, rows in (True, old), (False, new):
        with reading.at_commits_of(folder, rescoring):
            assert rows_of(index_of(URL)) == rows + old
    hub.commits.clear()  # as when a history is squashed
    with reading.at_commits_of(folder, rescoring=True):
        assert rows_of(index_of(URL)) == new + old


def test_a_commit_that_leaves_shards_and_side_files_alone_keeps_the_index(hub):
    save(hub.root / "me/set/documents/a.jsonl", [{"id": "1", "text": "A text."}])
    save(hub.root / "me/set/attributes/q/a.jsonl", [{"id": "1", "attributes": {"good": 0.5}}])

    def key():
        return index_corpus(describe_corpus(f"{URL}/documents", quality="@attributes/q/good"), ONE).fingerprint

    before = key()
    hub.add("me/set", "README.md", b"A new card.")
    assert key() == before


def test_a_commit_is_listed_once_and_a_copy_needs_no_hub(hub, monkeypatch, caplog):
    monkeypatch.delenv("QUADMIX_COPY_LIMIT")
    for number in range(12):
        save(hub.root / f"me/set/data/{number}.jsonl", ROWS[0][number : number + 1])
    first = index_of(URL, workers=4)
    assert (len(hub.requests), fetches(hub)) == (3 + 12, 12)  # the commit and two folders
    assert index_of(URL, workers=4).fingerprint == first.fingerprint and len(hub.requests) == 16
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert rows_of(index_of(URL)) == rows_of(first) and len(hub.requests) == 16
    assert "cannot be reached" in caplog.text


@pytest.mark.parametrize("kind", NAMES)
def test_a_corpus_is_sized_from_its_first_rows(hub, monkeypatch, kind):
    for module in (arrow, delimited, jsonl, parquet):
        monkeypatch.setattr(module, "BLOCK_BYTES", 50_000)
    publish(hub, kind)
    estimate, real = estimate_index(describe(URL), "EleutherAI/pythia-70m"), index_of(hub.root / "me/set")
    assert estimate.estimated and estimate.domains == real.domains
    for name in ("domain_tokens", "domain_documents", "text_bytes"):
        assert np.sum(getattr(estimate, name)) == pytest.approx(np.sum(getattr(real, name)), rel=0.1)


def test_the_costs_follow_the_copy_and_the_format(hub, monkeypatch):
    size, shares = publish(hub), {"workers": 2, "pooled": 0.5, "kept": 0.5, "selected": 0.2}
    estimate = estimate_index(describe(URL), "EleutherAI/pythia-70m")
    assert corpus_costs(estimate, **shares, format="parquet").download_bytes == 2 * size
    monkeypatch.setenv("QUADMIX_COPY_LIMIT", "1GB")
    before = corpus_costs(estimate, **shares, format="parquet")
    assert before.download_bytes == before.disk_bytes["copy"] == size and before.seconds["index"] > 0
    after = corpus_costs(index := index_of(URL), **shares, format="megatron")
    assert after.download_bytes == after.disk_bytes["index"] == after.seconds["index"] == 0
    assert after.disk_bytes["dataset"] == pytest.approx(0.2 * 2 * index.domain_tokens.sum())


def test_a_dry_run_fetches_little_and_a_run_keeps_what_its_pools_need(hub, monkeypatch):
    publish(hub)
    for number in range(3, 40):
        hub.add("me/set", f"{number}.parquet", (hub.root / f"me/set/{number % 3}.parquet").read_bytes())
    size = sum(path.stat().st_size for path in (hub.root / "me/set").iterdir())
    monkeypatch.setenv("QUADMIX_COPY_LIMIT", "1GB")
    config = RunConfig(URL, output="unused", dry_run=True, dedup="off")
    scale = scale_for(config, "cpu")
    estimate = reading.index_for_run(describe(URL), config, scale, ONE, [])
    assert estimate.domain_documents.sum() == pytest.approx(60_000, rel=0.05) and hub.bytes_sent < 0.15 * size

    monkeypatch.setenv("QUADMIX_COPY_LIMIT", "0")
    monkeypatch.setattr(reading, "_POOLED_WHOLE", 0)
    config = RunConfig(URL, output="unused", dedup="off")
    index = reading.index_for_run(describe(URL), config, scale, ONE, [])
    plan = make_plan(config, scale, 60_000, int(index.domain_tokens.sum()), 50_277)
    assert Keep(0, plan.pooled_share).is_in(index.parts[0].kept_text)
