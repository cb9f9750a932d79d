"""A configuration written out so that it can be repeated: as plain values, flags, a shell command or YAML.

No URL keeps its secrets, and a command is saved only as the word COMMAND.
"""

import json
import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from quadmix.base.credentials import public
from quadmix.config.model import Command, Options, flag

_OF_ONE_CALL = ("config", "output", "dry_run", "workers", "ray")  # these never change a result


class SavedCommand(NamedTuple):
    lines: list[str]  # shell commands: those of the runs that this one was rescored from, then its own
    yaml: str


def saved_values(config: Options) -> dict[str, Any]:
    """The options that decide the result, with absolute paths, which hold in any working folder."""
    values = {}
    for entry in fields(config):
        value, is_path = getattr(config, entry.name), entry.metadata["option"].is_path
        if entry.name == "eval_bundle" and value is None and Path("eval_bundle").is_dir():
            value = "eval_bundle"
        values[entry.name] = _with_paths(value, partial(_absolute, is_path)) if is_path and value else value
    return {name: value for name, value in values.items() if name not in _OF_ONE_CALL} | _masked_commands(config)


def _masked_commands(config: Options) -> dict[str, str]:
    commands = (entry.name for entry in fields(config) if entry.metadata["option"].is_command)
    return {name: "COMMAND" for name in commands if getattr(config, name)}


def _absolute(is_path: Callable[[str], bool], name: str) -> str:
    return str(Path(name).expanduser().absolute()) if is_path(name) else public(name)


def _with_paths(value: Any, change: Callable[[str], str]) -> Any:
    """An option's value with each path changed. A mapping has a source's paths, or its entry, under each name."""
    if isinstance(value, dict):
        return {
            name: {key: _with_paths(inner, change) if key == "path" else inner for key, inner in own.items()}
            if isinstance(own, dict)
            else _with_paths(own, change)
            for name, own in value.items()
        }
    return list(map(change, value)) if isinstance(value, list) else change(value)


def to_flags(options: Mapping[str, Any]) -> list[str]:
    """Each option with one value, quoted for a shell. None leaves an option out."""
    flags = []
    for name, given in options.items():
        if isinstance(given, bool):
            flags.append(flag(name if given else f"no_{name}"))
            continue
        given = given and _with_paths(given, public) if name in ("source", "sources") else given
        values = [json.dumps(given)] if name == "sources" and given else (public(str(value)) for value in _each(given))
        for value in values:
            flags.append(flag(name) + ("=" if value.startswith("-") else " ") + shlex.quote(value))
    return flags


def command_line(name: str, config: Command, **changes: Any) -> str:
    """The shell command with the options that were given. Relative paths hold through a `cd` in front."""
    options = {entry.name: getattr(config, entry.name) for entry in fields(config) if entry.name in config.given}
    options |= _masked_commands(config)
    arguments = [options.pop(entry.name, None) for entry in fields(config) if entry.metadata["option"].argument]
    paths = ["./" * path.startswith("-") + public(path) for given in arguments for path in _each(given)]
    phrases = [shlex.join(["quadmix", name, *paths]), *to_flags(options | changes | {"config": None, "workers": None})]
    return f"cd {shlex.quote(str(Path.cwd()))} &&\n" + " \\\n  ".join(phrases)


def to_yaml(name: str, config: Command, only: Collection[str] | None = None, **changes: Any) -> str:
    import yaml

    values = {key: value for key, value in saved_values(config).items() if only is None or key in only} | changes
    text = f"# quadmix {name} --config THIS_FILE -o FOLDER\n"
    for topic, entries in config.by_topic().items():
        if part := {entry.name: values[entry.name] for entry in entries if values.get(entry.name) is not None}:
            text += f"\n# {topic}\n{yaml.safe_dump(part, sort_keys=False, allow_unicode=True)}"
    return text


def _each(given: Any) -> list[Any]:
    if isinstance(given, Mapping):
        return [f"{name}={value}" for name, values in given.items() for value in _each(values)]
    return given if isinstance(given, list) else [] if given is None else [given]
