"""The images of chat requests."""

from collections.abc import Sequence
from typing import Any

from inphase._engine import Image, InputError
from inphase.data.encoder import Encoder
from inphase.data.row_images import OWN_IMAGES, shows_images, take_images
from inphase.files.image_sources import Access, inner_source
from inphase.hf.images import ImageProcessor, LazyImage, Placed
from inphase.hf.template import Message
from inphase.serving.requests import Refusal, Served

_ONLY_DATA_URLS = Access(folder=None)


class ChatImages:
    """For one request, or for all of an episode's, which then decode each image only once.

    `of_row` fill the placeholders that name no image. A request can neither read this machine's
    files nor make it fetch a URL.
    """

    def __init__(self, served: Served, encoder: Encoder, of_row: Sequence[LazyImage] = ()) -> None:
        self._served = served
        self._encoder = encoder
        self._of_row = of_row
        self._opened: dict[str, LazyImage] = {}
        self._loaded: dict[LazyImage, LazyImage] = {}

    def take(self, messages: list[Message]) -> list[LazyImage]:
        """Leaves a placeholder for each. The same image gives the same object in every request."""
        is_asked = any(OWN_IMAGES in message for message in messages)
        if not is_asked and not (self._served.takes_images and shows_images(messages)):
            return []
        self._processor()
        try:
            parts = take_images(messages, self._of_row, all_of_them=False)
        except InputError:
            raise Refusal("a message has a place for an image, but gives none") from None
        images = [self._open(part, number) for number, part in enumerate(parts, start=1)]
        self._served.check_image_tokens(sum(image.tokens for image in images))
        return images

    def open_now(self, part: Any, access: Access) -> LazyImage:
        """For code on this machine, whose file may hold the next screenshot soon."""
        return self._processor().open(part, "its image", access).loaded()

    def expand(self, prompt: list[int], images: list[LazyImage]) -> tuple[list[int], Placed]:
        return self._processor().expand(prompt, images) if images else (prompt, ())

    def preload(self) -> None:
        """Decodes the row's images."""
        self.load(tuple((0, image) for image in self._of_row))

    def load(self, placed: Placed) -> tuple[Image, ...]:
        for _, image in placed:
            if image not in self._loaded:
                self._loaded[image] = image.loaded()
        return tuple(self._loaded[image].at(first) for first, image in placed)

    def _open(self, part: Any, number: int) -> LazyImage:
        if isinstance(source := inner_source(part), LazyImage):
            return source
        if (key := repr(part)) not in self._opened:
            self._opened[key] = self._processor().open(part, f"image {number}", _ONLY_DATA_URLS)
        return self._opened[key]

    def _processor(self) -> ImageProcessor:
        served = self._served
        if self._encoder.processor is None or served.why_no_images:
            why = served.why_no_images if self._encoder.processor else served.source.why_no_images
            raise Refusal(f"a message has an image, but {why}")
        return self._encoder.processor
