"""The shell command that does what a call of `run` or `rescore` did, without URLs' secrets."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quadmix.base.credentials import public


def command_line(name: str, arguments: Sequence[str | Path], options: Mapping[str, Any]) -> str:
    """`options` are the function's keywords; None leaves one out. Relative paths hold through a `cd` in front."""
    paths = ["./" * path.startswith("-") + public(path) for path in map(str, arguments)]
    phrases = [shlex.join(["quadmix", name, *paths])]
    for option, given in options.items():
        flag = option.replace("_", "-")
        if isinstance(given, bool):
            phrases.append(f"--{flag}" if given else f"--no-{flag}")
        else:
            phrases += [shlex.join([f"--{flag}", public(str(value))]) for value in _values(given)]
    return f"cd {shlex.quote(str(Path.cwd()))} &&\n" + " \\\n  ".join(phrases)


def _values(given: Any) -> Sequence[Any]:
    if isinstance(given, Mapping):
        return [f"{name}={value}" for name, value in given.items()]
    if isinstance(given, Sequence) and not isinstance(given, str):
        return given
    return [] if given is None else [given]
