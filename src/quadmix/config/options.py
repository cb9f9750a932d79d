"""The options that several commands share, in small groups. A stage of the pipeline takes the group that it needs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from quadmix.base.sizes import parse_size
from quadmix.config import defaults
from quadmix.config.model import Location, Locations, Options, Strings, option
from quadmix.config.presets import PRESETS
from quadmix.errors import QuadmixError

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Size = int | float | str  # such as 30B
NamedValues = str | float | Sequence[str | float] | Mapping[str, str | float]  # NAME=VALUE, or VALUE for every name

# A new one is an entry in dataset/formats.py, or a module of that name in search.
FORMATS = ("parquet", "jsonl", "nanochat", "megatron", "olmo", "datatrove", "weights")
METHODS = ("guided", "paper")
DEDUP_MODES = ("exact", "near", "off")


def exists(name: str) -> bool:
    return Path(name).expanduser().exists()


def _is_local_corpus(name: str) -> bool:
    return "://" not in name and name != "essential-web"


def _is_local_set(name: str) -> bool:
    return name.lower() not in ("core", "openhermes") and exists(name)


def _by_role(given: list[str] | dict[str, str]) -> dict[str, str]:
    """A role that is given twice joins its columns, as `context=title,body` does."""
    roles: dict[str, str] = {}
    for entry in map("=".join, given.items()) if isinstance(given, dict) else given:
        role, _, column = entry.partition("=")
        if not column:
            raise QuadmixError(f"--val-column {role} names no column. Give ROLE=COLUMN, such as context=problem.")
        role = role.strip().lower()
        roles[role] = f"{roles[role]},{column}" if role in roles else column
    return roles


class Seed(Options, topic="Machines"):
    seed: Count = option(0, "The seed of every random choice.", "N")


class Tokenizer(Options, topic="Output"):
    tokenizer: str = option(
        defaults.TOKENIZER, "A Hub model, or a folder or file with a tokenizer.json.", "NAME", is_path=exists
    )


class CorpusArgument(Options, kw_only=False):
    corpus: Locations = option(
        (),
        "Files, folders, globs, fsspec URLs, or essential-web.",
        "CORPUS",
        argument=True,
        required=True,
        is_path=_is_local_corpus,
    )


class OutputFolder(Options, kw_only=False):
    output: Location = option("", "The folder to write.", "FOLDER", required=True, short="-o")


class CorpusFiles(CorpusArgument, Seed, Tokenizer, topic="Corpus"):
    text: str | None = option(None, "The text column. Default: text.", "COL")
    domain: str | None = option(None, "The column that names each document's domain.", "COL", everyday=True)
    max_shards: Positive | None = option(None, "Use a seeded sample of this many shards.", "N")
    skip_bad_shards: bool = option(False, "Leave out corrupt or truncated shards and list them, instead of stopping.")


class CorpusOptions(CorpusFiles, topic="Corpus"):
    quality: Strings | None = option(None, "A score column; add :low if lower is better.", "COL[:low]", everyday=True)
    preset: str | None = option(None, "A known corpus layout, in place of the column options.", "NAME")
    dedup: str = option("exact", "Which copies of a text count as one document.", "MODE", choices=DEDUP_MODES)

    def layout(self) -> dict[str, Any]:
        """The keywords of `describe_corpus`."""
        return {name: getattr(self, name) for name in ("text", "domain", "quality", "preset", "max_shards", "seed")}


class TargetSource(Options, topic="Target"):
    eval_bundle: Location | None = option(
        None, "The CORE eval bundle. Default: ./eval_bundle, or download it.", "FOLDER", is_path=exists
    )
    val_source: str | None = option(None, "The source of a named set to try first.", "KIND", choices=("hub", "local"))
    val_column: Strings | Mapping[str, str] | None = option(
        None, "Name a column of your own target, such as context=problem.", "ROLE=COL", parse=_by_role
    )

    def loading(self) -> dict[str, Any]:
        """The keywords of `load_valset` that say where the items are."""
        return {"eval_bundle": self.eval_bundle, "source": self.val_source, "columns": self.val_column}


class Targets(TargetSource):
    val_set: Locations | None = option(
        None, "The target: core, openhermes, a path or a Hub URL.", "SET", is_path=_is_local_set, everyday=True
    )


class TargetCap(Options, topic="Target"):
    num_samples_per_task: Count | None = option(None, "The most items of a task; 0 means all.", "N")


class TargetScoring(TargetCap, topic="Target"):
    strategy: str | None = option(
        None, "The tokens that are scored, if not the set's own.", "SPAN", choices=("continuation", "whole")
    )
    block_size: Annotated[int, Meta(ge=2)] = option(defaults.BLOCK_SIZE, "The most tokens in an item.", "N")

    def scoring(self) -> dict[str, Any]:
        """The keywords of `load_valset` that say which tokens are scored."""
        return {"cap": self.num_samples_per_task, "strategy": self.strategy, "block_size": self.block_size}


class Weights(Options, topic="Search"):
    task_weight: NamedValues | None = option(None, "Multiply a task's weight; 0 leaves it out.", "[TASK=]WEIGHT")
    min_share: NamedValues | None = option(None, "A domain's least share, such as web=10%.", "[DOMAIN=]SHARE")
    max_share: NamedValues | None = option(None, "A domain's largest share, such as web=0.5.", "[DOMAIN=]SHARE")


class TargetOptions(Targets, TargetScoring, Weights, topic="Target"):
    objective: str = option(
        "documents", "What counts equally in the loss.", "UNIT", choices=("documents", "tasks", "categories")
    )


class SearchOptions(Options, topic="Search"):
    quick: bool = option(False, "A first look: a small proxy, few of them and fewer items.", everyday=True)
    method: str = option("guided", "How recipes are chosen.", "NAME", choices=METHODS)
    proxies: Annotated[int, Meta(ge=2)] | None = option(None, "Recipes to measure. Default: by device.", "N")


class ProxyOptions(Options, topic="Proxies"):
    proxy: str | None = option(None, "The proxy's size, if not the device's.", "PRESET", choices=tuple(PRESETS))
    proxy_tokens: Size | None = option(None, "Each proxy's training tokens. Default: by device.", "N", parse=parse_size)
    softmax: str = option("sampled", "In training; scoring is always exact.", "KIND", choices=("sampled", "exact"))


class VerdictOptions(Options, topic="Verdict"):
    verdict_proxy: str | None = option(None, "A larger proxy for the verdict.", "PRESET", choices=tuple(PRESETS))
    verdict_seeds: Annotated[int, Meta(ge=3)] | None = option(None, "Seeds for each arm. Default: by device.", "N")


class Decontaminate(Options, topic="Output"):
    decontaminate: bool = option(True, "Leave out documents that overlap a target's items.")


class OutputOptions(Decontaminate, OutputFolder, topic="Output"):
    tokens: Size | None = option(None, "The dataset's size, such as 30B or 1.2M.", "N", parse=parse_size, everyday=True)
    format: str = option("parquet", "The dataset's files.", "NAME", choices=FORMATS)
    by_domain: bool = option(False, "Write each domain to its own folder, with the weights that blend them.")
    max_repeats: Annotated[float, Meta(ge=1, le=1e9)] = option(defaults.MAX_REPEATS, "The most copies of a text.", "N")


class Workers(Options, topic="Machines"):
    workers: Positive | None = option(None, "Jobs at once. Default: all cores, or all GPUs.", "N")


class Cluster(Workers, topic="Machines"):
    ray: str | None = option(None, "Run on the Ray cluster at this address.", "ADDRESS")


class Device(Options, topic="Machines"):
    device: str = option("auto", "Where models run.", "KIND", choices=("auto", "cpu", "cuda"))
