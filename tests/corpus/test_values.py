"""No value changes on its way through `sample` or `annotate`."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import quadmix
from quadmix.corpus.describe import describe_corpus
from quadmix.corpus.spec import CorpusSpec
from quadmix.errors import QuadmixError
from quadmix.io.tables.compression import zstd
from quadmix.recipe.recipe import Recipe
from tests.corpus.samples import as_jsonl, documents, domains, index_of, rows_of, save

BIG, ODD = 2**64 - 59, 2**53 + 1


def sampled(corpus, output, format="jsonl", names=("all",), **options):
    """The rows of a sample that keeps every document once, in the order of their texts."""
    recipe = Recipe.from_json(
        {"domains": {name: {"alpha": {}, "lambda": 1, "omega": 2, "eta": 0, "epsilon": 0} for name in names}}
    )
    quadmix.sample(corpus, recipe=recipe, output=output, format=format, workers=1, **options)
    [file] = output.glob(f"*.{format}")
    rows = map(json.loads, file.read_text().splitlines()) if format == "jsonl" else pq.read_table(file).to_pylist()
    return sorted(rows, key=lambda row: row["text"])


@pytest.mark.parametrize("together", [True, False])
def test_json_numbers_keep_their_values_at_any_depth(tmp_path, together):
    pairs = [
        (BIG, 7),
        (BIG, -1),
        (BIG, ODD),
        (ODD, 0.1),
        (-ODD, 0.5),
        (BIG, 0.5),
        (2**128, 1),
        (-(2**63) - 1, 1),
        (1, 0.5),
    ]
    rows = [
        {"text": "ab"[side]}
        | {f"n{n}": pair[side] for n, pair in enumerate(pairs)}
        | {f"deep{n}": [{"a": [pair[side], None]}] for n, pair in enumerate(pairs)}
        | {f"both{n}": list(pair) for n, pair in enumerate(pairs)}
        for side in (0, 1)
    ]
    for number, shard in enumerate([rows] if together else [rows[:1], rows[1:]]):
        save(tmp_path / f"corpus/{number}.jsonl", shard)
    assert sampled(tmp_path / "corpus", tmp_path / "jsonl") == rows
    sampled(tmp_path / "corpus", tmp_path / "parquet", "parquet")
    quadmix.annotate(tmp_path / "corpus", tmp_path / "annotated", domains=0, workers=1)
    for name in ("parquet", "annotated"):
        again = sampled(tmp_path / name, tmp_path / f"{name}-again")
        assert [{key: row[key] for key in rows[0]} for row in again] == rows


def test_parquet_shards_that_disagree_on_a_number_type(tmp_path):
    def mapping(value, kind):
        return pa.array([[("k", value)]], pa.map_(pa.string(), kind))

    first = {"hash": [-ODD], "wide": [ODD], "small": [3], "map": mapping(ODD, pa.int64()), "same": [[ODD]]}
    second = {"hash": pa.array([BIG], pa.uint64()), "wide": [0.5], "small": [0.5], "map": mapping(0.5, pa.float64())}
    for name, columns in {"a": first, "b": second}.items():
        save(tmp_path / f"corpus/{name}.parquet", pa.table({"text": [name]} | columns))
    assert sampled(tmp_path / "corpus", tmp_path / "out") == [
        {"text": "a", "hash": -ODD, "wide": ODD, "small": 3, "map": [["k", ODD]], "same": [ODD]},
        {"text": "b", "hash": BIG, "wide": 0.5, "small": 0.5, "map": [["k", 0.5]], "same": None},
    ]
    schema = index_of(tmp_path / "corpus", domain=None, quality=["wide"]).schema
    assert (schema.field("small").type, schema.field("same").type.value_type) == (pa.float64(), pa.int64())


@pytest.mark.parametrize(
    ("kind", "value", "text"),
    [
        (pa.timestamp("ns"), 1_000_000_001, "1970-01-01 00:00:01.000000001"),
        (pa.timestamp("ms", "UTC"), 1, "1970-01-01 00:00:00.001Z"),
        (pa.date32(), 1, "1970-01-02"),
        (pa.time64("ns"), 1, "00:00:00.000000001"),
        (pa.duration("ns"), -1_000_000_001, "-PT1.000000001S"),
    ],
)
def test_times_are_text_in_json_at_any_depth(tmp_path, kind, value, text):
    def row(leaf, entry):
        return {
            "top": leaf,
            "in": {"list": [leaf, None], "large": [leaf], "fixed": [leaf], "map": [entry(("k", leaf))]},
        }

    kinds = {"list": pa.list_(kind), "large": pa.large_list(kind), "fixed": pa.list_(kind, 1)}
    schema = pa.schema({"text": pa.string(), "top": kind, "in": pa.struct(kinds | {"map": pa.map_(pa.string(), kind)})})
    path = save(
        tmp_path / "a.parquet", pa.Table.from_pylist([{"text": "a"} | row(value, tuple), {"text": "b"}], schema)
    )
    assert sampled(path, tmp_path / "out") == [{"text": "a"} | row(text, list), {"text": "b", "top": None, "in": None}]


@pytest.mark.parametrize("ending", ["parquet", "jsonl.gz", "csv"])
def test_hive_partitions_are_columns(tmp_path, ending):
    top = tmp_path / "user=me" / "corpus"
    for text, folder in {"a": "web%2Fnews/id=007", "b": "books/id=8", "c": "__HIVE_DEFAULT_PARTITION__/id=9"}.items():
        save(top / f"source={folder}/x=1.{ending}", [{"text": text}])
    rows = [{"text": "a", "source": "web/news", "id": "007"}, {"text": "b", "source": "books", "id": "8"}]
    rows.append({"text": "c", "source": None, "id": "9"})
    assert sampled(top, tmp_path / "out", names=("web/news", "books", "(missing)"), domain="source") == rows
    quadmix.annotate(top, tmp_path / "annotated", domain="source", workers=1)
    annotated = pq.read_table(tmp_path / "annotated", columns=list(rows[0])).sort_by("text")
    assert annotated.to_pylist() == rows
    for source, kept in {f"{top}/*/*/*": rows, top / "source=books": rows[1:2]}.items():
        assert sorted(rows_of(index_of(source, quality=())), key=lambda row: row["text"]) == kept
    expanded = index_of(sorted(top.glob("*/*/*")), quality=["id"])
    assert domains(expanded) == ["(missing)", "books", "web/news"]
    assert next(expanded.read(1, [0], ["id"])).to_pylist() == [{"id": 8}]
    assert CorpusSpec.from_json(expanded.spec.to_json()) == expanded.spec
    assert describe_corpus(next(top.glob("*/*/*"))).stat()[0].partition == ()


def test_a_row_s_own_value_wins_over_its_folder_s(tmp_path):
    save(tmp_path / "source=web/a.jsonl", [{"text": "a", "Source": "own"}, {"text": "b"}])
    assert domains(index_of(tmp_path, quality=())) == ["own", "web"]


@pytest.mark.parametrize("name", ["a.parquet.gz", "a.parquet.gzip", "a.parquet.snappy", "a.jsonl.gz", "b.jsonl"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_bytes_and_not_the_name_say_how_a_file_is_compressed(tmp_path, name, pack, small_parts):
    plain = save(tmp_path / f"plain.{name.split('.')[1]}", documents(100))
    (tmp_path / name).write_bytes(pack(plain.read_bytes()))
    assert rows_of(index_of(tmp_path / name)) == documents(100)


def test_zstd_with_a_long_window_is_read_and_its_damage_seen(tmp_path, small_parts):
    packer = zstd.ZstdCompressor()
    packed = bytearray(packer.compress(as_jsonl(documents(100)).encode()) + packer.flush())
    packed[5] = (31 - 10) << 3  # the frame's window, as `zstd --long=31` sets it
    (path := tmp_path / "a.jsonl.zst").write_bytes(packed * 2)
    assert rows_of(index_of(path)) == documents(100) * 2
    for damaged in (packed[:-9], packed + b"\0" + packed):
        path.write_bytes(damaged)
        with pytest.raises(QuadmixError, match="skip-bad-shards"):
            index_of(path)
