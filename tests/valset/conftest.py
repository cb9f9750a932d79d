import json

import pytest
import tokenizers

from quadmix.valset.load import load_valset
from tests.valset.samples import write_bundle, write_jsonl


@pytest.fixture
def bundle(tmp_path):
    return write_bundle(tmp_path / "bundle")


@pytest.fixture
def load_rows(tmp_path):
    return lambda rows, **options: load_valset(write_jsonl(tmp_path / "mine.jsonl", rows), **options)


@pytest.fixture(scope="session")
def other_tokenizers(tmp_path_factory):
    """Folders with a tokenizer like Llama's, and with a byte-level one whose alphabet has gaps."""
    text = ["Lamp broke, so room went dark. The number after Answer: Dog barked. é 你 🙂\n0123456789"] * 3
    pieces = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True, unk_token="<unk>"))
    pieces.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces.train_from_iterator(
        [text[0][:58]], tokenizers.trainers.BpeTrainer(special_tokens=special, show_progress=False)
    )
    pieces.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    gaps = tokenizers.Tokenizer(tokenizers.models.BPE())
    gaps.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    gaps.train_from_iterator(text, tokenizers.trainers.BpeTrainer(special_tokens=special[:3], show_progress=False))
    folders = {}
    for name, made in (("pieces", pieces), ("gaps", gaps)):
        spec = json.loads(made.to_str())
        folders[name] = tmp_path_factory.mktemp(name)
        (folders[name] / "tokenizer.json").write_text(json.dumps(spec | {"added_tokens": spec["added_tokens"][:3]}))
        (folders[name] / "tokenizer_config.json").write_text('{"eos_token": {"content": "</s>"}}')
    return {name: str(folder) for name, folder in folders.items()}
