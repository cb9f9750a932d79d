"""The search methods. A new one is a module here that fits `problem.Method`, and its name in `METHODS`."""

from importlib import import_module
from typing import TYPE_CHECKING, cast

from quadmix.errors import QuadmixError

if TYPE_CHECKING:  # `--help` lists the names, and must not wait for NumPy
    from quadmix.search.problem import Method

METHODS = ("guided", "paper")


def find_method(name: str) -> "Method":
    if name not in METHODS:
        raise QuadmixError(f"{name!r} is not a search method. Choose from {', '.join(METHODS)}.")
    return cast("Method", import_module(f"quadmix.search.{name}"))
