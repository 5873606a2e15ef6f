"""Opens one data file: its compression and its format are told from its content."""

import bz2
import gzip
import io
import itertools
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import PurePath
from typing import Any

from inphase._engine import InputError
from inphase.files.json_rows import json_records
from inphase.files.record import Record
from inphase.files.table_rows import table_records
from inphase.files.text import text_chunks
from inphase.runtime.messages import count, first_line

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
_DATA_SUFFIXES = (*_JSON_SUFFIXES, *_TABLE_SUFFIXES, ".parquet", ".arrow")
_COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
# In a table whose lines end in line feeds, a carriage return is part of a cell's text.
_HEADER_OF_LINE_FEEDS = re.compile(rb"(?=.*\w)[^\r\n{\[]+\n")


def data_suffix(name: str) -> str:
    """`.csv` for `a.CSV.gz`, and nothing for a name that is not a data file's."""
    path = PurePath(name.lower())
    suffix = PurePath(path.stem).suffix if path.suffix in _COMPRESSION_SUFFIXES else path.suffix
    return suffix if suffix in _DATA_SUFFIXES else ""


def file_records(name: str, path: str, prompt_key: str) -> Iterator[Record]:
    """`name` is what messages call the file at `path`."""
    try:
        with ExitStack() as held:
            stored = held.enter_context(open(path, "rb"))
            file = held.enter_context(_decompressed(name, stored))
            is_parquet = file.peek().startswith(b"PAR1")
            if is_parquet or file.peek().startswith(b"\xff\xff\xff\xff"):
                from inphase.files.parquet_rows import arrow_records  # pyarrow is slow to import

                # Parquet is read from its end, which a pipe or a compressed file cannot seek to.
                streams = not is_parquet or (file is stored and file.seekable())
                source = file if streams else io.BytesIO(file.read())
                yield from arrow_records(name, source, is_parquet)
            else:
                keeps_returns = bool(_HEADER_OF_LINE_FEEDS.match(file.peek()))
                yield from _text_records(name, text_chunks(name, file, keeps_returns), prompt_key)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        cause = getattr(error, "strerror", None) or f"it is cut or corrupt ({first_line(error)})"
        raise InputError(f"cannot read {name}: {cause}") from None


def _text_records(name: str, chunks: Iterator[str], prompt_key: str) -> Iterator[Record]:
    start = next(chunks, "")
    suffix = data_suffix(name)
    # A table's title may begin with a bracket too.
    opening = r'\{\s*"|\[\s*\{' if suffix in _TABLE_SUFFIXES else r"[\[{]|\Z"
    is_json = suffix in _JSON_SUFFIXES or re.match(rf"[\s\ufeff]*(?:{opening})", start)
    read = json_records if is_json else table_records
    return read(name, itertools.chain([start], chunks), prompt_key)


def _decompressed(name: str, file: io.BufferedReader) -> io.BufferedReader:
    openers: dict[bytes, Callable[[io.BufferedReader], Any]] = {
        rb"\x1f\x8b": gzip.open,
        rb"BZh[1-9]": bz2.open,
        rb"\xfd7zXZ": lzma.open,
        rb"\x28\xb5\x2f\xfd": _open_zstandard,
        rb"PK\x03\x04": lambda archive: _open_only_member(name, archive),
    }
    for magic, opener in openers.items():
        if re.match(magic, file.peek()):
            file = io.BufferedReader(opener(file))
            break
    if file.peek()[257:263] in (b"ustar\0", b"ustar ") and b"\0" in file.peek()[:257]:
        raise InputError(f"{name} is a tar archive; unpack it, and give its folder")
    return file


def _open_zstandard(file: io.BufferedReader) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


def _open_only_member(name: str, file: io.BufferedReader) -> Any:
    try:
        archive = zipfile.ZipFile(file)
        return archive.open(_only_member(name, archive.namelist()))
    except InputError:
        raise
    # A password, a rare method of compression, or damage to a version, a name or an offset.
    except (RuntimeError, ValueError, OverflowError) as error:
        raise InputError(f"cannot read {name}: {error}") from None


def _only_member(name: str, names: list[str]) -> str:
    if "[Content_Types].xml" in names or "mimetype" in names:
        raise InputError(f"{name} is an office document; save the table as CSV in UTF-8")
    members = [each for each in names if not each.endswith("/") and "__MACOSX" not in each]
    if len(members) != 1:
        raise InputError(
            f"{name} is an archive of {count(len(members), 'file')}; unpack it, and give its folder"
        )
    return members[0]
