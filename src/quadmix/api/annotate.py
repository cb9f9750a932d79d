"""`quadmix annotate`: add a domain and quality scores to a corpus."""

import re
import shlex
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pyarrow as pa

from quadmix.annotators.annotator import Annotator, Wanted
from quadmix.annotators.built_in import built_in_annotators
from quadmix.annotators.models.column import Choice, check_models
from quadmix.annotators.models.source import Options
from quadmix.annotators.survey import survey_corpus
from quadmix.annotators.words import Texts
from quadmix.annotators.write import Task, write_pieces
from quadmix.base.credentials import public
from quadmix.base.names import Names, as_list, each_once
from quadmix.config import defaults
from quadmix.corpus.columns import no_such_column, resolve
from quadmix.corpus.damage import without_bad_shards
from quadmix.corpus.spec import CorpusSpec, describe_corpus
from quadmix.corpus.survey import suggest_domain, survey_columns
from quadmix.dataset import folder as folders
from quadmix.errors import QuadmixError
from quadmix.execution import Executor, open_executor
from quadmix.execution.device import choose_device, pick_device
from quadmix.io.storage import fingerprint, read_json

_KIND = "annotated corpus"
_MOST_DOMAINS = 256
_FEWEST_TOKENS = 8


def annotate(
    corpus: Names,
    output: str | Path,
    *,
    text: str | None = None,
    domain: str | None = None,
    max_shards: int | None = None,
    skip_bad_shards: bool = False,
    domains: int | None = None,
    domain_model: str | None = None,
    statistics: bool = True,
    scorer: str | Sequence[str] | None = None,
    model_tokens: int = defaults.MODEL_TOKENS,
    trust_remote_code: bool = False,
    val_set: Names | None = None,
    val_column: Mapping[str, str] | None = None,
    val_source: str | None = None,
    eval_bundle: str | Path | None = None,
    tokenizer: str = defaults.TOKENIZER,
    prefix: str = "",
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    ray: str | None = None,
) -> dict[str, Any]:
    """Write `corpus` as Parquet with new columns. Call it again to resume.

    Returns the folder's manifest with its `path`. Its `run_options` are the keywords for `run`.
    """
    output = Path(output).absolute()
    _check_numbers(domains, domain_model, model_tokens)
    choices = [Choice.parse(domain_model, is_domain=True)] if domain_model else []
    choices += map(Choice.parse, as_list(scorer))
    spec = describe_corpus(corpus, text=text, max_shards=max_shards, seed=seed, exclude=output)
    folders.check_folder(output, _KIND)

    clusters = (0 if domain or domain_model else defaults.DOMAINS) if domains is None else domains
    options: dict[str, Any] = {"tokenizer": tokenizer, "eval_bundle": eval_bundle, "source": val_source, "seed": seed}
    options |= {"columns": val_column}
    annotators = built_in_annotators(Wanted(clusters, statistics, _search_texts(val_set, **options) if val_set else ()))
    with open_executor(workers, ray) as executor:
        if skip_bad_shards:
            spec = without_bad_shards(spec, executor)
        device = _device(device, choices, executor, bool(ray))
        models = [choice.fetch(Options(device, model_tokens, trust_remote_code)) for choice in choices]
        annotators += models
        added, shards = _new_columns(annotators, prefix), spec.stat()
        settings = {"version": folders.VERSION, "quadmix": version("quadmix"), "kind": _KIND, "seed": seed}
        settings |= {"annotators": [annotator.settings for annotator in annotators]}
        target: dict[str, Any] = {"val_set": val_set, "eval_bundle": eval_bundle, "val_source": val_source}
        target |= {"val_column": dict(val_column or {})}
        target |= {"tokenizer": tokenizer != defaults.TOKENIZER and tokenizer, "seed": bool(val_set) and seed}
        settings |= _run_options(spec, added, domain, target, executor)
        settings["skipped_shards"] = spec.skipped_shards
        key = fingerprint(settings, [(shard.path, shard.stamp, shard.partition) for shard in shards])
        with folders.claimed(output, _KIND):
            if (manifest := folders.current_manifest(output, key)) is None:
                if models:  # each worker loads them now, so that a wrong one is refused before the corpus is read
                    list(executor.map_models(check_models, [models] * executor.slots(device), device))
                work = folders.work_folder(output, key)
                survey = survey_corpus(shards, spec.text, added.names, executor, work, slow=bool(models), seed=seed)
                if domain and not resolve(survey.schema, domain):
                    raise no_such_column(shards[0].path, domain, survey.schema)
                sample = Texts(survey.sample)
                fitted = [annotator.fit(sample, seed, work) for annotator in annotators]
                task = Task(spec.text, survey.schema, added, fitted, work)
                written = write_pieces(task, survey.pieces, executor, device if models else None)
                manifest = settings | {"key": key, "inputs": list(spec.shards)} | written
                folders.publish(output, work, manifest)
    return {"path": str(output)} | manifest


def _check_numbers(domains: int | None, domain_model: str | None, model_tokens: int) -> None:
    if not 0 <= (domains or 0) <= _MOST_DOMAINS:
        raise QuadmixError(f"--domains is {domains}. Give up to {_MOST_DOMAINS}, or 0 for no domain column.")
    if domains and domain_model:
        raise QuadmixError("--domains and --domain-model each make the domain column. Give one of them.")
    if model_tokens < _FEWEST_TOKENS:
        raise QuadmixError(f"--model-tokens is {model_tokens}. Give {_FEWEST_TOKENS} or more.")


def _device(name: str, choices: Sequence[Choice], executor: Executor, on_cluster: bool) -> str:
    """Where no model can use a GPU, every core gets a worker instead, and PyTorch stays unloaded here."""
    if not any(choice.uses_gpu for choice in choices):
        return pick_device("cpu" if name in ("auto", "cuda") else name)
    return choose_device(name, executor, on_cluster)


def _search_texts(names: Names, **options: Any) -> list[str]:
    """A score fitted on the held-out part would flatter the verdict."""
    from quadmix.valset.load import load_uncapped

    valset = load_uncapped(names, **options)
    if not len(searched := valset.side(held_out=False)):
        raise QuadmixError("Every item of the validation set is held out. Give a set with items to search on.")
    return valset.take(searched).texts()


def _new_columns(annotators: Sequence[Annotator], prefix: str) -> pa.Schema:
    added = pa.schema([(prefix + name, kind) for annotator in annotators for name, kind in annotator.columns.items()])
    if not added:
        raise QuadmixError("There is nothing to add. Ask for --domains, --statistics, --val-set or --scorer.")
    for name in added.names:
        if not re.fullmatch(r"\w+", name):
            raise QuadmixError(f"{name!r} cannot name a column. Use letters, digits and underscores.")
        if [other.lower() for other in added.names].count(name.lower()) > 1:
            raise QuadmixError(f"Two new columns would be named {name!r}. Name one, as in --scorer COLUMN=KIND:MODEL.")
    return added


def _run_options(
    spec: CorpusSpec, added: pa.Schema, domain: str | None, target: dict[str, Any], executor: Executor
) -> dict[str, Any]:
    """What `run` needs for the output. Where the input is itself an annotated corpus, its options still count."""
    earlier = {}
    if len(homes := {Path(shard).parent for shard in spec.shards}) == 1:
        manifest = homes.pop() / defaults.MANIFEST
        if manifest.is_file() and isinstance(saved := read_json(manifest), dict) and saved.get("kind") == _KIND:
            earlier = saved
    labels = [field.name for field in added if field.type == pa.string()]
    domain = domain or next(iter(labels), earlier.get("domain")) or suggest_domain(survey_columns(spec, executor))
    quality = [*earlier.get("quality", ()), *(name for name in added.names if name not in labels)]
    columns = {"text": spec.text, "domain": domain, "quality": quality}
    options = columns | {"text": spec.text != "text" and spec.text}
    if not target["val_set"]:
        options |= {name: earlier.get("run_options", {}).get(name) for name in target}
    options |= {name: _anchored(name, value) for name, value in target.items() if value}
    options = {name: value for name, value in options.items() if value}
    words = [
        word
        for name, given in options.items()
        for value in _each(given)
        for word in (f"--{name.replace('_', '-')}", str(value))
    ]
    return columns | {"run_options": options, "flags": shlex.join(words)}


def _each(given: Any) -> list[Any]:
    """The values of an option that may be repeated."""
    if isinstance(given, dict):
        return [f"{role}={column}" for role, column in given.items()]
    return given if isinstance(given, list) else [given]


def _anchored(option: str, value: Any) -> Any:
    """With files named by absolute path, so that the command works from any folder."""
    from quadmix.valset.named import FILE_STEMS

    if option == "val_set":
        return [name if name.lower() in FILE_STEMS else _anchored("", name) for name in each_once(value)]
    if option in ("val_column", "val_source", "seed"):
        return value
    path = Path(value).expanduser()
    return str(path.absolute()) if path.exists() else public(str(value))
