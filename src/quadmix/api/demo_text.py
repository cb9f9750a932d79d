"""Real text that every machine has: Python's library as a corpus, and its language reference as a target."""

import inspect
import os
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from quadmix.errors import QuadmixError

# `pydoc_data` is the target. The others differ from one installation to the next.
_LEFT_OUT = {"pydoc_data", "site-packages", "dist-packages", "test", "tests", "idle_test"}
_PASSAGE = re.compile(r"\S.{199,}?(?:\n\n|\Z)|\S.*", re.DOTALL)
_SHORTEST, _LONGEST, _LEAST_DOCUMENTS = 80, 2000, 2000  # characters, characters, documents
_TOPICS = {
    "compound": "statements",
    "specialnames": "special methods",
    "types": "types",
    "formatstrings": "formatting",
    "debugger": "debugger",
}
_ANSWER_WORDS = 10


def library_documents() -> list[dict[str, str]]:
    """The standard library's docstrings, and the code between them in passages that end at a blank line."""
    root = Path(sysconfig.get_path("stdlib"))
    files = {text: path.relative_to(root).as_posix() for path in _sources(root) for text in _passages(path)}
    if len(files) < _LEAST_DOCUMENTS:
        raise QuadmixError(f"The demo reads Python's own sources, and {root} has too few. Use a full installation.")
    return [{"text": text, "file": file} for text, file in files.items()]


def reference_items() -> list[dict[str, str]]:
    """The last words of each paragraph of prose that `help()` shows, to be predicted from the words before."""
    from pydoc_data.topics import topics

    items: dict[str, dict[str, str]] = {}
    for topic in sorted(topics, key=lambda topic: topic not in _TOPICS):  # topics share paragraphs
        for paragraph in topics[topic].split("\n\n"):
            words = paragraph.split()
            if len(words) >= 2 * _ANSWER_WORDS and sum(map(str.isalpha, words)) > 0.7 * len(words):
                context, answer = " ".join(words[:-_ANSWER_WORDS]), " ".join(words[-_ANSWER_WORDS:])
                task = _TOPICS.get(topic, "other topics")
                items.setdefault(context, {"task": task, "context": context, "continuation": answer})
    return list(items.values())


def _sources(root: Path) -> Iterator[Path]:
    for folder, children, names in os.walk(root):
        children[:] = sorted(set(children) - _LEFT_OUT)
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(".py") and "sysconfig" not in name)


def _passages(path: Path) -> Iterator[str]:
    for turn, piece in enumerate(path.read_text("utf-8", "replace").split('"""')):
        for passage in [inspect.cleandoc(piece)] if turn % 2 else _PASSAGE.findall(piece):
            if len(passage := passage.strip()) >= _SHORTEST:
                yield passage[:_LONGEST]
