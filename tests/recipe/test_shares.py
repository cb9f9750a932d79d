import json
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from quadmix.errors import QuadmixError
from quadmix.io.spreadsheet import to_csv
from quadmix.recipe.budget import UnreachableBudget, budget_for_shares
from quadmix.recipe.recipe import Recipe, as_recipe, load_recipe
from quadmix.selection.in_memory import Documents
from tests.recipe.tables import table_of
from tests.recipe.test_streaming import select, sort_in_chunks_of


def shares_of(*shares, **keys):
    return Recipe.from_json({"shares": {f"d{m}": share for m, share in enumerate(shares)}, **keys})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '{"Math": 0.4, "=web": 0.6}'),
        ("a.json", '\ufeff{"Math": 40, "=web": "60"}'),
        ("a.json", '{"Math": "40%", "=web": "60 %"}'),
        ("a.json", '{"Shares": {"Math": 0.4, "=web": 0.6}}'),
        ("a.csv", to_csv(["run", "Math", "=web"], [["best", 0.4, 0.6]]).decode()),
        ("a.csv", "Math,=web\n40,60\n"),
        ("a.csv", "Domain;Share\r\nMath;0,4\r\n=web;0,6\r\n"),
    ],
)
def test_shares_are_read_as_people_write_them(tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-8")
    recipe = as_recipe(tmp_path / name)
    assert dict(zip(recipe.domains, recipe.shares, strict=True)) == pytest.approx({"Math": 0.4, "=web": 0.6})


def test_rounded_shares_and_domains_named_like_keys_are_accepted():
    recipe = as_recipe({"domains": 0.33, "version": 0.33, "shares": 0.33})
    assert recipe.domains == ("domains", "version", "shares")
    assert_allclose(recipe.shares, 1 / 3)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"a": 0.5, "b": 0.49}, "add up to 0.99"),
        ({"a": 2, "b": 3}, "add up to 5"),
        ({"a": "40%", "b": 60}, "add up to 60.4"),
        ({"a": 1.5, "b": -0.5}, "share of 'b' is -0.5"),
        ({"a": 1, "b": None}, "share of 'b' is missing"),
        ({"shares": {}}, "add up to 0"),
        ({"a": 1, "quality": ["edu"]}, "not a recipe"),
        ({"shares": {"a": 1}, "qualty": ["edu"]}, "Did you mean 'quality'"),
        ({"shares": {"a": 1}, "quality": [1]}, "Give score columns"),
        ({"shares": {"a": 1}, "quality": ["edu", "edu:low"]}, "'edu' is given twice"),
    ],
)
def test_faulty_shares_are_refused(stored, message):
    with pytest.raises(QuadmixError, match=message):
        as_recipe(stored)


def test_shares_are_matched_by_name_and_written_back():
    recipe = as_recipe({"shares": {"Web": 75, "math": 25, "gone": 0}, "quality": {"edu": 3, "ppl:low": 1}})
    assert recipe.columns == {"quality": {"ppl": "ppl:low"}}
    matched = recipe.match(["code", "math", "web"], ["ppl", "stars", "edu"])
    assert (matched.shares.tolist(), matched.weights.tolist()) == ([0, 0.25, 0.75], [[1, 0, 3]] * 3)
    assert as_recipe(json.loads(json.dumps(matched.to_json()))).to_json() == matched.to_json()
    with pytest.raises(QuadmixError, match=r"no documents in 'math'.*Did you mean 'maths'"):
        recipe.match(["maths", "web"], ["ppl", "edu"])


def test_the_largest_budget_is_named_and_fits():
    recipe, sizes = shares_of(0.4, 0.3, 0.3, 0, max_repeats=2.5), np.array([40, 900, 45, 0])
    assert (budget_for_shares(recipe, sizes, None), budget_for_shares(recipe, sizes, 200)) == (100, 200)
    with pytest.raises(UnreachableBudget, match=r"'d0' has 40 tokens.*too: 'd2'.*largest budget that fits is 200\."):
        budget_for_shares(recipe, sizes, 400)


@pytest.mark.parametrize("seed", range(24))
def test_shares_are_met_with_long_documents_and_small_domains(monkeypatch, tmp_path, seed):
    sort_in_chunks_of(monkeypatch, 500)
    random = np.random.default_rng(seed)
    domain = random.permutation(np.repeat([0, 1, 2, 3], [1200, 40, 100, 50]))
    lengths = np.where(
        domain == 1, random.uniform(10_000, 40_000, len(domain)), 1 + random.lognormal(6, 2, len(domain))
    )
    table = table_of(random.random((len(domain), 1)), lengths, domain, seed)
    recipe = shares_of(*random.dirichlet([9, 9, 5]), 0, quality=["c0"] * (seed % 2))
    pool, repeats = Documents.from_table(table, 0), [0.5, 1, 2.5, 4][seed // 2 % 4]
    budget = int(budget_for_shares(recipe, pool.domain_tokens, None) * repeats)
    selection, _, streamed = select(table, recipe, tmp_path, tokens=budget)
    for copies in (streamed, pool.select(recipe, budget)[1]):
        assert_allclose(np.bincount(domain, copies * table.tokens) / budget, recipe.shares, atol=0.001)
        assert set(copies) <= set(range(int(np.ceil(repeats)) + 1))
        assert not copies[domain == 3].any()
    assert_array_equal(selection.tokens, np.bincount(domain, streamed * table.tokens))
    assert_array_equal(selection.documents, np.bincount(domain, streamed))


@pytest.mark.parametrize("seed", range(20))
def test_a_few_huge_documents_come_as_near_as_any_subset_of_them(seed):
    lengths = np.random.default_rng(seed).integers(50_000, 400_000, 7)
    budget = int(lengths.sum() * (seed + 2) / 23)
    _, copies = Documents.from_table(table_of(np.zeros((7, 0)), lengths), 0).select(shares_of(1), budget)
    nearest = min(abs(lengths @ subset - budget) for subset in product([0, 1], repeat=7))
    assert abs(lengths @ copies - budget) <= nearest + 0.002 * budget


def test_the_best_documents_are_taken_and_repeated_first():
    table = table_of(np.arange(200)[:, None], 10, np.arange(200) // 100)
    _, copies = Documents.from_table(table, 0).select(shares_of(0.1, 0.9, quality="c0"), 2500)
    assert copies.tolist() == [0] * 75 + [1] * 25 + [2] * 75 + [3] * 25


def test_the_next_best_replace_a_huge_document_on_the_cut(tmp_path):
    table = table_of(-np.arange(1000)[:, None], np.where(np.arange(1000) == 5, 10**6, 10))
    _, _, copies = select(table, shares_of(1, quality="c0"), tmp_path, tokens=3000)
    assert np.flatnonzero(copies).tolist() == [*range(5), *range(6, 301)]


@pytest.mark.parametrize(
    "table",
    [
        "share,domain\n0.4,math\n0.6,web\n",
        "Domain,Share,Remarks\nmath,40%,small\n web ,60%,\n",
        "source,weight,\nmath,0.4,\nweb,0.6,\n",
        ",math,,web,\n,0.4,,0.6,\n",
    ],
)
def test_a_table_of_shares_may_have_other_columns_and_any_order(tmp_path, table):
    (tmp_path / "shares.csv").write_text(table)
    recipe = load_recipe(tmp_path / "shares.csv")
    assert dict(zip(recipe.domains, recipe.shares, strict=True)) == {"math": 0.4, "web": 0.6}
