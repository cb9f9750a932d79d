"""`quadmix demo`."""

from pathlib import Path
from typing import Any

from quadmix.api.annotate import annotate
from quadmix.api.demo_text import library_documents, reference_items
from quadmix.api.run import run
from quadmix.base.progress import log
from quadmix.config.commands import DemoConfig
from quadmix.config.model import command
from quadmix.experiment.folder import RunFolder
from quadmix.io.storage import atomic, cache_dir, fingerprint, locked, to_json
from quadmix.results import DemoResult

_DOMAINS = 6
# Each criterion adds an arm to the verdict, so the demo takes one score of each kind.
_SIZES: dict[str, Any] = {
    "quality": ["target_similarity", "word_share"],
    "tokens": "160k",
    "quick": True,
    "proxies": 8,
    "proxy_tokens": "60k",
    "verdict_seeds": 4,
    "num_samples_per_task": 80,
    "device": "cpu",
}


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
