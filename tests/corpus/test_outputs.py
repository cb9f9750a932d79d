import shutil

import pytest

import quadmix
from benchmarks.studies.planted import DOMAINS, write_planted
from quadmix.corpus.describe import describe_corpus
from quadmix.errors import QuadmixError
from quadmix.experiment.folder import RunFolder
from quadmix.io.output import RECORD
from quadmix.recipe.recipe import Recipe


def test_only_the_least_derived_files_are_input(tmp_path):
    def read(*folders):
        return [file.removeprefix(f"{top}/") for file in describe_corpus(folders).shards]

    options, top = write_planted(tmp_path / "planted", documents=100), tmp_path / "corpus"
    top.mkdir()
    corpus, tokenizer = options["corpus"].rename(top / "mine.parquet"), {"tokenizer": options["tokenizer"]}
    quadmix.annotate(corpus, top / "annotated", domains=0)
    with RunFolder(top / "annotated" / "run").claim({}):
        pass
    selection = {"recipe": Recipe(DOMAINS, ("signal",), 1, 10, 0.3, 1, 0), "domain": "domain", "quality": ["signal"]}
    for name in ("annotated/run/dataset", "sample", "sample/inner"):
        quadmix.sample(corpus, output=top / name, **selection, **tokenizer)
    quadmix.build_valset(options["val_set"], output_dir=top, format="parquet", **tokenizer)
    for name, rows in {"shares": "run,a,b\n1,.1,.9\n2,.5,.5\n3,.8,.2", "losses": "run,loss\n1,3\n2,2\n3,2.5"}.items():
        (tmp_path / f"{name}.csv").write_text(rows)
    quadmix.fit(tmp_path / "shares.csv", tmp_path / "losses.csv", output=top / "fit")

    assert read(top) == ["mine.parquet"]
    assert read(top / "sample" / "inner") == ["sample/inner/train-00000.parquet"]
    corpus.rename(top / "other.parquet")  # now the outputs come from data that is not here
    with pytest.raises(QuadmixError, match=r"wrote from other data.*annotated/part-00000"):
        read(top)
    for name in ("annotated/run/dataset", "sample/inner"):
        shutil.rmtree(top / name)
    assert len(read(top, top / "annotated", top / "sample")) == 3
    (top / "sample" / ".quadmix-work").mkdir()
    for name in ("_manifest.json", RECORD):
        (top / "sample" / name).unlink()
    (top / "sample" / ".quadmix-work" / "journal.json").write_text('["train-00000.parquet"]')
    with pytest.raises(QuadmixError, match="sample is unfinished"):
        read(top / "sample")
