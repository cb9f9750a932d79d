import json
import os
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from safetensors.torch import load_file
from scipy.special import expit, softmax

import quadmix
from benchmarks.plain import annotating as plain
from quadmix.annotators import survey
from quadmix.annotators.models import classifier
from quadmix.annotators.models.askllm import ANSWER_CUE, PROMPT
from quadmix.annotators.models.column import ModelSpec
from quadmix.annotators.models.source import ModelOptions
from quadmix.errors import QuadmixError
from tests.annotators import tiny_models as tiny
from tests.annotators.topics import batch, documents
from tests.corpus.samples import save

TEXTS = [row["text"] for row in documents(40)]
CLOSE = {"rtol": 1e-3, "atol": 1e-5}


def column(option, texts=TEXTS, domain=False, max_tokens=512, trust=False):
    (values,) = ModelSpec.parse(option, domain).fetch(ModelOptions("cpu", max_tokens, trust))(batch(texts))
    return values.to_pylist() if domain else values


@pytest.fixture(scope="module")
def regressor(tmp_path_factory):
    """FineWeb-Edu's layout: BERT with one output."""
    return tiny.save_classifier(tmp_path_factory.mktemp("edu"), num_labels=1, max_position_embeddings=48)


@pytest.fixture(scope="module")
def fasttext_file(tmp_path_factory):
    """DCLM's labels and bigrams. On one thread fastText leaves weights unset, so it gets fresh, zeroed memory."""
    pytest.importorskip("fasttext")
    folder = tmp_path_factory.mktemp("fasttext")
    lines = [f"__label__{'hq' if row['topic'] == 'space' else 'cc'} {row['text']}\n" for row in documents(90, 1)]
    (folder / "train.txt").write_text("".join(lines), encoding="utf-8")
    settings = "dim=10, wordNgrams=2, bucket=20000, epoch=20, lr=0.5, thread=1, verbose=0"
    script = f"import fasttext; fasttext.train_supervised('train.txt', {settings}).save_model('quality.bin')"
    subprocess.run(
        [sys.executable, "-c", script], cwd=folder, check=True, env=os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    )
    return folder / "quality.bin"


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("fineweb-edu", ("fineweb_edu", "classifier", "HuggingFaceFW/fineweb-edu-classifier", None)),
        ("askllm:google/flan-t5-base", ("flan_t5_base", "askllm", "google/flan-t5-base", None)),
        ("fasttext:/a=b/lid.176.ftz#en", ("lid_176_en", "fasttext", "/a=b/lid.176.ftz", "en")),
        ("good=Classifier:./mine/#a b", ("good", "classifier", "./mine/", "a b")),
    ],
)
def test_options_name_a_column_a_kind_a_model_and_a_label(option, expected):
    assert ModelSpec.parse(option) == ModelSpec(*expected, is_domain=False)


def test_a_lone_output_is_the_score_and_long_texts_are_cut_to_the_models_positions(regressor):
    texts = [*TEXTS, " ".join(TEXTS)]
    found = column(f"classifier:{regressor}", [*texts, " "])
    np.testing.assert_allclose(found, [*np.ravel(plain.classify(regressor, texts, 48)), np.nan], **CLOSE)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("bert", {}),
        ("bert", {"problem_type": "multi_label_classification"}),
        ("llama", {"pad_token_id": 0}),
        ("llama", {"pad_token_id": None}),
    ],
)
def test_several_labels_give_a_probability_or_a_domain(tmp_path, kind, settings):
    labels = ["Low", "Mid", "High"]
    folder = tiny.save_classifier(tmp_path, kind, id2label=dict(enumerate(labels)), **settings)
    logits = np.array(plain.classify(folder, TEXTS))
    expected = expit(logits) if "problem_type" in settings else softmax(logits, axis=1)
    np.testing.assert_allclose(column(f"classifier:{folder}#high"), expected[:, 2], **CLOSE)
    assert column(f"classifier:{folder}", domain=True) == [labels[place] for place in logits.argmax(axis=1)]
    with pytest.raises(QuadmixError, match=r"has several labels.*'Low', 'Mid', 'High'"):
        column(f"classifier:{folder}")


def test_nvidias_layout(tmp_path):
    labels = {str(place): f"Topic_{place}" for place in sorted(range(26), key=str)}  # "10" comes before "2"
    model, tokenizer = tiny.save_nvidia(tmp_path, labels), transformers.AutoTokenizer.from_pretrained(tmp_path)
    with torch.no_grad():
        expected = torch.stack([model(tokenizer(text, return_tensors="pt")["input_ids"]) for text in TEXTS]).numpy()
    found = column(f"classifier:{tmp_path}", domain=True)
    assert found == [f"Topic_{place}" for place in expected.argmax(axis=1)] and len(set(found)) > 1
    np.testing.assert_allclose(column(f"classifier:{tmp_path}#Topic_2"), expected[:, 2], **CLOSE)


@pytest.mark.parametrize("layout", ["chat", "bare", "encoder-decoder"])
def test_askllm_gives_the_probability_of_yes_and_cuts_only_the_text(tmp_path, layout):
    if layout == "encoder-decoder":
        shape = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
        config = transformers.T5Config(vocab_size=len(tiny.VOCABULARY), **shape)
        tiny.save(tmp_path, "AutoModelForSeq2SeqLM", config, template="$A </s>")
    else:  # GPT-2's positions are absolute, so wrong padding would show
        config = transformers.GPT2Config(vocab_size=len(tiny.VOCABULARY), n_embd=16, n_layer=1, n_head=2)
        chat = {"chat_template": tiny.CHAT} if layout == "chat" else {}
        tiny.save(tmp_path, "AutoModelForCausalLM", config, template="<s> $A", **chat)

    def expected(texts):
        return plain.ask(tmp_path, [PROMPT.format(text=text) + ANSWER_CUE * (layout == "bare") for text in texts])

    np.testing.assert_allclose(column(f"askllm:{tmp_path}"), expected(TEXTS), rtol=1e-4)
    (cut,) = column(f"askllm:{tmp_path}", ["comet " * 500], max_tokens=64)
    assert np.isclose(cut, expected(["comet " * words for words in range(5, 30)]), rtol=1e-5, atol=0).any()
    with pytest.raises(QuadmixError, match="Raise --model-tokens"):
        column(f"askllm:{tmp_path}", max_tokens=20)


def test_fasttext_gives_dclms_score(fasttext_file):
    import fasttext

    model, texts = fasttext.load_model(str(fasttext_file)), [text.replace(" the ", "\r\nthe\n") for text in TEXTS]
    tops = [model.predict(" ".join(text.strip().splitlines())) for text in texts]
    expected = [top if label == "__label__hq" else 1 - top for (label,), (top,) in tops]
    assert min(expected) < 0.2 and max(expected) > 0.8
    np.testing.assert_allclose(column(f"fasttext:{fasttext_file}#hq", texts), expected, atol=1e-4)
    assert column(f"fasttext:{fasttext_file.parent}", texts, domain=True) == [label[9:] for (label,), _ in tops]


def test_a_hub_model_is_pinned_to_a_commit_and_no_pickle_or_code_is_fetched():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = ModelSpec.parse(f"classifier:{name}#positive").fetch(ModelOptions("cpu", 512, False))
    good, bad = model(batch(["A wonderful, moving film.", "Dull and far too long."]))[0]
    assert good > 0.99 > 0.01 > bad
    assert len(model.settings["revision"]) == 40
    assert not {"*.bin", "*.py"} & set(model.source.files)


def test_remote_code_runs_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tiny.save_classifier(tmp_path / "model", num_labels=1)
    expected = np.ravel(plain.classify(folder, TEXTS))
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(transformers.BertConfig):\n    model_type = 'own'\n"
        "class Model(transformers.BertForSequenceClassification):\n    config_class = Config\n"
    )
    own = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"},
    }
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    with pytest.raises(QuadmixError, match="give --trust-remote-code"):
        column(f"classifier:{folder}")
    assert not (tmp_path / "ran").exists()
    np.testing.assert_allclose(column(f"classifier:{folder}", trust=True), expected, **CLOSE)
    assert (tmp_path / "ran").exists()


def test_a_model_that_would_give_noise_or_needs_a_pickle_is_refused(tmp_path, regressor):
    headless = tiny.save(tmp_path / "headless", "AutoModel", transformers.BertConfig(**tiny.SHAPE))
    with pytest.raises(QuadmixError, match="lacks weights"):
        column(f"classifier:{headless}#LABEL_1")
    with pytest.raises(QuadmixError, match="one number, not a label"):
        column(f"classifier:{regressor}", domain=True)
    folder = tiny.save_classifier(tmp_path / "model", num_labels=1)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(QuadmixError, match="has no tokenizer"):
        column(f"classifier:{folder}")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(QuadmixError, match="never loaded"):
        column(f"classifier:{folder}")


def test_a_file_that_is_no_whole_fasttext_model_is_refused(tmp_path, fasttext_file):
    with pytest.raises(QuadmixError, match="not a fastText classifier"):
        column(f"fasttext:{fasttext_file.with_name('train.txt')}")
    for size in (200, 400_000, -4):
        (tmp_path / "cut.bin").write_bytes(fasttext_file.read_bytes()[:size])
        with pytest.raises(QuadmixError, match="cut short"):
            column(f"fasttext:{tmp_path / 'cut.bin'}#hq")


def test_models_fill_columns_in_worker_processes(tmp_path, monkeypatch, regressor, fasttext_file):
    monkeypatch.setattr(survey, "MODEL_PIECE_BYTES", 2000)
    corpus = save(tmp_path / "a.jsonl", [{"text": text} for text in [*TEXTS, ""]])
    scorers = [f"edu=classifier:{regressor}", f"fasttext:{fasttext_file}#hq"]
    options = {"domain_model": f"fasttext:{fasttext_file}", "scorer": scorers, "device": "cpu", "workers": 1}
    result = quadmix.annotate(corpus, tmp_path / "out", **options)
    found = pq.read_table(tmp_path / "out")
    assert (result["domain"], result["quality"][3:]) == ("domain", ["edu", "quality_hq"]) and len(result["files"]) > 2
    assert found["domain"].to_pylist() == [*column(options["domain_model"], domain=True), None]
    for name, option in zip(result["quality"][3:], scorers, strict=True):
        np.testing.assert_allclose(found[name], [*column(option), np.nan], **CLOSE)


def test_like_runs_the_same_models_from_any_folder_and_notices_a_changed_one(tmp_path, fasttext_file, monkeypatch):
    corpus, model = save(tmp_path / "a.jsonl", documents(20)), tmp_path / "model.bin"
    model.write_bytes(fasttext_file.read_bytes())
    monkeypatch.chdir(tmp_path)
    quadmix.annotate(corpus, "first", scorer="fasttext:model.bin#hq", domain_model="fasttext:model.bin", workers=1)
    monkeypatch.chdir("first")
    quadmix.annotate(corpus, tmp_path / "second", like=".", workers=1)
    assert pq.read_table(tmp_path / "second") == pq.read_table(tmp_path / "first")
    os.utime(model, (1, 1))
    with pytest.raises(QuadmixError, match=r"model\.bin would differ"):
        quadmix.annotate(corpus, tmp_path / "third", like=".", workers=1)


def test_scores_from_a_bf16_model_are_not_rounded_to_bf16(regressor, monkeypatch):
    monkeypatch.setattr("quadmix.annotators.models.pretrained.model_dtype", lambda _: torch.bfloat16)
    scores = torch.from_numpy(classifier.load(regressor, ModelOptions("cpu", 48, False)).predict(TEXTS))
    assert (scores != scores.bfloat16().float()).float().mean() > 0.9
