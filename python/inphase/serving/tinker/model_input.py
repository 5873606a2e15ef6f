"""A model's input as the SDK gives it: chunks of token ids, and images."""

from collections.abc import Iterable
from dataclasses import dataclass

from inphase import _engine
from inphase.data.encoder import Encoder
from inphase.files.image_sources import Access
from inphase.hf.images import LazyImage
from inphase.serving.requests import Refusal, Served


@dataclass(frozen=True)
class ImageChunk:
    data: bytes
    expected_tokens: int | None


Chunk = list[int] | ImageChunk


def joined_chunks(
    chunks: Iterable[Chunk], served: Served, encoder: Encoder
) -> tuple[list[int], tuple[_engine.Image, ...]]:
    """The markers around an image are the client's to give, among the ids."""
    tokens: list[int] = []
    placed: list[tuple[int, LazyImage]] = []
    for chunk in chunks:
        if isinstance(chunk, list):
            tokens += served.ids(chunk, "a chunk")
        elif encoder.processor is None or served.why_no_images:
            why = served.why_no_images if encoder.processor else served.source.why_no_images
            raise Refusal(f"a chunk is an image, but {why}")
        else:
            name = f"image {len(placed) + 1}"
            image = encoder.processor.open(chunk.data, name, Access(folder=None))
            if chunk.expected_tokens not in (None, image.tokens):
                raise Refusal(f"{name} has {image.tokens} tokens, not {chunk.expected_tokens}")
            placed.append((len(tokens), image))
            tokens += [encoder.processor.pad_id] * image.tokens
        if len(tokens) > served.context:
            raise Refusal(f"the input is longer than the context of {served.context:,} tokens")
    return tokens, tuple(image.at(first) for first, image in placed)


def refuse_chunk(kind: str | None) -> Refusal:
    return Refusal(f"a chunk must be token ids or an image's bytes, not {kind}")
