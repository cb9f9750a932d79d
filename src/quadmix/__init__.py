"""Pick the data a language model is pretrained on. Each command has a function here."""

from importlib import import_module
from typing import Any

# Imported on first use, so that `quadmix --help` and commands that train nothing start fast.
_HOMES = {
    "QuadmixError": "errors",
    "build_valset": "commands.valset",
    "valset_info": "commands.valset",
    "score": "commands.score",
    "inspect": "commands.inspect",
    "annotate": "commands.annotate",
    "sample": "commands.sample",
    "run": "commands.run",
    "rescore": "commands.rescore",
    "fit": "commands.fit",
    "report": "commands.report",
    "demo": "commands.demo",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'quadmix' has no attribute {name!r}")
    return getattr(import_module(f"quadmix.{_HOMES[name]}"), name)
