"""The options that several commands share, in small groups. A stage of the pipeline takes the group that it needs."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypedDict, cast
from unicodedata import normalize

import msgspec
from msgspec import Meta

from quadmix.base.messages import nearest, reason
from quadmix.base.names import as_list
from quadmix.base.sizes import parse_size
from quadmix.config import defaults
from quadmix.config.model import Location, Options, Strings, Tables, option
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


def _words(command: str | list[str]) -> list[str]:
    try:
        words = shlex.split(command) if isinstance(command, str) else command
    except ValueError as error:
        raise QuadmixError(f"--trainer cannot be split into words ({error}). Check its quotes.") from None
    if not words:
        raise QuadmixError('--trainer is empty. Give a command, such as "python train.py".')
    return words


def split_rung(text: str) -> tuple[str, int | None]:
    """The preset and the tokens of PRESET[:TOKENS]."""
    name, colon, tokens = text.strip().lower().partition(":")
    if name not in PRESETS:
        raise QuadmixError(f"{name!r} is not a choice for --verdict-proxy. Choose from {', '.join(PRESETS)}.")
    return name, parse_size(tokens) if colon else None


def _checked_rungs(given: list[str]) -> list[str]:
    return [text for text in given if split_rung(text)]


class SourceOptions(TypedDict, total=False):
    """An entry of `sources`. What it leaves out comes from the options of the same name."""

    name: str  # only in a list of entries
    path: Tables  # not needed for a folder that --by-folder finds
    text: Strings
    domain: str
    quality: Strings | Mapping[str, str]  # a mapping gives columns of different sources one criterion's name
    preset: str


Sources = Mapping[str, SourceOptions | Tables] | list[SourceOptions] | str


class _CheckedSource(msgspec.Struct, omit_defaults=True):
    path: str | list[str] | None = None
    text: str | list[str] | None = None
    domain: str | None = None
    quality: str | list[str] | dict[str, str] | None = None
    preset: str | None = None


def _source_name(name: Any) -> str:
    if not isinstance(name, str | int) or not str(name).strip() or set(str(name)) & set("/="):
        raise QuadmixError(f"{name!r} cannot name a source. Give NAME=PATH, with no / or = in the name.")
    return normalize("NFC", str(name).strip())


def _paths_by_name(given: list[str] | dict[str, Any]) -> dict[str, list[str]]:
    """A name that is given twice has both paths."""
    pairs = given.items() if isinstance(given, dict) else (entry.partition("=")[::2] for entry in given)
    paths: dict[str, list[str]] = {}
    for name, path in pairs:
        if not path:
            raise QuadmixError(f"--source {name} lacks a name or a path. Give NAME=PATH, such as web=data/web.")
        paths.setdefault(_source_name(name), []).extend(as_list(path))
    return paths


def _sources_by_name(given: Any) -> dict[str, dict[str, Any]]:
    """From a mapping of names to entries or paths, a list of entries with a name each, or either as JSON."""
    try:
        given = msgspec.json.decode(given) if isinstance(given, str) else given
        if isinstance(given, list):
            entries = msgspec.convert(given, list[dict[str, Any]])
            pairs = [(entry.pop("name", None), entry) for entry in map(dict, entries)]
        else:
            pairs = list(msgspec.convert(given, dict[Any, Any]).items())
    except msgspec.DecodeError as error:
        raise QuadmixError(f"sources must give each source's name and options ({reason(error)}).") from None
    sources, known = {}, _CheckedSource.__struct_fields__
    for name, entry in pairs:
        entry = entry if isinstance(entry, dict) else {"path": entry}
        if (name := _source_name(name)) in sources:
            raise QuadmixError(f"sources has {name!r} twice. Give it once, with a list of paths.")
        if unknown := [str(key) for key in entry if key not in known]:
            raise QuadmixError(
                f"The source {name!r} has the key {unknown[0]!r}, which is none of {', '.join(known)}."
                + nearest(unknown[0], known)
            )
        try:
            sources[name] = msgspec.to_builtins(msgspec.convert(entry, _CheckedSource))
        except msgspec.ValidationError as error:
            raise QuadmixError(f"The source {name!r} has a value of the wrong kind ({reason(error)}).") from None
    return sources


class Seed(Options, topic="Machines"):
    seed: Count = option(0, "The seed of every random choice.", "N")


class Tokenizer(Options, topic="Output"):
    tokenizer: str = option(
        defaults.TOKENIZER, "A Hub model, or a folder or file with a tokenizer.json.", "NAME", is_path=exists
    )


class CorpusArgument(Options, kw_only=False):
    corpus: Tables = option(
        (),
        "Files, folders, globs, fsspec URLs, or essential-web.",
        "CORPUS",
        argument=True,
        is_path=_is_local_corpus,
    )


class OutputFolder(Options, kw_only=False):
    output: Location = option("", "The folder to write.", "FOLDER", required=True, short="-o")


class CorpusFiles(CorpusArgument, Seed, Tokenizer, topic="Corpus"):
    by_folder: bool = option(False, "Make each subfolder of CORPUS a source, and so a domain.", everyday=True)
    source: Strings | Mapping[str, Tables] | None = option(
        None, "A named source, which is a domain.", "NAME=PATH", parse=_paths_by_name, is_path=_is_local_corpus
    )
    sources: Sources | None = option(
        None,
        "Sources by name, each with its own path, text, domain, quality and preset.",
        "JSON",
        parse=_sources_by_name,
        checks_type=True,
        is_path=_is_local_corpus,
    )
    text: Strings | None = option(None, "The text column: a source uses the first that it has. Default: text.", "COL")
    domain: str | None = option(None, "The column that names each document's domain.", "COL", everyday=True)
    max_shards: Positive | None = option(None, "Use a seeded sample of this many shards.", "N")
    skip_bad_shards: bool = option(False, "Leave out corrupt or truncated shards and list them, instead of stopping.")

    def layout(self) -> dict[str, Any]:
        """The keywords of `describe_corpus`. `source` gives or replaces the paths in `sources`."""
        described, paths = cast(dict[str, Any], self.sources or {}), cast(dict[str, Any], self.source or {})
        sources = described | {name: described.get(name, {}) | {"path": path} for name, path in paths.items()}
        names = ("text", "domain", "quality", "preset", "by_folder", "max_shards", "seed")
        return {name: getattr(self, name, None) for name in names} | {"sources": sources}


class CorpusOptions(CorpusFiles, topic="Corpus"):
    quality: Strings | None = option(None, "A score column; add :low if lower is better.", "COL[:low]", everyday=True)
    preset: str | None = option(None, "A known corpus layout, in place of the column options.", "NAME")
    dedup: str = option("exact", "Which copies of a text count as one document.", "MODE", choices=DEDUP_MODES)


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
    val_set: Tables | None = option(
        None, "The target: core, openhermes, a path or a Hub URL.", "SET", is_path=_is_local_set, everyday=True
    )


class TargetCap(Options, topic="Target"):
    num_samples_per_task: Count | None = option(None, "The most items of a task; 0 means all.", "N")


class TargetScoring(TargetCap, topic="Target"):
    strategy: str | None = option(
        None,
        "The tokens that are scored, if not the set's own. Without it, a run scores tasks of labels on their context.",
        "SPAN",
        choices=("continuation", "whole"),
    )
    block_size: Annotated[int, Meta(ge=2)] = option(defaults.BLOCK_SIZE, "The most tokens in an item.", "N")

    def scoring(self) -> dict[str, Any]:
        """The keywords of `load_valset` that say which tokens are scored."""
        return {"cap": self.num_samples_per_task, "strategy": self.strategy, "block_size": self.block_size}


class TaskWeight(Options, topic="Search"):
    task_weight: NamedValues | None = option(
        None,
        "Multiply a task's weight; 0 leaves it out. 'mmlu*=2' is for each; a family, mmlu=2, splits it.",
        "[TASK=]WEIGHT",
    )


class Weights(TaskWeight, topic="Search"):
    min_share: NamedValues | None = option(None, "A domain's least share, such as web=10%.", "[DOMAIN=]SHARE")
    max_share: NamedValues | None = option(None, "A domain's largest share, such as web=0.5.", "[DOMAIN=]SHARE")


class ScoredTarget(Targets, TargetScoring, TaskWeight, topic="Target"):
    objective: str = option(
        "documents", "What counts equally in the loss.", "UNIT", choices=("documents", "tasks", "categories")
    )


class TargetOptions(ScoredTarget, Weights, topic="Search"):
    max_regression: Annotated[float, Meta(ge=0, le=1e9)] | None = option(
        None,
        "How far above a random selection's loss the search may take general text or a category of the target. "
        f"Default: {defaults.MAX_REGRESSION:g}.",
        "NATS",
    )


class QuickOption(Options):
    quick: bool = option(False, "A first look: a small proxy, few of them and fewer items.", everyday=True)


class SearchOptions(QuickOption, topic="Search"):
    method: str = option("guided", "How recipes are chosen.", "NAME", choices=METHODS)
    proxies: Annotated[int, Meta(ge=2)] | None = option(None, "Recipes to measure. Default: by device.", "N")
    shared_base: Size | None = option(
        None, "Branch the search's proxies from one model, trained on this many tokens.", "N", parse=parse_size
    )


class Trainer(Options, topic="Proxies"):
    trainer: str | list[str] | None = option(
        None, "Train each proxy with your own command.", "COMMAND", parse=_words, is_command=True
    )


class BaseData(Options, topic="Proxies"):
    base_data: Tables | None = option(
        None, "Held-out text on which to measure what the --base model forgets.", "SET", is_path=_is_local_set
    )


class ProxyOptions(BaseData, Trainer, topic="Proxies"):
    base: Location | None = option(
        None,
        "Continue this model in every proxy: a folder, or a Hub model as NAME[@REVISION].",
        "MODEL",
        is_path=exists,
    )
    learning_rate: Annotated[float, Meta(gt=0, le=1)] | None = option(
        None, "The peak rate with --base. Default: the largest that does not hurt the model.", "RATE"
    )
    proxy: str | None = option(None, "The proxy's size, if not the device's.", "PRESET", choices=tuple(PRESETS))
    proxy_tokens: Size | None = option(None, "Each proxy's training tokens. Default: by device.", "N", parse=parse_size)
    softmax: str = option("sampled", "In training; scoring is always exact.", "KIND", choices=("sampled", "exact"))


class VerdictOptions(Options, topic="Verdict"):
    verdict_proxy: Strings | None = option(
        None,
        f"The verdict's proxies, from {', '.join(PRESETS)}. Without it: --proxy, then one of ten times its compute.",
        "PRESET[:TOKENS]",
        parse=_checked_rungs,
    )
    verdict_seeds: Annotated[int, Meta(ge=3)] | None = option(None, "Seeds for each arm. Default: by device.", "N")


class Decontaminate(Options, topic="Output"):
    decontaminate: bool = option(True, "Leave out documents that overlap a target's items.")


class Budget(Options, topic="Output"):
    tokens: Size | None = option(None, "The dataset's size, such as 30B or 1.2M.", "N", parse=parse_size, everyday=True)
    max_repeats: Annotated[float, Meta(ge=1, le=1e9)] = option(defaults.MAX_REPEATS, "The most copies of a text.", "N")


class OutputOptions(Budget, Decontaminate, OutputFolder, topic="Output"):
    format: str = option("parquet", "The dataset's files.", "NAME", choices=FORMATS)
    by_domain: bool = option(False, "Write each domain to its own folder, with the weights that blend them.")


class Workers(Options, topic="Machines"):
    workers: Positive | None = option(None, "Jobs at once. Default: all cores, or all GPUs.", "N")


class Cluster(Workers, topic="Machines"):
    ray: str | None = option(None, "Run on the Ray cluster at this address.", "ADDRESS")


class Device(Options, topic="Machines"):
    device: str = option("auto", "Where models run.", "KIND", choices=("auto", "cpu", "cuda"))
