"""A run's folder: its results, and the finished work that a rerun keeps.

Finished work is named by a fingerprint of all that it depends on, so a stale result is never found. `result.json` is
removed first and written last, so a run that has one is complete.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quadmix.config.model import Location
from quadmix.errors import QuadmixError
from quadmix.io.output import Output, check_version
from quadmix.io.record import ALL, RUN, START
from quadmix.io.storage import atomic, locked, read_json, remove_partials, write_json
from quadmix.reporting.page import EVIDENCE, PAGE
from quadmix.valset.store import SUFFIX, read_valset, save_valset
from quadmix.valset.valset import ValSet

VERSION = 3
DESCRIPTION, RESULT, RECIPE, HELD_OUT = "run.json", "result.json", "recipe.json", "held_out_ids.json"
CONFIG, _SPARE_CONFIG = "config.yaml", "quadmix-config.yaml"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def _output(self) -> Output:
        return Output(self.path, RUN)

    def proxy(self, key: str) -> Path:
        return self.path / "proxies" / key

    @property
    def scratch(self) -> Path:
        return self.path / ".quadmix-scratch"

    def clear_scratch(self) -> None:
        """A trainer in a container may have left files that only root can remove. They stop nothing."""
        shutil.rmtree(self.scratch, ignore_errors=True)

    def keep_valset(self, valset: ValSet) -> Path:
        path = self.path / "valsets" / f"{valset.fingerprint()}{SUFFIX}"
        with suppress(QuadmixError, FileNotFoundError):
            if read_valset(path).fingerprint() == path.stem:
                return path
        save_valset(valset, path)
        return path

    def cached_step(self, key: str, compute: Callable[[], Any]) -> Any:
        """A step's JSON result. A resumed run reads it, so that rounding on another machine cannot fork the search."""
        path = self.path / "steps" / f"{key}.json"
        with suppress(QuadmixError):  # absent or damaged
            return read_json(path)
        write_json(path, compute())
        return read_json(path)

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
        check_version(self.path / name, VERSION, "quadmix_run")
        return stored

    @contextmanager
    def writing(self, name: str, checked: int | None = START) -> Iterator[Path]:
        """Yield a path to write one of the run's files to. It is then published under `name`."""
        with self._output.staging() as stage:
            yield stage / name
            self._output.publish(stage, {name: checked})

    def write(self, name: str, content: dict[str, Any]) -> dict[str, Any]:
        with self.writing(name) as path:
            write_json(path, {"quadmix_run": VERSION} | content)
        return self.read(name)

    def write_editable(self, name: str, content: Any) -> Path:
        """Write JSON that the user may edit. Once edited, it is never replaced."""
        with self.writing(name, ALL) as path:
            write_json(path, content)
        return self.path / name

    def write_config(self, text: str, config: Location | None = None) -> None:
        """Save the options that repeat the run. `config` is the file that this command read its options from."""
        if not self._output.may_replace(name := self._config_name(config)):
            self._output.adopt(name)
        with self.writing(name, ALL) as path, atomic(path) as partial:
            partial.write_text(text, encoding="utf-8")

    def _config_name(self, config: Location | None) -> str:
        """The user's own config.yaml stays. An edited one of ours may go only if this run takes its edits over."""
        path = self.path / CONFIG
        if not self._output.may_replace(CONFIG) and not (path.is_file() and path.read_bytes().startswith(b"# quadmix")):
            path = self.path / _SPARE_CONFIG
        if not (config and Path(config).resolve() == path.resolve()):
            self._output.check(path.name)
        return path.name

    def read_finished(self, *names: str) -> list[dict[str, Any]]:
        """The result, and the named files of that same run. It takes no lock, so the folder may be read-only."""
        result, others = self.read(RESULT), [self.read(name) for name in names]
        if self.read(RESULT) != result:
            raise QuadmixError(f"Another command is working in {self.path}. Wait for it.")
        return [result, *others]

    def check(self, config: Location | None = None) -> None:
        """Refuse a folder that holds no run, or in which the run would replace someone else's file."""
        self._check_results()
        self._config_name(config)

    def _check_results(self) -> None:
        if self.path.is_file():
            raise QuadmixError(f"{self.path} is a file. Give a folder to -o.")
        if not (self.path / DESCRIPTION).exists() and any(self.path.glob("[!.]*")):
            raise QuadmixError(f"{self.path} is not empty and holds no run. Give a new or empty folder to -o.")
        check_version(self.path / DESCRIPTION, VERSION, "quadmix_run")
        self._output.check(DESCRIPTION, RESULT, EVIDENCE, PAGE, RECIPE, HELD_OUT)

    @contextmanager
    def claim(self, description: dict[str, Any]) -> Iterator[None]:
        """Hold the folder, mark the run as unfinished, and clear away what a killed command left."""
        with locked(self.path):
            self._check_results()
            for name in (RESULT, PAGE):  # neither may outlast the dataset that it describes
                (self.path / name).unlink(missing_ok=True)
            self.clear_scratch()
            for pattern in ("steps", "valsets", "targets", "pools/*/", "proxies/*/"):
                for folder in self.path.glob(pattern):
                    remove_partials(folder)
            for path in self.path.glob("proxies/*/.tmp??????"):  # the partial files of safetensors
                path.unlink(missing_ok=True)
            remove_partials(self.path)
            self.write(DESCRIPTION, description)
            yield
