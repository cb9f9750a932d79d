"""The README's and the docs' commands, on stand-ins for the user's files. Only their sizes are made smaller."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import quadmix
from quadmix.api.run import run
from quadmix.cli import parse
from quadmix.config import commands
from quadmix.corpus.describe import describe_corpus
from quadmix.dataset.columns import columns_of
from quadmix.recipe.recipe import Recipe, save_recipe
from tests.corpus.samples import save, sentence
from tests.terminal import printed
from tests.valset.samples import write_bundle

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These need a Hub data set, a large model, a cluster or a corpus in another project's layout.
OUTSIDE = re.compile(r"essential-web|openhermes|--scorer|--base |--ray|--trainer|dolma/|^eval ")
SMALL = {
    "tokens": "4k",
    "proxy": "tiny",
    "proxies": 2,
    "proxy_tokens": "1k",
    "verdict_seeds": 3,
    "verdict_proxy": "tiny",
}
COMPARED = {name: value for name, value in SMALL.items() if name != "proxies"}


def blocks(language):
    pattern = re.compile(rf"^```(?:{language})\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [block for page in PAGES for block in pattern.findall(page.read_text(encoding="utf-8"))]


COMMANDS = list(dict.fromkeys(re.findall(r"(?m)(?:^|bin/)quadmix (.*?)(?: +#.*)?$", "".join(blocks("sh|bash")))))
# Others read the folder that `run` writes.
RUNNABLE = sorted((line for line in COMMANDS if not OUTSIDE.search(line)), key=lambda line: not line.startswith("run"))


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("docs"), np.random.default_rng(0)
    columns = {"source": random.choice(["web", "books"], 300), "edu_score": random.random(300)}
    table = pa.table({"text": [sentence(random, 30) for _ in range(300)], "perplexity": random.random(300)} | columns)
    (folder / "corpus").mkdir()
    pq.write_table(table, folder / "corpus" / "part.parquet")
    for alias, target in {"my-corpus": "corpus", "CORPUS": "corpus", "RUN": "run", "crawl": "corpus"}.items():
        if not (folder / alias).exists():  # letter case may not count
            (folder / alias).symlink_to(target)
    (folder / "more").mkdir()
    pq.write_table(table.slice(0, 50), folder / "more" / "part.parquet")
    (folder / "shares.json").write_text('{"books": 0.4, "web": 0.6}')
    for name, column in {
        "sources/web/0.jsonl": "text",
        "sources/books/0.jsonl": "content",
        "proofs.jsonl": "text",
        "mine.jsonl": "text",
    }.items():
        save(folder / name, [{column: sentence(random, 30)} for _ in range(150)])
    (folder / "quiz.csv").write_text("frage,a1,a2,a3,richtig\nWo liegt Lima?,Chile,Peru,Kuba,2\n")
    write_bundle(folder / "eval_bundle")
    columns = columns_of(describe_corpus(folder / "corpus", domain="source", quality=["edu_score"]))
    save_recipe(Recipe(("books", "web"), ("edu_score",), 1, 10, 0.1, 1, 0, columns=columns), folder / "recipe.json")
    shares = np.linspace(0.05, 0.95, 12).round(2)
    for name in ("ratios.csv", "candidates.csv"):
        (folder / name).write_text("run,web,books\n" + "".join(f"{n},{x},{1 - x:.2f}\n" for n, x in enumerate(shares)))
    (folder / "tokens.csv").write_text("domain,tokens\nweb,2T\nbooks,100B\n")
    (folder / "metrics.csv").write_text("run,loss\n" + "".join(f"{n},{3 - x**0.5}\n" for n, x in enumerate(shares)))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield folder


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_has_only_options_that_exist(line):
    name, keywords = parse(shlex.split(line))
    keywords.pop("json", None)
    assert commands.COMMANDS[name][1].load(keywords).given == keywords.keys()


@pytest.mark.parametrize("line", RUNNABLE)
def test_a_command_runs(workspace, line):
    words = shlex.split(line)
    for name, value in {"run": SMALL, "compare": COMPARED, "sample": {"tokens": "4k"}}.get(words[0], {}).items():
        words += [f"--{name.replace('_', '-')}", str(value)]
    assert printed(words).strip()


@pytest.mark.parametrize("code", [code for code in blocks("python") if not re.search("quadmix.recipe|_blend", code)])
def test_a_python_example_runs(workspace, code, monkeypatch):
    monkeypatch.setattr(quadmix, "run", lambda *given, **options: run(*given, **options | SMALL), raising=False)
    names = {"quadmix": quadmix}
    exec(code, names)
    assert names["result"]


def test_the_blend_example_reads_every_document(workspace, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", workspace / "cache")
    written = quadmix.sample("corpus", recipe="recipe.json", output="DATASET", by_domain=True)
    names = {"json": json, "Path": Path, "datasets": datasets}
    exec(next(code for code in blocks("python") if "_blend" in code), names)
    assert len(names["mixed"]) == written.documents


def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([\w./-]+\.md)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
            headings = re.findall(r"(?m)^#+ (.*)", (page.parent / target).read_text(encoding="utf-8"))
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings
            ]
