"""Fetching the eval bundle and files from the Hub into the cache.

A file is there whole, or not at all: one that does not open in its format is deleted, and fetched again next time.
Messages never show a URL's credentials.
"""

import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from quadmix.base.credentials import private, public
from quadmix.base.messages import reason
from quadmix.base.progress import log, progress
from quadmix.errors import DiskFull, QuadmixError
from quadmix.io.storage import atomic, cache_dir, fingerprint, naming_full_disk
from quadmix.io.tables import open_table
from quadmix.valset import store

_BUNDLE_URL = "https://karpathy-public.s3.us-west-2.amazonaws.com/eval_bundle.zip"
_HUB_SCHEME = re.compile(r"hf://datasets/([^/]+/[^/@]+)(?:@([^/]+))?/?(.*)")
_HUB_PAGE = re.compile(r"/datasets/([^/]+/[^/]+)(?:/(?:resolve|blob|tree)/([^/]+)/?(.*))?/?")


@dataclass(frozen=True)
class HubPath:
    repository: str
    path: str = ""
    revision: str | None = None

    def __str__(self) -> str:
        return f"hf://datasets/{self.repository}{f'@{self.revision}' if self.revision else ''}/{self.path}".rstrip("/")


def parse_hub_url(url: str) -> HubPath:
    from huggingface_hub import constants

    url = public(url)
    match, address = _HUB_SCHEME.fullmatch(url), urlsplit(url)
    if address.netloc in ("huggingface.co", "www.huggingface.co", "hf.co", urlsplit(constants.ENDPOINT).netloc):
        match = _HUB_PAGE.fullmatch(address.path)
    if not match:
        raise QuadmixError(
            f"{url} is not a data set on the Hub. Give hf://datasets/OWNER/NAME[/FILE], or download the file first."
        )
    return HubPath(match[1], unquote(match[3] or "").strip("/"), match[2] and unquote(match[2]))


def hub_listing(folder: HubPath) -> list[str]:
    """The files under `folder`. Without a connection, those that were downloaded before."""
    from huggingface_hub import HfApi

    try:
        with _failing_clearly(folder):
            names = HfApi().list_repo_files(folder.repository, repo_type="dataset", revision=folder.revision)
    except QuadmixError:
        snapshots = (_hub_cache() / f"datasets--{folder.repository.replace('/', '--')}").glob("snapshots/*")
        names = [file.relative_to(top).as_posix() for top in snapshots for file in top.rglob("*") if file.is_file()]
        if not names:
            raise
    return sorted({name for name in names if not folder.path or name.startswith(f"{folder.path}/")})


@contextmanager
def hub_file(file: HubPath) -> Iterator[Path]:
    from huggingface_hub import hf_hub_download

    with _failing_clearly(file):
        options = {"repo_type": "dataset", "revision": file.revision, "cache_dir": _hub_cache()}
        path = Path(hf_hub_download(file.repository, file.path, **options))  # type: ignore[call-overload]
    with _discarded_if_unreadable(path):
        yield path


def bundle_url() -> str:
    return public(os.environ.get("QUADMIX_BUNDLE_URL") or _BUNDLE_URL)


@contextmanager
def bundle_file() -> Iterator[Path]:
    """The CORE eval bundle's zip file. It is read in place, never unpacked."""
    from huggingface_hub import get_session  # it honours offline mode, and sends no token by itself

    url = bundle_url()
    path = cache_dir() / "downloads" / f"eval_bundle-{fingerprint(url)}.zip"
    if not path.is_file():
        log.info("Downloading %s", url)
        with (
            _failing_clearly(url),
            get_session().stream("GET", private(url), follow_redirects=True, timeout=30) as response,
        ):
            response.raise_for_status()
            size = int(response.headers.get("Content-Length", 0))
            with atomic(path) as partial, partial.open("wb") as file, progress("Downloading", size) as advance:
                for chunk in response.iter_bytes():
                    advance(file.write(chunk))
    with _discarded_if_unreadable(path):
        yield path


def _hub_cache() -> Path:
    return cache_dir() / "hub"


@contextmanager
def _failing_clearly(address: object) -> Iterator[None]:
    try:
        with naming_full_disk(cache_dir()):
            yield
    except DiskFull:
        raise
    except Exception as error:  # the Hub's and the HTTP client's errors share no base
        raise QuadmixError(
            f"{address} cannot be fetched ({reason(error)}). Check the name, the connection, HF_ENDPOINT and HF_TOKEN."
        ) from None  # a traceback would quote the URL with its secrets


@contextmanager
def _discarded_if_unreadable(path: Path) -> Iterator[None]:
    try:
        yield
    except QuadmixError:
        if not _opens(path):  # otherwise the fault lies in the options or in the source, and a new copy would not help
            with suppress(OSError):
                path.resolve().unlink()  # the Hub's cache links each name to a blob
                path.unlink(missing_ok=True)
        raise


def _opens(path: Path) -> bool:
    """Whether the whole file can be read in its format, whatever its columns mean."""
    with suppress(Exception):  # each format's library has errors of its own
        if path.suffix.lower() in (".zip", ".pt"):
            with zipfile.ZipFile(path) as archive:
                return archive.testzip() is None
        if path.suffix.lower() == store.SUFFIX:
            return len(store.read_valset(path)) > 0
        with open_table(path, lambda names: True) as (rows, _):
            return sum(1 for _ in rows) > 0
    return False
