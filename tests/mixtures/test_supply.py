import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import quadmix
from quadmix.config.commands import FitConfig
from quadmix.errors import QuadmixError
from quadmix.mixtures.supply import read_supply
from quadmix.recipe.budget import budget_for_shares
from quadmix.recipe.recipe import as_recipe
from tests.mixtures.samples import load
from tests.terminal import printed

OLMIX = """priors:
  relative_sizes: {web: 0.5, no: 0.5}
  token_counts:
    web: 1_200_000_000  # 1.2 billion
    no: 3000000
constraints: {enabled: true, target_tokens: 2_000_000_000, repetition_factor: 5.0}
"""
INSPECTED = {"tokens": 1, "columns": [], "domains": {"web": {"documents": 9, "tokens": 1.2e9}, "no": {"tokens": 3e6}}}


def read(tmp_path, name, text, domains=("web", "no"), **options):
    (tmp_path / name).write_bytes(text.encode())
    return read_supply(FitConfig.load({"domain_tokens": tmp_path / name} | options), list(domains), [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "domain,tokens\nno,3000000\nweb,1200000000\n"),
        (
            "a.csv",
            '\ufeffOur corpus\n\nSource,Docs,Token count\r\nWeb ,7,"1,200,000,000"\r\nno,1,3M\r\nTotal,8,1.2B\r\n',
        ),
        ("a.csv", "name;Tokens (B)\nweb;1,200\nno;0,003\nTotal;\n"),
        ("a.csv", "name;tokens\nweb;1.200.000.000\nno;3 000 000\n"),
        ("a.csv", ",domain,num_tokens\n0,web,1.2e9\n1,no,3E+06\n"),
        ("a.csv", "corpus,gpt2_tokens\nweb,1.2 billion\nno,3M tokens\n"),
        ("a.csv", "web,1.2B\nno,3M\n"),
        ("a.csv", "web,no\n1.2B,3M\n"),
        ("a.txt", "domain\ttokens\nweb\t1200M\nno\t3000k\n"),
        ("a.json", '{"web": 1200000000, "no": "3M", "other": 5}'),
        ("a.json", '[{"domain": "web", "tokens": 1.2e9}, {"domain": "no", "tokens": 3000000}]'),
        ("a.json", json.dumps(INSPECTED)),
        ("a.jsonl", '{"source": "web", "numTokens": 1.2e9}\n{"source": "no", "numTokens": 3e6}\n'),
        ("a.yaml", "web: 1.2B\nno: 3e6\n"),
        ("a.yml", "domains:\n- web: 1.2B\n- no: 3M\n"),
        ("a.yaml", "sources:\n- name: web\n  tokens: 1.2B\n- {name: no, tokens: 3M}\n"),
        ("a.yaml", OLMIX),
    ],
)
def test_counts_are_read_as_people_save_them(tmp_path, name, text):
    assert read(tmp_path, name, text).available == pytest.approx([1.2e9, 3e6])


def test_topics_under_a_source_and_tables_in_python(tmp_path):
    assert read(tmp_path, "a.yaml", "dclm: {art: 1k}\nwiki: 2", ["dclm:art", "wiki"]).available.tolist() == [1000, 2]
    for given in (pa.table({"domain": ["a", "b"], "tokens": [10, 30]}), {"a": np.int64(10), "b": "30"}):
        assert quadmix.fit(domain_tokens=given, propose=1).mixture == pytest.approx({"a": 0.25, "b": 0.75})


def test_options_override_olmixs_constraints(tmp_path):
    own, given = read(tmp_path, "a.yaml", OLMIX), read(tmp_path, "a.yaml", OLMIX, tokens="1B", max_repeats=4)
    assert (own.tokens, own.max_repeats, given.tokens, given.max_repeats) == (2e9, 5, 1e9, 4)
    off = read(tmp_path, "a.yaml", OLMIX.replace("true", "false"))
    assert (off.tokens, off.max_repeats) == (1_203_000_000, 4)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "domain,tokens\nweb,1B\nnorsk,1M\n", "no count for 'no'.*'norsk'"),
        ("a.csv", "domain,tokens\nweb,1B\nno,-5\n", "count of 'no' is '-5'"),
        ("a.csv", "domain,tokens\nweb,1B\nno,\n", "count of 'no' is ''"),
        ("a.csv", "domain,tokens\nweb,12GB\nno,1\n", "count of 'web'"),
        ("a.csv", "domain,tokens\nweb,1\nno,2\nweb,3\n", "'web' is given twice"),
        ("a.csv", "domain,share\nweb,0.5\nno,0.5\n", "Name two of them domain and tokens"),
        ("a.csv", "domain,tokens\nweb,0\nno,0\n", "no tokens"),
        ("a.csv", "", "no counts"),
        ("a.json", "[1, 2]", "no counts"),
        ("a.json", '{"web": true, "no": 1}', "count of 'web'"),
        ("a.yaml", "web: 1\nno: 2\nweb: 3", "'web' is given twice"),
        ("a.yaml", "web: [1", "cannot be read"),
    ],
)
def test_bad_counts_are_refused_with_the_file_and_the_cause(tmp_path, name, text, cause):
    with pytest.raises(QuadmixError, match=f"{name}.*{cause}"):
        read(tmp_path, name, text)


def test_repeats_are_capped_and_the_capped_mixture_can_be_sampled(tables, tmp_path):
    counts = {"web": 100_003, "books": 10**7, "code": 10**7}
    options = {"task_weight": "python=0", "domain_tokens": counts, "tokens": 1_700_001, "output": tmp_path / "out"}
    result = quadmix.fit(*tables(), **options)
    assert 4 - 1e-5 < result.domains["web"]["repeats"] <= 4
    assert result.domains["code"]["natural_share"] == pytest.approx(0.4975, abs=1e-4)
    for recipe in (result, tmp_path / "out", tmp_path / "out" / "mixture.csv"):
        assert budget_for_shares(as_recipe(recipe), np.array(list(counts.values())), 1_700_001) == 1_700_001
    assert as_recipe(quadmix.fit(*tables(), **options, max_repeats=6.5)).max_repeats == 7
    with pytest.raises(QuadmixError, match="can supply only"):
        quadmix.fit(*tables(), **options | {"tokens": "1B"})
    assert "not capped" in quadmix.fit(*tables(), tokens="1B").notes[0]


def test_an_empty_domain_gets_nothing_and_repeats_are_printed(tables, tmp_path):
    (tmp_path / "t.csv").write_text("domain,tokens\nweb,1B\nbooks,0\ncode,1B\n")
    mixtures, losses = tables()
    words = ["fit", "--mixtures", mixtures, "--losses", losses, "--domain-tokens", tmp_path / "t.csv", "--propose", 2]
    assert "Repeats" in printed([*words, "-o", tmp_path / "out"])
    assert [row[2] for name in ("mixture", "proposals") for row in load(tmp_path / "out" / f"{name}.csv")[1:]] == [
        "0"
    ] * 3


@pytest.mark.parametrize(
    "stored", [Path(__file__).parents[1] / "version1" / "out", Path(__file__).with_name("version2")]
)
def test_a_stored_fit_is_a_recipe_and_a_new_fit_keeps_its_keys(tables, tmp_path, stored):
    folder = shutil.copytree(stored, tmp_path / "old")
    old, recipe = json.loads((folder / "fit.json").read_text()), as_recipe(folder)
    assert dict(zip(recipe.domains, recipe.shares, strict=True)) == pytest.approx(old["mixture"])
    quadmix.fit(*tables(), domain_tokens={"web": 1, "books": 1, "code": 1}, output=folder)
    new = json.loads((folder / "fit.json").read_text())
    assert new["version"] == 2
    assert new.keys() >= old.keys() and new["domains"]["web"].keys() >= next(iter(old["domains"].values())).keys()


def test_olmixs_dclm_runs_stay_within_the_cap(shared_data):
    paths = [shared_data / "olmix" / f"dclm_{name}.csv" for name in ("ratios", "metrics", "tokens")]
    domains = quadmix.fit(*paths[:2], domain_tokens=paths[2], tokens="6T").domains
    assert 3.9 < domains["software_development"]["repeats"] <= max(row["repeats"] for row in domains.values()) <= 4
