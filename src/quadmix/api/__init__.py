"""The Python function behind each command."""

from collections.abc import Callable, Mapping
from functools import cache, wraps
from inspect import signature
from typing import Any

from quadmix.base.names import ArrowTable, Dataset


@cache
def taking_tables(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with each table in memory among its options replaced by a file, so that all behind it reads files."""

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        named = signature(function).bind(*arguments).arguments
        return function(**{name: _as_files(value, name) for name, value in dict(**named, **options).items()})

    return call


def _as_files(value: Any, name: str, nested: bool = False) -> Any:
    if nested and hasattr(value, "to_json") and not hasattr(value, "items"):  # one of several recipes
        return value.to_json()
    if (
        name in ("recipe", "compare", "domain_tokens") and hasattr(value, "items") and not hasattr(value, "columns")
    ):  # such as a pandas Series
        return {str(key): _as_files(inner, name, True) for key, inner in value.items()}
    if isinstance(value, ArrowTable | Dataset):
        from quadmix.io.tables.in_memory import save_table

        return save_table(value, name)
    if isinstance(value, Mapping):
        return {key: _as_files(inner, name) for key, inner in value.items()}
    return [_as_files(inner, name, True) for inner in value] if type(value) in (list, tuple) else value
