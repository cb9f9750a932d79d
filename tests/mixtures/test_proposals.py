import numpy as np
import pytest

import quadmix
from benchmarks.plain.fit import fit_log_linear, predict_log_linear
from benchmarks.studies.proposals import replay
from quadmix.errors import QuadmixError
from quadmix.mixtures.proposals import _Design
from tests.mixtures.samples import load, planted, save
from tests.terminal import printed

COUNTS = {"web": "90B", "books": "8B", "code": "2B"}


def shares_in(path):
    rows = load(path)[1:]
    return [row[0] for row in rows], np.array([row[1:4] for row in rows], dtype=float)


def test_information_matches_plain_conditioning():
    random = np.random.default_rng(0)
    factor, differences = random.normal(size=(9, 5)), random.normal(size=(3, 5))

    def variance(rows):
        posterior = np.linalg.inv(np.eye(5) + factor[rows].T @ factor[rows] / 0.3**2)
        return np.trace(differences @ posterior @ differences.T)

    design = _Design(factor, differences, 0.3, candidates=7)
    added = [7, 8, design.take(design.information())]
    assert design.information() == pytest.approx([variance(added) - variance([*added, row]) for row in range(9)])


def test_an_opening_design_starts_natural_and_keeps_caps_and_limits():
    options = {"domain_tokens": COUNTS, "tokens": "20B", "min_share": "web=20%", "propose": 12}
    result = quadmix.fit(**options)
    shares = np.array([list(row.values()) for row in result.proposals.values()])
    assert result.runs == 0 and len(np.unique(shares, axis=0)) == 12
    assert shares[0] == pytest.approx([0.9, 0.08, 0.02]) and shares.sum(axis=1) == pytest.approx(1)
    assert 0.2 <= shares[:, 0].min() < 0.25 and 0.39 < shares[:, 2].max() <= 0.4
    assert quadmix.fit(**options).proposals == result.proposals != quadmix.fit(**options, seed=1).proposals


def test_rounds_in_one_folder_find_the_planted_optimum_and_lose_no_run(tmp_path):
    out, options = tmp_path / "out", {"domain_tokens": COUNTS, "tokens": "1B", "task_weight": "python=0"}
    quadmix.fit(**options, propose=6, output=out)
    for trained in (6, 10):
        ids, shares = shares_in(out / "runs.csv")
        losses = save(tmp_path / "l.csv", ["run", "prose", "python"], ids, planted(shares))
        assert quadmix.fit(out / "runs.csv", losses, **options, propose=4, output=out).runs == trained
    result = quadmix.fit(out / "runs.csv", losses, **options, output=out)
    assert list(result.mixture.values()) == pytest.approx([9 / 11, 1 / 11, 1 / 11], abs=0.03)
    ids = shares_in(out / "runs.csv")[0]
    assert len(set(ids)) == 14 and shares_in(out / "proposals.csv")[0] == ids[10:]
    ids, shares = shares_in(out / "runs.csv")
    save(losses, ["run", "prose", "python"], ids, planted(shares))
    for mixtures in (out / "proposals.csv", save(tmp_path / "m.csv", ["run", *COUNTS], ids[:10], shares[:10])):
        with pytest.raises(QuadmixError, match="would be lost"):
            quadmix.fit(mixtures, losses, propose=4, output=out)


def test_losses_may_be_added_to_the_proposals_own_table(tmp_path):
    ids, shares = shares_in(
        quadmix.fit(domain_tokens=COUNTS, tokens="1B", propose=8, output=tmp_path).files["proposals"]
    )
    rows = np.hstack([shares, planted(shares)])
    rows[-1, 3:] = np.nan
    table = save(tmp_path / "proposals.csv", ["run", *COUNTS, "prose", "python"], ids, rows)
    quadmix.fit(table, output=tmp_path)
    assert len(load(table)[0]) == 6
    assert "to train next" in printed(["fit", "--mixtures", table, "--propose", 2, "-o", tmp_path / "next"])
    assert [row[4:] == ["", ""] for row in load(tmp_path / "next" / "runs.csv")[8:]] == [True] * 3
    result = quadmix.fit(tmp_path / "next" / "runs.csv")
    assert (result.runs, list(result.mixture), list(result.losses)) == (7, list(COUNTS), ["prose", "python"])


def test_untrained_mixtures_are_not_proposed_again(tables, tmp_path):
    first = quadmix.fit(domain_tokens=COUNTS, tokens="1B", propose=3, output=tmp_path / "a")
    more = quadmix.fit(first.files["runs"], domain_tokens=COUNTS, tokens="1B", propose=3)
    assert more.runs == 0 and not more.proposals.keys() & first.proposals.keys()
    mixtures, losses = tables(8)
    first = quadmix.fit(mixtures, losses, propose=3, output=tmp_path / "b")
    assert not quadmix.fit(first.files["runs"], losses, propose=3).proposals.keys() & first.proposals.keys()


def test_proposals_try_a_domain_that_no_run_used(tables):
    shares = np.pad(np.random.default_rng(0).dirichlet(np.ones(3), 30), [(0, 0), (0, 1)])
    result = quadmix.fit(
        *tables(shares=shares, domains=("web", "books", "code", "new")), propose=4, max_share="web=0.3"
    )
    assert max(row["new"] for row in result.proposals.values()) > 0.05
    assert max(row["web"] for row in result.proposals.values()) <= 0.3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "--mixtures is needed"),
        ({"propose": 4}, "needs --domain-tokens"),
        ({"propose": 0, "domain_tokens": COUNTS}, "--propose cannot be 0"),
        ({"propose": 4, "domain_tokens": COUNTS, "max_repeats": 1}, "too few different mixtures"),
    ],
)
def test_what_cannot_be_proposed_is_refused(options, cause):
    with pytest.raises(QuadmixError, match=cause):
        quadmix.fit(**options)


def test_shares_alone_cannot_be_fitted(tables):
    with pytest.raises(QuadmixError, match="has only shares"):
        quadmix.fit(tables()[0])


def test_a_replay_on_a_planted_law_soon_trains_one_of_the_best_runs():
    random = np.random.default_rng(0)
    shares = random.dirichlet(np.full(10, 0.4), 300)
    losses = 4 - np.log(np.sqrt(shares) @ random.lognormal(size=(10, 3))) + random.normal(0, 0.005, (300, 3))
    trained = next(runs for runs in replay(shares, losses) if len(runs) == 20)
    assert len(set(trained)) == 20 and set(trained) & set(np.argsort(losses.mean(axis=1))[:2])


def test_the_log_linear_baseline_recovers_its_own_law():
    shares = np.random.default_rng(0).dirichlet(np.ones(4), 60)
    losses = 1.5 + np.exp(shares @ np.array([[-2.0], [0.5], [0], [-0.5]]))
    laws = fit_log_linear(shares[:40], losses[:40])
    assert predict_log_linear(laws, shares[40:]) == pytest.approx(losses[40:], abs=0.01)
