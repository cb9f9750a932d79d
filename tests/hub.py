"""A loopback server that speaks the Hub's protocol for data sets: repo info, trees, path info and ranged files.

    with serve_hub(tmp_path / "hub") as hub:
        hub.add("owner/name", "data/a.parquet", content)    # or write under hub.root / "owner/name"
        hub.missing.add("a.parquet")    # 404 for any URL path that contains this
        hub.cut.add("a.parquet")        # promise the whole body, send half, and close
        hub.commit("owner/name")        # keep serving the present files by their commit, whatever changes
        subprocess.run(..., env=os.environ | hub.env)

Inside the block, huggingface_hub in this process and its children talks to the server. Load tokenizers before it:
models come from the local cache alone. `/static/NAME` serves `hub.root / "static" / NAME` as a plain web server would.
"""

import hashlib
import json
import re
import shutil
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

import pytest
from huggingface_hub import HfFileSystem, constants, hf_api

_API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/[^/]+/?(.*))?")
_FILE = re.compile(r"/datasets/([^/]+/[^/]+)/resolve/[^/]+/(.+)")
_COMMIT = re.compile(r"/(?:revision|tree|resolve)/([0-9a-f]{40})")


class Hub(ThreadingHTTPServer):
    def __init__(self, root: Path):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {"HF_ENDPOINT": self.url, "QUADMIX_BUNDLE_URL": f"{self.url}/static/eval_bundle.zip"}
        self.missing: set[str] = set()
        self.cut: set[str] = set()
        self.token: str | None = None  # when set, data sets need it
        self.page_size = 1000  # entries per page of a tree
        self.requests: list[tuple[str, str]] = []  # method and URL path
        self.authorizations: dict[str, str | None] = {}  # by URL path
        self.bytes_sent = 0
        self.commits: dict[str, Path] = {}

    def add(self, repo: str, name: str, content: bytes) -> Path:
        path = self.root / repo / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path

    def commit(self, repo: str) -> None:
        sha = _stamp(self.root / repo)
        self.commits[sha] = shutil.copytree(self.root / repo, self.root / "commits" / sha)


@contextmanager
def serve_hub(root: Path):
    root.mkdir(parents=True, exist_ok=True)
    with Hub(root) as hub, pytest.MonkeyPatch.context() as patch:
        for name, value in hub.env.items():
            patch.setenv(name, value)
        # huggingface_hub reads HF_ENDPOINT once, on import.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(hf_api.api, "endpoint", hub.url)
        HfFileSystem.clear_instance_cache()
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
            HfFileSystem.clear_instance_cache()


def _stamp(path: Path) -> str:
    """Stands in for a git hash: it changes when a file at or under `path` does."""
    files = [path] if path.is_file() else sorted(path.rglob("*"))
    state = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha1(repr(state).encode()).hexdigest()


def _entry(repo: Path, path: Path) -> dict:
    kind, size = ("file", path.stat().st_size) if path.is_file() else ("directory", 0)
    return {"type": kind, "path": path.relative_to(repo).as_posix(), "size": size, "oid": _stamp(path)}


class _Handler(BaseHTTPRequestHandler):
    server: Hub

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        path = unquote(url.path)
        hub.requests.append((self.command, path))
        hub.authorizations[path] = self.headers["Authorization"]
        if ".." in path.split("/") or any(part in path for part in hub.missing):
            return self._refuse("EntryNotFound")
        if path.startswith("/static/"):
            return self._file(hub.root / path[1:], {})
        match = _API.fullmatch(path) or _FILE.fullmatch(path)
        if not match or not (repo := hub.root / match[1]).is_dir():
            return self._refuse("RepoNotFound")
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._refuse("GatedRepo", 401)
        sha = _stamp(repo)
        if (asked := _COMMIT.search(path)) and asked[1] != sha:
            if asked[1] not in hub.commits:
                return self._refuse("RevisionNotFound")
            sha, repo = asked[1], hub.commits[asked[1]]
        if match.re is _FILE:
            return self._file(repo / match[2], {"X-Repo-Commit": sha})
        if match[2] == "tree":
            return self._tree(repo, repo / match[3], url)
        if match[2] == "paths-info":
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            names = (json.loads(body) if body.startswith("{") else parse_qs(body))["paths"]
            return self._json([_entry(repo, repo / name) for name in names if (repo / name).exists()])
        files = [{"rfilename": file.relative_to(repo).as_posix()} for file in sorted(repo.rglob("*")) if file.is_file()]
        return self._json({"id": match[1], "sha": sha, "private": False, "siblings": files})

    do_HEAD = do_POST = do_GET

    def _tree(self, repo, folder, url):
        if not folder.is_dir():
            return self._refuse("EntryNotFound")
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        paths = sorted(folder.rglob("*") if query.get("recursive", "").lower() == "true" else folder.iterdir())
        start = int(query.get("cursor", 0))
        end = start + self.server.page_size
        link = f'<{self.server.url}{url.path}?{urlencode(query | {"cursor": end})}>; rel="next"'
        return self._json([_entry(repo, path) for path in paths[start:end]], {"Link": link} if end < len(paths) else {})

    def _file(self, path, headers):
        if not path.is_file():
            return self._refuse("EntryNotFound")
        size = path.stat().st_size
        start, end, status = 0, size, 200
        if wanted := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers["Range"] or ""):
            start = int(wanted[1]) if wanted[1] else max(0, size - int(wanted[2]))
            end, status = (min(size, int(wanted[2]) + 1) if wanted[1] and wanted[2] else size), 206
            if start >= size:
                return self._send(416, b"", {"Content-Range": f"bytes */{size}"})
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        with path.open("rb") as file:
            file.seek(start)
            body = file.read(end - start)
        return self._send(status, body, headers | {"ETag": f'"{_stamp(path)}"', "Accept-Ranges": "bytes"})

    def _json(self, value, headers=None):
        self._send(200, json.dumps(value).encode(), {"Content-Type": "application/json"} | (headers or {}))

    def _refuse(self, code, status=404):
        self._send(status, json.dumps({"error": code}).encode(), {"X-Error-Code": code})

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            if any(part in unquote(self.path) for part in self.server.cut):
                body = body[: len(body) // 2]
            self.server.bytes_sent += len(body)
            with suppress(ConnectionError):
                self.wfile.write(body)
