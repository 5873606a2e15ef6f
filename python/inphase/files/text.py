"""Turns a file's bytes into text, however an editor or another program saved it."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path

from inphase._engine import InputError
from inphase.runtime.limits import MAX_TEXT_LENGTH

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BINARY_FORMATS = {b"PAR1": "Parquet", b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip"}
_CHUNK_LENGTH = 2**20


def read_text(path: str | Path, limit: int = MAX_TEXT_LENGTH) -> str:
    """The file's text without a byte-order mark, and with every line ending as a line feed."""
    chunks = []
    length = 0
    try:
        with open(path, "rb") as file:
            for chunk in text_chunks(str(path), file):
                chunks.append(chunk)
                length += len(chunk)
                if length > limit:
                    raise InputError(f"{path} is longer than the limit of {limit:,} characters")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    return "".join(chunks)


def text_chunks(name: str, file: io.BufferedReader, keeps_returns: bool = False) -> Iterator[str]:
    """The file's text in chunks. It never seeks, so the file may be a pipe."""
    start = file.peek()
    for magic, kind in _BINARY_FORMATS.items():
        if start.startswith(magic):
            raise InputError(f"{name} is a {kind} file, but plain text is needed")
    marked = (codec for mark, codec in _BYTE_ORDER_MARKS.items() if start.startswith(mark))
    encoding = next(marked, "utf-8")
    # Invalid bytes are decoded to surrogates, so that the error can name their line.
    errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
    decoder = io.IncrementalNewlineDecoder(
        codecs.getincrementaldecoder(encoding)(errors), translate=not keeps_returns
    )
    invalid = f"not valid {encoding.upper()}; save the file as UTF-8"
    line, is_first, is_last = 1, True, False
    while not is_last:
        data = file.read(_CHUNK_LENGTH)
        is_last = not data
        try:
            chunk = decoder.decode(data, final=is_last)
        except UnicodeDecodeError:
            raise InputError(f"{name}:{line}: {invalid}") from None
        if "\0" in chunk:
            raise InputError(f"{name} holds null bytes, so it is not text; save it as UTF-8")
        try:
            chunk.encode()  # the quickest search for a surrogate
        except UnicodeEncodeError as fault:
            line += chunk.count("\n", 0, fault.start)
            raise InputError(f"{name}:{line}: {invalid}") from None
        if chunk:
            yield chunk.removeprefix("\ufeff") if is_first else chunk
        line += chunk.count("\n")
        is_first = False
