"""What a recipe records of the targets that it was fitted to, and of the tokenizer that counted its tokens."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

from quadmix.base.credentials import public
from quadmix.base.names import each_once
from quadmix.errors import QuadmixError
from quadmix.recipe.fields import as_fields

_NAMED_SETS = ("core", "openhermes")


@dataclass(frozen=True)
class TargetRecord:
    """A validation set's name, and the options that load it again."""

    name: str  # core, openhermes, an absolute path or a Hub URL
    fingerprint: str | None = None  # of its protected text; None accepts whatever the name gives
    eval_bundle: str | None = None
    source: str | None = None
    seed: int = 0
    cap: int | None = None  # only openhermes is protected as a sample
    columns: dict | None = None  # role → column, for a file whose columns the user named


@dataclass(frozen=True)
class TokenizerRecord:
    name: str
    fingerprint: str | None = None


Record = TypeVar("Record", TargetRecord, TokenizerRecord)


def read_record(kind: type[Record], stored: Any, what: str) -> Record:
    """A bare name stands for a record with nothing else in it."""
    types = get_type_hints(kind)
    entries: dict[str, Any] = {"name": None} | as_fields(
        {"name": stored} if isinstance(stored, str) else stored, what, types
    )
    for key, value in entries.items():
        if not isinstance(value, types[key]) or (isinstance(value, int) and value < 0):
            raise QuadmixError(f"{what} has {key} {value!r}, which is not valid. Mend it.")
    if not re.fullmatch("[0-9a-f]*", entries.get("fingerprint") or ""):  # it names a file
        raise QuadmixError(f"{what} has a damaged fingerprint. Restore it, or remove it.")
    if not all(isinstance(column, str) for column in (entries.get("columns") or {}).values()):
        raise QuadmixError(f"{what} has columns that are not names. Give a column's name for each role.")
    entries["name"] = public(entries["name"])
    return kind(**entries)


def target_records(options: Mapping[str, Any]) -> list[TargetRecord]:
    """One for each `val_set` in a command's options, or in a run's saved settings."""
    records = []
    for name in each_once(options["val_set"]):
        named, bundle = name.lower() if name.lower() in _NAMED_SETS else None, options["eval_bundle"]
        if bundle is None and Path("eval_bundle").is_dir():  # the default, which another working folder would lack
            bundle = "eval_bundle"
        records.append(
            TargetRecord(
                named or (public(name) if "://" in name else str(Path(name).expanduser().absolute())),
                eval_bundle=str(Path(bundle).absolute()) if bundle and named == "core" else None,
                source=options["val_source"],
                seed=options["seed"],
                cap=options.get("num_samples_per_task") if named == "openhermes" else None,
                columns=dict(options["val_column"]) if options.get("val_column") and not named else None,
            )
        )
    return records


def version1_targets(settings: Mapping[str, Any], commands: Sequence[str]) -> tuple[TargetRecord, ...]:
    """A version-1 run's targets. Those of the runs that it was rescored from are only in its report's `commands`."""
    records, options = [], {**settings, "val_set": "core", "eval_bundle": None, "val_source": None}
    for command in commands[:-1]:  # cd FOLDER && quadmix run|rescore ... --option VALUE
        words, given = shlex.split(command), dict[str, list[str]]()
        for flag, value in pairwise(words):
            given.setdefault(flag, []).append(value)
        if names := given.get("--val-set"):
            options["val_set"] = [
                name if name.lower() in _NAMED_SETS or "://" in name else Path(words[1], Path(name).expanduser())
                for name in names
            ]
        if bundles := given.get("--eval-bundle"):
            options["eval_bundle"] = Path(words[1], bundles[0])
        options["val_source"] = given.get("--val-source", [options["val_source"]])[0]
        records += target_records(options)
    return tuple(dict.fromkeys(records + target_records(settings)))
