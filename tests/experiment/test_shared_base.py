import json
from pathlib import Path

import pytest

import quadmix
from benchmarks.studies.planted import write_planted
from quadmix.errors import QuadmixError

SIZES = {"tokens": "24k", "proxy_tokens": "4k", "proxies": 4, "verdict_seeds": 3, "quick": True, "device": "cpu"}


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return write_planted(tmp_path_factory.mktemp("planted")) | SIZES | {"quality": "signal", "workers": 1}


def test_the_search_branches_from_one_base_and_the_verdict_does_not(options, tmp_path):
    result = quadmix.run(output=tmp_path / "run", shared_base="60k", **options)
    records = {path.parent.name: json.loads(path.read_text()) for path in tmp_path.glob("run/proxies/*/trial.json")}
    branches = [records[key] for key in result.search["proxies"]]
    (start,) = {Path(branch["proxy"]["start"]) for branch in branches}
    base, fresh = records[start.name], records[result.verdict["arms"]["random"]["proxies"][0]]
    assert base["proxy"]["tokens"] == result.plan["shared_base_tokens"] == 60_000 and "start" not in fresh["proxy"]
    assert base["proxy"]["training"]["decay"] is False and branches[0]["proxy"]["training"]["warm_up"] == 0
    assert result.domains["useful"]["share_after"] > result.domains["useful"]["share_before"]

    (start / "optimiser.safetensors").unlink()
    assert quadmix.run(output=tmp_path / "run", shared_base="60k", **options).search == result.search
    assert (start / "optimiser.safetensors").exists()
    again = quadmix.rescore(tmp_path / "run", tmp_path / "again", objective="tasks", workers=1, device="cpu")
    assert again.search["proxies"].keys() == result.search["proxies"].keys()


@pytest.mark.parametrize(
    ("more", "message"), [({"shared_base": "1B"}, "its part of the corpus has"), ({"trainer": "true"}, "own proxies")]
)
def test_a_base_that_cannot_be_trained_is_refused(options, tmp_path, more, message):
    with pytest.raises(QuadmixError, match=message):
        quadmix.run(output=tmp_path / "run", **options | {"shared_base": "10k"} | more)
