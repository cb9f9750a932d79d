"""A first look at a corpus, for `inspect`: its columns, what each might be for, and how its scores are spread.

The guesses come from the first 2,000 rows of a few shards; only the columns' names and types are read from all.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from quadmix.corpus.index import CorpusIndex
from quadmix.corpus.presets import PRESETS
from quadmix.corpus.shards import columns_in
from quadmix.corpus.spec import CorpusSpec
from quadmix.errors import QuadmixError
from quadmix.execution import Executor
from quadmix.io import input_limits
from quadmix.io.tables import columns, schemas
from quadmix.io.tables.batches import Request, first_batch
from quadmix.io.tables.files import FILE_COLUMN, SOURCE_COLUMN, BadShard, Shard

PERCENTILES = (0, 1, 25, 50, 75, 99, 100)
_SHARDS, _ROWS = 4, 2000  # looked at, for the columns' values
_FOLDERS = 32  # whose layouts are compared
_SCORED_DOCUMENTS = 500_000  # behind the percentiles
_LABELS = 64  # the most that a suggested domain column has
_DOMAIN_WORDS = ("domain", "source", "topic", "category", "subset", "label")
_SCORE_WORDS = ("score", "quality", "rating")
_NOT_SCORE_WORDS = {"id", "idx", "index", "count", "tokens", "row", "shard", "timestamp", "date", "year"}


@dataclass(frozen=True)
class ColumnSummary:
    name: str
    type: str
    null_share: float
    distinct: int | None  # among the rows looked at
    mean_length: float  # of text, in characters
    could_be: str | None  # "text", "domain" or "quality"
    lacking_shards: int = 0  # that do not have the column; for JSON, in their first rows
    lacking_example: str | None = None


def survey_columns(spec: CorpusSpec, executor: Executor) -> list[ColumnSummary]:
    """The columns of all shards, with the values of the first rows of a few.

    A column gets no role if some shards of a source have it and others lack it.
    """
    shards = spec.stat()
    layouts: dict[pa.Schema, list[Shard]] = defaultdict(list)
    for shard, layout in zip(shards, executor.map(partial(columns_in, text=spec.text), shards), strict=True):
        if layout:
            layouts[layout].append(shard)
    if not layouts:
        return []
    schema = schemas.unite(layouts)
    examples = [alike[0] for alike in layouts.values()][: max(_SHARDS, len(spec.sources))]
    sampled = dict.fromkeys([*shards[:: -(-len(shards) // _SHARDS)], *examples])
    batches = [batch for shard in sampled if (batch := first_batch(Request(shard, spec.text)))]
    if not batches:
        return []
    merged = schemas.merge(batch.schema for batch in batches)
    sample = pa.concat_batches([schemas.conform(batch[:_ROWS], merged) for batch in batches])
    found = []
    for name, kind in columns.leaves(schema):
        column = replace(_describe(name, columns.get(sample, name)), type=str(kind))
        if lacking := [
            shard for layout, alike in layouts.items() if not columns.resolve(layout, name) for shard in alike
        ]:
            having = {shard.source for layout in layouts if columns.resolve(layout, name) for shard in layouts[layout]}
            if partly := [shard for shard in lacking if shard.source in having]:
                column = replace(column, could_be=None, lacking_shards=len(partly), lacking_example=partly[0].path)
        found.append(replace(column, could_be=None) if name == FILE_COLUMN else column)
    return found


def _describe(name: str, values: pa.Array) -> ColumnSummary:
    text, role = columns.is_text(values.type), None
    distinct = pc.count_distinct(values).as_py() if text or columns.is_number(values.type) else None
    length = (pc.mean(pc.utf8_length(values)).as_py() or 0.0) if text else 0.0
    words = set(name.lower().replace(".", "_").split("_"))
    if distinct and not words & _NOT_SCORE_WORDS:
        few = 1 < distinct <= min(_LABELS, len(values) // 2)
        if not _holds_numbers(values):
            role = "domain" if few and length < 50 else "text" if length >= 50 else None
        elif few and words & set(_DOMAIN_WORDS) and not words & set(_SCORE_WORDS):
            role = "domain"
        elif distinct > 1 and (not pa.types.is_integer(values.type) or words & set(_SCORE_WORDS)):
            role = "quality"
    return ColumnSummary(name, str(values.type), values.null_count / len(values), distinct, length, role)


def _holds_numbers(values: pa.Array) -> bool:
    try:
        columns.to_numbers(values, "")
    except QuadmixError:
        return False
    return True


def matching_preset(found: list[ColumnSummary]) -> str | None:
    names = {column.name for column in found if not column.lacking_shards}
    for name, preset in PRESETS.items():
        if {*preset.quality.values(), *filter(None, [preset.domain, preset.telltale])} <= names:
            return name
    return None


def text_columns(spec: CorpusSpec, known: Sequence[str]) -> dict[str, str]:
    """By source, or else by subfolder: the first of the `known` text columns that it has, or else the likeliest."""
    found: dict[str, str] = {}
    for shard in spec.stat():
        group = shard.source or shard.name.rpartition("/")[0].partition("/")[0]
        if group not in found and not shard.members and (spec.sources or len(found) < _FOLDERS):
            with suppress(BadShard):
                if batch := first_batch(Request(shard, known[0])):
                    names = (
                        name for name, _ in columns.leaves(batch.schema) if name not in (SOURCE_COLUMN, FILE_COLUMN)
                    )
                    described = [_describe(name, columns.get(batch[:_ROWS], name)) for name in names]
                    own = next((name for name in known if columns.resolve(batch.schema, name)), None)
                    found[group] = own or suggest_text(described) or "text"
    return found


def suggest_text(found: list[ColumnSummary]) -> str | None:
    """None if the default will do."""
    if not found or any(column.name.strip().lower() == "text" for column in found):
        return None
    return max(found, key=lambda column: (column.could_be == "text", column.mean_length)).name


def suggest_domain(found: list[ColumnSummary]) -> str | None:
    def doubt(column: ColumnSummary) -> tuple[bool, float]:
        return not any(word in column.name.lower() for word in _DOMAIN_WORDS), column.null_share

    labels = [column for column in found if column.could_be == "domain" and column.name.lower() != "text"]
    return min(labels, key=doubt).name if labels else None


def suggest_scores(found: list[ColumnSummary]) -> list[str]:
    """Once each, though shards may spell a name in different letter cases."""
    names = {column.name.lower(): column.name for column in reversed(found) if column.could_be == "quality"}
    return [column.name for column in found if column.name in names.values()][: input_limits.CRITERIA]


def score_distributions(index: CorpusIndex, executor: Executor) -> dict[str, dict[str, Any]]:
    """Per criterion, as stored: percentiles of a uniform sample, and the share of it that has the commonest value."""
    share = _SCORED_DOCUMENTS / int(index.domain_documents.sum())
    scores = np.concatenate(list(executor.map(partial(_some_scores, index, share), range(len(index.parts)))))
    spread = {}
    for criterion, column, missing in zip(index.spec.quality, scores.T, index.missing_scores, strict=True):
        values = column[~np.isnan(column)]
        values = 0 - values if criterion.low else values
        # Halved, so that the step from the lowest score to the highest cannot overflow.
        percentiles = (
            (2 * np.percentile(values / 2, PERCENTILES)).tolist() if len(values) else [None] * len(PERCENTILES)
        )
        spread[criterion.name] = {
            "column": criterion.column,
            "better": "low" if criterion.low else "high",
            "missing": int(missing),
            "percentiles": dict(zip(map(str, PERCENTILES), percentiles, strict=True)),
            "largest_tie": float(np.unique(values, return_counts=True)[1].max() / len(values)) if len(values) else None,
        }
    return spread


def _some_scores(index: CorpusIndex, share: float, number: int) -> NDArray[np.float64]:
    table = index.table(number)
    return table.scores[table.key <= share * 2.0**64]
