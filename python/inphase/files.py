"""Reads users' text files as editors and other programs save them."""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inphase._engine import InputError
from inphase.messages import brief

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BINARY_FORMATS = {b"PAR1": "Parquet", b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip"}


@dataclass(frozen=True)
class Record:
    """One row of a data file, with its place there."""

    place: str
    fields: dict[str, Any]

    def error(self, field: str, problem: str) -> InputError:
        return InputError(f'{self.place}: "{field}" {problem}')


def read_text(path: str | Path) -> str:
    """The file's text without a byte-order mark, and with every line ending as a line feed."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    for magic, name in _BINARY_FORMATS.items():
        if data.startswith(magic):
            raise InputError(f"{path} is a {name} file, but plain text is needed")
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark))
    encoding = next(marked, "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}:{line}: not valid {encoding.upper()}; save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise InputError(f"{path} holds null bytes, so it is not text; save it as UTF-8")
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def read_json_object(path: Path) -> dict[str, Any]:
    return _parse_object(read_text(path), str(path), first_line=1)


def read_records(path: str) -> Iterator[Record]:
    """The objects of a JSON Lines file."""
    # Not splitlines(): it also splits at characters that JSON strings may hold, such as U+2028.
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        # Joining files with `cat` leaves their byte-order marks at the start of lines.
        line = line.removeprefix("\ufeff")
        if not line.strip():
            continue
        if line.lstrip().startswith("[") or line.strip() == "{":
            raise InputError(
                f"{path}:{number}: data must be JSON Lines, one whole object on each line; "
                "`jq -c '.[]'` converts an array, and `jq -c .` indented objects"
            )
        yield Record(f"{path}:{number}", _parse_object(line, path, number))


def _parse_object(text: str, path: str, first_line: int) -> dict[str, Any]:
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        problem = error.msg.removesuffix(" at")
        rest = text[error.pos :].partition("\n")[0]
        found = f", found {brief(rest)}" if rest else ""
        raise InputError(
            f"{path}:{line}: not valid JSON: {problem} at column {error.colno}{found}"
        ) from None
    except RecursionError:
        raise InputError(f"{path}:{first_line}: the JSON is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{path}:{first_line}: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path}:{first_line}: expected a JSON object, got {brief(value)}")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields and fields[key] != value:
            raise ValueError(f'"{key}" is given twice, with different values')
        fields[key] = value
    return fields


# pandas writes a missing value as NaN.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_without_repeats,
    parse_constant=lambda name: None if name == "NaN" else float(name),
)
