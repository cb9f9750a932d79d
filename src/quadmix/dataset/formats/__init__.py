"""Output formats. A new one is a module here with a `FORMAT`, and its name in `FORMATS`."""

from importlib import import_module
from typing import TYPE_CHECKING

from quadmix.errors import QuadmixError

if TYPE_CHECKING:  # `--help` lists the names, and must not wait for Arrow
    from quadmix.dataset.formats.format import Format

FORMATS = ("parquet", "jsonl", "nanochat", "megatron", "olmo", "weights")


def find_format(name: str) -> "Format":
    if name not in FORMATS:
        raise QuadmixError(f"There is no output format {name!r}. Choose from {', '.join(FORMATS)}.")
    return import_module(f"{__name__}.{name}").FORMAT
