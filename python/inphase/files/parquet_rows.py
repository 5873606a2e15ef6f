"""The rows of a Parquet or Arrow file, as the values that JSON would give."""

import io
import json
import math
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from inphase._engine import InputError
from inphase.files.record import Record
from inphase.runtime.limits import MAX_ROW_LENGTH, ROW_TOO_LONG, TOO_DEEP, is_too_deep
from inphase.runtime.messages import first_line, printable

# Arrow cannot read more than 2 GiB of a nested column at once. This many of the longest rows fit.
_BATCH_ROWS = 2**31 // MAX_ROW_LENGTH - 1
_READ_ERRORS = (pa.ArrowException, OSError, ValueError, KeyError, OverflowError, RecursionError)


def arrow_records(name: str, file: io.IOBase, is_parquet: bool) -> Iterator[Record]:
    """Of a Parquet file, or of the Arrow stream that `datasets` writes in `save_to_disk`."""
    number = 0
    try:
        if is_parquet:
            table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            batches = table.iter_batches(_BATCH_ROWS, use_threads=False)
        else:
            batches = pa.ipc.open_stream(file)
        for batch in batches:
            if not is_parquet:  # the stream's reader does not check the file's offsets
                batch.validate(full=True)
            names = batch.schema.names
            if repeated := [each for each in names if names.count(each) > 1]:
                raise InputError(f'{name}: two columns are named "{printable(repeated[0])}"')
            _check_lengths(name, batch, number)
            of_json = {each.name: each.type for each in batch.schema if _holds_json(each.type)}
            for values in zip(*map(_column_values, batch.columns), strict=True):
                number += 1
                place, row = f"{name} (row {number})", dict(zip(names, values, strict=True))
                parsed = {key: _parsed(row[key], type_) for key, type_ in of_json.items()}
                yield Record(place, row | parsed, row) if parsed else Record(place, row)
    except InputError:
        raise
    except _READ_ERRORS as error:
        kind = "Parquet" if is_parquet else "Arrow"
        where = f" after row {number}" if number else ""
        raise InputError(f"cannot read {name} as {kind}{where} ({first_line(error)})") from None


def _check_lengths(name: str, batch: pa.RecordBatch, rows_before: int) -> None:
    if batch.get_total_buffer_size() > MAX_ROW_LENGTH:
        for index in range(len(batch)):
            if batch.slice(index, 1).nbytes > MAX_ROW_LENGTH:
                raise InputError(f"{name} (row {rows_before + index + 1}): {ROW_TOO_LONG}")


def _column_values(column: pa.Array) -> list[Any]:
    if pa.types.is_float32(column.type):
        # By way of its shortest spelling, or a label of 0.1 would be 0.10000000149.
        column = column.cast(pa.string()).cast(pa.float64())
    if _is_plain(column.type):
        return list(column.to_pylist())
    return [_plain(value) for value in column.to_pylist(maps_as_pydicts="strict")]


def _holds_json(kind: pa.DataType) -> bool:
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return isinstance(kind, pa.JsonType) or any(map(_holds_json, inner))


def _parsed(value: Any, kind: pa.DataType) -> Any:
    """`datasets` gives the JSON type to values that differ in their types or keys."""
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        if is_too_deep(parsed := json.loads(value)):
            raise ValueError(TOO_DEEP)
        return parsed
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {key: _parsed(item, kind.field(key).type) for key, item in value.items()}
    return [_parsed(item, kind.value_type) for item in value] if isinstance(value, list) else value


def _is_plain(kind: pa.DataType) -> bool:
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return _is_plain(kind.value_type)
    return kind in (pa.string(), pa.large_string()) or bool(pa.types.is_integer(kind))


def _plain(value: Any, in_list: bool = False) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        # Parquet gives each message, tool and call the keys of all the others, as nulls.
        kept = (pair for pair in value.items() if pair[1] is not None or not in_list)
        return {str(key): _plain(item, in_list) for key, item in kept}
    if isinstance(value, list):
        return [_plain(item, in_list=True) for item in value]
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return value
    return str(value)  # a date or a decimal
