"""Corrupt and truncated shards stop a command, or are skipped on request and listed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import quadmix
from benchmarks.studies.planted import write_planted
from quadmix.corpus import damage
from quadmix.corpus.describe import describe_corpus
from quadmix.corpus.spec import CorpusSpec
from quadmix.errors import QuadmixError
from quadmix.execution import LocalExecutor
from quadmix.io.tables.files import BadShard, reading
from quadmix.recipe.recipe import Recipe
from tests.corpus.samples import as_csv, documents, index_of, save
from tests.terminal import printed

ROWS = documents(200)
EVERYTHING = Recipe(("all",), (), 0, 0, 1, 0, 0)


def cut(path, keep=0.6):
    path.write_bytes(path.read_bytes()[: int(keep * path.stat().st_size)])
    return path


def overwrite(path, start):
    data = path.read_bytes()
    path.write_bytes(data[:start] + b"\xff" * 40 + data[start + 40 :])
    return path


def spoil_page(path, column):
    chunk = pq.read_metadata(save(path, ROWS, row_group_size=50, use_dictionary=False)).row_group(2).column(column)
    return overwrite(path, chunk.data_page_offset)


def change_a_letter(path):
    data = save(path, ROWS, compression="none", write_page_checksum=True).read_bytes()
    place = data.index(ROWS[100]["text"].encode())
    path.write_bytes(data[:place] + b"#" + data[place + 1 :])
    return path


BAD = {
    "checksum.parquet": change_a_letter,
    "footer.parquet": lambda path: cut(save(path, ROWS), 0.99),
    "text-page.parquet": lambda path: spoil_page(path, 1),
    "bytes-as-text.parquet": lambda path: save(path, [row | {"text": b"caf\xe9"} for row in ROWS]),
    "middle.jsonl.gz": lambda path: overwrite(save(path, ROWS), 2000),
    "zeros.jsonl": lambda path: save(path, "\0" * 1000),
    "in-quotes.csv": lambda path: save(path, 'source,score,text\nweb,1,whole\nweb,2,"cut, in the mid'),
    "in-quotes.tsv": lambda path: save(path, 'source\tscore\ttext\nweb\t2\t"cut\nin the mid'),
    "between-cells.csv": lambda path: save(path, as_csv(ROWS) + "7,some text,w"),
    **{
        f"cut.{kind}": lambda path: cut(save(path, ROWS))
        for kind in ("jsonl", "jsonl.gz", "jsonl.zst", "jsonl.bz2", "csv.gz")
    },
    **{
        f"no-bytes.{kind}": lambda path: cut(save(path, ROWS), 0)
        for kind in ("parquet", "jsonl", "jsonl.gz", "jsonl.zst", "csv")
    },
}


@pytest.fixture
def corpus(tmp_path):
    return save(tmp_path / "corpus" / "good.parquet", documents(60, 1)).parent


def checked(corpus, **options):
    return damage.without_bad_shards(describe_corpus(corpus, **options), LocalExecutor(2))


@pytest.mark.parametrize("name", BAD)
def test_a_bad_shard_stops_the_index_by_name_or_is_skipped_whole(corpus, name):
    path = BAD[name](corpus / name)
    with pytest.raises(BadShard, match=f"{name}.*--skip-bad-shards"):
        index_of(corpus)
    spec = checked(corpus)
    assert (spec.shards, [entry.path for entry in spec.skipped]) == ((str(corpus / "good.parquet"),), [str(path)])
    assert CorpusSpec.from_json(json.loads(json.dumps(spec.to_json()))) == spec


COMMANDS = {
    "inspect": lambda corpus, output, **options: quadmix.inspect(corpus, **options),
    "sample": lambda corpus, output, **options: quadmix.sample(corpus, recipe=EVERYTHING, output=output, **options),
    "annotate": lambda corpus, output, **options: quadmix.annotate(corpus, output, domains=0, **options),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_stops_unless_told_to_skip_and_then_lists_the_shard(corpus, tmp_path, caplog, command):
    path, output = cut(save(corpus / "bad.jsonl", ROWS)), tmp_path / "out"
    with pytest.raises(QuadmixError, match=r"bad\.jsonl.*cut short"):
        COMMANDS[command](corpus, output)
    assert not (output / "_manifest.json").exists()
    result = COMMANDS[command](corpus, output, skip_bad_shards=True)
    assert (result["documents"], [entry["path"] for entry in result["skipped_shards"]]) == (60, [str(path)])
    assert f"Skipping a bad shard: {path}" in caplog.text
    if command != "inspect":
        assert json.loads((output / "_manifest.json").read_text())["skipped_shards"] == result["skipped_shards"]
    path.unlink()
    assert COMMANDS[command](corpus, output)["skipped_shards"] == []
    save(path, ROWS)
    assert COMMANDS[command](corpus, output, skip_bad_shards=True)["documents"] == 260


def test_inspect_passes_the_option_on_in_its_flags(corpus):
    (corpus / "bad.csv").touch()
    shown = printed(["inspect", str(corpus), "--skip-bad-shards", "--json"])
    assert json.loads(shown)["flags"] == "--domain source --quality score --skip-bad-shards"


def test_a_run_and_its_rescore_list_the_shard_in_the_result_the_manifest_and_the_report(tmp_path):
    options = write_planted(tmp_path, documents=400)
    bad = cut(Path(shutil.copy(options["corpus"], tmp_path / "<b>half.parquet")))
    options |= {"corpus": [options["corpus"], bad], "tokens": "4k", "proxy_tokens": "1k", "proxies": 2}
    machine = {"device": "cpu", "workers": 1}
    options |= {"verdict_seeds": 3, "quick": True, "quality": ["signal"], **machine}
    with pytest.raises(QuadmixError, match=r"half\.parquet"):
        quadmix.run(output=tmp_path / "run", **options)
    first = quadmix.run(output=tmp_path / "run", skip_bad_shards=True, **options)
    for result in (first, quadmix.rescore(tmp_path / "run", tmp_path / "again", objective="tasks", **machine)):
        skipped, page = result["corpus"]["skipped_shards"], Path(result["report"]).read_text(encoding="utf-8")
        assert ([entry["path"] for entry in skipped], result["corpus"]["documents"]) == ([str(bad)], 400)
        assert json.loads(Path(result["dataset"], "_manifest.json").read_text())["skipped_shards"] == skipped
        assert "1 bad shard" in page and "&lt;b&gt;half.parquet" in page and "  --skip-bad-shards" in page


def test_damage_in_a_column_that_only_the_output_needs_is_found_too(corpus, tmp_path):
    spoil_page(corpus / "bad.parquet", 2)
    with pytest.raises(QuadmixError, match=r"bad\.parquet"):
        COMMANDS["sample"](corpus, tmp_path / "out")
    assert COMMANDS["sample"](corpus, tmp_path / "out", skip_bad_shards=True)["documents"] == 60


@pytest.mark.parametrize("fault", ["cut.npy", "cut.jsonl", "short.jsonl"])
def test_a_bad_side_file_is_named_and_takes_its_shard_with_it(tmp_path, fault):
    attributes = [{"id": row["id"], "attributes": {"q": 1}} for row in ROWS]
    (tmp_path / "scores").mkdir()
    for name in "ab":
        save(tmp_path / f"documents/{name}.jsonl", ROWS)
        save(
            tmp_path / f"attributes/x/{name}.jsonl", attributes[: -1 if (name, fault) == ("b", "short.jsonl") else None]
        )
        np.save(tmp_path / f"scores/{name}.npy", np.ones(len(ROWS)))
    side = tmp_path / ("scores/b.npy" if fault == "cut.npy" else "attributes/x/b.jsonl")
    if fault.startswith("cut"):
        cut(side, 0.777)
    quality = ["@scores", "@attributes/x/q"]
    with pytest.raises(BadShard, match=str(side)):
        index_of(tmp_path, quality=quality)
    [skipped] = checked(tmp_path, quality=quality).skipped
    assert skipped.path == str(tmp_path / "documents/b.jsonl") and str(side) in skipped.reason


def test_a_wrong_option_is_no_reason_to_skip(corpus):
    save(corpus / "other.jsonl", [{"body": "a"}])
    with pytest.raises(QuadmixError, match="no column 'text'"):
        quadmix.inspect(corpus, text="text", skip_bad_shards=True)


@pytest.mark.parametrize("error", [PermissionError(13, "denied"), OSError(5, "I/O"), TimeoutError(), ConnectionError()])
def test_a_failing_disk_or_network_is_no_reason_to_skip(error):
    with pytest.raises(QuadmixError) as raised, reading("s3://bucket/a.parquet"):
        raise error
    assert not isinstance(raised.value, BadShard)


def test_a_corpus_of_only_bad_shards_is_refused(tmp_path):
    with pytest.raises(QuadmixError, match=r"Every shard is bad.*a\.jsonl"):
        checked(save(tmp_path / "a.jsonl", ""))


def test_a_whole_file_without_rows_is_not_bad(corpus):
    save(corpus / "a.jsonl.gz", "\n")
    save(corpus / "b.csv", "text,source,score\n")
    save(corpus / "c.parquet", pa.Table.from_pylist(ROWS)[:0])
    assert not checked(corpus).skipped and index_of(corpus).domain_documents.sum() == 60


def test_a_sound_shard_is_checked_once(corpus, monkeypatch):
    first = checked(corpus)
    monkeypatch.delattr(damage, "read_all")
    assert checked(corpus) == first
