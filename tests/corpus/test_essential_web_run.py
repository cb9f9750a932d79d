import json
import os
import subprocess
import sys

import pyarrow.parquet as pq

from tests.corpus import essential_web
from tests.hub import serve_hub
from tests.valset.samples import write_bundle, zipped


def test_the_name_alone_is_a_whole_run(tmp_path, tokenizer):
    """The corpus and CORE both come from the server. The last options only make the test shorter."""
    line = "run essential-web --quick --val-set=core -o run --json --proxies 2 --proxy-tokens 2k --verdict-seeds 3"
    with serve_hub(tmp_path / "hub") as hub:
        essential_web.publish(hub, rows=800)
        (hub.root / "static").mkdir()
        (hub.root / "static" / "eval_bundle.zip").write_bytes(zipped(write_bundle(tmp_path / "bundle")))
        env = os.environ | hub.env | {"QUADMIX_CACHE": str(tmp_path / "cache")}
        command = [sys.executable, "-m", "quadmix", *line.split()]
        finished = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    result = json.loads(finished.stdout)
    assert set(result["domains"]) == {"(missing)", *essential_web.DOMAINS}
    assert result["corpus"]["documents"] == 1600 and set(result["corpus"]["missing_scores"].values()) == {160}
    written = pq.read_table(result["dataset"])
    assert written.column_names == ["id", "text", "eai_taxonomy", "quality_signals", "crawl"]
    assert len(tokenizer.encode(written["text"].to_pylist())[0]) == result["tokens"] > 0
