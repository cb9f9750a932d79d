"""Arrow columns as people store them: nested, in another letter case, or of a type that differs between shards."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from quadmix.errors import QuadmixError

_NO_VALUE = ["", "na", "n/a", "#n/a", "null", "none", "-"]
_NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)$"


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind) or kind == pa.bool_()


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind)


def resolve(fields: Iterable[pa.Field], column: str) -> list[str] | None:
    """The field names that lead to a dotted `column`. An exact name wins over one in another letter case."""
    for field in sorted(fields, key=lambda field: not f"{column}.".startswith(f"{field.name}.")):
        name = field.name.strip().lower()
        if name == column.lower():
            return [field.name]
        nested = column.lower().startswith(f"{name}.") and pa.types.is_struct(field.type)
        if nested and (rest := resolve(field.type, column[len(name) + 1 :])):
            return [field.name, *rest]
    return None


def leaves(fields: Iterable[pa.Field], prefix: str = "") -> Iterator[tuple[str, pa.DataType]]:
    """Every column's dotted path and type."""
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from leaves(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field.type


def no_such_column(path: str, column: str, schema: pa.Schema) -> QuadmixError:
    names = [name for name, _ in leaves(schema)]
    return QuadmixError(
        f"{path} has no column {column!r}. It has {', '.join(map(repr, names[:30])) or 'none'}"
        f"{', …' * (len(names) > 30)}. Name one with --text, --domain or --quality (`quadmix inspect` suggests them), "
        "or leave the file out."
    )


def get(batch: pa.RecordBatch, column: str) -> pa.Array:
    """A column's values; all null if the batch lacks it."""
    path = resolve(batch.schema, column)
    if path is None:
        return pa.nulls(len(batch))
    values = reduce(lambda parent, name: pc.struct_field(parent, [name]), path[1:], batch.column(path[0]))
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values


def to_texts(values: pa.Array, where: str) -> pa.Array:
    """As large strings, with an empty one for a null."""
    if not (is_text(values.type) or values.type in (pa.null(), pa.binary(), pa.large_binary())):
        raise QuadmixError(f"{where} holds {values.type}, not text. Name the text column with --text.")
    texts = values.cast(pa.large_string())
    return texts.fill_null("") if texts.null_count else texts


def text_buffers(texts: pa.Array) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """The bytes of large strings, not copied, and the offsets [texts + 1] into them."""
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64)[texts.offset : texts.offset + len(texts) + 1]
    return np.frombuffer(memoryview(data or b"").toreadonly(), np.uint8), bounds.copy()


def to_labels(values: pa.Array, where: str) -> pa.Array:
    """As trimmed strings, with a null for a blank or NaN. The label of 3.0 is "3"."""
    if pa.types.is_nested(values.type):
        raise QuadmixError(f"{where} holds {values.type}. Give --domain a column with one label per document.")
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
    labels = pc.utf8_trim_whitespace(values.cast(pa.string()))
    return pc.if_else(pc.equal(labels, ""), None, labels)


def to_numbers(values: pa.Array, where: str) -> NDArray[np.float64]:
    """As floats, with NaN for a missing value."""
    if is_text(values.type):
        values = _parse_numbers(values.cast(pa.string()), where)
    elif not (is_number(values.type) or values.type == pa.null()):
        raise QuadmixError(f"{where} holds {values.type}. Give --quality a column with one number per document.")
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _parse_numbers(values: pa.Array, where: str) -> pa.Array:
    try:
        return values.cast(pa.float64())
    except pa.ArrowInvalid:
        values = pc.utf8_lower(pc.utf8_trim_whitespace(values))
    values = pc.if_else(pc.is_in(values, pa.array(_NO_VALUE)), None, values)

    def matching(pattern: str) -> int:
        return pc.sum(pc.match_substring_regex(values, pattern), min_count=0).as_py()

    # 1,234 could be a thousand. Commas are decimal only beside one that must be, and no decimal point.
    if matching(",") > matching(r"^[+-]?[1-9]\d{0,2}(,\d{3})+$") and not matching(r"\."):
        numbers = pc.replace_substring(values, ",", ".")
    else:
        numbers = values
    numbers = pc.replace_substring_regex(pc.replace_substring_regex(numbers, "^true$", "1"), "^false$", "0")
    if len(wrong := values.filter(pc.invert(pc.match_substring_regex(numbers, _NUMBER)))):
        raise QuadmixError(
            f"{where} holds {wrong[0].as_py()[:40]!r}, which is not a plain number. "
            "Write scores as 1234.5, and leave a missing one empty."
        )
    return numbers


def merge_schemas(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """One schema that holds them all: columns are united, numbers widen, and types that clash become text."""
    return pa.schema(reduce(_merge_fields, schemas, []))


def _merge_fields(first: Iterable[pa.Field], second: Iterable[pa.Field]) -> list[pa.Field]:
    kinds = {field.name: field.type for field in first}
    for field in second:
        kinds[field.name] = _merge_types(kinds.get(field.name, pa.null()), field.type)
    return [pa.field(name, kind) for name, kind in kinds.items()]


def _merge_types(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    second = _plain(second)
    if first in (second, pa.null()) or second == pa.null():
        return first if second == pa.null() else second
    if pa.types.is_struct(first) and pa.types.is_struct(second):
        return pa.struct(_merge_fields(first, second))
    if _is_list(first) and _is_list(second):
        return pa.list_(_merge_types(first.value_type, second.value_type))
    try:
        pair = [pa.schema({"column": kind}) for kind in (first, second)]
        return pa.unify_schemas(pair, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return pa.string()


def _plain(kind: pa.DataType) -> pa.DataType:
    """Without what some kernels and writers refuse: dictionaries, views and structs of no fields."""
    if pa.types.is_dictionary(kind):
        return kind.value_type
    if pa.types.is_struct(kind):
        return pa.struct(_merge_fields([], kind)) if kind.num_fields else pa.null()
    if pa.types.is_list(kind) and _plain(kind.value_type) != kind.value_type:
        return pa.list_(_plain(kind.value_type))
    return pa.string() if kind == pa.string_view() else kind


def conform(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """`batch` in the columns and types of a merged schema."""
    if batch.schema == schema:
        return batch.replace_schema_metadata()
    if not schema.names:
        return batch.select([])
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    return pa.record_batch([_convert(columns.get(field.name), field.type, len(batch)) for field in schema], schema)


def _convert(values: pa.Array | None, kind: pa.DataType, length: int) -> pa.Array:
    if values is None or _plain(values.type) == pa.null():
        return pa.nulls(length, kind)
    if values.type == kind:
        return values
    if pa.types.is_struct(kind):
        children = dict(zip(values.type.names, values.flatten(), strict=True))
        converted = [_convert(children.get(field.name), field.type, length) for field in kind]
        return pa.StructArray.from_arrays(converted, fields=list(kind), mask=values.is_null())
    if pa.types.is_list(kind):
        offsets = np.concatenate([[0], np.cumsum(pc.list_value_length(values).fill_null(0))]).astype(np.int32)
        items = _convert(values.flatten(), kind.value_type, offsets[-1])
        return pa.ListArray.from_arrays(offsets, items, kind, mask=values.is_null())
    if is_text(kind) and pa.types.is_nested(values.type):
        return as_json_text(values.to_pylist()).cast(kind)
    if is_text(values.type) and pa.types.is_floating(kind):  # scores, whose commas the index found to be decimal
        return pa.array(to_numbers(pc.replace_substring(values, ",", "."), "A score column"), kind, from_pandas=True)
    return values.cast(kind, safe=False)


def as_json_text(values: Sequence[object]) -> pa.Array:
    texts = [value if isinstance(value, str | None) else json.dumps(value, default=str) for value in values]
    return pa.array(texts, pa.string())


def take(batch: pa.RecordBatch, rows: NDArray[np.int64]) -> pa.RecordBatch:
    if pa.string_view() in batch.schema.types:  # Arrow cannot take from views
        batch = conform(batch, merge_schemas([batch.schema]))
    return batch.take(rows)
