"""Which images a row has, and where in its text each belongs."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from inphase._engine import InputError
from inphase.files import Record, unwrapped
from inphase.files.field_names import IMAGES
from inphase.files.image_sources import inner_source
from inphase.hf.images import PLACEHOLDER
from inphase.hf.template import Message
from inphase.runtime.messages import brief, count

# A message keeps the image parts that name or number their image under this key, until they are
# taken. In its text, each has this mark.
OWN_IMAGES = "own_images"
OWN_MARK = "\ue000" + PLACEHOLDER

_TAG = "<image>"
_OF_IMAGE_FOLDERS = "file_name"  # the field of a row's image in a `datasets` image folder
_IMAGE_FILE = re.compile(r"[^<\n]+\.(png|jpe?g|webp|gif|bmp|tiff?)|data:image/.*", re.IGNORECASE)
_MARKS = re.compile(f"\ue000?{re.escape(PLACEHOLDER)}")


def is_own(part: dict[str, Any]) -> bool:
    return inner_source(part) is not None or part.get("index") is not None


def listed_images(record: Record) -> list[Any] | None:
    """Those in the row's own field for them. None if it has no such field."""
    if record.fields.keys().isdisjoint(IMAGES):
        return None
    given = {name: record.fields[name] for name in IMAGES if record.fields.get(name) is not None}
    lists = {}
    for name, value in given.items():
        if isinstance(value, str) and value[:1] in ("", "[", "{"):
            value = unwrapped(value) or []
        lists[name] = value if isinstance(value, list) else [value]
    if all(map(lists.get, IMAGES)):
        raise record.error("image", 'and "images" both hold images; remove one')
    return [image for each in lists.values() for image in each]


def overlooked_field(record: Record, prompt: str | Sequence[Message]) -> str | None:
    """For a row that has no field for images: another that clearly holds one for the prompt."""
    text = prompt if isinstance(prompt, str) else "".join([each["content"] for each in prompt])
    has_mark = _TAG in text
    if not has_mark and _OF_IMAGE_FOLDERS not in record.fields:
        return None
    for name in record.fields if has_mark else [_OF_IMAGE_FOLDERS]:
        value = record.fields[name]
        first = inner_source(value[0] if isinstance(value, list) and value else value)
        if isinstance(first, bytes) or (isinstance(first, str) and _IMAGE_FILE.fullmatch(first)):
            return name
    return None


def shows_images(chat: Sequence[Message]) -> bool:
    for message in chat:  # every row of text comes here, and `any` is slower
        if PLACEHOLDER in message["content"] and message["role"] != "assistant":
            return True
    return False


def count_images(chat: Sequence[Message]) -> int:
    return sum(each["content"].count(PLACEHOLDER) for each in chat if each["role"] != "assistant")


def mark_places(chat: Sequence[Message], images: int) -> None:
    """For a row with a list of images but no image parts: each `<image>` becomes a placeholder.

    Without any, the images go before the user's first text, as in TRL.
    """
    if shows_images(chat):
        return
    asking = [each for each in chat if each["role"] != "assistant"]
    if any(_TAG in each["content"] for each in asking):
        for message in asking:
            message["content"] = message["content"].replace(_TAG, PLACEHOLDER)
    elif first := next((each for each in chat if each["role"] == "user"), None):
        first["content"] = PLACEHOLDER * images + first["content"]


def take_images(chat: Sequence[Message], listed: Sequence[Any], all_of_them: bool) -> list[Any]:
    """The chat's images in order. A part that names none takes the next of `listed`."""
    found: list[Any] = []
    unnamed = 0
    for message in (each for each in chat if each["role"] != "assistant"):
        own: Iterator[Any] = iter(message.pop(OWN_IMAGES, ()))
        for mark in _MARKS.findall(message["content"]):
            part: dict[str, Any] = next(own, {}) if mark == OWN_MARK else {}
            if inner_source(part) is not None:
                found.append(part)
            elif part.get("index") not in (None, unnamed):
                raise InputError(
                    f'has "index": {brief(part["index"])} in the part that takes image {unnamed}; '
                    'put "images" in the order of their places, and remove or correct the indexes'
                )
            else:
                found += listed[unnamed : unnamed + 1]
                unnamed += 1
        message["content"] = message["content"].replace(OWN_MARK, PLACEHOLDER)
    if unnamed > len(listed) or (all_of_them and unnamed < len(listed)):
        raise InputError(
            f'has {count(unnamed, "place")} for an image, as {{"type": "image"}} parts or {_TAG} '
            f'marks, but there are {len(listed)} in "images"'
        )
    return found
