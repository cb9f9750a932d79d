import json

import pytest

import quadmix
from benchmarks.studies.planted import write_planted
from quadmix.errors import QuadmixError
from quadmix.search import verdict
from tests.experiment.test_run import SIZES


def test_a_dry_run_says_that_the_weighted_target_is_too_small(tmp_path, monkeypatch):
    said, options = [], write_planted(tmp_path) | SIZES
    monkeypatch.setattr(verdict.log, "warning", lambda text, *values: said.append(text % values))
    sizes = {"large": (50, 40), "four": (10, 4), "one": (10, 1)}  # items, and how many of them are held out
    rows = [
        {"task": task, "context": f"{task} question {n}:", "continuation": f"answer {n}", "held_out": n < held_out}
        for task, (items, held_out) in sizes.items()
        for n in range(items)
    ]
    (tmp_path / "target.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options |= {"val_set": tmp_path / "target.jsonl", "output": tmp_path / "run", "dry_run": True}
    with pytest.raises(QuadmixError, match="too small for a verdict"):
        quadmix.run(**options, task_weight=["large=0", "four=0"])
    quadmix.run(**options, task_weight=["large=0", "one=0"])
    assert any("too small" in text and "as 4 passages" in text for text in said)
    assert not (tmp_path / "run").exists()
