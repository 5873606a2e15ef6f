"""A model's image processor: the size at which it sees an image, and that image's tokens."""

import hashlib
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from inphase import _engine
from inphase._engine import InputError
from inphase.files import read_json_object
from inphase.files.image_files import decoded, upright_size
from inphase.files.image_sources import Access, Spool, inner_source
from inphase.runtime.messages import brief, count

# What a chat template writes for an image. Its middle token is then repeated.
PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"

_MOST_ASPECT_RATIO = 200
_MOST_THREADS = 16
# Qwen3.5's. The engine has the scaling of colours built in.
_TOKEN_IDS = {"vision_start_token_id": 248053, "image_token_id": 248056}
_TOKEN_IDS |= {"vision_end_token_id": 248054}
_PIXELS = {"shortest_edge": 2**16, "longest_edge": 2**24}  # despite their names, these are areas
_FIXED = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "rescale_factor": 1 / 255, "resample": 3}
_FIXED |= dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), True)


@dataclass(frozen=True, eq=False)
class LazyImage:
    """An image whose header has been read. It is decoded only when its pixels are asked for."""

    name: str  # starts the sentence of an error
    read: Callable[[], Any] = field(repr=False)  # gives a path, a file's bytes or a PIL image
    rows: int  # of tokens
    columns: int
    token_side: int = field(repr=False)  # in pixels
    held: torch.Tensor | None = field(default=None, repr=False)

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    def pixels(self) -> torch.Tensor:
        """uint8 [height, width, 3]."""
        if self.held is not None:
            return self.held
        from PIL.Image import Resampling

        size = self.columns * self.token_side, self.rows * self.token_side
        return torch.from_numpy(
            np.array(self._decoded(self.read()).resize(size, Resampling.BICUBIC))
        )

    def loaded(self) -> Self:
        """A copy that holds its pixels, and no longer depends on its source."""
        return replace(self, held=self.pixels(), read=bytes)

    def check(self) -> bytes:
        """Refuses a damaged file. Returns the hash of a file that is not in the row itself."""
        file = self.read()
        self._decoded(file)
        return hashlib.sha256(Path(file).read_bytes()).digest() if isinstance(file, str) else b""

    def at(self, first_token: int) -> _engine.Image:
        return _engine.Image(self.pixels(), first_token, self.rows, self.columns)

    def _decoded(self, file: Any) -> Any:
        try:
            return decoded(file)
        except InputError as error:
            raise InputError(f"{self.name} {error}") from None


Placed = tuple[tuple[int, LazyImage], ...]  # each image of a sequence, with its first token's index


def decoding_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS), "inphase-images")


def with_pixels(sequences: Sequence[Placed]) -> list[list[_engine.Image]]:
    """Decodes each distinct image once, on other threads."""
    distinct = list(dict.fromkeys(image for placed in sequences for _, image in placed))
    if not distinct:
        return [[] for _ in sequences]
    with decoding_threads() as threads:
        loaded = dict(zip(distinct, threads.map(LazyImage.loaded, distinct), strict=True))
    return [[loaded[image].at(first) for first, image in placed] for placed in sequences]


class ImageProcessor:
    """As transformers' for Qwen3.5, with the settings in the model's folder."""

    def __init__(self, folder: Path, least: int | None = None, most: int | None = None) -> None:
        """`least` and `most` replace the folder's limits on an image's pixels."""
        config = read_json_object(folder / "config.json")
        ids = (config.get(name, usual) for name, usual in _TOKEN_IDS.items())
        self._opening_id, self.pad_id, self._closing_id = ids
        tower = config["vision_config"]
        self._side = tower.get("patch_size", 16) * tower.get("spatial_merge_size", 2)
        self._folder = folder
        self._asked = least, most
        self._limits: tuple[int, int] | None = None

    def open(self, given: Any, name: str, access: Access, spool: Spool | None = None) -> LazyImage:
        """From any of the spellings of an image. `name` is what errors call it."""
        source = inner_source(given)
        if isinstance(source, LazyImage):
            return source
        limits = self._limits = self._limits or self._read_limits()
        try:
            read = _reader(source, access, spool)
            rows, columns = self._grid(*upright_size(read()), *_own_limits(given, *limits))
        except InputError as error:
            raise InputError(f"{name} {error}") from None
        return LazyImage(name, read, rows, columns, self._side)

    def places(self, tokens: list[int]) -> Iterator[tuple[int, int]]:
        """The start and length of each run of image tokens that stands between the two markers."""
        opening, pad, closing = self._opening_id, self.pad_id, self._closing_id
        start = 0
        while pad in tokens:
            try:
                end = start = tokens.index(opening, start) + 1
            except ValueError:
                return
            while end < len(tokens) and tokens[end] == pad:
                end += 1
            if end > start and tokens[end : end + 1] == [closing]:
                yield start, end - start

    def expand(
        self, tokens: list[int], images: Sequence[LazyImage], *beside: list[float]
    ) -> tuple[list[int], Placed]:
        """Repeats each placeholder's middle token for its image, unless that has been done.

        Each list `beside` has a value for each token, and gets zeros for those of images, in place.
        """
        places = list(self.places(tokens))
        if len(places) != len(images):
            raise InputError(_mismatch(len(places), len(images)))
        expanded, placed, added = list(tokens), [], 0
        for number, ((start, length), image) in enumerate(zip(places, images, strict=True), 1):
            if length not in (1, image.tokens):
                raise InputError(_misfit(number, length, image))
            own = slice(start + added, start + added + length)
            expanded[own] = [tokens[start]] * image.tokens
            for values in beside:
                values[own] = [0] * image.tokens
            placed.append((own.start, image))
            added += image.tokens - length
        return expanded, tuple(placed)

    def place(self, tokens: list[int], images: Sequence[LazyImage]) -> Placed:
        """For ids that must stay as they are. A lone placeholder after the last image is text,
        which a policy may have sampled."""
        places = list(self.places(tokens))
        if len(places) < len(images) or any(length > 1 for _, length in places[len(images) :]):
            raise InputError(_mismatch(len(places), len(images)))
        for number, ((_, length), image) in enumerate(zip(places, images, strict=False), 1):
            if length != image.tokens:
                raise InputError(_misfit(number, length, image))
        return tuple((start, image) for (start, _), image in zip(places, images, strict=False))

    def _grid(self, height: int, width: int, least: int, most: int) -> tuple[int, int]:
        """In tokens: close to the image's own size, with an area within the limits."""
        if min(height, width) * _MOST_ASPECT_RATIO < max(height, width, 1):
            rule = f"one side may be only {_MOST_ASPECT_RATIO} times the other"
            raise InputError(f"is {width}x{height}, but {rule}")
        side = self._side
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > most:
            shrink = math.sqrt(height * width / most)
            rows, columns = (max(1, math.floor(size / shrink / side)) for size in (height, width))
        elif rows * columns * side**2 < least:
            growth = math.sqrt(least / (height * width))
            rows, columns = (math.ceil(size * growth / side) for size in (height, width))
        return rows, columns

    def _read_limits(self) -> tuple[int, int]:
        path, settings = _settings_in(self._folder)
        for name, fixed in _FIXED.items():
            if settings.get(name) not in (None, fixed):
                raise InputError(f'{path}: "{name}" must be {fixed}, as in Qwen3.5')
        size = _PIXELS | (settings["size"] if isinstance(settings.get("size"), dict) else {})
        try:
            own = _own_limits(settings, size["shortest_edge"], size["longest_edge"])
        except InputError as error:
            raise InputError(f"{path} {error}") from None
        return _within(*own, *self._asked)


def _settings_in(folder: Path) -> tuple[Path, dict[str, Any]]:
    """transformers 5 nests them in the processor's file, which then comes first."""
    nested, alone = folder / "processor_config.json", folder / "preprocessor_config.json"
    if nested.exists() and isinstance(
        found := read_json_object(nested).get("image_processor"), dict
    ):
        return nested, found
    return alone, read_json_object(alone) if alone.exists() else {}


def _own_limits(settings: Any, least: int, most: int) -> tuple[int, int]:
    given = settings if isinstance(settings, Mapping) else {}
    if given.get("resized_height") or given.get("resized_width"):
        raise InputError('asks for a size of its own; give "max_pixels" or resize the file')
    own = given.get("min_pixels"), given.get("max_pixels")
    for limit in (least, most, *own):
        if limit is not None and not (type(limit) is int and 0 < limit < 2**31):
            raise InputError(f"has {brief(limit)} as a limit of pixels, which is not a count")
    return _within(least, most, *own)


def _within(least: int, most: int, new_least: int | None, new_most: int | None) -> tuple[int, int]:
    """A limit that is given moves the other out of its way."""
    most = new_most or max(most, new_least or 0)
    return min(new_least or least, most), most


def _reader(source: Any, access: Access, spool: Spool | None) -> Callable[[], Any]:
    from PIL.Image import Image

    if spool is not None and isinstance(source, tuple):
        return spool.reader(source)
    file = access.resolve(source)
    if not isinstance(file, str | bytes | Image):
        raise InputError(f"must be a path, bytes or a data URL, got {brief(file)}")
    if isinstance(file, Image):
        # Threads cannot share one that is still being read, and its owner may go on to change it.
        file = decoded(file)
    return lambda: file


def _mismatch(places: int, images: int) -> str:
    return f"it has {count(places, 'place')} for an image, but {count(images, 'image')}"


def _misfit(number: int, length: int, image: LazyImage) -> str:
    return f"image {number} needs {count(image.tokens, 'token')}, but its place has {length}"


def shortened(text: str) -> str:
    """Decoded ids, with one placeholder for each image."""
    pad = "<|image_pad|>"
    first, *rest = text.split(pad)
    return pad.join([first, *(piece for piece in rest[:-1] if piece), *rest[-1:]])
