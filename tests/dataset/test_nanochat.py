"""nanochat's loader crops what does not fit a row, and gives each rank its own row groups."""

from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.plain.nanochat import pack
from quadmix.dataset import nanochat
from quadmix.errors import QuadmixError
from quadmix.recipe.recipe import Recipe

TWICE = Recipe(("all",), (), 0, 0, 0, 0, 2)


def prose(random, words, name="a"):
    """Sentences of about 12 words and paragraphs of about 60."""
    ends = random.choice(["", ".", ".\n\n"], words, p=[0.917, 0.067, 0.016])
    return "".join(f" {name}{end}" for end in ends)


def split(texts, tokenizer):
    tokens, keys = np.diff(tokenizer.encode(texts)[1]), np.arange(len(texts), dtype=np.uint64)
    pieces, document, _ = nanochat.split_documents(pa.array(texts), tokens, keys, tokenizer.name, 0)
    return pieces.to_pylist(), document, np.diff(tokenizer.encode(pieces.to_pylist())[1])


def test_pieces_join_up_to_the_text_and_fit_a_row(tokenizer):
    random = np.random.default_rng(0)
    dense = "".join(map(chr, random.integers(0x4E00, 0x9000, 4000)))
    texts = [prose(random, 20_000), "x", dense, " international" * 3000 + dense, "\n" * 9000 + "a", "🙂" * 3000]
    pieces, document, lengths = split(texts, tokenizer)
    assert ["".join(np.array(pieces, object)[document == n]) for n in range(len(texts))] == texts
    assert lengths.min() > 0 and lengths.max() <= nanochat.MAX_TOKENS
    long = [piece for piece, n, length in zip(pieces, document, lengths, strict=True) if n == 0 and length > 400]
    assert sum(piece.endswith("\n\n") for piece in long) >= len(long) - 1 > 10


def test_the_loader_trains_on_each_domains_share(tokenizer):
    random = np.random.default_rng(0)
    domains = random.permutation(["short"] * 2000 + ["long"] * 200)
    texts = [prose(random, int(random.lognormal(5 if name == "short" else 7.4, 0.5))) for name in domains]
    whole, (_, document, lengths) = np.diff(tokenizer.encode(texts)[1]), split(texts, tokenizer)

    def outcome(lengths, names):
        order = np.concatenate([random.permutation(len(lengths)) for _ in range(20)])
        trained, cropped = pack(zip(lengths[order].tolist(), names[order], strict=True), len(order) // 4)
        error = trained["long"] / trained.total() - whole[domains == "long"].sum() / whole.sum()
        return cropped.total() / trained.total(), abs(error)

    assert min(outcome(whole, domains)) > 0.1
    cropped, error = outcome(lengths, domains[document])
    assert cropped < 0.015 and error < 0.005


def test_a_documents_pieces_are_spread_out_and_stay_in_one_split(sample, many_shards, tmp_path):
    texts = ["".join(f"{n} line {line}\n" for line in range(700)) for n in range(100)]
    pq.write_table(pa.table({"text": texts}), tmp_path / "long.parquet")
    result = sample(corpus=tmp_path / "long.parquet", recipe=TWICE, format="nanochat")
    shards = [pq.read_table(path)["text"].to_pylist() for path in sorted(Path(result["path"]).glob("*.parquet"))]
    lines = Counter(line for shard in shards for piece in shard for line in piece.splitlines())
    assert lines == Counter("".join(texts * 2).splitlines())
    *train, validation = ([piece.split()[0] for piece in shard] for shard in shards)
    assert not set(validation) & set().union(*train) and result["files"][-1]["validation"]
    assert np.mean(np.array(train[0][1:]) == train[0][:-1]) < 0.1


def test_every_rank_gets_as_many_rows_of_every_shard(sample, tmp_path):
    pq.write_table(pa.table({"text": [f"line {n}" for n in range(30_000)]}), tmp_path / "lines.parquet")
    result = sample(corpus=tmp_path / "lines.parquet", recipe=TWICE, format="nanochat")
    assert result["max_ranks"] == 1024
    for path in Path(result["path"]).glob("*.parquet"):
        metadata = pq.read_metadata(path)
        rows = [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)]
        assert len(rows) == 1024 and max(rows) - min(rows) <= 1


def test_a_small_dataset_says_how_many_ranks_it_can_feed(sample, tmp_path, caplog):
    result = sample(format="nanochat", tokens="20k")
    groups = min(pq.read_metadata(path).num_row_groups for path in Path(result["path"]).glob("*.parquet"))
    assert 8 <= result["max_ranks"] == groups and f"at most {groups} ranks" in caplog.text
    pq.write_table(pa.table({"text": ["one"]}), tmp_path / "one.parquet")
    with pytest.raises(QuadmixError, match="to train and to validate on"):
        sample("one", corpus=tmp_path / "one.parquet", recipe=TWICE, format="nanochat")
