"""`quadmix score`: the loss of one model or several on a validation set."""

from collections import Counter
from dataclasses import dataclass
from math import isnan
from pathlib import Path
from typing import Any

import numpy as np

from quadmix.api.parts import load_part, with_targets_of_run
from quadmix.base.arrays import Floats
from quadmix.base.names import as_list, each_once
from quadmix.base.progress import log
from quadmix.config.commands import ScoreConfig
from quadmix.config.model import command
from quadmix.errors import QuadmixError
from quadmix.evaluate.models import describe_model
from quadmix.evaluate.threads import score_tokens
from quadmix.execution.device import pick_device
from quadmix.io.spreadsheet import to_csv
from quadmix.io.storage import atomic
from quadmix.results import ScoreResult
from quadmix.tokenizer import load_tokenizer
from quadmix.valset import describe, losses
from quadmix.valset.load import load_valset
from quadmix.valset.losses import Breakdown
from quadmix.valset.valset import ValSet

_DOCUMENT_COLUMNS = ("model", "id", "task", "held_out", "scored_tokens", "scored_bytes", "loss")


@dataclass(frozen=True)
class _Scores:
    model: str
    valset: ValSet
    nats: Floats  # [documents], summed over the scored tokens
    sizes: Floats  # [documents], scored bytes

    @property
    def losses(self) -> Floats:
        return self.nats / self.valset.scored_counts()

    def only(self, ids: set[str]) -> "_Scores":
        kept = np.flatnonzero([name in ids for name in self.valset.ids()])
        return _Scores(self.model, self.valset.take(kept), self.nats[kept], self.sizes[kept])


@command(ScoreConfig)
def score(config: ScoreConfig) -> ScoreResult:
    """The first model's figures, with every model's under `models` and each later one's gap under `differences`."""
    task, per_document = each_once(config.task), config.per_document
    if per_document:
        _check_replaceable(Path(per_document))
    device, fallback = pick_device(config.device), config.tokenizer if "tokenizer" in config.given else None
    described = [describe_model(name, fallback) for name in as_list(config.models)]
    config = with_targets_of_run(config, "val_set")
    # Every model reads the same documents, and every set is checked before any scoring starts.
    block_size = min(config.block_size, *(model.longest_document or config.block_size for model in described))
    options: dict[str, Any] = config.loading() | config.scoring() | {"block_size": block_size, "seed": config.seed}
    names, sets = each_once(config.val_set or "core"), {}
    for name in dict.fromkeys(model.tokenizer for model in described):
        if config.held_out_of:
            valset = load_part(names, config, tokenizer=name, strategy=config.strategy, block_size=block_size)
        else:
            valset = load_valset(names, tokenizer=name, **options)
        sets[name] = _part(valset.with_tasks(task) if task else valset, "all" if config.held_out_of else config.part)
    # These say nothing about the losses, or count items of the whole set, not of the tasks that are scored.
    beside_the_point = ("nothing_held_out", "dropped", "empty_task") if task else ("nothing_held_out",)
    faults = [fault for fault in describe.faults(next(iter(sets.values()))) if fault["kind"] not in beside_the_point]
    for fault in faults:
        log.warning("Fault in the set: %s", fault["message"])

    results = []
    for model in described:
        valset = sets[model.tokenizer]
        nats = losses.document_sums(valset, score_tokens(model, valset, device, config.dtype))
        sizes = losses.document_sums(valset, load_tokenizer(model.tokenizer).token_bytes[valset.tokens[valset.scored]])
        results.append(_Scores(model.name, valset, nats, sizes))
    if per_document:
        _write_documents(Path(per_document), results)
    figures = [_figures(scores) for scores in results]
    metadata = results[0].valset.metadata
    return ScoreResult(
        figures[0],
        val_set=metadata["source"],
        strategy=metadata["strategy"],
        block_size=metadata["block_size"],
        part=config.part,
        faults=faults,
        per_document=per_document,
        models=figures,
        differences=[_difference(scores, results[0]) for scores in results[1:]],
    )


def _part(valset: ValSet, part: str) -> ValSet:
    if part == "all":
        return valset
    documents = valset.side(held_out=part == "held-out")
    if not len(documents):
        raise QuadmixError(f"The {part} part of {valset.metadata['source']} is empty. Give --part all.")
    return valset.take(documents)


def _figures(scores: _Scores) -> dict[str, Any]:
    valset = scores.valset
    overall = _table(
        valset, losses.mean(valset, scores.losses), losses.bits_per_byte(valset, scores.nats, scores.sizes)
    )
    return {
        "model": scores.model,
        "tokenizer": valset.metadata["tokenizer"],
        "val_loss": overall.pop("loss"),
        "scored_tokens": int(valset.scored.sum()),
    } | overall


def _difference(scores: _Scores, baseline: _Scores) -> dict[str, Any]:
    """`scores` less `baseline`, on the documents that both have. Nats per token compare only within a tokenizer."""
    common = set(scores.valset.ids()) & set(baseline.valset.ids())
    ours, theirs = scores.only(common), baseline.only(common)
    valset = theirs.valset
    same = len({side.valset.metadata["tokenizer_fingerprint"] for side in (ours, theirs)}) == 1
    loss = losses.mean(valset, ours.losses - theirs.losses) if same else None
    bits = losses.bits_per_byte_difference(valset, (ours.nats, ours.sizes), (theirs.nats, theirs.sizes))
    return {"model": scores.model, "baseline": baseline.model} | _table(valset, loss, bits)


def _table(valset: ValSet, loss: Breakdown | None, bits: Breakdown) -> dict[str, Any]:
    def cell(nats: losses.Estimate | None, per_byte: losses.Estimate, documents: int) -> dict[str, Any]:
        return {
            "loss": nats and nats.value,
            "standard_error": nats and _known(nats.standard_error),
            "bits_per_byte": per_byte.value,
            "bits_per_byte_standard_error": _known(per_byte.standard_error),
            "documents": documents,
        }

    table = cell(loss.overall if loss else None, bits.overall, len(valset))
    for kind, names in (("tasks", valset.tasks), ("categories", valset.categories)):
        counts = Counter(names[task] for task in valset.task.tolist())
        table[kind] = {
            name: cell(getattr(loss, kind)[name] if loss else None, value, counts[name])
            for name, value in getattr(bits, kind).items()
        }
    return table


def _known(value: float) -> float | None:
    return None if isnan(value) else value


def _check_replaceable(path: Path) -> None:
    if path.exists():
        with path.open("rb") as file:
            if file.readline(1000).strip() != ",".join(_DOCUMENT_COLUMNS).encode():
                raise QuadmixError(f"{path} exists, and `score` did not write it. Give --per-document another file.")


def _write_documents(path: Path, results: list[_Scores]) -> None:
    rows = []
    for scores in results:
        valset = scores.valset
        columns = (valset.held_out, valset.scored_counts(), scores.sizes.astype(int), scores.losses)
        for name, task, *figures in zip(valset.ids(), valset.task, *(c.tolist() for c in columns), strict=True):
            rows.append([scores.model, name, valset.tasks[task], *figures])
    with atomic(path) as partial:
        partial.write_bytes(to_csv(_DOCUMENT_COLUMNS, rows))
