"""The search methods, by name."""

from quadmix.errors import QuadmixError
from quadmix.search import guided, paper
from quadmix.search.problem import Method

METHODS: dict[str, Method] = {"guided": guided, "paper": paper}


def find_method(name: str) -> Method:
    if name not in METHODS:
        raise QuadmixError(f"{name!r} is not a search method. Choose from {', '.join(METHODS)}.")
    return METHODS[name]
