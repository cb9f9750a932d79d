"""A recipe, its file, and how it is matched to a corpus by name."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadmix import defaults, input_limits, spreadsheet
from quadmix.errors import QuadmixError
from quadmix.messages import listed
from quadmix.names import folded
from quadmix.progress import log
from quadmix.storage import read_json, write_json

VERSION = 1
_KEYS = {"version", "columns", "max_repeats", "scale_epsilon", "domains"}
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}
_SYMBOLS = {"steepness": "lambda", "threshold": "omega", "boost": "eta", "floor": "epsilon"}


@dataclass(frozen=True, eq=False)
class Recipe:
    domains: tuple[str, ...]
    criteria: tuple[str, ...]
    weights: NDArray[np.float64]  # α [domains, criteria]; only their ratios within a domain matter
    steepness: NDArray[np.float64]  # λ [domains]
    threshold: NDArray[np.float64]  # ω [domains]
    boost: NDArray[np.float64]  # η [domains]
    floor: NDArray[np.float64]  # ε [domains]
    max_repeats: float = defaults.MAX_REPEATS
    scale_floor: bool = False  # the budget's factor multiplies every ε as well as every ω
    columns: Mapping[str, Any] = field(default_factory=dict)  # the column options of the corpus it was made for

    def __post_init__(self) -> None:
        object.__setattr__(self, "domains", tuple(self.domains))
        object.__setattr__(self, "criteria", tuple(self.criteria))
        object.__setattr__(self, "max_repeats", float(self.max_repeats))
        for name, symbol in {"weights": "alpha", **_SYMBOLS}.items():
            values = np.empty((len(self.domains), len(self.criteria)) if name == "weights" else len(self.domains))
            values[...] = getattr(self, name)  # so one number, or one row of weights, serves every domain
            if len(faulty := np.argwhere(~np.isfinite(values) | (values < 0))):
                domain, value = self.domains[faulty[0, 0]], values[tuple(faulty[0])]
                raise QuadmixError(f"{symbol} of domain {domain!r} is {value}. Give a number, 0 or more.")
            object.__setattr__(self, name, values)
        if not 1 <= self.max_repeats < np.inf:
            raise QuadmixError(f"max_repeats is {self.max_repeats}. Give a number, 1 or more.")

    @property
    def curves(self) -> NDArray[np.float64]:
        """λ, ω, η and ε as rows, [4, domains], in the order that `sampling_curve` takes them."""
        return np.array([self.steepness, self.threshold, self.boost, self.floor])

    def match(self, domains: Sequence[str], criteria: Sequence[str]) -> "Recipe":
        """This recipe over a corpus's domains and criteria. A domain that it does not name gets nothing."""
        if (self.domains, self.criteria) == (tuple(domains), tuple(criteria)):
            return self
        rows, columns = _places(self.domains, domains), _places(self.criteria, criteria)
        used = self.weights.sum(axis=0) > 0
        if lacking := [name for n, name in enumerate(self.criteria) if used[n] and n not in columns]:
            raise QuadmixError(
                f"The recipe weighs {listed(lacking)}, but the corpus's criteria are {listed(criteria)}. "
                "Name the score columns with --quality or --preset."
            )
        if max(rows) < 0:
            raise QuadmixError(
                f"None of the recipe's domains ({listed(self.domains)}) is in the corpus, which has "
                f"{listed(domains)}. Name the domain column with --domain or --preset."
            )
        if absent := [name for m, name in enumerate(self.domains) if m not in rows]:
            log.warning("The corpus has no documents in these domains of the recipe: %s.", listed(absent))
        if unnamed := [name for name, m in zip(domains, rows, strict=True) if m < 0]:
            log.warning("The recipe does not name these domains, so they are left out: %s.", listed(unnamed))
        # Place −1 reads the zeros that pad the end.
        weights = np.pad(self.weights, (0, 1))[rows][:, columns]
        curves: dict[str, Any] = {name: np.pad(getattr(self, name), (0, 1))[rows] for name in _SYMBOLS}
        return replace(self, domains=tuple(domains), criteria=tuple(criteria), weights=weights, **curves)

    def to_json(self) -> dict[str, Any]:
        domains = {
            domain: {"alpha": dict(zip(self.criteria, self.weights[m].tolist(), strict=True))}
            | {symbol: float(getattr(self, name)[m]) for name, symbol in _SYMBOLS.items()}
            for m, domain in enumerate(self.domains)
        }
        settings = {"max_repeats": self.max_repeats, "scale_epsilon": bool(self.scale_floor)}
        return {"version": VERSION, "columns": dict(self.columns), **settings, "domains": domains}

    @classmethod
    def from_json(cls, stored: Any) -> "Recipe":
        """Read what `to_json` gives, or the reference implementation's `optimal_parameters.json`."""
        stored = _fields(stored, "The recipe")
        if "sampling_params" in stored:
            stored = _from_reference(stored)
        if _number(stored.get("version", VERSION), "version") > VERSION:
            raise QuadmixError(f"The recipe has version {stored['version']}, newer than {VERSION}. Upgrade quadmix.")
        if "domains" not in stored:
            raise QuadmixError('This is not a recipe: it has neither "domains" nor "sampling_params".')
        if unknown := sorted(stored.keys() - _KEYS):  # a misspelt setting must not pass for its default
            log.warning("The recipe has keys that mean nothing and are ignored: %s.", listed(unknown))
        domains = {name: _fields(entry, f"Domain {name!r}") for name, entry in _named(stored["domains"], "domains")}
        if not domains:
            raise QuadmixError("The recipe names no domain. Add one.")
        _check_count(len(domains), input_limits.LABELS, "domains")
        alphas = {name: dict(_named(entry.get("alpha"), f"alpha of {name!r}")) for name, entry in domains.items()}
        criteria = tuple(dict.fromkeys(criterion for alpha in alphas.values() for criterion in alpha))
        _check_count(len(criteria), input_limits.CRITERIA, "criteria")
        weights = [
            [_number(alpha.get(criterion, 0), f"alpha of domain {name!r} for {criterion!r}") for criterion in criteria]
            for name, alpha in alphas.items()
        ]
        curves: dict[str, Any] = {
            part: [_number(entry.get(symbol), f"{symbol} of domain {name!r}") for name, entry in domains.items()]
            for part, symbol in _SYMBOLS.items()
        }
        if (scale_floor := _TRUTHS.get(str(stored.get("scale_epsilon", False)).strip().lower())) is None:
            raise QuadmixError(f"scale_epsilon is {stored['scale_epsilon']!r}. Give true or false.")
        return cls(
            tuple(domains),
            criteria,
            np.array(weights),
            max_repeats=_number(stored.get("max_repeats", defaults.MAX_REPEATS), "max_repeats"),
            scale_floor=scale_floor,
            columns=_fields(stored.get("columns", {}), "columns"),
            **curves,
        )


def save_recipe(recipe: Recipe, path: Path) -> None:
    write_json(Path(path), recipe.to_json())


def load_recipe(path: Path) -> Recipe:
    try:
        recipe = Recipe.from_json(stored := _read(Path(path)))
    except QuadmixError as error:
        raise QuadmixError(f"{path}: {error}") from None
    with suppress(QuadmixError, KeyError, TypeError):  # the reference records its normaliser in another file
        normaliser = read_json(Path(path).with_name("pipeline_summary.json"))["config"]["normalizer"]
        if "sampling_params" in stored and normaliser not in ("rank", "unknown"):
            log.warning("%s was fitted on scores normalised by %r. Here they become percentiles.", path, normaliser)
    return recipe


def _read(path: Path) -> Any:
    """Unlike `read_json`, this sees a key that is given twice, and reads the NaN that Python writes."""
    try:
        with path.open("rb") as file:
            data = file.read(input_limits.ROW_BYTES + 1)
        input_limits.check_size(len(data), "it")
        input_limits.check_json_depth(data)
        return json.loads(data.decode("utf-8-sig"), object_pairs_hook=_each_key_once)
    except FileNotFoundError:
        raise QuadmixError("The file does not exist. Check the path.") from None
    except (OSError, ValueError) as error:
        raise QuadmixError(f"The file cannot be read as UTF-8 JSON ({error}). Mend or replace it.") from None


def _each_key_once(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise QuadmixError(f"{Counter(name for name, _ in pairs).most_common(1)[0][0]!r} is given twice. Remove one.")
    return fields


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise QuadmixError(f"The recipe has {count:,} {what}, more than the limit of {limit:,}. Remove some.")


def _from_reference(stored: dict[str, Any]) -> dict[str, Any]:
    weights = dict(_named(stored.get("quality_weights"), "quality_weights"))
    curves = dict(_named(stored["sampling_params"], "sampling_params"))
    if odd := sorted(weights.keys() ^ curves.keys()):
        raise QuadmixError(f"{listed(odd)} must be in both quality_weights and sampling_params. Add what is missing.")
    return {"domains": {name: _fields(curves[name], name) | {"alpha": weights[name]} for name in curves}}


def _named(value: Any, what: str) -> list[tuple[str, Any]]:
    if not isinstance(value, Mapping):
        raise QuadmixError(f"{what} is missing or is not a JSON object. Give an object keyed by name.")
    return list(value.items())


def _fields(value: Any, what: str) -> dict[str, Any]:
    return _each_key_once([(name.strip().lower(), entry) for name, entry in _named(value, what)])


def _number(value: Any, what: str) -> float:
    if isinstance(value, str):
        number = spreadsheet.parse_numbers([value], spreadsheet.shows_decimal_commas([value]))[0]
    else:
        number = float(str(value)) if isinstance(value, Real) and not isinstance(value, bool) else None
    if number is None:
        raise QuadmixError(f"{what} is {'missing' if value is None else repr(value)}. Give a number, such as 0.5.")
    return number


def _places(known: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Where each wanted name is in `known`, or −1. Letter case counts only where it tells two names apart."""
    exact, taken = {name: place for place, name in enumerate(known)}, set(wanted)
    loose = {folded(name): place for name, place in exact.items() if name not in taken}
    return [exact.get(name, loose.get(folded(name), -1)) for name in wanted]
