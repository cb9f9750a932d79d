"""What a set keeps of its source: every row's text, the held-out ids and the wrong options."""

from pathlib import Path

import numpy as np
import pytest
import torch

from quadmix import build_valset, valset_info
from quadmix.config.commands import RunConfig
from quadmix.errors import QuadmixError
from quadmix.experiment.plan import scale_for
from quadmix.experiment.target import load_target
from quadmix.valset import build, load, store
from quadmix.valset.load import load_valset, protected_texts
from tests.valset.samples import chats, published_pt, scored_texts, write_jsonl
from tests.valset.test_split import leaks, variants, words

ROWS = [
    {"query": words(n, 30), "choices": [f"no {n}", f"yes {n}"], "gold": 1, "explanation": f"Because of {n}."}
    for n in range(40)
] + [{"context": "Nothing follows this", "continuation": ""}]
FORMATS = ["valset", "pt", "parquet"]


@pytest.fixture
def file(tmp_path):
    return write_jsonl(tmp_path / "quiz.jsonl", ROWS)


def test_every_row_is_protected_whole_without_a_tokenizer(file, monkeypatch):
    monkeypatch.delattr(load, "load_tokenizer")
    texts = protected_texts(file, cap=3, block_size=8)
    assert len(texts) == 41 and "Nothing follows this" in texts[40]
    assert {f"{words(7, 30)} yes 7", "no 7", "Because of 7."} <= set(texts[7].split("\x1f"))


def test_the_texts_of_core_are_cached_until_the_bundle_changes(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("QUADMIX_CACHE", str(tmp_path / "cache"))
    texts = protected_texts("core", eval_bundle=bundle)
    assert len(texts) == 35 and texts == protected_texts(bundle)
    with monkeypatch.context() as patch:
        patch.delattr(build, "bundle_items")
        assert protected_texts("core", eval_bundle=bundle) == texts
    (entry,) = (tmp_path / "cache/valsets").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert protected_texts("core", eval_bundle=bundle) == texts
    write_jsonl(bundle / "eval_data/my_kind/jeopardy.jsonl", [{"context": "a", "continuation": "b"}])
    assert len(protected_texts("core", eval_bundle=bundle)) == 16


def test_openhermes_protects_its_sample_and_what_a_larger_cap_adds(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "FILE_CAP", 5)
    monkeypatch.setattr(load, "FILE_CAP", 5)
    options = {"openhermes_file": write_jsonl(tmp_path / "chats.jsonl", chats(30)), "source": "local"}
    sample, small, large = (protected_texts("openhermes", cap=cap, **options) for cap in (None, 2, 10))
    assert len(sample) == 5 and small == sample and set(sample) < set(large) and "What follows" in sample[0]


@pytest.mark.parametrize("format", FORMATS)
def test_a_saved_set_protects_as_much_as_its_source(file, tmp_path, other_tokenizers, format):
    options = {"format": format, "num_samples_per_task": 10, "block_size": 16}
    path = build_valset(file, output_dir=tmp_path / "a", **options)["path"]
    again = build_valset(path, output_dir=tmp_path / "b", tokenizer=other_tokenizers["pieces"], **options)["path"]
    texts, whole = protected_texts(file), load_valset(file)
    assert protected_texts(path) == texts == protected_texts(again)
    assert list(load_valset([path, again], cap=5).protected_texts()) == texts * 2
    settings = RunConfig(val_set=again)
    target = load_target(settings, scale_for(settings, "cpu"))
    assert len(target.held_out) == 2 and target.clean_ids == whole.item_id[whole.held_out].tolist()
    assert target.search.protected is None and target.held_out.protected is None


@pytest.mark.parametrize("format", FORMATS)
def test_options_and_excluded_items_survive_export_cap_join_and_another_tokenizer(
    tmp_path, bundle, other_tokenizers, format
):
    rows = [{"text": text, "held_out": n < 2} for n, text in enumerate(variants(10, 2))]
    sets = [bundle, write_jsonl(tmp_path / "given.jsonl", rows)]
    original = load_valset(sets)
    options = dict(zip(original.ids(), original.options, strict=True))
    assert options["copa/1"] == (("Lamp 0 broke, so", " room 0 went dark."), ("Lamp 0 broke, so", " it rained."))
    assert options["winograd/1"] == (("Dog 0", " barked."), ("Cat 0", " barked.")) and options["jeopardy/1"] == ()
    path = build_valset(sets, format=format, output_dir=tmp_path / "out")["path"]
    assert load_valset(path).fingerprint() == original.fingerprint() and original.excluded.sum() == 2
    assert [(fault["kind"], fault["documents"]) for fault in valset_info(path)["faults"]] == [("excluded", 2)]
    capped = load_valset(path, cap=4, tokenizer=other_tokenizers["pieces"])
    assert capped.options.tolist() == [options[name] for name in capped.ids()]


def test_the_users_names_for_columns_reach_the_set_and_its_protection(tmp_path):
    file = write_jsonl(tmp_path / "mine.jsonl", [{"front": f"Card {n} says", "back": "hello"} for n in range(5)])
    columns = {"context": "front", "continuation": "back"}
    path = build_valset(file, val_column=columns, output_dir=tmp_path / "out")["path"]
    assert scored_texts(load_valset(path)) == [" hello"] * 5 and valset_info(file, val_column=columns)["documents"] == 5
    assert protected_texts(path) == protected_texts(file, columns=columns)


def test_options_change_no_fingerprint(load_rows):
    rows = [{"query": "It is", "choices": ["so", wrong], "gold": 0} for wrong in ("not", "never")]
    assert load_rows(rows[:1]).fingerprint() == load_rows(rows[1:]).fingerprint()


def test_a_set_without_its_rows_protects_its_own_text_and_says_so_once(tmp_path, caplog):
    (tmp_path / "theirs.pt").write_bytes(published_pt([("It broke, so ", "it fell")]))
    for path in (tmp_path / "theirs.pt", Path(__file__).with_name("version1.valset")):
        build._warn_of_decoded_text.cache_clear()
        assert protected_texts(path) == protected_texts(path) == load_valset(path).texts()
        assert caplog.text.count(f"{path.name} does not carry") == 1


def test_a_version_1_split_keeps_its_held_out_items_and_loses_what_overlaps_them(tmp_path):
    texts = variants(20, 2)
    file = write_jsonl(tmp_path / "mine.jsonl", [{"text": text} for text in texts])
    path = build_valset(file, format="pt", block_size=256, output_dir=tmp_path / "out")["path"]
    content = torch.load(path)
    saved = {key: value for key, value in content["metadata"][store.MARK].items() if key not in store.EXTRAS}
    saved |= {"version": 1, "held_out": [n < 8 for n in range(40)], "passages": list(range(40))}
    torch.save(content | {"metadata": {store.MARK: saved}}, tmp_path / "old.pt")
    valset = load_valset(tmp_path / "old.pt")
    assert valset.held_out.tolist() == saved["held_out"] and leaks(texts, valset) == 0
    assert np.flatnonzero(valset.excluded).tolist() == list(range(20, 28))


def test_the_second_stored_version_still_opens():
    valset = store.read_valset(path := Path(__file__).with_name("version2.valset"))
    assert (valset.ids(), scored_texts(valset)) == (["geo/1", "geo/2", "sums/3"], [" Paris", " Seine", " 2"])
    assert valset.options[0] == (("France's capital is", " Paris"), ("France's capital is", " Rome"))
    assert (valset.held_out_ids, valset.excluded.tolist()) == (["geo/1"], [False, True, False])
    assert protected_texts(path)[3].startswith("Unanswered")


def test_damaged_texts_are_refused(file, tmp_path):
    path = Path(build_valset(file, output_dir=tmp_path / "out")["path"])
    packed = store.read_valset(path).protected
    path.write_bytes(path.read_bytes().replace(packed, bytes(len(packed))))
    with pytest.raises(QuadmixError, match="damaged"):
        protected_texts(path)
