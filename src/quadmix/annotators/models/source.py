"""Where a model's files are: in a folder, or at one commit on the Hub."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quadmix.base.messages import reason
from quadmix.errors import QuadmixError
from quadmix.io.storage import fingerprint


class Model(NamedTuple):
    labels: list[str]
    predict: Callable[[list[str]], NDArray[np.floating]]  # [texts, labels], NaN where it has no answer


class ModelOptions(NamedTuple):
    device: str
    max_tokens: int
    trust_remote_code: bool


@dataclass(frozen=True)
class ModelFiles:
    name: str  # an absolute path, OWNER/NAME or OWNER/NAME/FILE
    files: tuple[str, ...]  # patterns of the only files that are downloaded
    version: str | None = None  # the commit, or a key of the local files

    @classmethod
    def find(cls, name: str, files: Sequence[str], commit: str | None = None) -> "ModelFiles":
        """Download the model if need be, and pin its version, so that every worker runs the same one."""
        if (path := Path(name).expanduser().absolute()).exists():
            found = [path] if path.is_file() else sorted(file for pattern in files for file in path.glob(pattern))
            stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in found]
            return cls(str(path), tuple(files), fingerprint(stamps))
        if name.startswith(("/", ".", "~")):
            raise QuadmixError(f"The model {name} does not exist. Check the path.")
        return cls(name, tuple(files), cls(name, tuple(files), commit)._snapshot().name)

    def path(self) -> Path:
        return (
            Path(self.name) if Path(self.name).is_absolute() else self._snapshot().joinpath(*self.name.split("/")[2:])
        )

    def _snapshot(self) -> Path:
        from huggingface_hub import snapshot_download

        parts = self.name.split("/")
        inner = "/".join(parts[2:])
        patterns = [inner, *(f"{inner}/{pattern}" for pattern in self.files)] if inner else list(self.files)
        try:
            folder = snapshot_download(
                "/".join(parts[:2]),
                revision=self.version,
                allow_patterns=patterns,
                ignore_patterns=f"{inner}/*/*" if inner else "*/*",
            )
        except Exception as error:  # the Hub's client raises many types
            raise QuadmixError(
                f"The model {self.name} is not on this machine and cannot be fetched from the Hub ({reason(error)}). "
                "Check its name, the network and your credentials."
            ) from error
        return Path(folder)
