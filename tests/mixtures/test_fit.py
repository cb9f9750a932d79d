import json
import subprocess
import sys

import numpy as np
import pytest

import quadmix
from benchmarks.fit import draw_runs, mean_spearman
from benchmarks.plain.fit import read
from quadmix.errors import QuadmixError
from tests.mixtures.samples import load, planted, save


def test_the_planted_optimum_is_found(tables):
    # Σ w·√x is largest where x is proportional to w².
    result = quadmix.fit(*tables(), task_weight={"python": 0})
    assert list(result["mixture"].values()) == pytest.approx([9 / 11, 1 / 11, 1 / 11], abs=0.02)
    assert result["objective"]["predicted"] == pytest.approx(4 - np.log(11**0.5), abs=0.005)
    assert result["losses"]["prose"]["spearman"] > 0.99
    assert result["best_run"]["predicted"] == pytest.approx(result["best_run"]["measured"], abs=0.005)


def test_limits_are_kept(tables):
    result = quadmix.fit(*tables(), task_weight=["python=0"], max_share=["web=40%"], min_share={"books": 0.35})
    assert result["mixture"] == pytest.approx({"web": 0.4, "books": 0.35, "code": 0.25})
    assert not result["best_run"]["within_limits"]


def test_command_line_predicts_by_name_and_imports_nothing_heavy(tables, tmp_path):
    mixtures, losses = tables()
    shares = np.array([[0.2, 0.3, 0.5], [0.6, 0.3, 0.1]])
    unseen = save(tmp_path / "p.csv", ["run", "code", "books", "web"], ["z", "y"], shares[:, ::-1])
    line = [sys.executable, "-X", "importtime", "-m", "quadmix", "fit", "--mixtures", mixtures, "--losses", losses]
    line += ["--predict", unseen, "-o", tmp_path / "out", "--max-share", "code=0.1"]
    done = subprocess.run([*line, "--json"], capture_output=True, text=True, check=True)
    header, *rows = load(tmp_path / "out" / "predictions.csv")
    assert (header, [row[0] for row in rows]) == (["run", "prose", "python"], ["z", "y"])
    assert np.array(rows)[:, 1:].astype(float) == pytest.approx(planted(shares), abs=0.005)
    assert json.loads(done.stdout)["mixture"]["code"] == pytest.approx(0.1)
    assert not {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()} & {"torch", "scipy", "numba"}
    shown = subprocess.run(line, capture_output=True, text=True, check=True).stdout
    assert all(word in shown for word in ("Range", "Best run", "nearest run"))
    assert shown.index("books") < shown.index("prose")  # the mixture comes first


def test_row_order_changes_nothing(tables):
    mixtures, losses = tables()
    before = quadmix.fit(mixtures, losses)
    header, *rows = mixtures.read_text().splitlines()
    mixtures.write_text("\n".join([header, *sorted(rows)]))
    after = quadmix.fit(mixtures, losses)
    assert after["mixture"] == pytest.approx(before["mixture"], abs=1e-4)
    assert after["objective"] == pytest.approx(before["objective"])


@pytest.mark.parametrize("runs", [3, 4, 6])
def test_very_few_runs_give_a_result_and_a_caution(tables, runs):
    result = quadmix.fit(*tables(runs))
    assert sum(result["mixture"].values()) == pytest.approx(1)
    assert result["objective"]["runs"] == runs
    assert any("are few" in note for note in result["notes"])


def test_cautions(tables):
    noise = np.random.default_rng(1).normal(size=(40, 2))
    assert "do not rely" in " ".join(quadmix.fit(*tables(losses=noise))["notes"])
    assert "look like scores: 'qa_acc'" in " ".join(quadmix.fit(*tables(tasks=("qa_acc", "access")))["notes"])
    narrow = quadmix.fit(*tables(shares=np.random.default_rng(1).dirichlet([5, 90, 5], 40)))
    assert "outside the range" in " ".join(narrow["notes"])
    assert narrow["nearest_run"]["distance"] > 5 * narrow["nearest_run"]["usual_distance"]


def test_a_domain_that_no_run_used_gets_nothing_unless_asked(tables):
    shares = np.pad(np.random.default_rng(0).dirichlet(np.ones(3), 30), [(0, 0), (0, 1)])
    paths = tables(shares=shares, domains=("web", "books", "code", "unused"))
    result = quadmix.fit(*paths)
    assert result["mixture"]["unused"] == 0
    assert "'unused'" in result["notes"][0]
    assert quadmix.fit(*paths, min_share="unused=0.1")["mixture"]["unused"] == pytest.approx(0.1)


def test_constant_and_patchy_losses(tables):
    shares = np.random.default_rng(0).dirichlet(np.ones(3), 40)
    losses = np.column_stack([planted(shares), np.full(40, 0.1)])
    losses[::2, 0] = losses[1::2, 1] = np.nan
    paths = tables(shares=shares, losses=losses, tasks=("prose", "python", "flat"))
    result = quadmix.fit(*paths)
    json.dumps(result, allow_nan=False)
    assert (result["losses"]["prose"]["runs"], result["losses"]["flat"]["r2"]) == (20, None)
    assert result["losses"]["flat"]["predicted"] == pytest.approx(0.1)
    with pytest.raises(QuadmixError, match="same losses"):
        quadmix.fit(*paths, task_weight=["0", "flat=1"])
    with pytest.raises(QuadmixError, match="weight of 0"):
        quadmix.fit(*paths, task_weight=0)


def test_names_stay_text_in_a_spreadsheet_and_can_be_read_back(tables, tmp_path):
    paths = tables(domains=("=1+1", "-books", "code"), tasks=("@prose", "python"))
    first = quadmix.fit(*paths, output=tmp_path / "a")
    assert load(first["files"]["mixture"])[0] == ["run", "'=1+1", "'-books", "code"]
    second = quadmix.fit(*paths, output=tmp_path / "b", predict=first["files"]["mixture"])
    header, row = load(second["files"]["predictions"])
    assert header == ["run", "'@prose", "python"]
    assert float(row[1]) == pytest.approx(first["losses"]["@prose"]["predicted"])


def test_only_its_own_files_are_replaced(tables, tmp_path):
    paths, folder = tables(), tmp_path / "out"
    quadmix.fit(*paths, output=folder, predict=paths[0])
    quadmix.fit(*paths, output=folder, max_share=0.4)
    assert sorted(path.name for path in folder.glob("[!.]*")) == ["cross_validation.csv", "fit.json", "mixture.csv"]
    for name, content, cause in [
        ("predictions.csv", "mine", "predictions.csv"),
        ("fit.json", '{"format": "quadmix-fit", "version": 3}', "newer"),
        ("fit.json", "[]", "not written by"),
    ]:
        (folder / name).write_text(content)
        with pytest.raises(QuadmixError, match=cause):
            quadmix.fit(*paths, output=folder, predict=paths[0])
        assert (folder / name).read_text() == content


def test_64_real_runs_rank_the_1b_models(shared_data, tmp_path):
    regmix, scores = shared_data / "regmix", []
    for seed in range(5):
        paths = draw_runs(regmix, 64, seed, tmp_path)
        result = quadmix.fit(*paths, predict=regmix / "test_mixture_1B.csv", output=tmp_path / "out")
        scores.append(mean_spearman(read(result["files"]["predictions"]), read(regmix / "test_pile_loss_1B.csv")))
    assert np.mean(scores) >= 0.95
