"""Users' and libraries' text, as a message quotes it."""

import re
from collections.abc import Sequence

_PASSWORD, _QUERY = re.compile(r"(?<=://)[^/\s]*:[^/\s]*(?=@)"), re.compile(r"(https?://[^\s?']*\?)[^\s']+")


def without_secrets(text: str) -> str:
    """With each URL's credentials and query masked."""
    return _QUERY.sub(r"\1***", _PASSWORD.sub("***", text))


def printable(value: object) -> str:
    """On one line, with control characters spelt out so that they cannot steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(value))


def reason(error: BaseException) -> str:
    """The start of a library's error, which may run to many lines or quote a file's bytes."""
    return printable(str(error).strip().partition("\n")[0][:300]) or type(error).__name__


def listed(names: Sequence[str], most: int | None = None) -> str:
    shown = names[:most]
    more = f" and {len(names) - len(shown)} more" * (len(names) > len(shown))
    return ", ".join(map(repr, shown)) + more or "none"


def first_few(names: Sequence[str]) -> str:
    return listed(names, 5)
