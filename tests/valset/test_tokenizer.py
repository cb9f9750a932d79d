import json
import logging
import random
import shutil
from itertools import pairwise

import awkward as ak
import pytest
import tokenizers

from quadmix.errors import QuadmixError
from quadmix.tokenizer import load_tokenizer

TEXTS = ["Dog barked. é 你 🙂\n", "", "The  number 42"]


@pytest.mark.parametrize("kind", ["default", "pieces", "gaps"])
def test_tokens_match_the_tokenizers_library_and_spell_the_text(kind, tokenizer, other_tokenizers):
    ours = tokenizer if kind == "default" else load_tokenizer(other_tokenizers[kind])
    theirs = tokenizers.Tokenizer.from_file(str(ours.path))
    for texts in (TEXTS, ak.Array(TEXTS)):
        tokens, offsets = ours.encode(texts)
        for text, start, end in zip(TEXTS, offsets, offsets[1:], strict=False):
            assert tokens[start:end].tolist() == theirs.encode(text, add_special_tokens=False).ids
            assert ours.text(tokens[start:end]) == text
    assert ours.end_of_text == (0 if kind == "default" else 2)


def test_end_of_text_is_declared_or_refused(other_tokenizers, tmp_path):
    shutil.copy(f"{other_tokenizers['pieces']}/tokenizer.json", tmp_path)
    with pytest.raises(QuadmixError, match="eos_token"):
        _ = load_tokenizer(str(tmp_path)).end_of_text
    (tmp_path / "config.json").write_text('{"eos_token_id": [1, 2]}')
    assert load_tokenizer(str(tmp_path)).end_of_text == 1


def test_fingerprint_follows_the_rules_and_not_the_name(tokenizer, tmp_path):
    tokenizers.Tokenizer.from_file(str(tokenizer.path)).save(str(tmp_path / "same.json"))
    spec = json.loads(tokenizer.path.read_bytes())
    (tmp_path / "other.json").write_text(json.dumps(spec | {"normalizer": None}))
    assert load_tokenizer(str(tmp_path / "same.json")).fingerprint == tokenizer.fingerprint
    assert load_tokenizer(str(tmp_path / "other.json")).fingerprint != tokenizer.fingerprint


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(QuadmixError, match="cannot be loaded"):
        load_tokenizer(str(tmp_path))


GPT4 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
GPT4 += r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
WORDS = ["the", " the", " cat", "  ", "\n", "12345", "'s", "é", "e\u0301", "\u212a", "你", "🙂", "</s>", ".", "at"]


def random_texts(count):
    draw = random.Random(0)
    return ["".join(draw.choices(WORDS, k=draw.randrange(12))) for _ in range(count)]


def split(behavior="Isolated", invert=False, between=(), **last):
    first = {"type": "Split", "pattern": {"Regex": GPT4}, "behavior": behavior, "invert": invert}
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [first, *between, BYTES | last]}}


def added(content, **flags):
    off = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    return {"id": 9999, "content": content} | off | flags


@pytest.fixture(scope="module")
def trained():
    """A byte-level tokenizer whose merges cross words, and also spell `</s>`."""
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    made.train_from_iterator(random_texts(300), trainer)
    return json.loads(made.to_str()) | {"pre_tokenizer": BYTES | {"use_regex": True}}


def saved(folder, spec):
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return load_tokenizer(str(folder))


@pytest.mark.parametrize(
    ("change", "fast"),
    [
        ({}, True),
        (split(), True),
        (split("Removed", True), True),
        ({"added_tokens": [added("<x>", special=True), added("  ", normalized=True)]}, True),
        ({"pre_tokenizer": BYTES}, False),
        ({"pre_tokenizer": None}, False),
        (split("MergedWithNext"), False),
        (split(use_regex=True), False),
        (split(add_prefix_space=True), False),
        (split(between=[{"type": "Digits", "individual_digits": True}]), False),
        ({"added_tokens": [added("at", single_word=True)]}, False),
        ({"normalizer": {"type": "NFC"}, "added_tokens": [added("K", normalized=True)]}, False),
        ({"normalizer": {"type": "Lowercase"}}, False),
    ],
)
def test_any_settings_give_the_ids_of_the_tokenizers_library(trained, tmp_path, caplog, change, fast):
    ours, texts = saved(tmp_path, trained | change), random_texts(200)
    theirs = tokenizers.Tokenizer.from_file(str(ours.path))
    with caplog.at_level(logging.INFO, "quadmix"):
        tokens, offsets = ours.encode(texts)
    assert [tokens[a:b].tolist() for a, b in pairwise(offsets)] == [theirs.encode(text).ids for text in texts]
    assert ours.vocab_size == theirs.get_vocab_size() and ("slower" not in caplog.text) == fast


def test_a_text_that_spells_a_special_token_stays_text(tokenizer):
    text = "The marker <|endoftext|> ends     a sample.<|padding|>"
    theirs = tokenizers.Tokenizer.from_file(str(tokenizer.path))
    theirs.encode_special_tokens = True
    tokens = tokenizer.encode([text])[0]
    assert tokens.tolist() == theirs.encode(text).ids and tokenizer.text(tokens) == text
    assert tokens.min() > 1 and theirs.token_to_id("     ") in tokens


@pytest.mark.parametrize("kind", ["merges", "unigram", "pieces"])
def test_no_model_reaches_a_special_token_through_its_own_vocabulary(kind, trained, other_tokenizers, tmp_path):
    spec = trained | {"pre_tokenizer": BYTES, "added_tokens": [added("</s>", special=True)]}
    if kind == "unigram":
        spec["model"] = {"type": "Unigram", "vocab": [["</s>", 0], *([letter, -1] for letter in "</s>a")]}
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    ours = load_tokenizer(other_tokenizers[kind]) if kind == "pieces" else saved(tmp_path, spec)
    tokens = ours.encode(["</s>a</s>"])[0]
    assert ours.end_of_text not in tokens and ours.text(tokens) == "</s>a</s>"


@pytest.mark.parametrize(
    ("template", "config", "start"),
    [
        (None, {"bos_token": "<s>"}, ()),
        ("$A </s>", {}, ()),
        ("<s> $A </s>", {}, (1,)),
        ("</s> <s> $A", {"bos_token": "<s>", "add_bos_token": True}, (2, 1)),
        (None, {"bos_token": {"content": "<s>"}, "add_bos_token": True}, (1,)),
    ],
)
def test_start_tokens(other_tokenizers, tokenizer, tmp_path, template, config, start):
    made = tokenizers.Tokenizer.from_file(f"{other_tokenizers['pieces']}/tokenizer.json")
    if template:
        made.post_processor = tokenizers.processors.TemplateProcessing(template, None, [("<s>", 1), ("</s>", 2)])
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    ours = saved(tmp_path, json.loads(made.to_str()))
    assert (ours.start_tokens, tokenizer.start_tokens) == (start, ()) and 1 not in ours.encode(["a"])[0]
