"""A corpus behind a password or a signature, on a loopback server."""

import base64
import json
import logging
import threading
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pyarrow.parquet as pq
import pytest

import quadmix
from quadmix.base import credentials
from quadmix.corpus.describe import describe_corpus
from quadmix.corpus.index import index_corpus
from quadmix.corpus.spec import CorpusSpec
from quadmix.errors import QuadmixError
from quadmix.execution import LocalExecutor
from quadmix.recipe.recipe import Recipe
from tests.corpus.samples import documents, index_of, save


class Guarded(SimpleHTTPRequestHandler):
    def send_head(self):
        secret = self.server.secret
        basic = "Basic " + base64.b64encode(f"me:{secret}".encode()).decode()
        if self.headers["Authorization"] == basic or self.path.endswith(f"?sig={secret}"):
            return super().send_head()
        return self.send_error(401)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setenv("QUADMIX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(credentials, "_users", {})
    monkeypatch.setattr(credentials, "_queries", {})
    save(tmp_path / "served/data/a.jsonl", documents(30))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Guarded, directory=tmp_path / "served")) as server:
        server.secret, server.host = "hunter2", f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "form",
    [
        "http://me:{secret}@{host}/data/a.jsonl",
        "http://me:{secret}@{host}/data/",
        "http://me:{secret}@{host}/*/*.jsonl",
        "http://{host}/data/a.jsonl?sig={secret}",
        "simplecache::http://me:{secret}@{host}/data/a.jsonl",
    ],
)
def test_no_secret_is_written_or_shown(server, tmp_path, caplog, form, tokenized):
    url = form.format(secret=server.secret, host=server.host)
    target = save(tmp_path / "target.jsonl", [{"text": row["text"]} for row in documents(30)[:9]])
    recipe = Recipe.from_json({"domains": {"all": {"alpha": {}, "lambda": 1, "omega": 2, "eta": 0, "epsilon": 0}}})
    with caplog.at_level(logging.INFO, "quadmix"):
        results = [
            quadmix.sample(url, recipe=recipe, output=tmp_path / "weights", format="weights", val_set=target),
            quadmix.annotate(url, tmp_path / "annotated", domains=0),
        ]
        server.secret = "hunter3"
        with pytest.raises(QuadmixError, match="credentials") as refusal:
            index_of(url)
    shown = json.dumps(results) + caplog.text + "".join(traceback.format_exception(refusal.value, limit=0))
    assert "hunter" not in shown and results[0]["contaminated"]
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        content = str(pq.read_table(file).to_pylist()).encode() if file.suffix == ".parquet" else file.read_bytes()
        assert b"hunter" not in content and b"aHVudGVy" not in content, file
    # A new password leaves the index as it is.
    index_of(form.format(secret=server.secret, host=server.host), domain=None, quality=())
    assert tokenized == [30]


def test_a_saved_corpus_opens_with_the_environment_s_password_or_with_version_1_s_own(server, monkeypatch):
    url = f"http://me:hunter2@{server.host}/data/a.jsonl"
    saved = describe_corpus(url).to_json()
    credentials._users.clear()
    with pytest.raises(QuadmixError, match=credentials.VARIABLE):
        index_corpus(CorpusSpec.from_json(saved), LocalExecutor(1))
    with monkeypatch.context() as patch:
        patch.setenv(credentials.VARIABLE, f"http://me:hunter2@{server.host}/")
        assert index_corpus(CorpusSpec.from_json(saved), LocalExecutor(1)).domain_documents.sum() == 30
    first = {name: value for name, value in saved.items() if name != "roots"} | {"version": 1, "shards": [url]}
    assert index_corpus(CorpusSpec.from_json(first), LocalExecutor(1)).spec.to_json() == saved
