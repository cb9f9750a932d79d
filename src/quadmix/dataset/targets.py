"""Finding a recipe's targets and tokenizer again, so that a dataset never holds the items it was chosen to resemble."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple

from quadmix.config import defaults
from quadmix.config.commands import RunConfig, SampleConfig
from quadmix.config.options import Targets
from quadmix.corpus.spec import CorpusSpec
from quadmix.dataset.annotated import scored_targets
from quadmix.errors import QuadmixError
from quadmix.io.storage import atomic, fingerprint
from quadmix.recipe.recipe import Recipe
from quadmix.recipe.targets import TargetRecord, TokenizerRecord, target_records
from quadmix.tokenizer import load_tokenizer
from quadmix.valset.packing import pack, unpack

FOLDER = "targets"  # beside a run's recipe. Never in a dataset, where a trainer might read it
_SUFFIX = ".texts"  # JSON Lines in zstd, under a name that is not taken for a shard


class Protected(NamedTuple):
    """Targets, and the text of those that were loaded, by fingerprint."""

    records: tuple[TargetRecord, ...]
    texts: dict[str, list[str]]

    @property
    def avoid(self) -> list[str]:
        return [text for key in sorted(self.texts) for text in self.texts[key]]

    def keep_in(self, folder: Path) -> None:
        """Save the text in a run's folder, which then needs no other file to protect its targets."""
        for key, texts in self.texts.items():
            with atomic(folder / FOLDER / f"{key}{_SUFFIX}") as partial:
                partial.write_bytes(pack(texts))


def protect(
    options: RunConfig | SampleConfig,
    tokenizer: str,
    earlier: Sequence[TargetRecord] = (),
    folder: Path | None = None,
    corpus: CorpusSpec | None = None,
    cap: int | None = None,
) -> Protected:
    """The sets that a command's `options` name, the `earlier` ones of a recipe in `folder`, and those of the scores.

    `cap` is a run's items per task. Without decontamination, an earlier target that cannot be found is passed on as it
    was recorded.
    """
    named = [_load(record, tokenizer) for record in target_records(vars(options) | {"num_samples_per_task": cap})]
    found, lost = [], []
    for record in with_scored(earlier, corpus, [record for record, _ in named]):
        try:
            found.append(_find(record, named, options, tokenizer, folder))
        except QuadmixError:
            if options.decontaminate:
                raise
            lost.append(record)
    # A set that is named again replaces its old record, whose path may be stale.
    records = {record.fingerprint: record for record, _ in found + named}
    return Protected((*lost, *records.values()), {str(record.fingerprint): texts for record, texts in found + named})


def protect_sample(recipe: Recipe, corpus: CorpusSpec, options: SampleConfig, tokenizer: str) -> Protected:
    """What `sample` keeps out. Targets are read with the recipe's own tokenizer where it is at hand."""
    if not options.decontaminate:
        if options.val_set:
            raise QuadmixError("--val-set names text to keep out, and --no-decontaminate keeps all. Give only one.")
        return Protected(with_scored(recipe.targets, corpus), {})
    if recipe.tokenizer and recipe.tokenizer.name != tokenizer:
        with suppress(QuadmixError):
            tokenizer = choose_tokenizer(recipe, None)
    return protect(options, tokenizer, recipe.targets, recipe.folder, corpus)


def with_scored(
    earlier: Sequence[TargetRecord], corpus: CorpusSpec | None, named: Sequence[TargetRecord] = ()
) -> tuple[TargetRecord, ...]:
    """`earlier`, and the targets of the corpus's scores that neither it nor `named` has."""
    known = [*earlier, *named]

    def is_known(record: TargetRecord) -> bool:
        alike = [other for other in known if record.name != "openhermes" or other.seed == record.seed]  # a sample
        return any(other.name == record.name or _has_moved(record, other) for other in alike)

    return (*earlier, *filterfalse(is_known, scored_targets(corpus) if corpus else ()))


def _has_moved(record: TargetRecord, other: TargetRecord) -> bool:
    return Path(other.name).name == Path(record.name).name != record.name and not Path(record.name).exists()


def choose_tokenizer(recipe: Recipe, given: str | None) -> str:
    """The user's tokenizer, else the recipe's, else the default."""
    if given or not recipe.tokenizer:
        return given or defaults.TOKENIZER
    try:
        found = tokenizer_record(recipe.tokenizer.name)
    except QuadmixError as error:
        raise QuadmixError(f"The recipe was made with a tokenizer that is not at hand. {error}") from error
    if recipe.tokenizer.fingerprint not in (None, found.fingerprint):
        raise QuadmixError(
            f"The tokenizer {found.name} has changed since the recipe was made. Name the one to use with --tokenizer."
        )
    return recipe.tokenizer.name


def tokenizer_record(name: str) -> TokenizerRecord:
    tokenizer = load_tokenizer(name)
    return TokenizerRecord(tokenizer.name, tokenizer.fingerprint)


def loading_options(record: TargetRecord) -> dict[str, Any]:
    """The keywords of `load_valset`."""
    options = {name: getattr(record, name) for name in ("eval_bundle", "source", "seed", "cap", "columns")}
    return {name: value for name, value in options.items() if value is not None}


_Loaded = tuple[TargetRecord, list[str]]


def _load(record: TargetRecord, tokenizer: str) -> _Loaded:
    from quadmix.valset.load import protected_texts  # a recipe without targets need not import the readers

    texts = sorted(protected_texts(record.name, tokenizer=tokenizer, **loading_options(record)))
    return replace(record, fingerprint=fingerprint(texts)), texts


def _find(record: TargetRecord, named: list[_Loaded], options: Targets, tokenizer: str, folder: Path | None) -> _Loaded:
    """Among the sets that were named, else in the run's folder, else where the record or the options say."""
    for other, texts in named:
        # With no fingerprint, a file is known by its name alone. A named set also depends on its options.
        if other.fingerprint == record.fingerprint or (record.fingerprint is None and _has_moved(record, other)):
            return other, texts
    if folder and record.fingerprint:
        file = folder / FOLDER / f"{record.fingerprint}{_SUFFIX}"
        with suppress(QuadmixError, OSError):  # absent or damaged
            if fingerprint(texts := list(unpack(file.read_bytes(), file))) == record.fingerprint:
                return record, texts
    elsewhere = replace(record, source=options.val_source or record.source)
    if record.name == "core" and (options.eval_bundle or any(other.name == "core" for other, _ in named)):
        elsewhere = replace(elsewhere, eval_bundle=target_records(vars(options) | {"val_set": "core"})[0].eval_bundle)
    candidates = [record, elsewhere] if record.eval_bundle else [elsewhere, record]
    for candidate in candidates[: 1 + (elsewhere != record)]:
        fault = 'Its text has changed. To accept that, remove the target\'s "fingerprint" from a copy of the recipe.'
        try:
            if record.fingerprint in (None, (loaded := _load(candidate, tokenizer))[0].fingerprint):
                return loaded
        except QuadmixError as error:
            fault = str(error)
    raise QuadmixError(
        f"The recipe or a score was fitted to {record.name}, whose items must stay out of the dataset, but that set "
        f"cannot be found as it was. {fault}\nPut it back, name a copy with --val-set or --eval-bundle, or use the "
        "recipe from its run's folder. --no-decontaminate goes without the check."
    )
