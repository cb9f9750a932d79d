"""Options are declared once: flags, keywords, YAML files, the reference page and the types all follow from that."""

import inspect
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import quadmix
from quadmix import results
from quadmix.cli import parse
from quadmix.config.commands import COMMANDS, RunConfig
from quadmix.config.model import Command, flag, option
from quadmix.config.saving import command_line, saved_values, to_yaml
from quadmix.errors import QuadmixError
from tests.corpus.samples import documents, save, sentence
from tests.terminal import printed

ROOT = Path(__file__).parents[1]
NEEDED = {"corpus": "corpus", "output": "out"}
# The options of 0.1.0, which programs rely on.
_CORPUS = "text max_shards skip_bad_shards tokenizer seed workers ray "
_SET = "eval_bundle val_source num_samples_per_task strategy "
_AIMS = "val_set objective task_weight min_share max_share verdict_proxy verdict_seeds device "
RELEASED = {
    "demo": "output tokenizer seed workers",
    "inspect": _CORPUS + "domain quality preset",
    "annotate": _CORPUS + "output domains domain_model statistics scorer model_tokens trust_remote_code val_set "
    "val_source eval_bundle prefix device",
    "run": _CORPUS + _SET + _AIMS + "output domain quality preset tokens quick dry_run method proxies proxy "
    "proxy_tokens softmax max_repeats decontaminate block_size format",
    "rescore": _SET + _AIMS + "output workers ray",
    "sample": _CORPUS + "recipe output tokens format max_repeats domain quality preset val_set val_source eval_bundle",
    "valset build": _SET + "output_dir format input block_size tokenizer seed",
    "valset info": _SET + "examples block_size tokenizer seed",
    "score": _SET + "val_set task part per_document block_size tokenizer device dtype seed",
    "fit": "mixtures losses output predict min_share max_share task_weight seed",
}


@pytest.mark.parametrize("name", RELEASED)
def test_released_options_are_still_flags_and_keywords(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        parse([*name.split(), "--help"])
    words = capsys.readouterr().out.replace(",", " ").split()
    keywords = inspect.signature(getattr(quadmix, COMMANDS[name][0])).parameters
    assert not [each for each in RELEASED[name].split() if flag(each) not in words or each not in keywords]


def test_flags_keywords_and_a_file_give_the_same_configuration(tmp_path):
    line = "run a --tokens 1.2M b -o out --quality x --quality y:low --quick --seed 3 --no-decontaminate --proxy 1M"
    keywords = {"corpus": (Path("a"), "b"), "output": Path("out"), "tokens": 1.2e6, "quality": ["x", "y:low"]}
    keywords |= {"quick": True, "seed": np.int64(3), "decontaminate": False, "proxy": "1m", "domain": None}
    (tmp_path / "c.yaml").write_text(
        "corpus: [a, b]\noutput: out\ntokens: 1.2M\nQuality: [x, 'y:low']\nquick: yes\nseed: 3\n"
        "decontaminate: false\nproxy: 1m\nproxy-tokens:\nmodel_tokens: 64  # of another command\n"
    )
    given = (parse(line.split())[1], keywords, {"config": tmp_path / "c.yaml"})
    first, *others = (saved_values(RunConfig.load(each)) for each in given)
    assert others == [first, first] and first["tokens"] == 1_200_000 and first["val_set"] == ["core"]


def test_flags_override_the_file(tmp_path):
    (tmp_path / "c.yaml").write_text("corpus: a\noutput: out\nquick: true\nquality: [x]\nseed: 2\n")
    config = RunConfig.load(parse(["run", "--config", str(tmp_path / "c.yaml"), "--no-quick", "--quality", "y"])[1])
    assert (config.quick, config.quality, config.seed) == (False, ["y"], 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tokenz: 1M", "'tokenz', which is no option. Did you mean 'tokens'"),
        ("seed: 1\nseed: 2", "seed twice"),
        ("- run", "a line for each option"),
        ("seed: [", "cannot be read as YAML"),
        ("seed: !!python/object/apply:os.getpid []", "cannot be read as YAML"),
        ("false", "a line for each option"),
        ("seed: !!bool x", "cannot be read as YAML"),
        pytest.param("seed: " + "[" * 1000, "cannot be read as YAML", id="deep"),
        ("quality: &a [*a]", "--quality cannot be"),
        ("seed: -1", "--seed cannot be -1"),
        ("domain: no", "--domain cannot be False"),
        ("max_repeats: .nan", "--max-repeats cannot be nan"),
        ("format: csv", "Choose from parquet"),
        ("tokens: many", "is not a size"),
        ("val_column: problem", "ROLE=COLUMN"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(text, message, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(QuadmixError, match=message):
        quadmix.run(**NEEDED, config=tmp_path / "c.yaml")


def test_a_refusal_quotes_no_part_of_a_password(tmp_path, capsys):
    url = f"https://me:{'hunter2' * 20}@host/a"
    for text in (f"val_set: [{url}: : ]", f"seed: {url}"):
        (tmp_path / "c.yaml").write_text(text)
        with pytest.raises(QuadmixError) as refusal:
            RunConfig.load(NEEDED | {"config": tmp_path / "c.yaml"})
        assert "hunter2" not in str(refusal.value)
    with pytest.raises(SystemExit):
        parse(["run", f"--valset={url}"])
    assert "hunter2" not in capsys.readouterr().err


def test_a_file_may_be_empty_name_the_home_folder_and_number_its_domains(tmp_path):
    (file := tmp_path / "c.yaml").write_text("null")
    assert RunConfig.load(NEEDED | {"config": file, "min_share": {np.int64(3): 0.1}}).min_share == {"3": 0.1}
    file.write_text("corpus: [~/a]\noutput: ~/out\nmax_share: {2020: 50%}")
    config = RunConfig.load({"config": file})
    assert (config.corpus, config.output) == ([str(Path.home() / "a")], str(Path.home() / "out"))
    assert config.max_share == {"2020": "50%"}


@pytest.mark.parametrize(
    ("words", "given"),
    [
        (["run", "-oout", "--tokens=1e6", "--", "-a", "--quick"], {"tokens": "1e6", "corpus": ["-a", "--quick"]}),
        (["annotate", "a", "--prefix", "-x", "b", "-o", "out"], {"prefix": "-x", "corpus": ["a", "b"]}),
        (["annotate", "--prefix", "", "--output", "out", "a"], {"prefix": "", "corpus": ["a"]}),
        (["fit", "-o", "out", "--min-share", "-1=5%"], {"min_share": ["-1=5%"]}),
    ],
)
def test_values_and_arguments_may_start_with_a_dash(words, given):
    assert parse(words)[1] == given | {"output": "out"}


def test_misspelt_and_missing_options_are_named(capsys):
    with pytest.raises(QuadmixError, match="Did you mean 'tokens'"):
        quadmix.run(**NEEDED, tokenz=1)
    with pytest.raises(QuadmixError, match="--output is needed"):
        quadmix.run("corpus")
    for words, hint in ((["run", "c", "--tokenz", "1"], "'--tokens'"), (["rnu"], "'run'")):
        with pytest.raises(SystemExit, match="2"):
            parse(words)
        assert f"Did you mean {hint}" in capsys.readouterr().err


def test_a_new_option_is_one_declaration(monkeypatch):
    class Extended(RunConfig):
        """Run."""

        patience: int = option(3, "Rounds to wait.", "N")

    monkeypatch.setitem(COMMANDS, "run", ("run", Extended))
    monkeypatch.setattr(Command, "_topics", dict(Command._topics))
    config = Extended.load(parse(["run", "c", "-o", "o", "--patience", "5"])[1])
    assert config.patience == 5 == yaml.safe_load(to_yaml("run", config))["patience"]
    assert "--patience 5" in command_line("run", config)


def test_the_reference_page_is_current():
    made = subprocess.run([sys.executable, ROOT / "scripts/options-page"], capture_output=True, text=True, check=True)
    assert made.stdout == (ROOT / "docs/options.md").read_text(encoding="utf-8")


def test_mypy_sees_keywords_and_fields_from_outside(tmp_path):
    (tmp_path / "user.py").write_text(
        "import quadmix\n"
        'result = quadmix.run("c", "o", tokens="1M", quality=["a"])\n'
        "summary: str = result.verdict.summary\n"
        'quadmix.run("c", "o", tokenz=1)\n'
        'quadmix.sample("c", recipe="r", output="o", seed="one")\n'
        "result.verdict.sumary\n"
        "quadmix.rnu\n"
    )
    # The large libraries that the package imports take minutes to check, and say nothing about its own types.
    skipped = ",".join(
        f"{name},{name}.*" for name in ("torch", "transformers", "ray", "numpy", "numba", "huggingface_hub")
    )
    (tmp_path / "mypy.ini").write_text(f"[mypy]\nfollow_imports = silent\n[mypy-{skipped}]\nfollow_imports = skip\n")
    environment = os.environ | {"MYPYPATH": str(Path(quadmix.__file__).parents[1])}
    line = [sys.executable, "-m", "mypy", "user.py"]
    found = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    errors = {int(line.split(":")[1]): line for line in found.splitlines() if ": error:" in line}
    assert list(errors) == [4, 5, 6, 7], found
    assert 'Unexpected keyword argument "tokenz"' in errors[4]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("config"), np.random.default_rng(0)
    save(folder / "corpus.parquet", documents(300))
    (folder / "set.jsonl").write_text("".join(json.dumps({"text": sentence(random, 20)}) + "\n" for _ in range(40)))
    line = "run corpus.parquet -o run --domain source --quality score:low --val-set set.jsonl --tokens 3k --seed 4 "
    line += "--proxy tiny --proxies 2 --proxy-tokens 1k --verdict-seeds 3 --max-share 60% --format jsonl --workers 1"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        printed(line.split())
    return folder


def test_a_saved_configuration_repeats_its_run_from_another_folder(finished, tmp_path):
    again = quadmix.run(config=finished / "run/config.yaml", output=tmp_path / "again", workers=1)
    first, second = (
        Path(folder, "train-00000.jsonl").read_bytes() for folder in (finished / "run/dataset", again.dataset)
    )
    assert first == second and again.verdict.arms == quadmix.report(finished / "run").verdict.arms
    assert (tmp_path / "again/config.yaml").read_text() == (finished / "run/config.yaml").read_text()


def _undeclared(record):
    declared = {name for kind in type(record).__mro__ for name in vars(kind).get("__annotations__", ())}
    inner = [getattr(record, name) for name in record]
    inner += [entry for value in inner if type(value) is dict for entry in value.values()]
    missing = [f"{type(record).__name__}.{name}" for name in record.keys() - declared]
    return missing + [name for value in inner if isinstance(value, results.Record) for name in _undeclared(value)]


def test_results_declare_their_keys_and_stay_dictionaries(finished, tmp_path):
    corpus, target = finished / "corpus.parquet", finished / "set.jsonl"
    (tmp_path / "a.csv").write_text("run,<b>web,books\n" + "".join(f"{n},{n / 10},{1 - n / 10}\n" for n in range(10)))
    (tmp_path / "b.csv").write_text("run,loss\n" + "".join(f"{n},{3 - n**0.5}\n" for n in range(10)))
    every = [
        quadmix.report(finished / "run"),
        quadmix.inspect(corpus),
        quadmix.sample(corpus, recipe=finished / "run/recipe.json", output=tmp_path / "sample"),
        quadmix.annotate(corpus, tmp_path / "annotated", domains=2),
        quadmix.build_valset(target, output_dir=tmp_path / "sets"),
        quadmix.valset_info(target),
        quadmix.score(sorted(path.parent for path in finished.glob("run/proxies/*/*.safetensors"))[:2], val_set=target),
        quadmix.fit(tmp_path / "a.csv", tmp_path / "b.csv", output=tmp_path / "fit"),
    ]
    for result in every:
        assert not _undeclared(result)
        assert pickle.loads(pickle.dumps(result)) == result and json.loads(json.dumps(result)).keys() == result.keys()
        assert result._repr_html_().startswith("<pre")
    assert "&lt;b&gt;web" in every[-1]._repr_html_()
    assert every[0].verdict.arms["random"].gain == every[0]["verdict"]["arms"]["random"]["gain"]
