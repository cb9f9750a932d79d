"""`quadmix annotate`: add a domain and quality scores to a corpus."""

import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pyarrow as pa

from quadmix.annotators.annotator import FITTED, Annotator, BuiltInOptions, built_in_annotators
from quadmix.annotators.earlier import REPEATED, Earlier
from quadmix.annotators.models.column import ModelColumn, ModelSpec, check_models
from quadmix.annotators.models.source import ModelOptions
from quadmix.annotators.saved import saved_file
from quadmix.annotators.survey import survey_corpus
from quadmix.annotators.words import Texts
from quadmix.annotators.write import WriteJob, write_pieces
from quadmix.api.corpus import open_corpus
from quadmix.base.credentials import public
from quadmix.base.names import as_list, each_once
from quadmix.base.progress import log
from quadmix.config import defaults
from quadmix.config.commands import AnnotateConfig
from quadmix.config.model import command
from quadmix.config.saving import saved_values, to_flags
from quadmix.corpus.describe import describe_corpus
from quadmix.corpus.sidefiles import is_side
from quadmix.corpus.spec import DOMAIN_COLUMN, CorpusSpec
from quadmix.corpus.survey import suggest_domain, survey_columns
from quadmix.dataset import folder as folders
from quadmix.dataset.annotated import annotated_manifest, manifests_of, targets_in
from quadmix.errors import QuadmixError
from quadmix.execution import Executor
from quadmix.execution.device import choose_device, pick_device
from quadmix.io.record import ANNOTATED
from quadmix.io.storage import fingerprint
from quadmix.io.tables.columns import no_such_column, resolve
from quadmix.io.tables.schemas import merge
from quadmix.recipe.targets import target_records
from quadmix.results import AnnotateResult
from quadmix.valset.valset import ValSet


@command(AnnotateConfig)
def annotate(config: AnnotateConfig) -> AnnotateResult:
    """Write `corpus` as Parquet with new columns. Call it again to resume, or after adding shards.

    Returns the folder's manifest with its `path`. Its `run_options` are the keywords for `run`.
    """
    if config.like and config.refit:
        raise QuadmixError("--like keeps what was fitted for an earlier annotation, and --refit replaces it. Give one.")
    like = Earlier.like(Path(config.like).absolute()) if config.like else Earlier(Path(), {})
    config = replace(config, **{name: value for name, value in like.options.items() if name not in config.given})
    output, domain, seed = Path(config.output).absolute(), config.domain, config.seed
    if config.domains and config.domain_model:
        raise QuadmixError("--domains and --domain-model each make the domain column. Give one of them.")
    choices = [ModelSpec.parse(config.domain_model, is_domain=True)] if config.domain_model else []
    choices += map(ModelSpec.parse, as_list(config.scorer))
    spec = describe_corpus(config.corpus, **config.layout(), exclude=output)
    folders.check_folder(output, ANNOTATED)
    held = _held_in(output, spec, config.refit)

    has_domains = domain or config.domain_model or spec.sources
    clusters = (0 if has_domains else defaults.DOMAINS) if config.domains is None else config.domains
    target = _search_part(config), saved_values(config)["tokenizer"]
    known = {settings["annotator"]: settings for settings in like.annotators}
    annotators = built_in_annotators(BuiltInOptions(clusters, config.statistics, *target, known))
    with open_corpus(spec, config) as (spec, executor):
        device = _device(config.device, choices, executor, bool(config.ray))
        commits = {known.get("model"): known.get("revision") for known in like.annotators}
        loading = ModelOptions(device, config.model_tokens, config.trust_remote_code)
        models = [choice.fetch(loading, commits.get(choice.model)) for choice in choices]
        annotators += models
        added, shards = _new_columns(annotators, config.prefix), spec.stat()
        sources = {source.name: spec.layout(source.name) for source in spec.sources}
        inputs = fingerprint(seed, spec.text, [replace(shard, copy=None, commit=None) for shard in shards])
        earlier = like if config.like or held.manifest.get("seed") != seed else held
        described = [_with_origin(annotator.settings, earlier, inputs) for annotator in annotators]
        like.check_repeated(described)
        settings = {"version": folders.VERSION, "quadmix": version("quadmix"), "kind": ANNOTATED, "seed": seed}
        settings |= {"annotators": described, "options": _options_to_repeat(config, spec, clusters, models)}
        settings |= _run_options(spec, added, config, executor, like)
        inherited = targets_in([*manifests_of(spec).values(), {} if config.val_set else like.manifest])
        settings["targets"] = list(map(asdict, [*inherited, *target_records(vars(config))]))
        settings["skipped_shards"] = spec.skipped_shards
        key = fingerprint(settings, inputs, sources)

        def build(work: Path) -> dict[str, Any]:
            if models:  # each worker loads them now, so that a wrong one is refused before the corpus is read
                list(executor.map_models(check_models, [models] * executor.slots(device), device))
            if not config.like and any(own.get("fitted_to", inputs) != inputs for own in described):
                log.info(
                    "Keeping what was fitted in %s, so that its recipes still apply. --refit starts afresh.", output
                )
            earlier.copy_fitted(described, work)
            survey = survey_corpus(shards, spec.text, added.names, executor, work, slow=bool(models), seed=seed)
            if domain and not resolve(survey.schema, domain):
                raise no_such_column(shards[0].path, domain, survey.schema)
            sample = Texts(survey.sample)
            fitted = [annotator.fit(sample, seed, work) for annotator in annotators]
            saved = {name: folders.describe_file(path) for name in FITTED if (path := saved_file(work, name)).exists()}
            schema = merge([survey.schema, pa.schema({DOMAIN_COLUMN: pa.string()})]) if sources else survey.schema
            annotation = fingerprint(settings["quadmix"], described, saved)
            task = WriteJob(spec.text, schema, added, fitted, work, annotation, sources)
            written = write_pieces(task, survey.pieces, executor, device if models else None, held)
            written["files"] += saved.values()
            own = {added.names[0]: saved["clusters"]["sha256"][:20]} if clusters else {}
            written["clusters"] = _input_manifest(spec).get("clusters", {}) | own
            return settings | {"key": key, "inputs": list(spec.shards)} | written

        manifest = folders.write_folder(output, ANNOTATED, key, build)
    return AnnotateResult(path=str(output), **manifest)


def _held_in(output: Path, spec: CorpusSpec, refit: bool) -> Earlier:
    """The annotation that this one replaces."""
    manifest = {} if refit else annotated_manifest(output)
    if (inputs := list(map(public, manifest.get("inputs", [])))) and not set(inputs) & set(spec.shards):
        raise QuadmixError(
            f"{output} holds the annotation of other files, such as {inputs[0]}. To add to it, give the old "
            f"files and the new together, or give --like {output} and another output folder. --refit replaces it."
        )
    return Earlier(output, manifest)


def _with_origin(settings: dict[str, Any], earlier: Earlier, inputs: str) -> dict[str, Any]:
    """A fitted annotator's settings say which inputs it learns from: these, unless it is taken over."""
    if settings["annotator"] not in FITTED:
        return settings
    return settings | {"fitted_to": earlier.find(settings).get("fitted_to", inputs)}


def _options_to_repeat(
    config: AnnotateConfig, spec: CorpusSpec, clusters: int, models: Sequence[ModelColumn]
) -> dict[str, Any]:
    """What a later --like needs, whatever its defaults and working folder are."""
    options = [model.option for model in models]
    domain_model = options.pop(0) if config.domain_model else None
    resolved = {"domains": clusters, "domain_model": domain_model, "scorer": options or None}
    resolved |= {"by_folder": bool(spec.sources)}
    return {name: getattr(config, name) for name in REPEATED} | resolved


def _input_manifest(spec: CorpusSpec) -> dict[str, Any]:
    """Empty unless the input is itself an annotated corpus."""
    first, *others = manifests_of(spec).values()
    return {} if others else first


def _device(name: str, choices: Sequence[ModelSpec], executor: Executor, on_cluster: bool) -> str:
    """Where no model can use a GPU, every core gets a worker instead, and PyTorch stays unloaded here."""
    if not any(choice.uses_gpu for choice in choices):
        return pick_device("cpu" if name in ("auto", "cuda") else name)
    return choose_device(name, executor, on_cluster)


def _search_part(config: AnnotateConfig) -> ValSet | None:
    """A score fitted on the held-out part would flatter the verdict."""
    if not config.val_set:
        return None
    from quadmix.valset.load import load_uncapped

    valset = load_uncapped(config.val_set, tokenizer=config.tokenizer, seed=config.seed, **config.loading())
    if not len(searched := valset.side(held_out=False)):
        raise QuadmixError("Every item of the validation set is held out. Give a set with items to search on.")
    return valset.take(searched)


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
    spec: CorpusSpec, added: pa.Schema, config: AnnotateConfig, executor: Executor, like: Earlier
) -> dict[str, Any]:
    """What `run` needs for the output. Where the input is itself an annotated corpus, its options still count."""
    earlier = _input_manifest(spec)
    carried = earlier.get("run_options", {}) | like.manifest.get("run_options", {})
    labels = [field.name for field in added if field.type == pa.string()]
    domain = config.domain or next(iter(labels), earlier.get("domain"))
    if spec.sources and (config.domain or not labels):
        domain = DOMAIN_COLUMN
    domain = domain or suggest_domain(survey_columns(spec, executor))
    scores = (score for source in spec.sources for score in source.quality if not is_side(score.column))
    given = [score.column + ":low" * score.low for score in scores]
    quality = each_once([*earlier.get("quality", ()), *given, *(name for name in added.names if name not in labels)])
    columns = {"text": spec.text, "domain": domain, "quality": quality}
    options = columns | {"text": spec.text != "text" and spec.text}
    values = saved_values(config) | ({} if config.val_set else {"seed": 0})
    for name in ("val_set", "eval_bundle", "val_source", "val_column", "tokenizer", "seed"):
        own = values[name] != getattr(AnnotateConfig, name) and values[name]
        options[name] = own or (not config.val_set and carried.get(name))
    options = {name: value for name, value in options.items() if value}
    return columns | {"run_options": options, "flags": " ".join(to_flags(options))}
