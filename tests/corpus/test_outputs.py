import pytest

import quadmix
from benchmarks.studies.planted import DOMAINS, write_planted
from quadmix.corpus.files import files_under
from quadmix.corpus.formats import FORMATS
from quadmix.corpus.outputs import without_outputs
from quadmix.errors import QuadmixError
from quadmix.experiment.folder import RunFolder
from quadmix.recipe.recipe import Recipe


def test_only_the_least_derived_files_are_input(tmp_path):
    def read(folder):
        files = [file for file in files_under(str(folder))[0] if file.endswith(tuple(FORMATS))]
        return sorted(file.removeprefix(f"{folder}/") for file in without_outputs(files))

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
    corpus.unlink()
    assert read(top) == ["annotated/part-00000.parquet"]
    assert read(top / "annotated") == ["part-00000.parquet"]
    assert read(top / "sample") == ["train-00000.parquet"]
    (top / "sample" / ".quadmix-work").mkdir()
    (top / "sample" / "_manifest.json").rename(top / "sample" / ".quadmix-work" / "journal.json")
    with pytest.raises(QuadmixError, match="sample is unfinished"):
        read(top / "sample")
