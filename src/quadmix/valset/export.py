"""Writing a validation set for others to use: a file per format, and a dataset card.

All are written before any is replaced, so a failure leaves the old set whole.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from quadmix.errors import QuadmixError
from quadmix.io.output import Output
from quadmix.io.record import ALL, VALSET
from quadmix.io.storage import atomic, locked
from quadmix.valset import store
from quadmix.valset.bundle import CORE_CATEGORIES
from quadmix.valset.exchange import load_tensors, strategy_name, write_pt
from quadmix.valset.named import FILE_STEMS
from quadmix.valset.parquet import write_parquet
from quadmix.valset.valset import ValSet


class ExportFormat(NamedTuple):
    ending: str
    write: Callable[[ValSet, Path], None]
    description: str  # for the card


FORMATS = {
    "valset": ExportFormat(store.SUFFIX, store.save_valset, "quadmix's own format: safetensors, without padding."),
    "pt": ExportFormat(
        "_tokenized.pt",
        write_pt,
        "A `torch.save` dictionary: `token_ids` (int64, documents × block size, padded with 0), `loss_mask` (bool, "
        "true at the scored token), `metadata` and, except for OpenHermes, `task_labels`. Id 0 is also end-of-text, "
        "so take lengths from the mask.",
    ),
    "parquet": ExportFormat(
        ".parquet", write_parquet, "The text. A model reads `context + continuation`, tokenised as one string."
    ),
}


def export(
    valset: ValSet, summary: dict[str, Any], folder: Path, formats: Sequence[str], inputs: Sequence[Path]
) -> tuple[dict[str, Path], Path | None]:
    """Write a file per format, and a card unless only quadmix will read the set. None of the resolved `inputs` goes."""
    name = valset.metadata["name"]
    output = Output(folder, VALSET.format(" ".join(name.split())))
    paths = {kind: folder / f"{FILE_STEMS.get(name, name)}{FORMATS[kind].ending}" for kind in formats}
    with locked(folder), output.staging() as stage:
        for path in filter(Path.exists, paths.values()):
            if path.resolve() in inputs or folder.resolve() in inputs:
                raise QuadmixError(f"{path} is the input, so it is not replaced. Give another --output-dir.")
            if not output.files().get(path.name) and _is_unrecorded_export(path):
                output.adopt(path.name)
        for kind, path in paths.items():
            with atomic(stage / path.name) as partial:
                FORMATS[kind].write(valset, partial)
        names, card = [path.name for path in paths.values()], None
        if list(formats) != ["valset"]:
            card = folder / ("README.md" if output.may_replace("README.md") else f"{name}.README.md")
            with atomic(stage / card.name) as partial:
                partial.write_text(_card(valset, summary, paths) + "\n", encoding="utf-8")
            names.append(card.name)
        output.publish(stage, dict.fromkeys(names, ALL))
    return paths, card


def _is_unrecorded_export(path: Path) -> bool:
    """Whether the file's own metadata says that quadmix wrote it. Only PyTorch can read that of a `.pt` file."""
    with suppress(Exception):  # each library has errors of its own for a file that is not of its format
        if path.suffix == ".parquet":
            from pyarrow.parquet import read_metadata

            return store.MARK.encode() in read_metadata(path).metadata
        if path.suffix == ".pt":
            return store.MARK in load_tensors(path)["metadata"]
        return bool(store.read_valset(path).tasks)
    return False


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
