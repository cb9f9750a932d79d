import json
import shlex

import numpy as np
import pytest

import quadmix
from quadmix.errors import QuadmixError
from tests.corpus import essential_web
from tests.corpus.samples import documents, domains, field, index_of, rows_of, save
from tests.hub import serve_hub
from tests.terminal import printed

PRESET_ONLY = {"domain": None, "quality": ()}


@pytest.fixture
def hub(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setenv("QUADMIX_CACHE", str(tmp_path / "cache"))
    with serve_hub(tmp_path / "hub") as hub:
        yield hub


def downloads(hub):
    return [path for method, path in hub.requests if method == "GET" and "/resolve/" in path]


def test_essential_web_by_name_is_sampled_and_fetched_once(hub):
    essential_web.publish(hub)
    index = index_of("essential-web", quick=True, workers=2, **PRESET_ONLY)
    assert index.criteria == ("dclm", "fineweb_edu", "english", "math_general", "math_openweb")
    assert domains(index) == (essential_web.DOMAINS + ["(missing)"] * 4) * 20
    assert index.missing_scores.tolist() == [16] * 5
    scores = [row["quality_signals"]["fasttext"] for row in rows_of(index)]
    assert field(index, "scores")[1, 1] == scores[1]["fineweb_edu_approx"]
    assert index_of("essential-web", quick=True, **PRESET_ONLY).fingerprint == index.fingerprint
    assert len(downloads(hub)) == 2


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.jsonl.zst", "a.csv"])
def test_a_large_remote_corpus_streams_and_a_change_is_seen(hub, monkeypatch, small_parts, tmp_path, name):
    monkeypatch.setenv("QUADMIX_COPY_LIMIT", "0")
    for seed, url in enumerate(["", "/data/*", f"/data/{name}"]):
        save(hub.root / "me/set/data" / name, documents(100, seed))
        assert rows_of(index_of(f"hf://datasets/me/set{url}")) == documents(100, seed)
    assert not (tmp_path / "cache" / "shards").exists()


def test_remote_faults_are_named_and_leave_nothing_behind(hub):
    save(hub.root / "me/set/a.jsonl", documents(50))
    with pytest.raises(QuadmixError, match="me/other"):
        index_of("hf://datasets/me/other")
    with pytest.raises(QuadmixError, match="nowhere://a"):
        index_of("nowhere://a")
    hub.missing.add("resolve")
    with pytest.raises(QuadmixError, match=r"a\.jsonl"):
        index_of("hf://datasets/me/set")
    hub.missing.clear()
    assert rows_of(index_of("hf://datasets/me/set")) == documents(50)


@pytest.mark.parametrize(
    ("preset", "name", "row", "domain", "scores"),
    [
        ("fineweb-edu", "a.parquet", {"score": 3.5, "int_score": 4, "language_score": 0.75}, "all", [3.5, 0.75]),
        ("dclm", "a.jsonl.zst", {"fasttext_openhermes_reddit_eli5_vs_rw_v2_bigram_200k_train_prob": 0.5}, "all", [0.5]),
        ("dclm-parquet", "a.parquet", {"fasttext_score": 0.5}, "all", [0.5]),
        (
            "quadmix-preprocessed",
            "preprocessed_00000.parquet",
            {"domain": 21} | {f"qs_{name}": float(place) for place, name in enumerate(essential_web.SCORES)},
            "Home_Economics",
            [0, 1, 2, 3, 4],
        ),
    ],
)
def test_presets_read_their_layouts_and_inspect_knows_them(tmp_path, preset, name, row, domain, scores):
    index = index_of(save(tmp_path / name, [row | {"text": "a"}]), preset=preset, **PRESET_ONLY)
    assert (domains(index), field(index, "scores").tolist()) == ([domain], [scores])
    assert quadmix.inspect(tmp_path)["flags"] == f"--preset {preset}"


def test_weborganizer_arrays_follow_their_shard(tmp_path, small_parts):
    save(tmp_path / "documents/CC_0_processed.jsonl.zst", documents(100))
    arrays = {"scores_dclm-fasttext": np.arange(100, dtype=np.float16), "scores_fineweb-edu": np.ones((100, 1))}
    for folder, values in (arrays | {"domains_topics": np.arange(100) % 3}).items():
        (tmp_path / folder).mkdir()
        np.save(tmp_path / folder / f"CC_0_processed{'__choice' * (folder not in arrays)}.npy", values)
    index = index_of(tmp_path, preset="weborganizer", **PRESET_ONLY)
    assert field(index, "scores").tolist() == [[row, 1] for row in range(100)]
    assert domains(index) == [str(row % 3) for row in range(100)]
    for values, fault in (np.ones(99), "fewer rows"), (np.ones(101), "more rows"), (np.array([{}]), "cannot be read"):
        np.save(tmp_path / "scores_fineweb-edu/CC_0_processed.npy", values)
        with pytest.raises(QuadmixError, match=f"scores_fineweb-edu.*{fault}"):
            index_of(tmp_path, preset="weborganizer", **PRESET_ONLY)


def test_dolma_attributes_follow_their_shard(tmp_path):
    save(tmp_path / "documents/web/0.jsonl.gz", [{"id": name, "text": "é" * 10, "source": "web"} for name in "abcd"])
    spans = [{"x__q": [[0, 10, 0.5]]}, {"x__q": [[0, 2, 1], [2, 8, 0]]}, {"x__q": []}, {}]
    rows = [{"id": name, "attributes": found | {"bare": 2}} for name, found in zip("abcd", spans, strict=True)]
    side = save(tmp_path / "attributes/x/web/0.jsonl.gz", rows)
    quality = ["@attributes/x/x__q", "@attributes/x/x__q.coverage", "@attributes/x/bare:low"]
    index = index_of(tmp_path, quality=quality)
    expected = np.array([[0.5, 1, -2], [0.25, 0.8, -2], [0, 0, -2], [np.nan, 0, -2]])
    np.testing.assert_array_equal(field(index, "scores"), expected)
    assert index.criteria == ("x__q", "x__q.coverage", "bare")
    for column, fault in ("@attributes/x/typo", "No row"), ("@attributes/y/bare", "does not exist"):
        with pytest.raises(QuadmixError, match=fault):
            index_of(tmp_path, quality=[column])
    save(side, rows[::-1])
    with pytest.raises(QuadmixError, match="other ids"):
        index_of(tmp_path, quality=quality)


@pytest.mark.parametrize(("name", "count"), [("c4", 1000), ("dolma", 10), ("fineweb", 10), ("fineweb_gneissweb", 15)])
def test_real_files_load(shared_data, name, count):
    result = quadmix.inspect(shared_data / "native" / name)
    assert result.documents + result.duplicates.left_out == count
    assert len(rows_of(index_of(shared_data / "native" / name, **PRESET_ONLY))) == count


def test_real_dolma_attributes_load(shared_data):
    quality = ["@attributes/sample/sample__random_number_v1__random", "@attributes/pii/pii.email.coverage"]
    scores = field(index_of(shared_data / "native/dolma", quality=quality), "scores")
    np.testing.assert_allclose(scores[:3], [[0.421, 0], [0.295, 0], [0.513, 32 / 5469]], rtol=1e-6)


def test_inspect_suggests_flags_that_give_what_it_shows(tmp_path):
    rows = [{"body": row.pop("text"), "word_count": 5, **row} for row in documents(200)]
    rows[0]["source"] = "[bold]x\x1b[2J"
    path = str(save(tmp_path / "a.csv", rows))
    guess = json.loads(printed(["inspect", path, "--json"]))
    assert guess["flags"] == "--text body --domain source --quality score"
    assert guess["domains"]["web"]["documents"] == sum(row["source"] == "web" for row in rows)
    assert guess["scores"]["score"]["percentiles"]["50"] == np.median([row["score"] for row in rows])
    shown = printed(["inspect", path, *shlex.split(guess["flags"])])
    assert f"Tokens: {guess['tokens']:,}" in shown and "[bold]x\\x1b[2J" in shown


@pytest.mark.parametrize("ending", ["parquet", "csv", "jsonl"])
def test_inspect_guesses_only_what_works_for_all_shards(tmp_path, ending):
    for number in range(9):
        rows = [row | {"edu_score": row["score"], "rating": row["score"]} for row in documents(20, number)]
        if number == 7:  # not among those whose values are looked at
            rows = [row | {"rating": "good"} for row in rows]
        if number == 8:
            rows = [{name: row[name] for name in ("text", "score", "rating")} for row in rows]
        save(tmp_path / f"{number}.{ending}", rows)
    shown = printed(["inspect", str(tmp_path)])
    assert shown.endswith("\n  --quality score\n")
    assert f"1 of 9 shards lack the column 'source', such as {tmp_path}/8.{ending}" in shown
