"""`quadmix annotate`: add a domain and quality scores to a corpus."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pyarrow as pa

from quadmix.annotators.annotator import Annotator, BuiltInOptions
from quadmix.annotators.built_in import built_in_annotators
from quadmix.annotators.models.column import ModelSpec, check_models
from quadmix.annotators.models.source import ModelOptions
from quadmix.annotators.survey import survey_corpus
from quadmix.annotators.words import Texts
from quadmix.annotators.write import WriteJob, write_pieces
from quadmix.base.names import as_list
from quadmix.config import defaults
from quadmix.config.commands import AnnotateConfig
from quadmix.config.model import command
from quadmix.config.saving import saved_values, to_flags
from quadmix.corpus.damage import without_bad_shards
from quadmix.corpus.spec import CorpusSpec, describe_corpus
from quadmix.corpus.survey import suggest_domain, survey_columns
from quadmix.dataset import folder as folders
from quadmix.errors import QuadmixError
from quadmix.execution import Executor, open_executor
from quadmix.execution.device import choose_device, pick_device
from quadmix.io.record import ANNOTATED
from quadmix.io.storage import fingerprint, read_json
from quadmix.io.tables.columns import no_such_column, resolve
from quadmix.results import AnnotateResult


@command(AnnotateConfig)
def annotate(config: AnnotateConfig) -> AnnotateResult:
    """Write `corpus` as Parquet with new columns. Call it again to resume.

    Returns the folder's manifest with its `path`. Its `run_options` are the keywords for `run`.
    """
    output, domain, seed = Path(config.output).absolute(), config.domain, config.seed
    if config.domains and config.domain_model:
        raise QuadmixError("--domains and --domain-model each make the domain column. Give one of them.")
    choices = [ModelSpec.parse(config.domain_model, is_domain=True)] if config.domain_model else []
    choices += map(ModelSpec.parse, as_list(config.scorer))
    spec = describe_corpus(config.corpus, text=config.text, max_shards=config.max_shards, seed=seed, exclude=output)
    folders.check_folder(output, ANNOTATED)

    clusters = (0 if domain or config.domain_model else defaults.DOMAINS) if config.domains is None else config.domains
    annotators = built_in_annotators(BuiltInOptions(clusters, config.statistics, _search_texts(config)))
    with open_executor(config.workers, config.ray) as executor:
        if config.skip_bad_shards:
            spec = without_bad_shards(spec, executor)
        device = _device(config.device, choices, executor, bool(config.ray))
        models = [
            choice.fetch(ModelOptions(device, config.model_tokens, config.trust_remote_code)) for choice in choices
        ]
        annotators += models
        added, shards = _new_columns(annotators, config.prefix), spec.stat()
        settings = {"version": folders.VERSION, "quadmix": version("quadmix"), "kind": ANNOTATED, "seed": seed}
        settings |= {"annotators": [annotator.settings for annotator in annotators]}
        settings |= _run_options(spec, added, config, executor)
        settings["skipped_shards"] = spec.skipped_shards
        key = fingerprint(settings, [(shard.path, shard.stamp, shard.partition) for shard in shards])

        def build(work: Path) -> dict[str, Any]:
            if models:  # each worker loads them now, so that a wrong one is refused before the corpus is read
                list(executor.map_models(check_models, [models] * executor.slots(device), device))
            survey = survey_corpus(shards, spec.text, added.names, executor, work, slow=bool(models), seed=seed)
            if domain and not resolve(survey.schema, domain):
                raise no_such_column(shards[0].path, domain, survey.schema)
            sample = Texts(survey.sample)
            fitted = [annotator.fit(sample, seed, work) for annotator in annotators]
            task = WriteJob(spec.text, survey.schema, added, fitted, work)
            written = write_pieces(task, survey.pieces, executor, device if models else None)
            return settings | {"key": key, "inputs": list(spec.shards)} | written

        manifest = folders.write_folder(output, ANNOTATED, key, build)
    return AnnotateResult(path=str(output), **manifest)


def _device(name: str, choices: Sequence[ModelSpec], executor: Executor, on_cluster: bool) -> str:
    """Where no model can use a GPU, every core gets a worker instead, and PyTorch stays unloaded here."""
    if not any(choice.uses_gpu for choice in choices):
        return pick_device("cpu" if name in ("auto", "cuda") else name)
    return choose_device(name, executor, on_cluster)


def _search_texts(config: AnnotateConfig) -> list[str]:
    """A score fitted on the held-out part would flatter the verdict."""
    if not config.val_set:
        return []
    from quadmix.valset.load import load_uncapped

    valset = load_uncapped(config.val_set, tokenizer=config.tokenizer, seed=config.seed, **config.loading())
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


def _run_options(spec: CorpusSpec, added: pa.Schema, config: AnnotateConfig, executor: Executor) -> dict[str, Any]:
    """What `run` needs for the output. Where the input is itself an annotated corpus, its options still count."""
    earlier = {}
    if len(homes := {Path(shard).parent for shard in spec.shards}) == 1:
        manifest = homes.pop() / defaults.MANIFEST
        if manifest.is_file() and isinstance(saved := read_json(manifest), dict) and saved.get("kind") == ANNOTATED:
            earlier = saved
    labels = [field.name for field in added if field.type == pa.string()]
    domain = (
        config.domain or next(iter(labels), earlier.get("domain")) or suggest_domain(survey_columns(spec, executor))
    )
    quality = [*earlier.get("quality", ()), *(name for name in added.names if name not in labels)]
    columns = {"text": spec.text, "domain": domain, "quality": quality}
    options = columns | {"text": spec.text != "text" and spec.text}
    values = saved_values(config) | ({} if config.val_set else {"seed": 0})
    for name in ("val_set", "eval_bundle", "val_source", "val_column", "tokenizer", "seed"):
        own = values[name] != getattr(AnnotateConfig, name) and values[name]
        options[name] = own or (not config.val_set and earlier.get("run_options", {}).get(name))
    options = {name: value for name, value in options.items() if value}
    return columns | {"run_options": options, "flags": " ".join(to_flags(options))}
