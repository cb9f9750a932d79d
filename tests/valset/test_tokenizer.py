import json
import shutil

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
