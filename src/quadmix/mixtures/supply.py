"""How many tokens each domain has, read as people save it, and the largest share that this allows.

A file is a table with a row or a column for each domain, or JSON or YAML: counts by name, a list of records, the
output of `quadmix inspect --json`, or one of Olmix's configurations.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.base.messages import first_few, reason
from quadmix.base.names import suffix
from quadmix.base.sizes import format_size
from quadmix.config.commands import FitConfig
from quadmix.config.options import NamedValues
from quadmix.errors import QuadmixError
from quadmix.io import input_limits
from quadmix.io.tables import SHARD_FORMATS, open_table
from quadmix.mixtures.tables import LABELS, name_key
from quadmix.recipe.fields import each_key_once, read_strictly
from quadmix.search.limits import ShareLimits

_NAMES = ("domain", "source", "name", "dataset", "subset")  # of the column of domains, best first
_WRAPPERS = ("priors", "token_counts", "domain_tokens", "domains", "sources", "tokens")  # keys that hold the counts
_UNITS = {"k": 1e3, "m": 1e6, "b": 1e9, "bn": 1e9, "g": 1e9, "t": 1e12}
_UNITS |= {"thousand": 1e3, "million": 1e6, "billion": 1e9, "trillion": 1e12}
_COUNT_WORDS = ("n", "num", "number", "of", "in", "total", "unique", "available", "count")
_TOTALS = ("total", "sum", "grand_total")  # a spreadsheet's last row
_COUNT = re.compile(r"([\d.,]+(?:e\+?\d+)?)([a-z]*?)s?(?:tokens)?")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:(?:,\d{2,3})*,\d{3}(?:\.\d+)?|(?:\.\d{3}){2,})")
_MARGIN = 1e-7  # below a cap, so that a share written with 9 digits is still within it


@dataclass(frozen=True)
class Supply:
    domains: list[str]
    available: Floats  # each domain's tokens
    tokens: int  # of the run that the mixture is for
    max_repeats: float

    def repeats(self, shares: Floats) -> Floats:
        return shares * self.tokens / np.where(self.available > 0, self.available, np.inf)

    def limits(self, min_share: NamedValues | None, max_share: NamedValues | None) -> ShareLimits:
        capacity = self.max_repeats * self.available / self.tokens
        limits = ShareLimits.parse(min_share, max_share, self.domains, capacity)
        high = np.clip(capacity * (1 - _MARGIN), limits.low, limits.high)
        return ShareLimits(limits.low, high) if high.sum() >= 1 else limits


def read_supply(config: FitConfig, domains: list[str] | None, notes: list[str]) -> Supply:
    """For `domains`, or for all in the file. Olmix's constraints stand in for the options that are not given."""
    given = config.domain_tokens
    where = "--domain-tokens" if isinstance(given, Mapping) else str(given)
    try:
        stored = given if isinstance(given, Mapping) else _load(Path(where))
        pairs = [pair for pair in _pairs(stored) if pair[0] in (domains or ()) or name_key(pair[0]) not in _TOTALS]
        counts = {name: _count(value, name) for name, value in each_key_once(pairs).items()}
        tokens, max_repeats = _constraints(stored)
    except QuadmixError as error:
        raise QuadmixError(f"{where}: {error}") from None
    if len(counts) > input_limits.LABELS:
        raise QuadmixError(f"{where} has over {input_limits.LABELS:,} domains. Give one row for each domain.")
    domains = domains or list(counts)
    by_key = {name_key(name): name for name in counts}
    names = [domain if domain in counts else by_key.get(name_key(domain), "") for domain in domains]
    if missing := [domain for domain, name in zip(domains, names, strict=True) if not name]:
        raise QuadmixError(
            f"{where} has no count for {first_few(missing)}. Add them, named as in --mixtures; it has "
            f"{first_few(list(counts))}."
        )
    if others := [name for name in counts if name not in names]:
        notes.append(f"Left out domains that are only in {where}: {first_few(others)}.")
    if (available := np.array([counts[name] for name in names])).sum() < 1:
        raise QuadmixError(f"{where} has no tokens. Give each domain's count, as in web,300B.")
    if not (tokens := int(config.tokens or tokens or 0)):
        tokens = int(available.sum())
        notes.append(
            f"Repeats are for a run as large as all the domains, {format_size(tokens)}. Give yours with --tokens."
        )
    if max_repeats is None or "max_repeats" in config.given:
        max_repeats = config.max_repeats
    return Supply(domains, available, tokens, max_repeats)


def _load(path: Path) -> Any:
    kind = suffix(path.name)
    if kind == ".json":
        return read_strictly(path)
    try:
        return _load_yaml(path) if kind in (".yaml", ".yml") else _load_table(path, kind)
    except FileNotFoundError:
        raise QuadmixError("The file does not exist. Check the path.") from None
    except (OSError, ValueError) as error:
        raise QuadmixError(f"The file cannot be read ({reason(error)}). Mend it, and save it in UTF-8.") from None


def _load_yaml(path: Path) -> Any:
    """Every value stays text, or YAML would read the language `no` as false and the domain 010 as 8."""
    import yaml

    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            each_key_once([(_text(key.value), None) for key, _ in node.value])
            return super().construct_mapping(node, deep)

    input_limits.check_size(path.stat().st_size, "it")
    try:
        with path.open("rb") as file:
            return yaml.load(file, Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(" ".join(str(error).split())) from None


def _load_table(path: Path, kind: str) -> Any:
    """Records, or counts by name."""

    def is_header(names: list[str]) -> bool:
        return len(names) > 1 and bool(_count_key(names)) and all(_number(name) is None for name in names)

    with open_table(path, is_header, None if kind in SHARD_FORMATS else ".csv") as table:
        below = list(islice(table.rows, input_limits.LABELS + 2))
        if not (header := table.header):  # JSON lines, Parquet or Arrow
            records = [row for _, row in below]
        else:
            rows = [[cell.strip() for cell in header.fit(line, cells)] for line, cells in below if len(cells) > 1]
            if header.separator == ";":  # a lone comma is then decimal, even in 1,200
                rows = [[re.sub(r"^(\d+),(?=\d+\D*$)", r"\1.", cell) for cell in cells] for cells in rows]
            if len(header.names) == 2 and _number(header.names[1]) is not None:  # it has no header
                return each_key_once([(name, count) for name, count in (header.names, *rows)])
            records = [dict(zip(header.names, cells, strict=True)) for cells in rows]
    if len(records) == 1 and isinstance(records[0], dict) and not _count_key(list(records[0])):  # a column each
        return {name: count for name, count in records[0].items() if name and name_key(name) not in LABELS}
    return records


def _count_key(keys: list[str]) -> str | None:
    """The key that holds a record's tokens."""
    return next((key for key in keys if set(_words(key)) - {*_UNITS, *_COUNT_WORDS} == {"token"}), None)


def _words(key: str) -> list[str]:
    """In lower case and in the singular."""
    return [word.lower().removesuffix("s") for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", key)]


def _pairs(stored: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each domain and its count. A source's topics are named source:topic, as in Olmix's tables."""
    if isinstance(stored, list) and stored and all(isinstance(record, Mapping) for record in stored):
        yield from (_record(record) for record in stored)
    elif not isinstance(stored, Mapping) or not stored:
        raise QuadmixError('It holds no counts. Give the columns domain,tokens, or an object such as {"web": "300B"}.')
    elif inner := [stored[key] for key in _WRAPPERS if isinstance(stored.get(key), Mapping | list) and not prefix]:
        yield from _pairs(inner[0])
    else:
        for name, value in stored.items():
            if not isinstance(value, Mapping):
                yield f"{prefix}{name}", value
            elif key := _count_key(list(map(str, value))):
                yield f"{prefix}{name}", _with_unit(value[key], key)
            elif prefix:
                raise QuadmixError(f"{prefix}{name} has no count. Give it the key tokens.")
            else:
                yield from _pairs(value, f"{name}:")


def _record(record: Mapping[str, Any]) -> tuple[str, Any]:
    keys = list(record)
    if len(keys) == 1:  # an item of a YAML list, `- web: 300B`
        return keys[0], record[keys[0]]
    likely = [key for key in keys if "token" in _words(key) or _words(key) in (["size"], ["count"])]
    count = _count_key(keys) or (likely[0] if len(likely) == 1 else None)
    named = [key for wanted in _NAMES for key in keys if name_key(key).removesuffix("s") == wanted]
    named += [key for key in keys if key != count and _number(record[key]) is None]
    if count is None or not named:
        raise QuadmixError(f"It has the columns {first_few(keys)}. Name two of them domain and tokens.")
    return _text(record[named[0]]), _with_unit(record[count], count)


def _with_unit(value: Any, key: str) -> Any:
    """A bare number under a heading such as `tokens (B)` is in that unit."""
    units = [word for word in _words(key) if word in _UNITS]
    return f"{value}{units[0]}" if units and _text(value)[-1:].isdigit() else value


def _count(value: Any, name: str) -> float:
    if (number := _number(value)) is None:
        raise QuadmixError(f"The count of {name!r} is {_text(value)[:40]!r}. Give tokens, such as 1200000 or 1.2M.")
    return number


def _number(value: Any) -> float | None:
    """From 1200000, 1_200_000, 1,200,000, 1.200.000, 1.2e6, 1.2M, 1,2M or 1.2 million."""
    if not (match := _COUNT.fullmatch(re.sub(r"[\s_'~]", "", _text(value).lower()))):
        return None
    digits, unit = match.groups()
    if _GROUPED.fullmatch(digits):
        digits = digits.replace("," if "," in digits else ".", "")
    try:
        number = float(digits.replace(",", ".")) * (_UNITS[unit] if unit else 1)
    except (ValueError, KeyError):
        return None
    return number if number < 1e18 else None


def _text(value: Any) -> str:
    """Not of a list or an object, which YAML's aliases can make vast."""
    return "…" if isinstance(value, Mapping | list) else str(value)


def _constraints(stored: Any) -> tuple[float | None, float | None]:
    """The budget and the most repeats in one of Olmix's configurations."""
    entries = stored.get("constraints") if isinstance(stored, Mapping) else None
    if not isinstance(entries, Mapping) or _text(entries.get("enabled")).lower() != "true":
        return None, None
    return _number(entries.get("target_tokens")), _number(entries.get("repetition_factor"))
