"""`--by-domain`: a folder for each domain, and the weights with which a trainer mixes them again.

A weight is the domain's share of whatever the trainer draws. Megatron and nanotron draw sequences of equal length,
end-of-text tokens included, and `interleave_datasets` draws documents. Either way the trainer sees the manifest's
shares of tokens, and uses up all domains together.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from quadmix.dataset.formats import FORMATS
from quadmix.io.storage import fingerprint, to_json

_FILES = {"megatron": "_blend.txt", "datatrove": "_blend.yaml", "parquet": "_blend.json", "jsonl": "_blend.json"}
_PLAIN = re.compile(r"(?!.*--|(con|prn|aux|nul|com\d|lpt\d)$)[a-z\d][\w-]{0,47}", re.ASCII | re.IGNORECASE)


def folder_names(domains: Sequence[str]) -> list[str]:
    """A name stays if any file system, shell and glob takes it as it is. Any other is simplified and gets a hash."""
    spellings = Counter(name.lower() for name in domains)
    return [
        name
        if _PLAIN.fullmatch(name) and spellings[name.lower()] == 1
        else f"{'-'.join(re.findall('[a-z0-9]+', name.lower()))[:32] or 'domain'}--{fingerprint(name)[:10]}"
        for name in domains
    ]


def describe_blend(format: str, domains: dict[str, dict[str, int]]) -> dict[str, Any]:
    """The manifest's `blend`, from its `domains`."""
    of_tokens = FORMATS[format].content == "tokens"
    drawn = {name: row["documents_after"] + of_tokens * row["tokens_after"] for name, row in domains.items()}
    folders, total = zip(domains, folder_names(list(domains)), strict=True), sum(drawn.values())
    parts = {name: {"folder": folder, "weight": drawn[name] / total} for name, folder in folders if drawn[name]}
    return {"file": _FILES.get(format), "domains": parts}


def blend_files(folder: Path, manifest: dict[str, Any]) -> dict[str, bytes]:
    """The trainer's own form of the blend, by its file name. Its paths are absolute, so the manifest leaves it out."""
    if not (name := manifest.get("blend", {}).get("file")):
        return {}
    format, parts = manifest["format"], manifest["blend"]["domains"].values()
    folders, weights = [str(folder / part["folder"]) for part in parts], [part["weight"] for part in parts]
    sizes = {folder / entry["name"]: entry["bytes"] for entry in manifest["files"]}
    shards = {path: size for path, size in sizes.items() if path.suffix == FORMATS[format].suffixes[0]}
    if format == "megatron":  # it weighs shards, whose bytes are in proportion to their tokens
        total = sum(shards.values())
        return {name: "".join(f"{size / total!r} {path.with_suffix('')}\n" for path, size in shards.items()).encode()}
    if format == "datatrove":
        return {name: yaml.safe_dump({"dataset_folder": folders, "dataset_weights": weights}).encode()}
    files = defaultdict(list)
    for path in shards:
        files[str(path.parent)].append(path)
    return {name: to_json({"data_files": [files[home] for home in folders], "probabilities": weights}) + b"\n"}
