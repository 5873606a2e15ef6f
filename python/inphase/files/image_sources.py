"""Where a row says that an image is: at a path or a URL, or in the row itself."""

import base64
import binascii
import hashlib
import os
import re
import tempfile
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeGuard
from urllib.parse import unquote, urlsplit

from inphase._engine import InputError
from inphase.files.field_names import IMAGES, folded
from inphase.files.record import Record
from inphase.runtime.limits import MAX_IMAGE_BYTES
from inphase.runtime.messages import brief, first_line

PART_TYPES = ("image", "image_url", "input_image")
# In the parts of TRL, verl, OpenAI and Anthropic, and in the `Image` values of `datasets`.
_KEYS = ("bytes", "image", "image_url", "url", "source", "data", "base64", "path")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_WEB_URL = re.compile(r"https?://", re.IGNORECASE)
# The first bytes of each format, in base64. No path looks like one and is as long.
_BARE_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|UklGR|R0lGOD|Qk[0-3]|SUkq|TU0A)[A-Za-z0-9+/=\s]{40,}")
# What pandas and `datasets` write to a CSV file in place of bytes.
_PRINTED_BYTES = re.compile(r"""\[?(\{'bytes': )?b['"]""")
_FETCH_SECONDS = 60


def inner_source(value: Any) -> Any:
    """What the objects around an image hold. None for a part that only marks its place."""
    while isinstance(value, Mapping):
        value = next((value[key] for key in _KEYS if value.get(key) is not None), None)
    return value


def is_image_part(value: object) -> TypeGuard[dict[str, Any]]:
    return isinstance(value, dict) and value.get("type") in PART_TYPES


@dataclass(frozen=True)
class Access:
    """Where images may come from, besides the row itself."""

    folder: str | None = ""  # of relative paths. None allows no path at all.
    fetches: bool = False

    def resolve(self, source: Any) -> Any:
        """A file's bytes or its absolute path. Any other value than a string stays as it is."""
        if isinstance(source, os.PathLike):
            source = os.fspath(source)
        if not isinstance(source, str):
            return bytes(source) if isinstance(source, bytearray | memoryview) else source
        if (held := self.bytes_in(source)) is not None:
            return held
        if self.folder is None:
            raise InputError("must be a data URL, as in data:image/png;base64,...")
        if _WEB_URL.match(source):
            raise InputError("is a URL; pass --fetch-image-urls to allow fetching it")
        path = unquote(urlsplit(source).path) if source.startswith("file://") else source
        path = os.path.abspath(os.path.join(self.folder, path))
        if not os.path.isfile(path) and _PRINTED_BYTES.match(source):
            raise InputError(
                "is the printed form of Python's bytes, as a CSV file holds them; "
                "save the set as Parquet, or give paths or data URLs"
            )
        if not os.path.isfile(path):
            raise InputError(f"is no file: {brief(source)}, looked for at {brief(path)}")
        if os.path.getsize(path) > MAX_IMAGE_BYTES:
            raise InputError(f"is a file of over {MAX_IMAGE_BYTES >> 20} MiB: {brief(source)}")
        return path

    def bytes_in(self, text: str) -> bytes | None:
        """Those that a text spells, or that its URL leads to if that is allowed."""
        if self.fetches and _WEB_URL.match(text):
            return _fetched(text)
        if not ((head := _DATA_URL.match(text)) or _BARE_BASE64.fullmatch(text)):
            return None
        try:
            return base64.b64decode(text[head.end() if head else 0 :] + "==")
        except (binascii.Error, ValueError):
            raise InputError("is not valid base64") from None


def _fetched(url: str) -> bytes:
    import http.client
    import urllib.request

    try:
        with urllib.request.urlopen(url, timeout=_FETCH_SECONDS) as answer:
            body: bytes = answer.read(MAX_IMAGE_BYTES + 1)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(f"cannot be fetched ({first_line(error)})") from None
    if len(body) > MAX_IMAGE_BYTES:
        raise InputError(f"is a download of over {MAX_IMAGE_BYTES >> 20} MiB")
    return body


class Spool:
    """A temporary file for the images that a data file holds, so that they take no memory.

    A row keeps a tuple in place of each. No data file can spell one, and it is as easy to pack and
    to hash as the rest of the row.
    """

    def __init__(self, access: Access) -> None:
        self._access = access
        self._file: Any = None
        self._offsets: dict[str, int] = {}
        self._is_of_images: dict[str, bool] = {}

    def emptied(self, record: Record) -> Record:
        """The row without its images' bytes."""
        for name, value in record.fields.items():
            if name not in self._is_of_images:
                self._is_of_images[name] = folded(name) in IMAGES
            if self._is_of_images[name]:
                move = self._move
            elif type(value) is list and value and _has_parts(value):
                move = self._move_from_parts
            else:
                continue
            try:
                moved = move(value)
            except InputError as error:
                raise record.error(name, f"has an image that {error}") from None
            if moved != value:
                record = Record(record.place, record.fields | {name: moved}, None, record.folder)
        return record

    def reader(self, reference: tuple[int, int, str]) -> Callable[[], bytes]:
        """Threads may use it. In a fork that is older than the file it fails, and the parent then
        does that fork's work."""
        offset, size, _ = reference
        return lambda: os.pread(self._file.fileno(), size, offset)

    def _move_from_parts(self, value: Any) -> Any:
        if is_image_part(value):
            return self._move(value)
        if isinstance(value, dict) and isinstance(value.get("content"), list):
            return value | {"content": self._move_from_parts(value["content"])}
        return [*map(self._move_from_parts, value)] if isinstance(value, list) else value

    def _move(self, value: Any) -> Any:
        if isinstance(value, list):
            return [*map(self._move, value)]
        if isinstance(value, dict):
            key = next((key for key in _KEYS if value.get(key) is not None), None)
            return value if key is None else value | {key: self._move(value[key])}
        held = self._access.bytes_in(value) if isinstance(value, str) else value
        if not isinstance(held, bytes):
            return value
        digest = hashlib.sha256(held).hexdigest()
        if digest not in self._offsets:
            try:
                if self._file is None:
                    self._file = tempfile.TemporaryFile()  # noqa: SIM115  (finalize closes it)
                    weakref.finalize(self, self._file.close)
                self._offsets[digest] = self._file.tell()
                self._file.write(held)
                self._file.flush()
            except OSError as error:
                place = tempfile.gettempdir()
                raise InputError(f"cannot be kept in {place}: {error.strerror}") from None
        return self._offsets[digest], len(held), digest


def _has_parts(chat: list[Any]) -> bool:
    for message in chat if type(chat[0]) is dict else ():
        if type(message) is dict and type(message.get("content")) is list:
            return True
    return False
