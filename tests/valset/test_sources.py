"""First use, the cache and the fallbacks, against a loopback server."""

import io
import json
import logging
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants, file_download

from quadmix.errors import QuadmixError
from quadmix.valset.load import load_valset, protected_texts
from tests.hub import serve_hub
from tests.valset.samples import chats, published_pt, scored_texts, write_bundle, write_jsonl, zipped

CORE, HERMES, TEKNIUM = "liujin99/quadmix-core-22tasks", "liujin99/quadmix-openhermes-10k", "teknium/OpenHermes-2.5"
HERMES_PT = "openhermes_10k_assistant_tokenized.pt"


@pytest.fixture
def hub(tmp_path, bundle, tokenizer, monkeypatch, caplog):
    """Every source is served, and each gives another number of documents."""
    monkeypatch.setenv("QUADMIX_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(file_download.time, "sleep", lambda seconds: None)  # between retries
    caplog.set_level(logging.INFO, "quadmix")
    rows = [
        {"task_label": "copa", "context": "It broke, so ", "continuation": "it fell"},
        {"task_label": "hellaswag_zeroshot", "context": "Then he ", "continuation": " sat"},
        {"task_label": "agi_eval_lsat_ar", "context": "A.) Ann\nAnswer: ", "continuation": ") Ann"},
    ]
    pq.write_table(pa.Table.from_pylist(rows), text := io.BytesIO())
    replies = [("", f"Reply number {n}") for n in range(6)]
    with serve_hub(tmp_path / "hub") as hub:
        hub.add("static", "eval_bundle.zip", zipped(bundle))
        hub.add(CORE, "core_22tasks.parquet", text.getvalue())
        hub.add(CORE, "core_22tasks_tokenized.pt", published_pt([("It broke, so ", "it fell")], ["copa"]))
        hub.add(HERMES, HERMES_PT, published_pt(replies, loss_strategy="assistant_only_all_tokens"))
        hub.add(TEKNIUM, "openhermes2_5.json", json.dumps(chats(9)).encode())
        yield hub


def cached_bytes(tmp_path):
    return [file.read_bytes() for file in (tmp_path / "cache").rglob("*") if file.is_file()]


@pytest.mark.parametrize(("name", "count", "source"), [("core", 35, "eval_bundle.zip"), ("openhermes", 6, HERMES_PT)])
def test_first_use_then_a_cache_hit(hub, caplog, name, count, source):
    first = load_valset(name)
    assert len(first) == count and source in caplog.text
    hub.requests.clear()
    assert load_valset(name).fingerprint() == first.fingerprint()
    assert hub.requests == [] and "(cached)" in caplog.text
    assert len(load_valset(name, cap=2)) == 2 * len(first.tasks)


def test_a_bundle_in_the_working_folder_comes_first_and_edits_are_seen(hub, tmp_path):
    folder = write_bundle(tmp_path / "eval_bundle")
    assert len(load_valset("core")) == 35
    write_jsonl(folder / "eval_data/my_kind/jeopardy.jsonl", [{"context": "a", "continuation": "b"}])
    assert len(load_valset("core")) == 16 and hub.requests == []
    assert len(load_valset("core", source="hub")) == 3


def test_a_bundle_that_the_user_named_is_never_swapped_for_a_download(hub, tmp_path):
    for path, cause in ((tmp_path / "absent", "does not exist"), (tmp_path, "no core.yaml")):
        with pytest.raises(QuadmixError, match=cause):
            load_valset("core", eval_bundle=path)
    assert hub.requests == []


@pytest.mark.parametrize("fault", ["missing", "cut", "garbage"])
def test_core_falls_back_to_the_hubs_text(hub, tmp_path, caplog, fault):
    if fault == "garbage":
        hub.add("static", "eval_bundle.zip", b"<html>Log in</html>")
    else:
        getattr(hub, fault).add("eval_bundle.zip")
    assert scored_texts(load_valset("core")) == [" it fell", " sat", " Ann"]
    assert f"core: from hf://datasets/{CORE}/core_22tasks.parquet" in caplog.text
    assert not list((tmp_path / "cache").glob("downloads/*"))
    hub.requests.clear()
    assert len(load_valset("core")) == 3 and hub.requests == []


def test_core_protects_the_rows_of_the_best_source_that_has_served(hub, caplog):
    hub.missing.add("eval_bundle.zip")
    assert len(protected_texts("core")) == 3 and "only those are kept out" in caplog.text
    hub.missing.clear()
    assert len(load_valset("core")) == 35 == len(protected_texts("core"))


def test_core_falls_back_to_the_hubs_tokens_and_tokenises_them_afresh(hub):
    hub.missing |= {"eval_bundle.zip", ".parquet"}
    assert scored_texts(load_valset("core")) == [" it fell"]


def test_openhermes_sources_in_order(hub, tmp_path, caplog):
    file = write_jsonl(tmp_path / "local.jsonl", chats(4))
    assert len(load_valset("openhermes", openhermes_file=file, source="local")) == 4 and hub.requests == []
    assert len(load_valset("openhermes", openhermes_file=file)) == 6 and "--val-source local" in caplog.text
    hub.missing.add(HERMES)
    assert len(load_valset("openhermes", openhermes_file=file, seed=1)) == 4
    assert load_valset("openhermes", seed=1).texts()[8] == "After 8 comes the next."


def test_a_cut_download_from_the_hub_never_enters_the_cache(hub, tmp_path):
    hub.cut.add(HERMES_PT)
    assert len(load_valset("openhermes")) == 9
    assert not any(content.startswith(b"PK") for content in cached_bytes(tmp_path))
    hub.cut.clear()
    assert len(load_valset("openhermes", source="hub")) == 6


def test_a_whole_but_unreadable_download_is_not_kept(hub, tmp_path):
    hub.add(HERMES, HERMES_PT, b"garbage")
    assert len(load_valset("openhermes")) == 9
    assert b"garbage" not in cached_bytes(tmp_path)


def test_a_mistyped_column_keeps_the_download_and_a_damaged_one_goes(hub, tmp_path):
    good, bad = b'{"problem": "One and one?", "reply": "Two"}\n', b"<html>Log in</html>"
    hub.add("me/set", "good.jsonl", good)
    hub.add("me/set", "bad.jsonl", bad)
    for name, columns in (("good", {"context": "problme"}), ("good", {"contxet": "problem"}), ("bad", None)):
        with pytest.raises(QuadmixError):
            load_valset(f"hf://datasets/me/set/{name}.jsonl", columns=columns)
        assert good in cached_bytes(tmp_path) and bad not in cached_bytes(tmp_path)


def test_a_damaged_cache_entry_is_built_again(hub, tmp_path):
    first = load_valset("core")
    (entry,) = (tmp_path / "cache/valsets").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert load_valset("core").fingerprint() == first.fingerprint()


def test_when_every_source_fails_the_message_lists_them(hub):
    hub.missing.add("/")
    for name, parts in (("core", ["eval_bundle.zip", CORE, "404", "--eval-bundle"]), ("openhermes", [HERMES, TEKNIUM])):
        with pytest.raises(QuadmixError) as refusal:
            load_valset(name)
        assert all(part in str(refusal.value) for part in parts)


@pytest.mark.parametrize(
    "url",
    [
        f"hf://datasets/{HERMES}",
        f"hf://datasets/{HERMES}@main/{HERMES_PT}",
        f"HUB/datasets/{HERMES}",
        f"HUB/datasets/{HERMES}/blob/main/{HERMES_PT}?download=true",
    ],
)
def test_hub_urls_work_and_then_work_offline(hub, monkeypatch, url):
    url = url.replace("HUB", hub.url)
    assert load_valset(url).texts()[0] == "Reply number 0"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert len(load_valset(url)) == 6
    with pytest.raises(QuadmixError, match="No source could supply core"):
        load_valset("core")
    assert hub.requests == []


def test_urls_that_name_no_one_set_are_refused(hub):
    hub.add(TEKNIUM, "more.json", b"[]")
    for url, cause in (
        (f"hf://datasets/{TEKNIUM}", "several files"),
        ("hf://datasets/no/such", "cannot be fetched"),
        (f"{hub.url}/static/eval_bundle.zip", "not a data set on the Hub"),
    ):
        with pytest.raises(QuadmixError, match=cause):
            load_valset(url)


def test_a_mirrors_secrets_are_sent_and_never_saved(hub, tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("QUADMIX_BUNDLE_URL", f"{hub.url.replace('://', '://ann:hunter2@')}/static/eval_bundle.zip")
    assert len(load_valset("core")) == 35 and hub.authorizations["/static/eval_bundle.zip"].startswith("Basic ")
    assert "hunter2" not in caplog.text and not any(b"hunter2" in content for content in cached_bytes(tmp_path))


def test_the_command_line_follows_hf_endpoint_and_sends_the_token_to_the_hub_alone(hub):
    hub.token = "a-test-token"
    hub.missing.add("eval_bundle.zip")
    line = [sys.executable, "-m", "quadmix", "valset", "build", "core", "--json"]
    done = subprocess.run(line, env=os.environ | {"HF_TOKEN": hub.token}, capture_output=True, check=True)
    assert json.loads(done.stdout)["documents"] == 3
    assert hub.authorizations["/static/eval_bundle.zip"] is None
