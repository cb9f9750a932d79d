"""An eval bundle: `core.yaml`, which lists the tasks, and their files under `eval_data/`."""

import csv
import zipfile
import zlib
from collections.abc import Iterator
from importlib.resources.abc import Traversable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import yaml

from quadmix.errors import QuadmixError
from quadmix.valset import items
from quadmix.valset.rows import read_items

_EXTRACTORS: dict[str, items.Extractor] = {
    "multiple_choice": items.multiple_choice,
    "language_modeling": items.language_modeling,
    "schema": items.schema,
}
_CORE_TASKS = {
    "World knowledge": "jeopardy arc_easy arc_challenge bigbench_qa_wikidata",
    "Language understanding": "hellaswag_zeroshot lambada_openai winograd winogrande bigbench_language_identification",
    "Commonsense reasoning": "copa commonsense_qa piqa openbook_qa",
    "Symbolic problem solving": "bigbench_dyck_languages bigbench_operators bigbench_cs_algorithms "
    "bigbench_repeat_copy_logic agi_eval_lsat_ar",
    "Reading comprehension": "squad coqa boolq",
}
CORE_CATEGORIES = {task: category for category, tasks in _CORE_TASKS.items() for task in tasks.split()}


class BundleTask(NamedTuple):
    label: str
    category: str
    file: Traversable
    extractor: items.Extractor
    delimiter: str
    shots: int  # solved examples before each question of an evaluation


def bundle_tasks(path: Path) -> list[BundleTask]:
    """The tasks of a bundle's folder or zip file. Entries that share a file count once, under the first label."""
    tasks: dict[str, BundleTask] = {}
    for entry in bundle_entries(path):
        tasks.setdefault(str(entry.file), entry)
    if len({task.label for task in tasks.values()}) < len(tasks):
        raise QuadmixError(f"{_root(path) / 'core.yaml'} gives one label to two files. Give each task its own label.")
    return list(tasks.values())


def bundle_entries(path: Path) -> list[BundleTask]:
    root = _root(path)
    listing = root / "core.yaml"
    entries = []
    try:
        for entry in yaml.safe_load(listing.read_text(encoding="utf-8-sig"))["icl_tasks"]:
            label, uri, kind = str(entry["label"]), PurePosixPath(entry["dataset_uri"]), entry["icl_task_type"]
            if kind not in _EXTRACTORS:
                raise QuadmixError(f"{listing}: {label} has the type {kind!r}. Use {', '.join(_EXTRACTORS)}.")
            file = root / "eval_data" / str(uri)
            if not file.is_file():
                raise QuadmixError(f"{file} is missing. Restore it, or remove the task {label} from {listing}.")
            category = CORE_CATEGORIES.get(label) or uri.parent.name.replace("_", " ").capitalize() or label
            delimiter = entry.get("continuation_delimiter")
            delimiter = " " if delimiter is None else str(delimiter)
            shots = entry.get("num_fewshot") or 0
            shots = max(int(shots[0] if isinstance(shots, list) else shots), 0)
            entries.append(BundleTask(label, category, file, _EXTRACTORS[kind], delimiter, shots))
    except (yaml.YAMLError, ValueError, KeyError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise QuadmixError(
            f"{listing} is not a list of tasks ({' '.join(str(error).split())}). It must be UTF-8 YAML with "
            "icl_tasks, each with label, dataset_uri and icl_task_type."
        ) from None
    return entries


def bundle_baselines(path: Path) -> dict[str, float]:
    """The accuracy, from 0 to 1, on which each task is centred, as far as the bundle gives it."""
    file = _root(path) / "eval_meta_data.csv"
    try:
        rows = csv.DictReader(file.read_text(encoding="utf-8-sig").splitlines(True) if file.is_file() else [])
        baselines = {row["Eval Task"]: float(row["Random baseline"]) / 100 for row in rows if row["Random baseline"]}
        if all(0 <= baseline < 1 for baseline in baselines.values()):
            return baselines
    except (csv.Error, ValueError, KeyError, zipfile.BadZipFile, zlib.error):
        pass
    raise QuadmixError(f"{file} cannot be read. It needs the columns Eval Task and Random baseline, in percent.")


def bundle_items(tasks: list[BundleTask], sources: bool = True) -> Iterator[items.Item]:
    for task in tasks:
        yield from read_items(task.file, task.label, task.extractor, task.delimiter, sources=sources)


def bundle_files(path: Path) -> list[Path]:
    """The files on disk that a bundle is read from."""
    if path.is_file():
        return [path]
    return [Path(str(file)) for file in (_root(path) / "core.yaml", *(task.file for task in bundle_tasks(path)))]


def is_bundle(path: Path) -> bool:
    return path.suffix.lower() == ".zip" or any((path / inner / "core.yaml").is_file() for inner in ("", "eval_bundle"))


def _root(path: Path) -> Traversable:
    try:
        top: Traversable = zipfile.Path(path) if path.is_file() else path
    except zipfile.BadZipFile:
        raise QuadmixError(f"{path} is not a whole zip file. Give the eval bundle's folder or zip file.") from None
    for root in (top, top / "eval_bundle"):
        if (root / "core.yaml").is_file():
            return root
    raise QuadmixError(f"{path} has no core.yaml. Give the eval bundle's folder or zip file.")
