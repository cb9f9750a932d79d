"""The user's own arms, from `compare --recipe` and `run --compare`: their names, their files and their budget."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from quadmix.base.sizes import format_size
from quadmix.config.commands import RunConfig
from quadmix.corpus.index import CorpusIndex
from quadmix.corpus.spec import CorpusSpec
from quadmix.dataset.columns import with_recipe_columns
from quadmix.dataset.domains import match_corpus
from quadmix.dataset.recipes import check_fits, with_budget
from quadmix.dataset.targets import Protected, protect
from quadmix.errors import QuadmixError
from quadmix.io.storage import cache_dir, fingerprint, write_json
from quadmix.recipe.budget import fit_shares
from quadmix.recipe.recipe import Recipe, as_recipe, load_recipe
from quadmix.search.space import Space
from quadmix.search.verdict import EQUAL_SHARES, RANDOM, SEARCHED

_RESERVED = re.compile("|".join([*SEARCHED, RANDOM, EQUAL_SHARES, "base", "top_.*"]))
_RECIPE_KEYS = {"domains", "shares", "mixture", "sampling_params", "quadmix"}
_SHARE_SLACK = 0.01


@dataclass(frozen=True)
class GivenArm:
    source: str
    recipe: Recipe


def recipe_files(given: Any) -> dict[str, str]:
    """Each arm's name and absolute path, from an option's value. A recipe in memory is saved in the cache."""
    if isinstance(given, Mapping) and _is_by_name(given):
        entries: list[tuple[str | None, Any]] = list(given.items())
    else:
        entries = list(map(_split_name, given if isinstance(given, list) else [] if given is None else [given]))
    named = [name for name, _ in entries if name is not None]
    for name in named:
        if _RESERVED.fullmatch(name) or named.count(name) > 1 or not name.strip() or "=" in name:
            raise QuadmixError(
                f"{name!r} cannot name a recipe: it is empty or taken, or has an =. Choose another name."
            )
    paths = [_as_file(value) for _, value in entries]
    choices = [
        [name] if name else _names_for(path) if isinstance(value, str | os.PathLike) else [f"recipe_{number}"]
        for number, ((name, value), path) in enumerate(zip(entries, paths, strict=True), 1)
    ]
    files: dict[str, str] = {}
    for own, path in zip(choices, paths, strict=True):
        taken = Counter(name for each in choices for name in set(each))
        name = next((name for name in own if taken[name] == 1), own[0])
        numbered = (f"{name} ({number})" if number > 1 else name for number in count(1))
        files[next(each for each in numbered if each not in files)] = str(path)
    return files


def _is_by_name(given: Mapping[str, Any]) -> bool:
    """Whether it holds recipes by name, and is not itself one. A file may be named as a recipe's key is: shares.csv."""
    if all(map(_is_share, given.values())):
        return False
    return not given.keys() & _RECIPE_KEYS or all(isinstance(value, str | os.PathLike) for value in given.values())


def _is_share(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, str) and bool(re.fullmatch(r"[-\d.%e\s]+", value)))


def _split_name(value: Any) -> tuple[str | None, Any]:
    if isinstance(value, str) and "=" in value and not Path(value).exists():
        name, _, path = value.partition("=")
        return name, path
    return None, value


def _as_file(value: Any) -> Path:
    if isinstance(value, str | os.PathLike):
        return Path(os.path.normpath(Path(value).expanduser().absolute()))
    stored = as_recipe(value).to_json()
    write_json(path := cache_dir() / "recipes" / f"{fingerprint(stored)}.json", stored)
    return path


def _names_for(path: Path) -> list[str]:
    """From short to long: the file's stem, then with more and more of its folders, then the same with its suffix."""
    stem = path.name if path.is_dir() else path.stem
    names = [
        "/".join([*path.parts[start:-1], last])
        for last in (stem, path.name)
        for start in range(-1, -len(path.parts), -1)
    ]
    if _RESERVED.fullmatch(stem):
        names.insert(0, path.name)
    return [name.replace("=", "-") for name in names if not _RESERVED.fullmatch(name)] or [f"./{stem}"]


def read_given(files: Any) -> dict[str, GivenArm]:
    return {name: GivenArm(path, load_recipe(Path(path))) for name, path in recipe_files(files).items()}


def check_given(given: Mapping[str, GivenArm], corpus: CorpusSpec) -> None:
    """A search has columns of its own, so a recipe must make do with those."""
    for arm in given.values():
        with _naming(arm):
            with_recipe_columns(corpus, arm.recipe, corpus.text)  # refuses a score in the other direction
            check_fits(arm.recipe, corpus)


def protect_given(protected: Protected, given: Mapping[str, GivenArm], config: RunConfig, cap: int | None) -> Protected:
    """With the recipes' own targets, since one of the recipes may become the dataset."""
    for arm in given.values():
        if targets := [target for target in arm.recipe.targets if target.fingerprint not in protected.texts]:
            with _naming(arm):
                more = protect(config, config.tokenizer, targets, arm.recipe.folder, cap=cap)
            records = {record.fingerprint or record.name: record for record in (*more.records, *protected.records)}
            protected = Protected(tuple(records.values()), more.texts | protected.texts)
    return protected


def own_budget(given: Mapping[str, GivenArm], index: CorpusIndex) -> int:
    """The smallest of the datasets that `sample` would write for them without --tokens."""
    sizes = []
    for arm in given.values():
        with _naming(arm):
            recipe, tokens = with_budget(arm.recipe, index, None)
            recipe = match_corpus(recipe, index, None)
        sizes.append(tokens or round(sum(recipe.rate(m) * size for m, size in enumerate(index.domain_tokens.tolist()))))
    return max(min(sizes), 1)


def match_given(given: Mapping[str, GivenArm], index: CorpusIndex, tokens: int) -> dict[str, GivenArm]:
    """Over the corpus's domains and criteria, and without their origin, so that equal recipes share their proxies."""
    matched = {}
    for name, arm in given.items():
        with _naming(arm):
            recipe = match_corpus(with_budget(arm.recipe, index, tokens)[0], index, tokens)
            if recipe.shares is not None:  # the curves serve where a small pool cannot meet the shares
                recipe = fit_shares(replace(recipe, shares=recipe.shares.round(12)), index.domain_tokens, tokens)
                # A pool that is short of a domain must not repeat it more than the output will.
                recipe = replace(recipe, max_repeats=(recipe.floor + (recipe.threshold > 0)).max())
            kept = (recipe.threshold > 0) | (recipe.floor > 0)
            if (largest := int(index.domain_tokens[kept].sum() * recipe.max_repeats)) < tokens:
                raise QuadmixError(
                    f"It cannot fill a budget of {format_size(tokens)} tokens from the domains that it keeps. The "
                    f"largest budget that fits is {largest:,}. Lower --tokens."
                )
        matched[name] = replace(arm, recipe=replace(recipe, columns={}, targets=(), tokenizer=None, folder=None))
    return matched


def keeps_to_limits(recipe: Recipe, shares: Mapping[str, float], space: Space) -> bool:
    taken, limits = np.array(list(shares.values())), space.limits
    inside = (limits.low - _SHARE_SLACK <= taken) & (taken <= limits.high + _SHARE_SLACK)
    most = min(recipe.max_repeats, (2**recipe.boost * (recipe.threshold > 0) + recipe.floor).max())
    return bool(inside.all() and most <= space.max_repeats + 1e-9)


@contextmanager
def _naming(arm: GivenArm) -> Iterator[None]:
    try:
        yield
    except QuadmixError as error:
        raise QuadmixError(f"{arm.source}: {error}") from None
