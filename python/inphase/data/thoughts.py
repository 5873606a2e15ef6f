"""A turn's reasoning, moved between its text and a key of its own, with its weights."""

import re

from inphase.data.turn_weights import Ranges
from inphase.hf.template import REASONING_KEYS, Message

THINK, END_THINK = "<think>", "</think>"
_INLINE = re.compile(r"\s*+(?:<think>)?\n*+(.*?)\n?</think>\n*", re.DOTALL)


def has_reasoning(message: Message) -> bool:
    return bool(message.get("reasoning_content")) or END_THINK in message["content"]


def said_once(message: Message) -> Message:
    """Beside a thought in the text, a key that is empty or repeats it would add a second one."""
    inline, found, _ = message["content"].partition(END_THINK)
    if not found or message.get("reasoning_content", "").strip() not in inline:
        return message
    return message if "reasoning_weights" in message else _without_keys(message)


def inlined(message: Message) -> Message:
    """With its reasoning at the start of its text, as a model writes it."""
    if not message.get("reasoning_content"):
        return message
    opening = f"{THINK}\n"
    thought = f"{opening}{message['reasoning_content']}\n{END_THINK}\n\n"
    ranges = [
        (start + len(before), end + len(before), factor)
        for key, before in (("reasoning_weights", opening), ("content_weights", thought))
        for start, end, factor in message.get(key, ())
    ]
    text = thought + message["content"]
    return _without_keys(message) | {"content": text, "content_weights": ranges}


def keyed(message: Message) -> Message:
    """With the thought that its text begins with as its `reasoning_content`."""
    text = message["content"]
    if message.get("reasoning_content") or not (found := _INLINE.match(text)):
        return message
    ranges = message.get("content_weights", [])
    return message | {
        "reasoning_content": found[1],
        "reasoning_weights": _within(ranges, *found.span(1)),
        "content": text[found.end() :],
        "content_weights": _within(ranges, found.end(), len(text)),
    }


def _without_keys(message: Message) -> Message:
    return {k: x for k, x in message.items() if k not in (*REASONING_KEYS, "reasoning_weights")}


def _within(ranges: Ranges, first: int, last: int) -> Ranges:
    cut = ((max(start, first), min(end, last), factor) for start, end, factor in ranges)
    return [(start - first, end - first, factor) for start, end, factor in cut if start < end]
