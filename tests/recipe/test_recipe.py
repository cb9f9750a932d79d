import json
from dataclasses import replace
from pathlib import Path

import pytest

from quadmix.errors import QuadmixError
from quadmix.recipe.recipe import Recipe, load_recipe, save_recipe

STORED = Path(__file__).with_name("version1.json")
REFERENCE = {
    "quality_weights": {"Religion": {"english": 0.2, "dclm": 0.8}, "History": {"dclm": 0.1, "english": 0.9}},
    "sampling_params": {
        "History": {"lambda": 1, "omega": 0.02, "eta": 0.3, "epsilon": 0.0004},
        "Religion": {"epsilon": 0.0008, "eta": 0.7, "omega": 0.06, "lambda": 5},
    },
}


def test_version_1_opens_and_is_written_back(tmp_path):
    recipe = load_recipe(STORED)
    assert recipe.weights.tolist() == [[0.75, 0.25], [0, 1]]
    assert recipe.curves.tolist() == [[200, 10], [0.05, 1.5], [0.5, 1], [0.001, 0]]
    assert (recipe.max_repeats, recipe.scale_floor) == (3, True)
    save_recipe(recipe, tmp_path / "recipe.json")
    assert json.loads((tmp_path / "recipe.json").read_text()) == json.loads(STORED.read_text()) | {"version": 2}


def test_the_references_file_is_read_by_name_not_by_key_order():
    recipe = Recipe.from_json(REFERENCE).match(["Religion", "History"], ["dclm", "math", "english"])
    assert recipe.weights.tolist() == [[0.8, 0, 0.2], [0.1, 0, 0.9]]
    assert recipe.curves.tolist() == [[5, 1], [0.06, 0.02], [0.7, 0.3], [0.0008, 0.0004]]


def test_another_normaliser_in_the_references_run_is_refused(tmp_path):
    (tmp_path / "optimal_parameters.json").write_text(json.dumps(REFERENCE))
    (tmp_path / "pipeline_summary.json").write_text(json.dumps({"config": {"normalizer": "rank"}}))
    assert load_recipe(tmp_path / "optimal_parameters.json").threshold[0] == 0.02
    (tmp_path / "pipeline_summary.json").write_text(json.dumps({"config": {"normalizer": "zscore"}}))
    with pytest.raises(QuadmixError, match="normalised by 'zscore'"):
        load_recipe(tmp_path / "optimal_parameters.json")


def test_the_references_file_drops_documents_without_a_domain_and_no_others():
    recipe = Recipe.from_json(REFERENCE)
    assert recipe.match(["(missing)", "History"], ["dclm", "english"]).curves[:, 0].tolist() == [0] * 4
    with pytest.raises(QuadmixError, match="'Mathematics'"):
        recipe.match(["Mathematics", "History"], ["dclm", "english"])
    with pytest.raises(QuadmixError, match="unknown key 'normalizer'"):
        Recipe.from_json(REFERENCE | {"normalizer": "zscore"})


def test_domains_that_only_one_side_has_are_named(caplog):
    with pytest.raises(QuadmixError, match=r"'code', '\(missing\)'.*--other-domains"):
        load_recipe(STORED).match(["code", "Web", "(missing)"], ["PPL", "edu"])
    recipe = replace(load_recipe(STORED), other_domains="drop").match(["code", "Web"], ["PPL", "edu"])
    assert recipe.threshold.tolist() == [0, 0.05]
    assert recipe.weights.tolist() == [[0, 0], [0.25, 0.75]]
    assert "no documents in these domains of the recipe: 'books'" in caplog.text


def test_names_that_differ_in_case_alone_stay_apart():
    recipe = replace(load_recipe(STORED), other_domains="drop")
    assert recipe.match(["WEB", "web"], ["edu", "ppl"]).threshold.tolist() == [0, 0.05]


def test_a_corpus_that_does_not_fit_is_refused():
    with pytest.raises(QuadmixError, match=r"weighs 'ppl'.*--quality"):
        load_recipe(STORED).match(["web"], ["edu"])
    with pytest.raises(QuadmixError, match=r"None of the recipe's domains.*--domain"):
        load_recipe(STORED).match(["all"], ["edu", "ppl"])


def test_a_file_as_people_save_it_gives_the_same_recipe(tmp_path):
    text = STORED.read_text().replace('"omega": 0.05', '"Omega": "0.05"').replace('"domains"', '"DOMAINS"')
    text = text.replace("0.75", '"0,75"').replace("true", '"TRUE"')
    (tmp_path / "recipe.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert load_recipe(tmp_path / "recipe.json").to_json() == load_recipe(STORED).to_json()


def test_a_newer_version_is_refused_whatever_else_has_changed():
    with pytest.raises(QuadmixError, match="Upgrade quadmix"):
        Recipe.from_json({"version": 3, "mixture": []})


def test_an_accent_that_is_stored_apart_from_its_letter_names_the_same_domain():
    recipe = Recipe.from_json(json.loads(STORED.read_text().replace("books", "me\u0301decine")))
    assert recipe.match(["médecine"], ["edu", "ppl"]).threshold.tolist() == [1.5]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "newer"),
        ('"max_repeats"', '"max-repeats"', "'max-repeats'. Did you mean 'max_repeats'"),
        ('"omega": 0.05', '"omega": 0.05, "epsilom": 1', "'web'.*'epsilom'. Did you mean 'epsilon'"),
        ('"quality"', '"qualities"', "'qualities'. Did you mean 'quality'"),
        ('"version": 1', '"targets": [{"name": "core", "sed": 1}]', "'sed'. Did you mean 'seed'"),
        ('"version": 1', '"targets": [{"name": "core", "fingerprint": "../x"}]', "damaged fingerprint"),
        ('"version": 1', '"targets": [{"seed": 1}]', "name None"),
        ('"version": 1', '"targets": "core"', "not a JSON list"),
        ('"version": 1', '"tokenizer": {"nme": "gpt2"}', "Did you mean 'name'"),
        ('"version": 1', '"other_domains": "keep"', "drop or random"),
        ('"omega": 0.05, ', "", "omega of domain 'web' is missing"),
        ('"omega": 0.05', '"omega": "1,050"', "omega of domain 'web' is '1,050'"),
        ('"omega": 0.05', '"omega": NaN', "omega of domain 'web' is nan"),
        ('"omega": 0.05', '"omega": true', "omega of domain 'web' is True"),
        ('"omega": 0.05', '"omega": 0.05, "Omega": 1', "'omega' is given twice"),
        ('"books"', '"web"', "'web' is given twice"),
        ('"eta": 1.0', '"eta": -1', "eta of domain 'books' is -1"),
        ('"edu": 0.75', '"edu": "nan"', "alpha of domain 'web' is nan"),
        ('{"edu": 0.0, "ppl": 1.0}', "[0, 1]", "alpha of 'books'"),
        ('"max_repeats": 3.0', '"max_repeats": 0', "max_repeats is 0"),
        ("true", '"no"', "scale_epsilon is 'no'"),
        ('"domains"', '"sources"', "not a recipe"),
        ("}\n}", "", "JSON"),
    ],
)
def test_a_fault_is_named_with_its_file(tmp_path, old, new, message):
    (tmp_path / "bad.json").write_text(STORED.read_text().replace(old, new))
    with pytest.raises(QuadmixError, match=rf"bad\.json.*{message}"):
        load_recipe(tmp_path / "bad.json")
