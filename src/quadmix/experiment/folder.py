"""The run's folder. Finished work in it is named after all that it depends on, so a stale result is never found."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from quadmix.errors import QuadmixError
from quadmix.storage import atomic, read_json, write_json
from quadmix.valset.store import SUFFIX, save_valset
from quadmix.valset.valset import ValSet

VERSION = 1
DESCRIPTION, RESULT = "run.json", "result.json"
_LOCK = ".lock"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def proxy(self, key: str) -> Path:
        return self.path / "proxies" / key

    def keep_valset(self, valset: ValSet) -> Path:
        path = self.path / "valsets" / f"{valset.fingerprint()}{SUFFIX}"
        if not path.exists():
            save_valset(valset, path)
        return path

    def remember(self, key: str, compute: Callable[[], Any]) -> Any:
        """A step's JSON result. A resumed run reads it, so that rounding on another machine cannot fork the search."""
        path = self.path / "steps" / f"{key}.json"
        if not path.exists():
            write_json(path, compute())
        return read_json(path)

    def adopt_proxies(self, other: "RunFolder") -> None:
        """Files are replaced and never changed in place, so two runs can share them as hard links."""
        for source in other.path.glob("proxies/*/[!.]*"):
            if not (target := self.path / source.relative_to(other.path)).exists():
                with atomic(target) as partial:
                    try:
                        os.link(source, partial)
                    except OSError:  # another file system
                        shutil.copyfile(source, partial)

    def read(self, name: str) -> dict[str, Any]:
        if not (self.path / name).is_file():
            raise QuadmixError(f"{self.path} holds no finished run. Give the folder of one, or finish it with `run`.")
        stored = read_json(self.path / name)
        if not isinstance(stored, dict) or not isinstance(stored.get("quadmix_run"), int):
            raise QuadmixError(f"{self.path / name} was not written by quadmix. Choose another folder.")
        if stored["quadmix_run"] > VERSION:
            raise QuadmixError(f"The run in {self.path} was written by a newer quadmix. Upgrade quadmix.")
        return stored

    def write(self, name: str, content: dict[str, Any]) -> dict[str, Any]:
        write_json(self.path / name, {"quadmix_run": VERSION} | content)
        return self.read(name)

    def check(self) -> None:
        """Refuse a folder that holds someone else's files."""
        if self.path.is_file():
            raise QuadmixError(f"{self.path} is a file. Give a folder to -o.")
        if (self.path / DESCRIPTION).exists():
            self.read(DESCRIPTION)
        elif any(self.path.glob("[!.]*")):
            raise QuadmixError(f"{self.path} is not empty and holds no run. Give a new or empty folder to -o.")

    @contextmanager
    def claim(self, description: dict[str, Any]) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / _LOCK).acquire(blocking=False)
        except Timeout:
            raise QuadmixError(f"Another command is working in {self.path}. Wait, or choose another folder.") from None
        with lock:
            (self.path / RESULT).unlink(missing_ok=True)  # it marks a finished run
            self.write(DESCRIPTION, description)
            yield
