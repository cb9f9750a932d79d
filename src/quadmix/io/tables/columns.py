"""Arrow columns as people store them: nested, in another letter case, or of a type that differs between shards."""

from collections.abc import Iterable, Iterator
from functools import lru_cache, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from quadmix.base.arrays import text_buffers
from quadmix.base.messages import listed
from quadmix.errors import QuadmixError
from quadmix.io import input_limits, spreadsheet
from quadmix.io.tables.files import reading

_BOOLEANS = {"true": "1", "false": "0"}


class UnfitColumn(QuadmixError):
    """A column whose values cannot be domains, or cannot be scores."""

    def __init__(self, message: str, column: str = "") -> None:
        super().__init__(message)
        self.column = column


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind) or kind == pa.bool_()


def resolve(fields: pa.Schema | pa.StructType, column: str) -> list[str] | None:
    """The field names that lead to a dotted `column`. An exact name wins over one in another letter case."""
    names = fields.names
    for number, rest in _candidates(tuple(names), column):
        if rest is None:
            return [names[number]]
        if pa.types.is_struct(kind := fields.field(number).type) and (path := resolve(kind, rest)):
            return [names[number], *path]
    return None


@lru_cache(maxsize=1024)  # a corpus asks the same few questions of every batch
def _candidates(names: tuple[str, ...], column: str) -> list[tuple[int, str | None]]:
    """The numbers of the fields that `column` may begin with, best first, each with what follows its dot."""
    found: list[tuple[int, str | None]] = []
    for number in sorted(range(len(names)), key=lambda number: not f"{column}.".startswith(f"{names[number]}.")):
        name = names[number].strip().lower()
        if name == column.lower():
            found.append((number, None))
        elif column.lower().startswith(f"{name}."):
            found.append((number, column[len(name) + 1 :]))
    return found


def leaves(fields: Iterable[pa.Field], prefix: str = "") -> Iterator[tuple[str, pa.DataType]]:
    """Every column's dotted path and type."""
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from leaves(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field.type


def check_shape(schema: pa.Schema) -> None:
    level, depth, count = schema.types, 0, 0
    while level:
        depth, count = depth + 1, count + sum(not kind.num_fields for kind in level)
        input_limits.check_depth(depth)
        level = [kind.field(index).type for kind in level for index in range(kind.num_fields)]
    if count > input_limits.COLUMNS:
        raise ValueError(f"its rows have more distinct fields than the limit of {input_limits.COLUMNS:,}")


def check_spelling(batch: pa.RecordBatch, column: str, path: str) -> None:
    """Rows that name a column in another letter case than the others would pass for rows without it."""
    twins = [name for name in batch.schema.names if name.strip().lower() == column.lower()]
    if len(twins) > 1 and not pc.and_(batch[twins[0]].is_valid(), batch[twins[1]].is_valid()).true_count:
        spellings = " and ".join(map(repr, twins))
        raise QuadmixError(f"{path} has some rows with each of {spellings}. Spell the field alike in all rows.")


def no_such_column(path: str, column: str, schema: pa.Schema) -> QuadmixError:
    names = [name for name, _ in leaves(schema)]
    return QuadmixError(
        f"{path} has no column {column!r}. It has {listed(names, 30)}. Name one with --text, --domain or --quality "
        "(`quadmix inspect` suggests them), or leave the file out. If the corpus's folders differ in layout, give "
        "--by-folder, and --text once for each text column."
    )


def get(batch: pa.RecordBatch, column: str) -> pa.Array:
    """A column's values; all null if the batch lacks it."""
    path = resolve(batch.schema, column)
    if path is None:
        return pa.nulls(len(batch))
    values = reduce(lambda parent, name: pc.struct_field(parent, [name]), path[1:], batch.column(path[0]))
    values = values.storage if isinstance(values.type, pa.JsonType) else values
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values


def to_texts(values: pa.Array, where: str) -> pa.Array:
    """As large strings, with an empty one for a null."""
    if not (is_text(values.type) or values.type in (pa.null(), pa.binary(), pa.large_binary())):
        raise QuadmixError(f"{where} holds {values.type}, not text. Name the text column with --text.")
    texts = values.cast(pa.large_string())
    return texts.fill_null("") if texts.null_count else texts


def texts_of(batch: pa.RecordBatch, column: str, path: str) -> pa.Array:
    """`to_texts` for a batch that no pass has checked yet."""
    with reading(path):
        texts = to_texts(get(batch, column), f"{path}: column {column!r}")
        texts.validate(full=True)
        input_limits.check_size(np.diff(text_buffers(texts)[1]).max(initial=0), "a text")
    return texts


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
        encoded = values.dictionary_encode()
    cells = [_BOOLEANS.get(cell.strip().lower(), cell) for cell in encoded.dictionary.to_pylist()]
    numbers = spreadsheet.parse_numbers(cells, spreadsheet.shows_decimal_commas(cells))
    if None in numbers:
        raise QuadmixError(
            f"{where} holds {cells[numbers.index(None)][:40]!r}, which is not a plain number. "
            "Write scores as 1234.5, and leave a missing one empty."
        )
    return pa.array(numbers, pa.float64()).take(encoded.indices)
