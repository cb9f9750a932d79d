"""A pretrained model's files, pinned so that every worker and every rerun reads the same weights.

A Hub model is pinned to a commit, and a folder to a hash of its content. Only JSON and safetensors are fetched.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from quadmix.base.messages import reason
from quadmix.errors import QuadmixError
from quadmix.io.storage import fingerprint, read_json

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class PinnedModel:
    name: str  # on the Hub, or an absolute path
    version: str  # the commit, or the folder's hash
    on_hub: bool

    @property
    def reference(self) -> str:
        """What `pin_model` takes to find it again."""
        return f"{self.name}@{self.version}" if self.on_hub else self.name

    def description(self) -> Path:
        """Its folder, with the config and the tokenizer."""
        if not self.on_hub:
            return Path(self.name)
        from huggingface_hub.errors import RemoteEntryNotFoundError

        with _fetching(self.name):
            for file in ("tokenizer.json", "tokenizer_config.json"):
                with suppress(RemoteEntryNotFoundError):
                    self._fetch(file)
            return self._fetch("config.json").parent

    def weights(self) -> Path:
        """Its folder, with the config and the weights."""
        if not self.on_hub:
            return Path(self.name)
        from huggingface_hub.errors import RemoteEntryNotFoundError

        with _fetching(self.name):
            folder = self._fetch("config.json").parent
            for file in [_INDEX] if (folder / _INDEX).exists() else [_WEIGHTS, _INDEX]:
                with suppress(RemoteEntryNotFoundError):
                    path = self._fetch(file)
                    shards = set(read_json(path)["weight_map"].values()) if file == _INDEX else {file}
                    if all(shard.endswith(".safetensors") for shard in shards):
                        for shard in sorted(shards):
                            self._fetch(shard)
                        return folder
        raise _no_safetensors(self.name)

    def _fetch(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.name, file, revision=self.version))


def pin_model(reference: str) -> PinnedModel:
    """`reference` is a folder, or a Hub model as NAME or NAME@REVISION."""
    if (folder := Path(reference).expanduser().absolute()).exists():
        if not (folder / "config.json").is_file():
            raise QuadmixError(f"{reference} has no config.json. Give the model's folder, or a model on the Hub.")
        if not any((folder / file).is_file() for file in (_WEIGHTS, _INDEX)):
            raise _no_safetensors(reference)
        files = [folder / "config.json", *sorted(folder.glob("*.safetensors"))]  # an index may name any of them
        return PinnedModel(
            str(folder), fingerprint([_digest(file, file.stat().st_mtime_ns) for file in files]), on_hub=False
        )
    from huggingface_hub import hf_hub_download

    name, _, revision = reference.partition("@")
    with _fetching(reference):
        # The cache keeps a commit's files in a folder of that name.
        commit = Path(hf_hub_download(name, "config.json", revision=revision or None)).parent.name
    return PinnedModel(name, commit, on_hub=True)


@cache
def _digest(path: Path, modified: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _no_safetensors(name: str) -> QuadmixError:
    return QuadmixError(
        f"{name} has no {_WEIGHTS}, and pickled weights are never loaded. Give a whole model that is saved as "
        "safetensors; merge an adapter into its model first."
    )


@contextmanager
def _fetching(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub's and the HTTP client's errors share no base
        raise QuadmixError(
            f"{name} is not a folder, and cannot be fetched from the Hub ({reason(error)}). Check the name and the "
            "connection."
        ) from error
