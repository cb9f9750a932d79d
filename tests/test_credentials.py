import logging
import pickle

import pytest

from quadmix.base import credentials
from quadmix.base.credentials import private, public, with_credentials
from quadmix.base.messages import reason
from quadmix.base.progress import log
from quadmix.errors import QuadmixError

SECRET_URLS = {
    "https://me:hunter2@host:8443/a.jsonl": "https://host:8443/a.jsonl",
    "https://hunter2@host/a.jsonl": "https://host/a.jsonl",
    "https://me:p@hunter2@[::1]:80/a.jsonl": "https://[::1]:80/a.jsonl",
    "https://host/a.jsonl?X-Amz-Signature=hunter2&name=b.jsonl": "https://host/a.jsonl",
    "https://host/a.jsonl?hunter2": "https://host/a.jsonl",
    "https://host/get?key=hunter2&file=a.jsonl": "https://host/get?file=a.jsonl",
    "abfs://box@account/a.jsonl?sv=1&sig=hunter2": "abfs://box@account/a.jsonl",
    "simplecache::sftp://me:hunter2@host/*.csv": "simplecache::sftp://host/*.csv",
    "zip://*.csv::https://me:hunter2@host/a.zip?sig=hunter2": "zip://*.csv::https://host/a.zip",
}


@pytest.fixture(autouse=True)
def _no_secrets_yet(monkeypatch):
    monkeypatch.setattr(credentials, "_users", {})
    monkeypatch.setattr(credentials, "_queries", {})


@pytest.mark.parametrize(("url", "name"), SECRET_URLS.items())
def test_a_url_is_known_without_its_secret_and_opened_with_it(url, name, caplog):
    assert (public(url), public(name), private(name)) == (name, name, url)
    with caplog.at_level(logging.INFO):
        log.info("Reading %s.", url)
    shown = [caplog.text, str(QuadmixError(f"{url} is gone.")), reason(OSError(f"{'x' * 275} '{url}'"))]
    assert "Reading" in shown[0] and "hunter" not in "".join(shown)


@pytest.mark.parametrize(
    "name",
    ["/data/a?x=1", "hf://datasets/a/b@main/?.jsonl", "s3://b/part-?.csv", "http://host:80/a@b", "sftp://me@host/a"],
)
def test_other_names_stay_as_they_are(name):
    assert public(name) == private(name) == name


def test_a_password_goes_only_to_its_own_host():
    public("https://one:1@host/a/"), public("https://two:x/2@host/b/")
    assert private("https://host/a/0.csv") == "https://one:1@host/a/0.csv"
    assert private("https://host/b/0.csv") == "https://two:x%2F2@host/b/0.csv"
    for other in ("http://host/a/0.csv", "https://host.org/a/0.csv", "https://host:81/a/0.csv"):
        assert private(other) == other


def test_a_worker_learns_the_secrets_of_the_urls_and_of_the_environment(monkeypatch):
    monkeypatch.setenv(credentials.VARIABLE, "https://me:1@host/")
    name = public("https://host/a.csv?sig=2")
    sent = pickle.dumps(with_credentials(private))
    monkeypatch.delenv(credentials.VARIABLE)
    credentials._queries.clear()
    assert pickle.loads(sent)(name) == "https://me:1@host/a.csv?sig=2"
