"""Repositories on the Hugging Face Hub, each read at one commit, so that a branch that moves cannot mix two versions.

A commit's listings never change, so they are cached on disk and cost no request the second time. `HfFileSystem` is not
used: it copies its listings for every thread, searches them for every read, and follows the branch.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from quadmix.base.progress import log
from quadmix.errors import QuadmixError
from quadmix.io.storage import cache_dir, fingerprint, read_json, write_json

_commits: dict["_Branch", str] = {}  # those that this command has looked up
_pinned: dict[str, str] = {}  # by `_Branch.name`


class _Branch(NamedTuple):
    endpoint: str
    type: str
    id: str
    revision: str

    @property
    def name(self) -> str:
        return f"hf://{self.type}s/{self.id}@{self.revision}"


def is_hub(url: str) -> bool:
    """Buckets have no commits, and are left to fsspec, as are chained URLs."""
    return url.startswith("hf://") and not url.startswith("hf://buckets/") and "::" not in url


def _parse(url: str) -> tuple[_Branch, str]:
    from huggingface_hub import constants, parse_hf_uri

    parsed = parse_hf_uri(url.rstrip("/"))
    revision = parsed.revision or constants.DEFAULT_REVISION
    return _Branch(constants.ENDPOINT, parsed.type, parsed.id, revision), parsed.path_in_repo


def _cache_file(*key: Any) -> Path:
    return cache_dir() / "listings" / f"{fingerprint(*map(str, key))}.json"


def _commit(branch: _Branch) -> str:
    if branch not in _commits and (commit := _pinned.get(branch.name)):
        with suppress(FileNotFoundError):  # the repository's history was rewritten
            _commits[branch] = _head(branch._replace(revision=commit))
            log.info("Reading %s at the commit that the run began with, %s.", branch.name, commit[:12])
    if branch not in _commits:
        _commits[branch] = _head(branch)
    return _commits[branch]


def _head(branch: _Branch) -> str:
    """Where the Hub cannot be reached, the commit that was last seen."""
    from huggingface_hub import HfApi, constants, errors

    file, options = _cache_file(*branch), {"revision": branch.revision, "timeout": constants.HF_HUB_ETAG_TIMEOUT}
    try:
        found = HfApi(branch.endpoint).repo_info(branch.id, repo_type=branch.type, expand=["sha"], **options)  # type: ignore[arg-type]
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise FileNotFoundError from None
    except Exception:
        if not file.exists():
            raise
        log.warning("The Hub cannot be reached. Using %s as it was last listed.", branch.name)
    else:
        write_json(file, found.sha)
    return read_json(file)


@cache
def _folder(branch: _Branch, commit: str, path: str) -> dict[str, list[Any]]:
    """Each entry's size and blob id, by its name. A folder has no id."""
    from huggingface_hub import HfApi, errors

    file = _cache_file(*branch[:3], commit, path)
    with suppress(QuadmixError):  # absent or damaged
        return read_json(file)
    tree = HfApi(branch.endpoint).list_repo_tree(branch.id, path, revision=commit, repo_type=branch.type)
    try:
        entries = {e.path.rpartition("/")[2]: [getattr(e, "size", 0), getattr(e, "blob_id", None)] for e in tree}
    except (errors.EntryNotFoundError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise FileNotFoundError from None
    write_json(file, entries)
    return entries


class HubFiles:
    """The part of an fsspec file system that listing needs. Its paths are whole URLs."""

    def ls(self, url: str, detail: bool = True) -> list[dict[str, Any]]:
        branch, path = _parse(url)
        entries = _folder(branch, _commit(branch), path)
        return [_info(f"{url.rstrip('/')}/{name}", *entry) for name, entry in entries.items()]

    def info(self, url: str) -> dict[str, Any]:
        branch, path = _parse(url)
        commit, (parent, _, name) = _commit(branch), path.rpartition("/")
        if (entry := _folder(branch, commit, parent).get(name) if path else [0, None]) is None:
            raise FileNotFoundError
        return _info(url, *entry) | {"commit": commit}

    def exists(self, url: str) -> bool:
        with suppress(FileNotFoundError):
            return bool(self.info(url))
        return False

    def unstrip_protocol(self, url: str) -> str:
        return url

    def invalidate_cache(self) -> None:
        _commits.clear()
        _folder.cache_clear()


def _info(url: str, size: int, blob_id: str | None) -> dict[str, Any]:
    return {"name": url, "type": "file" if blob_id else "directory", "size": size, "blob_id": blob_id}


def read_range(url: str, commit: str, start: int, stop: int) -> bytes:
    """One request, repeated after a passing fault. Past the Hub's rate limit, it waits for the next period."""
    from huggingface_hub import constants, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

    branch, path = _parse(url)
    address = hf_hub_url(branch.id, path, repo_type=branch.type, revision=commit, endpoint=branch.endpoint)
    headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    response = http_backoff("GET", address, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
    hf_raise_for_status(response)
    return response.content


def commits_of(urls: Iterable[str]) -> dict[str, str]:
    """The commit at which each branch among `urls` is being read, for `pinned`."""
    return {branch.name: _commit(branch) for branch in dict.fromkeys(_parse(url)[0] for url in urls if is_hub(url))}


@contextmanager
def pinned(commits: Mapping[str, str]) -> Iterator[None]:
    """Read these branches at these commits, wherever they have moved since."""
    _commits.clear()
    _pinned.update(commits)
    try:
        yield
    finally:
        _commits.clear()
        _pinned.clear()
