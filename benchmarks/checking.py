"""`compare`, `eval`, `doctor`, `fit --propose` and `annotate --like`, small and large, by command line and Python."""

import json
import os
import shlex
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from unittest import mock

import quadmix
from benchmarks.fit import TABLES
from benchmarks.harness import Row, command, seconds
from quadmix.config import defaults
from quadmix.config.presets import PRESETS
from quadmix.config.saving import to_flags
from quadmix.proxy.checkpoint import save_checkpoint
from quadmix.proxy.model import Llama

_SOURCES = {"by_folder": True, "text": ["text", "content"]}


def measure(data: Path, scratch: Path) -> Iterator[Row]:
    folders = (scratch / f"folder-{number}" for number in count())

    def both(
        work: str, function: Callable[..., object], *arguments: Path, writes: bool = True, **options: object
    ) -> Row:
        """Each has an empty cache. The function runs in this process, which has started up already."""
        first, second = ({"output": next(folders)} if writes else {} for _ in range(2))
        name, cache = function.__name__, {"QUADMIX_CACHE": str(next(folders))}
        wall, peak = command(name, *arguments, *shlex.split(" ".join(to_flags(options | first))), env=cache)
        with mock.patch.dict(os.environ, QUADMIX_CACHE=str(next(folders))):
            call = seconds(lambda: function(*arguments, **options, **second))
        return Row(f"`{name}`{work}", wall, "s", note=f"{call:.3g} s from Python; peak {peak:.0f} MB")

    quadmix.doctor()  # compiles the kernels
    yield both("", quadmix.doctor, writes=False)
    for table in ("RegMix", "Olmix full"):
        mixtures, losses = (data / name for name in TABLES[table])
        yield both(f" --propose 16, {table}", quadmix.fit, mixtures=mixtures, losses=losses, propose=16)

    save_checkpoint(Llama(PRESETS["1m"]), scratch / "model", defaults.TOKENIZER)
    for cap in (2, 20):
        options = {"eval_bundle": data / "eval_bundle", "num_samples_per_task": cap}
        yield both(f", `1m`, {cap} items a task", quadmix.eval, scratch / "model", writes=False, **options)

    like = quadmix.annotate(data / "corpus", scratch / "like", val_set=data / "targets" / "gsm8k.jsonl").path
    yield both(" --like, 1,000 documents", quadmix.annotate, data / "native" / "c4", like=like)
    yield both(" --like, 170 MB", quadmix.annotate, data / "sources", like=like, **_SOURCES)

    target = {"val_set": data / "targets" / "pubmed_qa_labeled.jsonl", "quick": True}
    corpora = {
        "3M tokens": (min((data / "corpus").glob("*.parquet")), {"domain": "source"}, ("web", "books")),
        "43M tokens": (data / "sources", _SOURCES, ("textbooks", "manuals")),
    }
    for size, (corpus, layout, domains) in corpora.items():
        recipes = [scratch / f"{domain}.json" for domain in domains]
        for domain, path in zip(domains, recipes, strict=True):
            path.write_text(json.dumps({domain: 0.3, "wikipedia": 0.7}))
        options = (
            target | layout | {"recipe": list(map(str, recipes)), "tokens": "100k" if "domain" in layout else "2M"}
        )
        yield both(f" --dry-run, {size}", quadmix.compare, corpus, dry_run=True, **options)
        yield both(f", {size}", quadmix.compare, corpus, **options)
