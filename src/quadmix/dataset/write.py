"""From an indexed corpus and a recipe to a folder of shards with a manifest.

The recipe is applied to the index alone. The selected documents are then read once, shuffled on disk and written.
"""

from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from quadmix.base.messages import listed
from quadmix.base.progress import log
from quadmix.corpus.index import CorpusIndex
from quadmix.dataset.blend import describe_blend, folder_names
from quadmix.dataset.columns import columns_of
from quadmix.dataset.domains import match_corpus
from quadmix.dataset.folder import CONTAMINATED, VERSION, Manifest, check_folder, describe_file, write_folder
from quadmix.dataset.formats import FORMATS
from quadmix.dataset.nanochat import MAX_RANKS
from quadmix.dataset.shards import Files, ShardWriter, write_shards
from quadmix.dataset.targets import tokenizer_record
from quadmix.errors import QuadmixError
from quadmix.execution import Executor
from quadmix.io.record import DATASET
from quadmix.io.storage import fingerprint, write_json
from quadmix.recipe.budget import check_budget
from quadmix.recipe.recipe import Recipe
from quadmix.selection.streaming import Selection, select_corpus
from quadmix.tokenizer import load_tokenizer

_NOTABLE_MISS = 0.01
_LONG_SEQUENCE = 8192  # tokens


def check_output(folder: Path, format: str, tokenizer: str) -> None:
    """Refuse someone else's folder, or a format of tokens with a tokenizer that has no end-of-text token."""
    check_folder(folder)
    if FORMATS[format].content == "tokens":
        _ = load_tokenizer(tokenizer).end_of_text


def write_dataset(
    index: CorpusIndex,
    recipe: Recipe,
    folder: Path,
    executor: Executor,
    *,
    tokens: int | None,
    format: str = "parquet",
    by_domain: bool = False,
    seed: int = 0,
    decontaminated: bool = False,
    on_selection: Callable[[Selection, str], object] | None = None,
) -> Manifest:
    """Write the recipe's selection, at a budget of `tokens` or as it stands. Returns the manifest, with `path`.

    `decontaminated` says that the index leaves out what overlaps the recipe's targets. `on_selection` gets the
    selection, while its files exist, and the manifest's key. It is not called if the dataset is already there.
    """
    folder, chosen_format = Path(folder).absolute(), FORMATS[format]
    recipe = match_corpus(recipe, index, tokens)
    columns = columns_of(index.spec) | {"dedup": index.dedup}
    recipe = replace(recipe, columns=columns, tokenizer=tokenizer_record(index.tokenizer))
    checked = [target.name for target in recipe.targets if decontaminated]
    if tokens is not None:
        check_budget(int(index.domain_tokens.sum()), tokens, recipe.max_repeats)
    settings = {
        "version": VERSION,
        "quadmix": version("quadmix"),
        "format": format,
        "by_domain": by_domain,
        "seed": seed,
        "budget": tokens,
        "skipped_shards": index.spec.skipped_shards,
        "decontamination": {"checked": bool(checked), "targets": checked},
    }
    if chosen_format.content == "tokens":
        settings["end_of_text"] = load_tokenizer(index.tokenizer).end_of_text
    if folders := folder_names(index.domains) if by_domain else None:
        check_folder(folder, DATASET, folders)
    key = fingerprint(settings, index.fingerprint, recipe.to_json())

    def build(work: Path) -> Manifest:
        selection = select_corpus(index, recipe, executor, work, tokens=tokens, seed=seed)
        if not selection.documents.any():
            raise QuadmixError("The recipe selects no document from this corpus. Give --tokens a larger budget.")
        files = write_shards(ShardWriter(index, selection, chosen_format, work, seed, folders), executor)
        summary = _summary(index, selection)
        if chosen_format.content == "pieces":
            summary["max_ranks"] = _max_ranks(files)
            if not summary["max_ranks"] and not by_domain:
                raise QuadmixError(f"{format} needs more documents, to train and to validate on. Raise --tokens.")
        if by_domain:
            summary["blend"] = describe_blend(format, summary["domains"])
        if contaminated := index.contaminated():
            write_json(work / CONTAMINATED, [entry._asdict() for entry in contaminated])
            files.append(describe_file(work / CONTAMINATED))
        if on_selection:
            on_selection(selection, key)
        return settings | {"key": key} | summary | {"files": files}

    manifest = write_folder(folder, DATASET, key, build)
    _warn(manifest)
    if by_domain and format == "megatron" and len(str(folder).split()) > 1:
        log.warning("Megatron splits its blend at spaces. Move the dataset to a path without any, and run again.")
    return {"path": str(folder)} | manifest


def _summary(index: CorpusIndex, selection: Selection) -> dict[str, Any]:
    names = ("documents_before", "tokens_before", "documents_after", "tokens_after")
    counts = np.array([index.domain_documents, index.domain_tokens, selection.documents, selection.tokens]).T.tolist()
    return {
        "tokenizer": index.tokenizer,
        "documents": int(selection.documents.sum()),
        "tokens": int(selection.tokens.sum()),
        "domains": {name: dict(zip(names, row, strict=True)) for name, row in zip(index.domains, counts, strict=True)},
        "missing_scores": dict(zip(index.criteria, index.missing_scores.tolist(), strict=True)),
        "empty": index.empty_documents,
        "contaminated": index.contaminated_documents,
        "duplicates": {"mode": index.dedup, "left_out": index.duplicate_documents},
        "recipe": selection.recipe.to_json(),
        "inputs": [
            {"path": part.path, "bytes": part.shard.size, "rows": part.stop} for part in index.parts if part.last
        ],
    }


def _max_ranks(files: Files) -> int:
    """How many of nanochat's ranks get a row group of every shard: 0 if a folder lacks one of its two splits."""
    splits = {(entry["name"].rpartition("/")[0], "validation" in entry) for entry in files}
    paired = all((folder, not validation) in splits for folder, validation in splits)
    return paired * min(MAX_RANKS, *(entry["documents"] for entry in files))


def _warn(manifest: dict[str, Any]) -> None:
    if dropped := [name for name, counts in manifest["domains"].items() if not counts["documents_after"]]:
        log.warning("No document was selected from these domains: %s.", listed(dropped))
    if manifest["budget"] and abs(miss := manifest["tokens"] / manifest["budget"] - 1) > _NOTABLE_MISS:
        log.warning("The output is %+.1f%% off the budget, because documents are written whole.", 100 * miss)
    if (ranks := manifest.get("max_ranks")) == 0:
        log.warning("Some domains have too few documents to train and to validate on. Raise --tokens.")
    elif ranks and ranks < MAX_RANKS:
        log.warning(
            "Train nanochat on at most %d ranks, or one would wait forever. A larger --tokens allows more.", ranks
        )
    small = [name for name, row in manifest["domains"].items() if 0 < row["tokens_after"] < _LONG_SEQUENCE]
    if small and manifest["by_domain"] and "end_of_text" in manifest:
        log.warning("These domains may not fill one of the trainer's sequences: %s.", listed(small))
