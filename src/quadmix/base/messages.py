"""Quote names, URLs and libraries' errors in messages: briefly, on one line, and without secrets."""

import re
from collections.abc import Iterable, Sequence

CHAIN = re.compile(r"::(?=[\w+]+://|/)")  # between the links of fsspec's simplecache::s3://bucket/file
# Before a host's @. Over HTTP a lone user name is often a token. A password may hold an unescaped slash.
USER_INFO = re.compile(
    r"(?<=://)(?:[^/\s:]*:[^/\s]*|[^/\s:@\[]*:(?!\d*(?:[/?\s]|$))\S*?)(?=@)|(?:(?<=http://)|(?<=https://))[^/?\s]*(?=@)",
    re.IGNORECASE,
)
# Outside HTTP, a question mark without NAME= is a glob's.
QUERY = re.compile(r"(https?://[^\s?']*\?|/[^\s?']*\?(?=[\w.%-]+=))[^\s']*[^\s'.,)]", re.IGNORECASE)


def without_secrets(text: str) -> str:
    """With each URL's credentials and query masked."""
    return QUERY.sub(r"\1***", USER_INFO.sub("***", text))


def printable(value: object) -> str:
    """On one line, with control characters spelt out so that they cannot steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(value))


def reason(error: BaseException) -> str:
    """The start of a library's error, which may run to many lines or quote a file's bytes."""
    return printable(without_secrets(str(error)).strip().partition("\n")[0][:300]) or type(error).__name__


def listed(names: Sequence[str], most: int | None = None) -> str:
    shown = names[:most]
    more = f" and {len(names) - len(shown)} more" * (len(names) > len(shown))
    return ", ".join(map(repr, shown)) + more or "none"


def first_few(names: Sequence[str]) -> str:
    return listed(names, 5)


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence, after a space, that offers the known word most like a misspelt one. Empty if none is like it."""
    from difflib import get_close_matches

    return "".join(f" Did you mean {match!r}?" for match in get_close_matches(word, list(known), 1))
