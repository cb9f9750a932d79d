"""Keeps the secrets in URLs out of everything that is saved or shown.

A URL is passed through `public` where it enters. From then on it is known by that name, and only the code that opens
it calls `private`. The secrets stay in memory.
"""

import os
import re
from collections import ChainMap
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar
from urllib.parse import quote

from quadmix.base.messages import CHAIN, QUERY, USER_INFO

Result = TypeVar("Result")

VARIABLE = "QUADMIX_CREDENTIALS"  # URLs with their secrets, separated by white space
ADVICE = f"Passwords and signatures are never saved: give them in the URL, or put the whole URL in {VARIABLE}"

_DATA_FILE = re.compile(r"\.(?:jsonl?|ndjson|parquet|pq|[ct]sv|zip)(?:\.\w+)?$", re.IGNORECASE)
_users: dict[str, str] = {}  # user:password, by the public URL that came with it
_queries: dict[str, str] = {}  # likewise


def public(name: str) -> str:
    """`name` without user, password and query, which are remembered for `private`. A local path stays as it is."""
    return "::".join(_remember(link, _users, _queries) for link in CHAIN.split(name)) if "://" in name else name


def private(url: str) -> str:
    """A public URL with its own query, and with the password of the most similar URL on its host."""
    users, queries = _known()

    def restore(link: str) -> str:
        query, host = queries.get(link), link.split("/")[:3]
        alike = [known for known in users if known.split("/")[:3] == host]
        shared = {known: len(os.path.commonprefix([known, link])) for known in alike}  # noqa: RUF071 (a glob is no path)
        nearest = max(alike, key=lambda known: (shared[known], -len(known)), default=None)
        link = link.replace("://", f"://{users[nearest]}@", 1) if nearest else link
        return f"{link.partition('?')[0]}?{query}" if query else link

    return "::".join(map(restore, CHAIN.split(url)))


def _known() -> tuple[Mapping[str, str], Mapping[str, str]]:
    """The users and the queries. Those that came in a URL win over the environment's."""
    users: dict[str, str] = {}
    queries: dict[str, str] = {}
    for given in os.environ.get(VARIABLE, "").split():
        for link in CHAIN.split(given):
            _remember(link, users, queries)
    return ChainMap(_users, users), ChainMap(_queries, queries)


def _remember(link: str, users: dict[str, str], queries: dict[str, str]) -> str:
    if "://" not in link or link.startswith("file://"):
        return link
    if user := USER_INFO.search(link):
        link = link[: user.start()] + link[user.end() + 1 :]
    if query := QUERY.search(link.replace(" ", "_").replace("'", "_")):  # which end a URL only within a message
        link, parameters = link[: query.end(1) - 1], link[query.end(1) :]
        # In download?token=T&file=a.jsonl, a parameter is the file's only name.
        names = [] if _DATA_FILE.search(link) else list(filter(_DATA_FILE.search, parameters.split("&")))
        link += "?" + "&".join(names) if names else ""
        if parameters != "&".join(names):
            queries[link] = parameters
    if user:
        users[link] = re.sub("[/?#]", lambda found: quote(found[0], safe=""), user[0])
    return link


def with_credentials(function: Callable[..., Result]) -> Callable[..., Result]:
    """`function` for another process, which learns the secrets that this one knows."""
    return partial(_call, *_known(), function)


def _call(
    users: Mapping[str, str], queries: Mapping[str, str], function: Callable[..., Result], *args: object
) -> Result:
    _users.update(users)
    _queries.update(queries)
    return function(*args)
