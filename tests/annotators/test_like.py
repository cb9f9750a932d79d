import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file, save_file

import quadmix
from quadmix.annotators import write
from quadmix.annotators.clusters import Clusters
from quadmix.annotators.similarity import Similarity
from quadmix.errors import QuadmixError
from tests.annotators.topics import batch, documents, sentence
from tests.corpus.samples import save


@pytest.fixture
def first(tmp_path):
    """Half A of a corpus, annotated with clusters and a similarity."""
    random = np.random.default_rng(0)
    target = save(tmp_path / "target.jsonl", [{"text": sentence(random, "space", 30)} for _ in range(40)])
    save(tmp_path / "in" / "b.jsonl", documents(90))
    save(tmp_path / "more.jsonl", documents(60, 1))
    return quadmix.annotate(tmp_path / "in", tmp_path / "A", domains=3, val_set=target, prefix="q_")


def recipe_of(annotated, tmp_path):
    """As a run records it: with the columns of its corpus."""
    shares = dict.fromkeys(annotated.domains, 1 / 3)
    columns = {"domain": annotated.domain, "quality": annotated.quality}
    return quadmix.sample(annotated.path, recipe=shares, output=tmp_path / "old", format="weights", **columns).recipe


def test_new_shards_get_the_same_domains_and_scores_and_an_old_recipe_applies(first, tmp_path):
    (tmp_path / "target.jsonl").rename(tmp_path / "away.jsonl")
    new = quadmix.annotate(tmp_path / "more.jsonl", tmp_path / "B", like=tmp_path / "A")
    both = quadmix.annotate([tmp_path / "in", tmp_path / "more.jsonl"], tmp_path / "AB", like=tmp_path / "B")
    old_rows, new_rows, all_rows = (pq.read_table(result.path).to_pylist() for result in (first, new, both))
    assert all_rows == old_rows + new_rows
    assert len({(row["topic"], row["q_cluster"]) for row in all_rows}) == 3
    assert new.run_options == first.run_options and new.targets == both.targets == first.targets
    (tmp_path / "away.jsonl").rename(tmp_path / "target.jsonl")
    dataset = quadmix.sample(new.path, recipe=recipe_of(first, tmp_path), output=tmp_path / "new")
    assert [row.tokens_after / dataset.tokens for row in dataset.domains.values()] == pytest.approx(
        [1 / 3] * 3, abs=0.005
    )


def test_clusters_fitted_afresh_are_refused_whatever_their_names(first, tmp_path):
    recipe = recipe_of(first, tmp_path)
    quadmix.annotate(tmp_path / "more.jsonl", tmp_path / "B", domains=3, prefix="q_")
    quadmix.annotate(tmp_path / "B", tmp_path / "B2", domains=0)
    for corpus in (tmp_path / "B", tmp_path / "B2", [first.path, tmp_path / "B"]):
        with pytest.raises(QuadmixError, match=r"clusters in .*B2? are not those.*--like"):
            quadmix.sample(corpus, recipe=recipe, output=tmp_path / "new")


def test_added_shards_are_annotated_alone_and_like_the_others(first, tmp_path, monkeypatch):
    old_rows, written, real = pq.read_table(first.path).to_pylist(), [], write._write
    monkeypatch.setattr(
        write, "_write", lambda task, job: written.append(Path(job[0].shard.path).name) or real(task, job)
    )
    shutil.copy(tmp_path / "more.jsonl", tmp_path / "in" / "a.jsonl")

    def again(**options):
        written.clear()
        same = {"domains": 3, "val_set": tmp_path / "target.jsonl", "prefix": "q_", "workers": 1}
        return quadmix.annotate(tmp_path / "in", first.path, **same, **options)

    grown = again()
    assert (written, grown.clusters, grown.documents, sum(grown.domains.values())) == (
        ["a.jsonl"],
        first.clusters,
        150,
        150,
    )
    assert pq.read_table(first.path).to_pylist()[60:] == old_rows
    assert (again(), written) == (grown, [])
    (tmp_path / "A" / "part-00001.parquet").write_bytes(b"damaged")
    assert (again(), written) == (grown, ["b.jsonl"])
    assert again(refit=True).clusters != first.clusters
    assert written == ["a.jsonl", "b.jsonl"]


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("A", {}, "annotation of other files"),
        ("A", {"like": "A"}, "annotation of other files"),
        ("B", {"like": "in"}, "not an annotated corpus"),
        ("B", {"like": "A", "domains": 4}, "its clusters would differ"),
        ("B", {"like": "A", "val_set": "in/b.jsonl"}, "its similarity would differ"),
        ("B", {"like": "A", "refit": True}, "Give one"),
    ],
)
def test_what_would_not_carry_over_is_refused(first, tmp_path, monkeypatch, output, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(QuadmixError, match=message):
        quadmix.annotate("more.jsonl", output, **options)


def test_a_folder_without_its_saved_models_is_refused(first, tmp_path):
    (tmp_path / "A" / "_similarity.safetensors").unlink()
    with pytest.raises(QuadmixError, match=r"_similarity\.safetensors is missing or has changed"):
        quadmix.annotate(tmp_path / "more.jsonl", tmp_path / "B", like=first.path)
    (tmp_path / "A" / "_manifest.json").write_text(json.dumps({key: first[key] for key in first if key != "options"}))
    with pytest.raises(QuadmixError, match="before quadmix saved its clusters"):
        quadmix.annotate(tmp_path / "more.jsonl", tmp_path / "B", like=first.path)


def test_version_1_of_the_saved_models_keeps_its_meaning(tmp_path):
    folder, texts = (
        Path(__file__).with_name("version1"),
        batch(["The Comet and a rocket.", "décret of the jury", "xyz"]),
    )
    (domains,), (scores,) = (annotator.fit(None, 0, folder)(texts) for annotator in (Clusters(3), Similarity("")))
    assert domains.to_pylist() == ["planet-telescope-lunar", "plaintiff-verdict-court", "other"]
    assert scores == pytest.approx([0.63392, 0.39751, 0.42459], abs=1e-5)
    arrays = load_file(folder / "_similarity.safetensors")
    for version, ratios, message in [("2", arrays["ratios"], "newer quadmix"), ("1", arrays["ratios"][:9], "damaged")]:
        save_file(arrays | {"ratios": ratios}, tmp_path / "_similarity.safetensors", {"version": version})
        with pytest.raises(QuadmixError, match=message):
            Similarity("").fit(None, 0, tmp_path)
