"""Writing a set for others to use: its files, and a dataset card."""

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from quadmix.errors import QuadmixError
from quadmix.io.storage import atomic, fingerprint
from quadmix.valset import store
from quadmix.valset.bundle import CORE_CATEGORIES
from quadmix.valset.exchange import strategy_name, write_pt
from quadmix.valset.named import FILE_STEMS
from quadmix.valset.parquet import write_parquet
from quadmix.valset.valset import ValSet


class Format(NamedTuple):
    ending: str
    write: Callable[[ValSet, Path], None]
    description: str  # for the card


FORMATS = {
    "valset": Format(store.SUFFIX, store.save_valset, "quadmix's own format: safetensors, without padding."),
    "pt": Format(
        "_tokenized.pt",
        write_pt,
        "A `torch.save` dictionary: `token_ids` (int64, documents × block size, padded with 0), `loss_mask` (bool, "
        "true at the scored token), `metadata` and, except for OpenHermes, `task_labels`. Id 0 is also end-of-text, "
        "so take lengths from the mask.",
    ),
    "parquet": Format(
        ".parquet", write_parquet, "The text. A model reads `context + continuation`, tokenised as one string."
    ),
}


def export(valset: ValSet, folder: Path, formats: Sequence[str], inputs: Sequence[Path]) -> dict[str, Path]:
    """Write one file per format. Only an earlier export is replaced, and never one of the resolved `inputs`."""
    name = valset.metadata["name"]
    paths = {kind: folder / f"{FILE_STEMS.get(name, name)}{FORMATS[kind].ending}" for kind in formats}
    for path in paths.values():
        if path.exists() and (path.resolve() in inputs or folder.resolve() in inputs):
            raise QuadmixError(f"{path} is the input, so it is not replaced. Give another --output-dir.")
        if path.exists() and not _has_mark(path):
            raise QuadmixError(f"{path} exists, and quadmix did not write it. Move it, or give another --output-dir.")
    with ExitStack() as stack:  # all are written before any is replaced, so a failure leaves the old set whole
        for kind, path in paths.items():
            FORMATS[kind].write(valset, stack.enter_context(atomic(path)))
    return paths


def _has_mark(path: Path) -> bool:
    """Every format keeps its metadata near the file's start or end."""
    with path.open("rb") as file:
        start = file.read(1 << 20)
        file.seek(max(0, path.stat().st_size - (1 << 20)))
        return store.MARK.encode() in start + file.read()


def write_card(valset: ValSet, summary: dict[str, Any], paths: dict[str, Path]) -> Path:
    """The card is README.md, unless that is someone else's, another set's, or has been edited."""
    name, folder = valset.metadata["name"], next(iter(paths.values())).parent

    def signed(card: str) -> str:
        return f"{card}\n\n<!-- {store.MARK}: {_plain(name)} {fingerprint(card)} -->\n"

    def is_ours(path: Path) -> bool:
        text = path.read_text(encoding="utf-8", errors="replace")
        return text == signed(text.rpartition("\n\n")[0])

    for path in (folder / "README.md", folder / f"{name}.README.md"):
        if not path.exists() or is_ours(path):
            with atomic(path) as partial:
                partial.write_text(signed(_card(valset, summary, paths)), encoding="utf-8")
            return path
    raise QuadmixError(f"{path} exists, and is not as quadmix wrote it. Move it, or give another --output-dir.")


def _card(valset: ValSet, summary: dict[str, Any], paths: dict[str, Path]) -> str:
    front: dict[str, Any] = {
        "pretty_name": summary["name"],
        "task_categories": ["text-generation"],
        "tags": ["quadmix"],
    }
    if "parquet" in paths:
        files = [{"split": "validation", "path": paths["parquet"].name}]
        front["configs"] = [{"config_name": "default", "data_files": files}]
    # A local path says nothing to a reader, and may give away a user name.
    source = " + ".join(part if "://" in part else Path(part).name for part in summary["source"].split(" + "))
    lines = [
        f"---\n{yaml.safe_dump(front, sort_keys=False, allow_unicode=True)}---\n",
        f"# {_plain(summary['name'])}\n",
        f"A validation set for choosing pretraining data: {summary['documents']:,} documents with "
        f"{summary['scored_tokens']:,} scored tokens, built by quadmix from {_plain(source)}. "
        "The items belong to their authors and keep their licences.\n",
        f"The tokenizer is {_plain(summary['tokenizer'])}, with no BOS or EOS added. The block size is "
        f"{summary['block_size']} and the strategy is `{strategy_name(valset)}`. A document's loss is the mean "
        "cross-entropy over its scored tokens, and the set's loss is the mean over documents. "
        f"{summary['held_out']:,} documents are held out from quadmix's search.\n",
    ]
    if any(task in CORE_CATEGORIES for task in valset.tasks):
        lines.append("The CORE tasks' items are those benchmarks' test items. Do not train on them.\n")
    lines += ["| File | Content |", "|---|---|"]
    lines += [f"| {_plain(path.name)} | {FORMATS[kind].description} |" for kind, path in paths.items()]
    lines += ["", "| Task | Category | Documents | Held out | Scored tokens |", "|---|---|--:|--:|--:|"]
    lines += [
        f"| {_plain(name)} | {_plain(task['category'])} | {task['documents']:,} | {task['held_out']:,} "
        f"| {task['scored_tokens']:,} |"
        for name, task in summary["tasks"].items()
    ]
    if summary["faults"]:
        lines += ["", "## Faults", "", *(f"- {_plain(fault['message'])}" for fault in summary["faults"])]
    return "\n".join(lines)


def _plain(text: str) -> str:
    """Text that Markdown shows as it is. An underscore inside a word is safe."""
    return re.sub(r"[\\`*\[\]<>|&$~#]|\b_|_\b", lambda special: f"&#{ord(special[0])};", " ".join(text.split()))
