"""Decodes every image of a data set once, before any long work, to find the damaged ones."""

import hashlib
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from inphase.hf.images import LazyImage, decoding_threads

_MOST_WAITING = 64


class ImageChecks:
    """They run on other threads, and raise their errors in the order of the rows."""

    def __init__(self) -> None:
        self.count = 0
        self._threads: ThreadPoolExecutor | None = None
        self._waiting: deque[Future[bytes]] = deque()
        self._digest = hashlib.sha256()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._threads is not None:
            self._threads.shutdown(cancel_futures=True)

    def add(self, images: Iterable[LazyImage]) -> None:
        for image in images:
            self._threads = self._threads or decoding_threads()
            self._waiting.append(self._threads.submit(image.check))
            self.count += 1
            self._settle(_MOST_WAITING)

    def finish(self) -> bytes:
        """A hash of the files that the rows name; empty without images."""
        self._settle(0)
        return self._digest.digest() if self.count else b""

    def _settle(self, most_left: int) -> None:
        while len(self._waiting) > most_left:
            self._digest.update(self._waiting.popleft().result())
