import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import quadmix
from benchmarks.studies.bench import one_rung_verdict
from benchmarks.studies.planted import write_planted
from quadmix.config.commands import RunConfig
from quadmix.config.saving import command_line
from quadmix.errors import QuadmixError
from quadmix.recipe.equations import sampling_curve
from quadmix.reporting.charts import Axis, curve_points
from quadmix.reporting.gains import gains_by_group, rivals_of
from quadmix.valset.valset import ValSet
from tests.terminal import printed

SCRIPT, MATHS = "<script>alert(1)</script>", '$x_$ it\'s "{{ 7*7 }}"'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.pieces = set(), [], []
        self.feed(Path(path).read_text(encoding="utf-8"))
        self.text = " ".join("".join(self.pieces).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.pieces.append(data)


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    """Markup in every name and document. The budget takes more of `useful` than there is, so documents repeat."""
    folder = tmp_path_factory.mktemp("it's a $corpus")
    options = write_planted(folder, documents=1000)
    rows = pq.read_table(options["corpus"]).to_pylist()
    for number, row in enumerate(rows):
        row["domain"] = {"other_a": SCRIPT, "other_b": MATHS}.get(row["domain"], row["domain"])
        row["text"], row["<i>score"] = f"</pre>{SCRIPT}\u202e $x_$ {number} {row['text']}", -row["signal"]
    items = [json.loads(line) for line in options["val_set"].read_text().splitlines()]
    rows[7]["text"] += f" {items[0]['context']} {items[0]['continuation']}"
    options["corpus"].unlink()
    options["corpus"] = folder / "shards"
    options["corpus"].mkdir()
    for shard in range(2):
        pq.write_table(pa.Table.from_pylist(rows[shard::2]), options["corpus"] / f"{shard}.parquet")
    renamed = [item | {"task": {"a": SCRIPT + "task", "b": "$x_$ task"}[item["task"]]} for item in items]
    options["val_set"].write_text("\n".join(map(json.dumps, renamed)))
    sizes = {"tokens": "50k", "proxy_tokens": "3k", "proxies": 3, "verdict_seeds": 3, "quick": True}
    return options | sizes | {"quality": ["<i>score:low"], "min_share": {"useful": 0.7, MATHS: 0.1}, "device": "cpu"}


@pytest.fixture(scope="module")
def finished(options, tmp_path_factory):
    return quadmix.run(output=tmp_path_factory.mktemp("runs") / "a run", **options)


@pytest.fixture(scope="module")
def evidence(finished):
    return json.loads(Path(finished["report"]).with_name("report.json").read_text(encoding="utf-8"))


@pytest.fixture
def moved(finished, tmp_path):
    """Only the two files that the page is made from."""
    for name in ("result.json", "report.json"):
        shutil.copy(Path(finished["report"]).with_name(name), tmp_path)
    return tmp_path


def page_after(folder, name, **changes):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_bytes()) | changes))
    return Page(quadmix.report(folder)["report"])


def valset_of(tasks):
    count = len(tasks)
    scored, offsets = np.tile([False, True], count), 2 * np.arange(count + 1)
    names = ("a", "b", "c")
    return ValSet(np.ones(2 * count, np.uint16), scored, offsets, tasks, np.ones(count, bool), names, ("x",) * 3, {})


def test_the_page_stands_alone_and_users_text_stays_text(finished):
    page = Page(finished["report"])
    assert not page.tags & {"script", "link", "img", "iframe", "object"}
    assert all(value.startswith("#") for name, value in page.attributes if name in ("href", "src"))
    assert "url(" not in page.text and "\u202e" not in page.text
    for text in (SCRIPT + "task", "$x_$ task", MATHS, f"</pre>{SCRIPT}", "top_<i>score"):
        assert text in page.text
    assert "MODEL --held-out-of RUN" in page.text and "1 document overlapped the target" in page.text


def test_repeats_and_examples_are_those_of_the_written_dataset(finished, evidence):
    copies = Counter(pq.read_table(finished["dataset"])["text"].to_pylist())
    assert max(copies.values()) > 1
    assert {int(row["copies"]): row["documents"] for row in evidence["repeats"]} == Counter(copies.values())
    assert sum(row["tokens"] for row in evidence["repeats"]) == finished["tokens"]
    assert sum(evidence["distinct_tokens"].values()) == sum(r["tokens"] / int(r["copies"]) for r in evidence["repeats"])
    assert {example["copies"] > 0 for example in evidence["examples"]} == {True, False}
    for example in evidence["examples"]:
        row = pq.read_table(example["file"]).to_pylist()[example["row"]]
        assert row["text"].startswith(example["text"].removesuffix("…"))
        assert (example["domain"], example["copies"]) == (row["domain"], copies[row["text"]])


def test_task_gains_agree_with_the_verdict(finished, evidence):
    arms = finished["verdict"]["arms"]
    for task, group in evidence["gains"]["tasks"].items():
        for rival, gain in zip(evidence["rivals"], group["gains"], strict=True):
            expected = arms[rival]["tasks"][task] - arms[finished["verdict"]["chosen"]]["tasks"][task]
            assert gain["gain"] == pytest.approx(expected) and gain["low"] <= gain["gain"] <= gain["high"]
        assert any(gain["low"] < gain["high"] for gain in group["gains"])


def test_a_task_of_one_item_has_no_interval():
    losses = np.random.default_rng(0).normal(size=(2, 3, 9))
    tasks = gains_by_group(losses[0], [losses[1]], valset_of(np.array([0] * 8 + [2], np.int32)))["tasks"]
    assert list(tasks) == ["a", "c"]
    assert tasks["c"]["gains"] == [
        {"gain": pytest.approx(np.diff(losses[..., 8], axis=0).mean()), "low": None, "high": None}
    ]


def test_the_printed_command_reproduces_the_run(finished, evidence, tmp_path):
    (command,) = evidence["commands"]
    assert command in Page(finished["report"]).pieces
    script = f'quadmix() {{ "{sys.executable}" -m quadmix "$@" --json; }}\n{command}'
    assert json.loads(subprocess.run(["sh", "-c", script], cwd=tmp_path, capture_output=True).stdout) == finished


def test_a_command_survives_the_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {"quality": ["a b", "$(c)"], "text": None, "seed": 0, "decontaminate": False, "min_share": {"it's": 0.1}}
    config = RunConfig.load(given | {"corpus": "-*.jsonl", "output": "-x"})
    script = 'quadmix() { printf "%s\\n" "$PWD" "$@"; }\n' + command_line("run", config)
    words = subprocess.run(["sh", "-c", script], cwd="/", capture_output=True, text=True).stdout.splitlines()
    assert "|".join(words) == (
        f"{tmp_path}|run|./-*.jsonl|--seed|0|--quality|a b|--quality|$(c)|--output=-x|--no-decontaminate|"
        "--min-share|it's=0.1"
    )


def test_a_moved_folder_gives_the_same_page(finished, moved):
    line = [sys.executable, "-X", "importtime", "-m", "quadmix", "report", str(moved), "--json"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    result = json.loads(done.stdout)
    assert (result["report"], result["dataset"]) == (str(moved / "report.html"), str(moved / "dataset"))
    assert (moved / "report.html").read_bytes() == Path(finished["report"]).read_bytes()
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("offsets", "said", "unsaid", "rivals"),
    [
        ((0, 1, 0.5), "A first look favours this dataset", "not ahead", ["random", "top_s"]),
        (
            (0, 1, 0),
            "cannot be told apart from top_s. It does beat a random sample.",
            "favours this",
            ["random", "top_s"],
        ),
        ((0, 1, -1), "holds the baseline top_s", "favours this", ["random", "recommended"]),
        ((0, -1, 1), "holds the baseline random", "favours this", ["recommended"]),
        ((-1, 1, 1), "holds the selection best_measured", "not ahead", ["random"]),
    ],
)
def test_the_opening_follows_the_verdict(finished, moved, offsets, said, unsaid, rivals):
    noise, names = (
        np.random.default_rng(0).normal(0, 0.1, (4, 3, 30)),
        ("recommended", "best_measured", "random", "top_s"),
    )
    noise -= noise.mean((1, 2), keepdims=True)
    losses = dict(zip(names, 5 + noise + np.reshape([0, *offsets], (4, 1, 1)), strict=True))
    if offsets[1] == offsets[2]:
        losses["top_s"] += 0.1
    verdict = finished["verdict"] | one_rung_verdict(
        losses, valset_of(np.arange(30, dtype=np.int32) % 3), np.full(30, 1 / 30)
    )
    verdict["selections"] = verdict["selections"] | {"top_s": verdict["selections"]["random"]}
    text = page_after(moved, "result.json", verdict=verdict).text
    assert said in text and unsaid not in text
    assert text.index(verdict["summary"]) < text.index(said) < text.index("Domain shares")
    assert rivals_of(verdict) == rivals
    assert "loss is than the dataset's" in text
    assert f"{verdict['comparisons'][verdict['against']]['low']:+.3f} to".replace("-", "−") in text


def verdict_of(finished, **losses):
    """A record in which `mine` is the user's recipe, `base` is not trained, and each arm has about the given loss."""
    noise = np.random.default_rng(0).normal(0, 0.1, (len(losses), 3, 30))
    noise += np.reshape([*losses.values()], (-1, 1, 1)) - noise.mean((1, 2), keepdims=True)
    verdict = one_rung_verdict(
        dict(zip(losses, noise, strict=True)), valset_of(np.arange(30, dtype=np.int32) % 3), np.full(30, 1 / 30)
    )
    known = finished["verdict"]["selections"]
    mine = known["random"] | {"role": "given", "source": "https://me:hunter2@host/mine.json"}
    selections = known | {"mine": mine, "base": known["random"] | {"role": "untrained"}}
    return finished["verdict"] | verdict | {"selections": selections, "token_multiple": None}


def test_a_users_recipe_is_a_rival_of_the_search(finished, moved):
    text = page_after(moved, "result.json", verdict=verdict_of(finished, recommended=5, random=6, mine=5)).text
    assert "It cannot be told apart from mine. It does beat a random sample." in text and "hunter2" not in text
    verdict = verdict_of(finished, recommended=5, random=6, mine=4)
    text = page_after(moved, "result.json", verdict=verdict).text
    assert "did not pay off here. The dataset holds your recipe mine," in text and "What each selection takes" in text
    assert rivals_of(verdict) == ["random", "recommended"]


@pytest.mark.parametrize("random", [6, 4])
def test_the_ladder_is_plotted_and_a_fading_gain_is_not_recommended(finished, moved, random):
    verdict = verdict_of(finished, recommended=5, random=random)
    top = verdict["rungs"][0] | {name: verdict[name] for name in ("arms", "comparisons")}
    larger = top | {"proxy": "20m", "parameters": 19_000_000, "tokens": 10**9, "compute": 50.0}
    page = page_after(moved, "result.json", verdict=verdict | {"rungs": [top, larger], "trend": "fades"})
    assert (
        "aria-label",
        "Gain in nats",
    ) in page.attributes and "19M-parameter models trained on 1B tokens" in page.text
    assert f"The gain of {'the dataset' if random > 5 else 'recommended'} over random fades with size" in page.text
    assert ("At this size, the evidence favours this dataset, but the gain fades" in page.text) == (random > 5)
    assert "20m, 1B tokens" in printed(["report", str(moved)])


def test_share_ranges_and_a_binding_limit_are_shown_for_the_recommendation(finished, moved):
    bounds = {"general": {"binding": True}, "categories": {SCRIPT: {"binding": True}, "free": {"binding": False}}}
    ranges = {name: {"low": 0.123, "high": 0.456} for name in finished["domains"]}
    search = finished["search"] | {"share_ranges": ranges, "max_regression": {"limit": 0.1, **bounds}}
    page = page_after(moved, "result.json", search=search, verdict=verdict_of(finished, recommended=5, random=6))
    assert page.text.count("(12.3% to 45.6%)") == 4 and f"held it back on general text, {SCRIPT};" in page.text
    shown = printed(["report", str(moved)])
    assert "12.3% to 45.6%" in shown and "--max-regression 0.1 held the search back" in shown
    assert "12.3%" not in page_after(moved, "result.json", verdict=verdict_of(finished, recommended=5, random=4)).text


def test_a_base_or_a_trainer_is_named_in_place_of_the_preset(finished, moved):
    text = page_after(moved, "result.json", plan=finished["plan"] | {"trainer": {"name": "python train.py"}}).text
    assert "models that python train.py trained on 3k tokens" in text and "k-parameter" not in text
    rises = {"recommended": {"rise": 0.2, "low": 0.1, "high": 0.3}}
    base = {"model": SCRIPT, "version": "abc", "parameters": 7e7, "trained_parameters": 9e6, "layers": 6}
    base |= {
        "trained_layers": 3,
        "learning_rate": 1e-5,
        "probe": {"untouched": 4, "rates": [{"rate": 1, "loss": None}]},
    }
    base |= {"forgetting": {"data": "pile", "documents": 50, "untouched": 3.0, "arms": rises}}
    verdict = verdict_of(finished, recommended=5, random=6, base=5)
    page = page_after(moved, "result.json", plan=finished["plan"], base=base, verdict=verdict)
    assert f"{SCRIPT} (70M parameters) continued on 3k tokens" in page.text and "script" not in page.tags
    for phrase in ("told apart from base.", "its loss on pile rises by 0.200 nats", "−0.300 to −0.100", "diverged"):
        assert phrase in page.text


def test_a_domains_card_says_what_its_curve_does(evidence, moved):
    curve = {"alpha": {"<i>score": 2.0}, "lambda": 50.0, "omega": 0.25, "eta": 0.0, "epsilon": 0.1}
    domains = dict.fromkeys(evidence["recipe"]["domains"], curve | {"omega": 1e-17}) | {"useful": curve}
    text = page_after(moved, "report.json", recipe=evidence["recipe"] | {"domains": domains}).text
    assert text.count("the best 25.0% of the domain, and 10.0% of the rest at random") == 1
    assert text.count("<i>score (low is good) 100%") == 1 and text.count("whatever the scores") == 3


def test_weaknesses_of_a_run_are_stated(finished, moved):
    proxies = {key: proxy | {"predicted": None} for key, proxy in finished["search"]["proxies"].items()}
    changes = {
        "search": finished["search"] | {"proxies": proxies},
        "verdict": finished["verdict"] | {"unseen_share": 0.25},
        "val_set": finished["val_set"]
        | {"name": "mine+core", "spans": finished["val_set"]["spans"] | {"mine": "answer"}},
    }
    page_after(moved, "result.json", **changes)
    gains = {"gains": [{"gain": -0.2, "low": -0.3, "high": -0.1}], "documents": 9}
    page_after(moved, "report.json", gains={"tasks": {"mine": gains}})
    commands = ["quadmix run 'https://me:hunter2@host/a.jsonl?sig=s3cret&x=1' hf://datasets/a/b@main/?.jsonl"]
    text = page_after(moved, "report.json", contamination={"checked": False}, commands=commands).text
    for phrase in ("too few to check", "had seen 75.0%", "used the benchmark's own test items", "may be inflated"):
        assert phrase in text
    assert re.search(r"clearly worse than random on (general text, by \S+ nats, and on )?1 of 1 task: mine\.", text)
    assert "quadmix run 'https://***@host/a.jsonl?***' hf://datasets/a/b@main/?.jsonl" in text


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "no finished run"), ('{"quadmix_run": 99}', "newer"), ('{"quadmix_run": 1}', "damaged"), ("{", "JSON")],
)
@pytest.mark.parametrize("name", ["result.json", "report.json"])
def test_a_faulty_folder_is_refused(moved, name, content, message):
    (moved / name).write_text(content) if content else (moved / name).unlink()
    with pytest.raises(QuadmixError, match=message):
        quadmix.report(moved)
    assert not (moved / "report.html").exists()


def test_axes_and_curves_hold_for_any_values():
    random = np.random.default_rng(0)
    for scale in 10.0 ** random.uniform(-5, 3, 200):
        values = (scale * random.normal(size=2)).tolist()
        axis = Axis.around([*values, None])
        assert 1 <= len(axis.ticks) <= 5 and all(0 <= axis.at(value) <= 100 for value in values + axis.ticks)
        curve = dict(zip(("lambda", "omega", "eta", "epsilon"), random.random(4) * [200, 1.3, 2, 0.5], strict=True))
        roots, copies = np.array(curve_points(curve, 4)).T
        area = sampling_curve(np.linspace(0, 1, 5000), *curve.values(), 4).mean()
        assert np.trapezoid(copies, roots**2) == pytest.approx(area, rel=0.03)
    assert {copies for _, copies in curve_points({"lambda": 1e16, "omega": 1e-17, "eta": 0, "epsilon": 0.2}, 4)} == {
        0.2
    }
    assert Axis.around([3.0, 3.0]).at(3.0) == 50
