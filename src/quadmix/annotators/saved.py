"""The file in which an annotator keeps what it fitted: arrays in safetensors, with a version.

The arrays index hashed words, so a change to the hashing in `words.py` needs a new version too.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from quadmix.base.messages import reason
from quadmix.errors import QuadmixError
from quadmix.io.storage import atomic

VERSION = 1
Arrays = dict[str, NDArray]
Fitted = TypeVar("Fitted")


def saved_file(folder: Path, annotator: str) -> Path:
    """The underscore hides it from readers of Parquet folders."""
    return folder / f"_{annotator}.safetensors"


def load_or_fit(path: Path, fit: Callable[[], Arrays], build: Callable[..., Fitted]) -> Fitted:
    """`build` from the arrays in `path`, which `fit` supplies if there is no such file."""
    if not path.exists():
        with atomic(path) as partial:
            partial.write_bytes(save(fit(), {"version": str(VERSION)}))
    try:
        with safe_open(path, "numpy") as file:
            version, names = int(file.metadata()["version"]), file.keys()
            if version <= VERSION:
                return build(**{name: file.get_tensor(name) for name in names})
    except (SafetensorError, LookupError, TypeError, ValueError) as error:
        raise QuadmixError(f"{path} is damaged ({reason(error)}). Delete it, and run the command again.") from None
    raise QuadmixError(f"{path.name} was written by a newer quadmix. Upgrade quadmix.")
