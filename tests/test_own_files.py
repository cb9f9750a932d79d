"""`fit` and `valset build` write into folders that hold other things too."""

from pathlib import Path

import pytest

import quadmix
from benchmarks.studies.planted import write_planted
from quadmix.io.storage import read_json
from quadmix.mixtures.folder import write_fit


def test_an_edited_card_is_kept(tmp_path):
    options = write_planted(tmp_path, documents=50)
    settings = {"output_dir": tmp_path / "out", "format": "parquet", "tokenizer": options["tokenizer"]}
    card = Path(quadmix.build_valset(options["val_set"], **settings)["card"])
    assert quadmix.build_valset(options["val_set"], num_samples_per_task=9, **settings)["card"] == str(card)
    card.write_bytes(edited := card.read_bytes().replace(b"---\n", b"---\nlicense: mit\n", 1))
    assert quadmix.build_valset(options["val_set"], **settings)["card"].endswith("target.README.md")
    assert card.read_bytes() == edited


@pytest.mark.parametrize("stop", range(4))
def test_a_stopped_fit_shows_no_result_beside_other_tables_and_gives_way_to_the_next(tmp_path, monkeypatch, stop):
    def write(number):
        write_fit(tmp_path, {"best": number}, dict.fromkeys(["mixture.csv", "cross_validation.csv"], b"%d" % number))

    def failing(path, target):
        if next(renames) == stop:
            raise KeyboardInterrupt
        return rename(path, target)

    write(1)
    rename, renames = Path.replace, iter(range(99))
    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises(KeyboardInterrupt):
        write(2)
    assert read_json(tmp_path / "fit.json").get("best") == (None if stop else 1)
    write(3)
    assert [path.read_text() for path in tmp_path.glob("*.csv")] == ["3", "3"]
