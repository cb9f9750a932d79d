"""`quadmix demo`, on text that every machine has: Python's library as corpus, its language reference as target."""

import inspect
import os
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quadmix.api.annotate import annotate
from quadmix.api.run import run
from quadmix.base.progress import log
from quadmix.config.commands import DemoConfig
from quadmix.config.model import command
from quadmix.errors import QuadmixError
from quadmix.experiment.folder import RunFolder
from quadmix.io.storage import atomic, cache_dir, fingerprint, locked, to_json
from quadmix.results import DemoResult

_DOMAINS = 6
# Each criterion adds an arm to the verdict, so the demo takes one score of each kind.
_SIZES: dict[str, Any] = {
    "quality": ["target_value", "word_share"],
    "tokens": "160k",
    "quick": True,
    "proxies": 8,
    "proxy_tokens": "60k",
    "verdict_seeds": 4,
    "num_samples_per_task": 80,
    "device": "cpu",
}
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


@command(DemoConfig)
def demo(config: DemoConfig) -> DemoResult:
    """Annotate Python's own library, and choose from it for the language reference."""
    RunFolder(Path(config.output)).check()
    tokenizer, seed = config.tokenizer, config.seed
    log.info("Choosing text from Python's standard library, to predict its language reference.")
    files = {"python-library.jsonl": library_documents(), "python-reference.jsonl": reference_items()}
    folder = cache_dir() / "demo" / fingerprint(files)
    corpus, target = (folder / name for name in files)
    shared: dict[str, Any] = {"val_set": target, "tokenizer": tokenizer, "seed": seed, "workers": config.workers}
    with locked(folder, wait=True):  # demos in different folders share these files
        for name, rows in files.items():
            path, content = folder / name, b"".join(to_json(row, 0) + b"\n" for row in rows)
            if not path.exists() or path.read_bytes() != content:  # written again, it would count as a changed corpus
                with atomic(path) as partial:
                    partial.write_bytes(content)
        annotated = annotate(corpus, folder / f"annotated-{fingerprint(tokenizer, seed)}", domains=_DOMAINS, **shared)
    return DemoResult(run(annotated.path, config.output, domain=annotated.domain, **shared | _SIZES))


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
    for i, piece in enumerate(path.read_text("utf-8", "replace").split('"""')):
        for passage in [inspect.cleandoc(piece)] if i % 2 else _PASSAGE.findall(piece):
            if len(passage := passage.strip()) >= _SHORTEST:
                yield passage[:_LONGEST]
