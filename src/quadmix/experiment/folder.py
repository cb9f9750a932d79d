"""The run's folder. Finished work in it is named after all that it depends on, so a stale result is never found."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quadmix.errors import QuadmixError
from quadmix.io.storage import (
    atomic,
    fingerprint,
    locked,
    read_json,
    remove_partials,
    remove_tree,
    sync_folder,
    write_json,
)
from quadmix.reporting.page import EVIDENCE, PAGE
from quadmix.valset.store import SUFFIX, read_valset, save_valset
from quadmix.valset.valset import ValSet

VERSION = 2
DESCRIPTION, RESULT, RECIPE, HELD_OUT = "run.json", "result.json", "recipe.json", "held_out_ids.json"
_SIGNATURES = dict.fromkeys((DESCRIPTION, RESULT, EVIDENCE), b'"quadmix_run"') | {PAGE: b"<title>quadmix report"}


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def proxy(self, key: str) -> Path:
        return self.path / "proxies" / key

    @property
    def scratch(self) -> Path:
        return self.path / ".quadmix-scratch"

    def keep_valset(self, valset: ValSet) -> Path:
        path = self.path / "valsets" / f"{valset.fingerprint()}{SUFFIX}"
        with suppress(QuadmixError, FileNotFoundError):
            if read_valset(path).fingerprint() == path.stem:
                return path
        save_valset(valset, path)
        return path

    def remember(self, key: str, compute: Callable[[], Any]) -> Any:
        """A step's JSON result. A resumed run reads it, so that rounding on another machine cannot fork the search."""
        with suppress(QuadmixError):  # absent or damaged
            return read_json(self._step(key))
        write_json(self._step(key), compute())
        return read_json(self._step(key))

    def hand_out(self, name: str, content: Any) -> Path:
        """Write a file that bears no mark of the run, and that the user may edit. A step records that it is ours."""
        self.check_own(name)
        self.remember(fingerprint(name, content), lambda: {"wrote": name})
        write_json(self.path / name, content)
        return self.path / name

    def _step(self, key: str) -> Path:
        return self.path / "steps" / f"{key}.json"

    def adopt_proxies(self, other: "RunFolder") -> None:
        """Files are replaced and never changed in place, so two runs can share them as hard links.

        The sets that the proxies were scored on come too: they tell a later `rescore` which items have been seen.
        """
        for source in [*other.path.glob("proxies/*/[!.]*"), *other.path.glob("valsets/[!.]*")]:
            if source.is_file() and not (target := self.path / source.relative_to(other.path)).exists():
                try:
                    target.parent.mkdir(parents=True, exist_ok=True)
                    os.link(source, target)
                except OSError:  # another file system
                    with atomic(target) as partial:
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
        self.check_own(name)
        sync_folder(self.path)
        write_json(self.path / name, {"quadmix_run": VERSION} | content)
        return self.read(name)

    def read_finished(self, *names: str) -> list[dict[str, Any]]:
        """The result, and the named files of that same run. It takes no lock, so the folder may be read-only."""
        result, others = self.read(RESULT), [self.read(name) for name in names]
        if self.read(RESULT) != result:
            raise QuadmixError(f"Another command is working in {self.path}. Wait for it.")
        return [result, *others]

    def check(self) -> None:
        """Refuse a folder that holds no run, or in which the run would replace someone else's file."""
        if self.path.is_file():
            raise QuadmixError(f"{self.path} is a file. Give a folder to -o.")
        if not (self.path / DESCRIPTION).exists() and any(self.path.glob("[!.]*")):
            raise QuadmixError(f"{self.path} is not empty and holds no run. Give a new or empty folder to -o.")
        for name in (*_SIGNATURES, RECIPE, HELD_OUT):
            self.check_own(name)
        try:
            read_json(self.path / DESCRIPTION)
        except QuadmixError:  # absent, or ours and damaged
            return
        self.read(DESCRIPTION)

    def check_own(self, name: str) -> None:
        """Refuse to replace a file from elsewhere. One of ours may have been cut short, even to nothing."""
        if not (path := self.path / name).exists():
            return
        with path.open("rb") as file:
            start = file.read(1 << 16).strip(b"\0")
        if (not start and (self.path / "steps").is_dir()) or (name in _SIGNATURES and _SIGNATURES[name] in start):
            return
        with suppress(QuadmixError):
            if self._step(fingerprint(name, read_json(path))).exists():
                return
        raise QuadmixError(
            f"{path} was not written by quadmix, or has been changed. Move it, or choose another folder."
        )

    @contextmanager
    def claim(self, description: dict[str, Any]) -> Iterator[None]:
        """Hold the folder, mark the run as unfinished, and clear away what a killed command left."""
        with locked(self.path):
            self.check()
            for name in (RESULT, PAGE):  # neither may outlast the dataset that it describes
                (self.path / name).unlink(missing_ok=True)
            remove_tree(self.scratch)
            for pattern in ("steps", "valsets", "targets", "pools/*/", "proxies/*/"):
                for folder in self.path.glob(pattern):
                    remove_partials(folder)
            for path in self.path.glob("proxies/*/.tmp??????"):  # the partial files of safetensors
                path.unlink(missing_ok=True)
            remove_partials(self.path)
            self.write(DESCRIPTION, description)
            yield
