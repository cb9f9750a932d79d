"""A recipe: per domain, a weight for each quality criterion and the four numbers of a sampling curve.

It is stored as JSON, and matched to a corpus by the names of its domains and criteria, never by their order.
In a recipe of shares, the curves follow from the shares once the corpus and the budget are known.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadmix.base.arrays import Floats
from quadmix.base.messages import first_few, listed, nearest
from quadmix.base.names import folded, suffix
from quadmix.base.progress import log
from quadmix.config import defaults
from quadmix.corpus.spec import MISSING_DOMAIN
from quadmix.errors import QuadmixError
from quadmix.io import input_limits
from quadmix.io.storage import read_json, write_json
from quadmix.recipe.equations import sampling_curve
from quadmix.recipe.fields import as_fields, as_number, as_object, check_keys, each_key_once, read_strictly
from quadmix.recipe.shares import read_criteria, read_shares, read_shares_table, step_curve
from quadmix.recipe.targets import TargetRecord, TokenizerRecord, read_record, version1_targets

VERSION = 2
_KEYS = ("version", "columns", "tokenizer", "targets", "max_repeats", "scale_epsilon", "other_domains", "domains")
_SHARES_KEYS = ("version", "columns", "tokenizer", "targets", "max_repeats", "quality", "shares")
_COLUMN_KEYS = ("text", "domain", "preset", "quality", "dedup", "clusters", "sources")
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}
_SYMBOLS = {"steepness": "lambda", "threshold": "omega", "boost": "eta", "floor": "epsilon"}


@dataclass(frozen=True, eq=False)
class Recipe:
    domains: tuple[str, ...]
    criteria: tuple[str, ...]
    weights: Floats  # α [domains, criteria]; only their ratios within a domain matter
    steepness: Floats  # λ [domains]
    threshold: Floats  # ω [domains]
    boost: Floats  # η [domains]
    floor: Floats  # ε [domains]
    max_repeats: float = defaults.MAX_REPEATS
    scale_floor: bool = False  # the budget's factor multiplies every ε as well as every ω
    columns: Mapping[str, Any] = field(default_factory=dict)  # the column options of the corpus it was made for
    other_domains: str | None = None  # what a domain that it does not name gets: drop or random. None refuses
    targets: tuple[TargetRecord, ...] = ()  # the validation sets that its datasets must not overlap
    tokenizer: TokenizerRecord | None = None
    folder: Path | None = None  # where its file lies; a run keeps its targets' text there
    shares: Floats | None = None  # [domains], of the budget's tokens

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
        if self.other_domains not in (None, "drop", "random"):
            raise QuadmixError(f"other_domains is {self.other_domains!r}. Give drop or random.")
        if self.other_domains == "random" and self.shares is not None:
            raise QuadmixError("The shares fill the budget and leave nothing for --other-domains. Give each a share.")

    @property
    def curves(self) -> Floats:
        """λ, ω, η and ε as rows, [4, domains], in the order that `sampling_curve` takes them."""
        return np.array([self.steepness, self.threshold, self.boost, self.floor])

    def match(
        self, domains: Sequence[str], criteria: Sequence[str], domain_tokens: NDArray[np.int64] | None = None
    ) -> "Recipe":
        """This recipe over a corpus's domains and criteria. Without `domain_tokens`, domains count as equally large."""
        if (self.domains, self.criteria) == (tuple(domains), tuple(criteria)):
            return self
        rows, columns = indices_of(self.domains, domains), indices_of(self.criteria, criteria)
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
        if self.shares is not None:
            return self._match_shares(domains, criteria, rows, columns)
        unnamed = np.array(rows) < 0
        others = [name for name, m in zip(domains, rows, strict=True) if m < 0]
        if others and self.other_domains is None:
            share = "" if domain_tokens is None else f", {np.average(unnamed, weights=domain_tokens):.1%} of its tokens"
            raise QuadmixError(
                f"The recipe does not say what these domains of the corpus get{share}: {first_few(others)}. Add them "
                "to it, or give --other-domains drop to leave them out, or --other-domains random to keep their share."
            )
        kept = (self.threshold > 0) | (self.floor > 0)
        if absent := [name for m, name in enumerate(self.domains) if kept[m] and m not in rows]:
            log.warning("The corpus has no documents in these domains of the recipe: %s.", listed(absent))
        # Index −1 reads the zeros that pad the end.
        weights = np.pad(self.weights, (0, 1))[rows][:, columns]
        curves: dict[str, Any] = {name: np.pad(getattr(self, name), (0, 1))[rows] for name in _SYMBOLS}
        if others and self.other_domains == "random":
            sizes = None if domain_tokens is None else domain_tokens[~unnamed]
            rate = np.average([self.rate(m) for m in rows if m >= 0], weights=sizes)
            # With no weights the ranks are random.
            for name, value in zip(_SYMBOLS, step_curve(float(rate), self.max_repeats), strict=True):
                curves[name][unnamed] = value
        return replace(self, domains=tuple(domains), criteria=tuple(criteria), weights=weights, **curves)

    def ranked_by(self, criteria: Sequence[str]) -> "Recipe":
        """With these criteria in place of its own. They count equally, unless they are the ones that it has."""
        if set(criteria) == set(self.criteria):
            return self
        columns = {key: value for key, value in self.columns.items() if key != "quality"}
        return replace(self, criteria=tuple(criteria), weights=np.ones(len(criteria)), columns=columns)

    def _match_shares(
        self, domains: Sequence[str], criteria: Sequence[str], rows: list[int], columns: list[int]
    ) -> "Recipe":
        shares = np.append(np.asarray(self.shares), 0)
        if absent := [name for m, name in enumerate(self.domains) if shares[m] and m not in rows]:
            raise QuadmixError(
                f"The corpus has no documents in {first_few(absent)}, so the shares cannot be met."
                f"{nearest(absent[0], domains)} Its domains are {listed(domains, 30)}."
            )
        weights = np.append(self.weights[0], 0)[columns]
        curves: dict[str, Any] = dict.fromkeys(_SYMBOLS, 0)
        return replace(
            self, domains=tuple(domains), criteria=tuple(criteria), weights=weights, shares=shares[rows], **curves
        )

    def rate(self, m: int) -> float:
        """Expected copies of a token of domain `m`, whose ranks are uniform."""
        steepness, threshold, boost, floor = self.curves[:, m]
        top = min(threshold, 1)
        copies = sampling_curve(np.linspace(0, top, 1000), steepness, threshold, boost, floor, self.max_repeats)
        return float(top * copies.mean() + (1 - top) * min(floor, self.max_repeats))

    def to_json(self) -> dict[str, Any]:
        origin = {"tokenizer": self.tokenizer and asdict(self.tokenizer), "targets": list(map(asdict, self.targets))}
        stored = {"version": VERSION, "columns": dict(self.columns)}
        stored |= {name: value for name, value in origin.items() if value}
        alphas = [dict(zip(self.criteria, row, strict=True)) for row in self.weights.tolist()]
        if self.shares is not None:
            shares = dict(zip(self.domains, self.shares.tolist(), strict=True))
            return stored | {"max_repeats": self.max_repeats, "quality": alphas[0], "shares": shares}
        domains = {
            domain: {"alpha": alphas[m]} | {symbol: float(getattr(self, name)[m]) for name, symbol in _SYMBOLS.items()}
            for m, domain in enumerate(self.domains)
        }
        stored |= {"other_domains": self.other_domains} if self.other_domains else {}
        return stored | {"max_repeats": self.max_repeats, "scale_epsilon": bool(self.scale_floor), "domains": domains}

    @classmethod
    def from_json(cls, stored: Any) -> "Recipe":
        """Read what `to_json` gives, bare shares, `fit`'s result, or the reference's `optimal_parameters.json`."""
        stored = _in_own_format(stored)
        if as_number(stored.get("version", VERSION), "version") > VERSION:
            raise QuadmixError(f"The recipe has version {stored['version']}, newer than {VERSION}. Upgrade quadmix.")
        if "domains" not in stored and "shares" not in stored:
            raise QuadmixError(
                'This is not a recipe: it has no "domains", "shares" or "sampling_params". '
                'Write shares as {"math": 0.4, "web": 0.6}, or as {"shares": {...}, "quality": [...]}.'
            )
        check_keys(stored, "The recipe", _SHARES_KEYS if "shares" in stored else _KEYS)
        if not isinstance(targets := stored.get("targets", []), list):
            raise QuadmixError("targets is not a JSON list. Give a list of validation sets.")
        tokenizer, columns = stored.get("tokenizer"), as_fields(stored.get("columns", {}), "columns", _COLUMN_KEYS)
        return cls(
            **(_shares_fields(stored, columns) if "shares" in stored else _curves_fields(stored, columns)),
            max_repeats=as_number(stored.get("max_repeats", defaults.MAX_REPEATS), "max_repeats"),
            targets=tuple(read_record(TargetRecord, target, "A target") for target in targets),
            tokenizer=None if tokenizer is None else read_record(TokenizerRecord, tokenizer, "tokenizer"),
        )


def _is_manifest(stored: Any) -> bool:
    return isinstance(stored, Mapping) and "quadmix" in stored and isinstance(stored.get("recipe"), Mapping)


def _in_own_format(stored: Any) -> dict[str, Any]:
    entries = as_object(stored["recipe"] if _is_manifest(stored) else stored, "The recipe")
    if entries and not any(isinstance(value, Mapping | list) for value in entries.values()):
        return {"shares": entries}
    entries = as_fields(entries, "The recipe")
    if isinstance(entries.get("mixture"), Mapping):  # from `fit`, whose other keys are not a recipe's
        return {key: entries[key] for key in _SHARES_KEYS[1:] if key in entries} | {"shares": entries["mixture"]}
    return _from_reference(entries) if "sampling_params" in entries else entries


def _shares_fields(stored: dict[str, Any], columns: dict[str, Any]) -> dict[str, Any]:
    (domains, shares), weights = read_shares(stored["shares"]), read_criteria(stored.get("quality", []))
    _check_count(len(domains), input_limits.LABELS, "domains")
    _check_count(len(weights), input_limits.CRITERIA, "criteria")
    options = each_key_once([(option.removesuffix(":low").removesuffix(":high"), option) for option in weights])
    if low := {name: option for name, option in options.items() if option.endswith(":low")}:
        columns = columns | {"quality": as_object(columns.get("quality", {}), "quality") | low}
    ranking = {"criteria": tuple(options), "weights": list(weights.values()), "columns": columns}
    return {"domains": domains, "shares": shares} | ranking | dict.fromkeys(_SYMBOLS, 0)


def _curves_fields(stored: dict[str, Any], columns: dict[str, Any]) -> dict[str, Any]:
    domains = {
        name: as_fields(entry, f"Domain {name!r}", ("alpha", *_SYMBOLS.values()))
        for name, entry in as_object(stored["domains"], "domains").items()
    }
    if not domains:
        raise QuadmixError("The recipe names no domain. Add one.")
    _check_count(len(domains), input_limits.LABELS, "domains")
    alphas = {name: as_object(entry.get("alpha"), f"alpha of {name!r}") for name, entry in domains.items()}
    criteria = tuple(dict.fromkeys(criterion for alpha in alphas.values() for criterion in alpha))
    _check_count(len(criteria), input_limits.CRITERIA, "criteria")
    weights = [
        [as_number(alpha.get(criterion, 0), f"alpha of domain {name!r} for {criterion!r}") for criterion in criteria]
        for name, alpha in alphas.items()
    ]
    curves = {
        part: [as_number(entry.get(symbol), f"{symbol} of domain {name!r}") for name, entry in domains.items()]
        for part, symbol in _SYMBOLS.items()
    }
    if (scale_floor := _TRUTHS.get(str(stored.get("scale_epsilon", False)).strip().lower())) is None:
        raise QuadmixError(f"scale_epsilon is {stored['scale_epsilon']!r}. Give true or false.")
    settings = {"scale_floor": scale_floor, "other_domains": stored.get("other_domains"), "columns": columns}
    return {"domains": tuple(domains), "criteria": criteria, "weights": weights} | curves | settings


def as_recipe(given: Any) -> Recipe:
    """From a command's `recipe` option: a path, a dict such as shares or `fit`'s result, or a recipe."""
    if isinstance(given, Recipe):
        return given
    return load_recipe(Path(given)) if isinstance(given, str | os.PathLike) else Recipe.from_json(given)


def save_recipe(recipe: Recipe, path: Path) -> None:
    write_json(Path(path), recipe.to_json())


def load_recipe(path: Path) -> Recipe:
    """The recipe in a file, or in the folder of a run, a fit or a dataset, with what its run's files add."""
    if (path := Path(path)).is_dir():
        names = "recipe.json", "fit.json", defaults.MANIFEST
        found = [file for name in names if (file := path / name).exists()]
        if not found or all((path / name).exists() for name in names[:2]):
            raise QuadmixError(f"{path} must hold one of recipe.json and fit.json. Name the recipe's file.")
        path = found[0]
    folder = path.resolve().parent
    try:
        stored = read_shares_table(path) if suffix(path.name) in (".csv", ".tsv") else read_strictly(path)
        if _is_manifest(stored):
            stored, folder = stored["recipe"], folder.parent if folder.name == "dataset" else folder  # as in a run
        if (recipe := replace(Recipe.from_json(stored), folder=folder)).shares is not None:
            return recipe
        stored = as_fields(stored, "The recipe")
        if "sampling_params" in stored:
            _check_normaliser(folder / "pipeline_summary.json")
        elif as_number(stored.get("version", VERSION), "version") < 2 and (folder / "run.json").is_file():
            return _with_run_settings(recipe, folder)
    except QuadmixError as error:
        raise QuadmixError(f"{path}: {error}") from None
    return recipe


def _with_run_settings(recipe: Recipe, folder: Path) -> Recipe:
    """Version 1 left a run's target and tokenizer to its `run.json`."""
    run, report = read_json(folder / "run.json"), folder / "report.json"
    if not isinstance(run, dict) or "quadmix_run" not in run:
        return recipe
    try:
        targets = version1_targets(run["settings"], read_json(report)["commands"] if report.exists() else [])
        tokenizer = TokenizerRecord(run["settings"]["tokenizer"])
    except (KeyError, TypeError, ValueError):
        raise QuadmixError("The run.json or report.json beside it is damaged. Restore it.") from None
    return replace(recipe, targets=recipe.targets or targets, tokenizer=recipe.tokenizer or tokenizer)


def _check_normaliser(summary: Path) -> None:
    """The reference records its normaliser in a file of its own. The weights mean something else on another scale."""
    normaliser = None
    with suppress(KeyError, TypeError):
        normaliser = read_json(summary)["config"]["normalizer"] if summary.exists() else None
    if normaliser not in (None, "rank", "unknown"):
        raise QuadmixError(
            f"It was fitted on scores normalised by {normaliser!r}, says {summary.name}, but here scores become "
            "percentiles. Fit it again with the rank normaliser, or with `quadmix run`."
        )


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise QuadmixError(f"The recipe has {count:,} {what}, more than the limit of {limit:,}. Remove some.")


def _from_reference(stored: dict[str, Any]) -> dict[str, Any]:
    check_keys(stored, "The recipe", ("quality_weights", "sampling_params", "other_domains"))
    weights = as_object(stored.get("quality_weights"), "quality_weights")
    curves = as_object(stored["sampling_params"], "sampling_params")
    if odd := sorted(weights.keys() ^ curves.keys()):
        raise QuadmixError(f"{listed(odd)} must be in both quality_weights and sampling_params. Add what is missing.")
    domains = {
        name: as_fields(curves[name], f"Domain {name!r}", _SYMBOLS.values()) | {"alpha": weights[name]}
        for name in curves
    }
    if domains:  # the reference drops the documents that have no domain
        domains.setdefault(MISSING_DOMAIN, {"alpha": {}} | dict.fromkeys(_SYMBOLS.values(), 0))
    return {"domains": domains, "other_domains": stored.get("other_domains")}


def indices_of(known: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Each wanted name's index in `known`, or −1. Letter case counts only where it tells two names apart."""
    exact, taken = {name: index for index, name in enumerate(known)}, set(wanted)
    loose = {folded(name): index for name, index in exact.items() if name not in taken}
    return [exact.get(name, loose.get(folded(name), -1)) for name in wanted]
