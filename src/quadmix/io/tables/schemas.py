"""One schema for shards whose types differ, and a conversion to it that changes no value."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from functools import reduce
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from quadmix.io.tables.columns import is_text, to_numbers

EXACT_IN_A_FLOAT = 2**53  # integers up to this
EXACT_NUMBER = pa.json_()  # numbers that no numeric type holds together are kept as their digits
# In a shard's schema, an int64 with values that a float would round. `unite` makes it int64 again where it can.
_WIDE = pa.decimal256(19, 0)
_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(kind)


def _map_leaves(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """`kind` with each type that holds no other changed, in depth-first order."""
    old = [kind.field(number) for number in range(kind.num_fields)]
    new = [field.with_type(_map_leaves(field.type, change)) for field in old]
    if new == old:
        return kind if pa.types.is_nested(kind) else change(kind)
    if pa.types.is_struct(kind):
        return pa.struct(new)
    if pa.types.is_map(kind):
        return pa.map_(*(field.type for field in new[0].type))
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(new[0], kind.list_size)
    return pa.large_list(new[0]) if pa.types.is_large_list(kind) else pa.list_(new[0])


def leaf_arrays(arrays: Iterable[pa.Array]) -> Iterator[pa.Array]:
    """The values at the bottom of structs and lists, in depth-first order."""
    for values in arrays:
        if pa.types.is_struct(values.type):
            yield from leaf_arrays(values.flatten())
        else:
            yield from leaf_arrays([values.flatten()]) if _is_list(values.type) else [values]


def with_wide_integers(schema: pa.Schema, is_wide: Callable[[int], bool]) -> pa.Schema:
    """A shard's schema for `merge`. `is_wide` says whether the int64 leaf of that number is too large for a float."""
    numbers = count()

    def mark(kind: pa.DataType) -> pa.DataType:
        number = next(numbers)
        return _WIDE if kind == pa.int64() and is_wide(number) else kind

    return pa.schema(_map_leaves(pa.struct(schema), mark))


def observed(batch: pa.RecordBatch) -> pa.Schema:
    """`with_wide_integers` by the values of a batch."""
    leaves = list(leaf_arrays(batch.columns))

    def is_wide(number: int) -> bool:
        return any(abs(bound or 0) > EXACT_IN_A_FLOAT for bound in pc.min_max(leaves[number]).as_py().values())

    return with_wide_integers(batch.schema, is_wide)


def merge(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """One schema that holds them all: columns are united, numbers widen, and types that clash become text."""
    return pa.schema(reduce(_merge_fields, schemas, []))


def unite(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """The last `merge`, which gives the schema of the output."""
    return pa.schema(_map_leaves(pa.struct(merge(schemas)), lambda kind: pa.int64() if kind == _WIDE else kind))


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
    if pa.types.is_map(first) and pa.types.is_map(second):
        return pa.map_(_merge_types(first.key_type, second.key_type), _merge_types(first.item_type, second.item_type))
    if exact := _exact_number_type(first, second) or _exact_number_type(second, first):
        return exact
    try:
        pair = [pa.schema({"column": kind}) for kind in (first, second)]
        return pa.unify_schemas(pair, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return pa.string()


def _exact_number_type(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """For the pairs of numbers that Arrow would merge into a type that rounds or overflows."""
    floating, signed = pa.types.is_floating(second), pa.types.is_signed_integer(second)
    if first == EXACT_NUMBER and (floating or pa.types.is_integer(second) or pa.types.is_decimal(second)):
        return EXACT_NUMBER
    if floating and (first == pa.uint64() or pa.types.is_decimal(first)):
        return EXACT_NUMBER
    if first == pa.uint64() and (signed or second == _WIDE):
        return pa.decimal128(20, 0)
    if first == _WIDE and second != pa.uint64() and pa.types.is_integer(second):
        return _WIDE
    if first == _WIDE and pa.types.is_decimal(second):
        return _merge_types(pa.decimal128(19, 0), second)
    if pa.types.is_decimal(first) and first != _WIDE and pa.types.is_integer(second):
        return _merge_types(first, pa.decimal128(20, 0))
    return None


def _plain(kind: pa.DataType) -> pa.DataType:
    """Without what some kernels and writers refuse: dictionaries, views and structs of no fields."""
    if pa.types.is_dictionary(kind):
        return kind.value_type
    if pa.types.is_struct(kind):
        return pa.struct(_merge_fields([], kind)) if kind.num_fields else pa.null()
    if _is_list(kind) and _plain(kind.value_type) != kind.value_type:
        return pa.list_(_plain(kind.value_type))
    return pa.string() if kind == pa.string_view() else kind


def times_as_text(kind: pa.DataType) -> pa.DataType:
    """Python's own types for times have no nanoseconds, and no years past 9999."""
    return _map_leaves(kind, lambda leaf: pa.string() if pa.types.is_temporal(leaf) else leaf)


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
    if _is_list(kind) or pa.types.is_map(kind):
        return _convert_lists(values, kind)
    if is_text(kind) and pa.types.is_nested(values.type):
        return as_json_text(_convert(values, times_as_text(values.type), length).to_pylist()).cast(kind)
    if is_text(kind) and pa.types.is_duration(values.type):  # in ISO 8601, since Arrow's text has no unit
        digits = _DIGITS[values.type.unit]
        ticks = values.cast(pa.int64()).to_pylist()
        texts = [None if n is None else f"{'-' * (n < 0)}PT{Decimal(abs(n)).scaleb(-digits):f}S" for n in ticks]
        return pa.array(texts, kind)
    if is_text(values.type) and pa.types.is_floating(kind):  # scores, whose commas the index found to be decimal
        return pa.array(to_numbers(pc.replace_substring(values, ",", "."), "A score column"), kind, from_pandas=True)
    if kind == EXACT_NUMBER:
        return values.cast(pa.string()).cast(kind)
    return values.cast(kind, safe=not pa.types.is_floating(kind))  # so a time that a finer unit cannot hold is refused


def _convert_lists(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """A map is a list of structs, each with a key and a value."""
    if pa.types.is_map(values.type):
        entries = pa.struct([("key", values.type.key_type), ("value", values.type.item_type)])
        values = values.cast(pa.list_(entries))
    offsets = np.concatenate([[0], np.cumsum(pc.list_value_length(values).fill_null(0))]).astype(np.int32)
    if pa.types.is_map(kind):
        keys, items = values.flatten().flatten()
        keys, items = _convert(keys, kind.key_type, len(keys)), _convert(items, kind.item_type, len(items))
        return pa.MapArray.from_arrays(offsets, keys, items, kind, mask=values.is_null())
    items = _convert(values.flatten(), kind.value_type, offsets[-1])
    return pa.ListArray.from_arrays(offsets, items, mask=values.is_null()).cast(kind)


def as_json_text(values: Sequence[object]) -> pa.Array:
    texts = [value if isinstance(value, str | None) else json.dumps(value, default=str) for value in values]
    return pa.array(texts, pa.string())


def take(batch: pa.RecordBatch, rows: NDArray[np.int64]) -> pa.RecordBatch:
    if pa.string_view() in batch.schema.types:  # Arrow cannot take from views
        batch = conform(batch, merge([batch.schema]))
    return batch.take(rows)
