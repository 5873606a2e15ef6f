"""A turn's reasoning: in its text or under a key, and in chats whose template forgets it."""

import itertools
import re
from collections.abc import Sequence

from inphase.data.turn_weights import RANGE_KEYS, Ranges
from inphase.hf.template import REASONING_KEYS, Message

THINK, END_THINK = "<think>", "</think>"
_INLINE = re.compile(r"\s*+(?:<think>)?\n*+(.*?)\n?</think>\n*", re.DOTALL)
_THOUGHT_TAG = re.compile(r"</?think>")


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


def thinking_rounds(chat: list[Message], turns: Sequence[int]) -> list[range]:
    """Those before the last in which one of the given turns has reasoning."""
    starts = [index for index, message in enumerate(chat) if message["role"] == "user"]
    thinking = {index for index in turns if _thinks(chat[index])}
    rounds = itertools.starmap(range, itertools.pairwise([0, *starts]))
    return [each for each in rounds if not thinking.isdisjoint(each)]


def split_chat(
    chat: list[Message], turns: Sequence[int], rounds: Sequence[range]
) -> list[list[Message]]:
    """A chat up to the end of each round, and the whole. Each turn is trained in one of them.

    Rendered whole, a chat's earlier replies would lose their reasoning, and teach the model to
    answer without any. So each round that thinks is learnt as the model meets it: as the last.
    """
    parts = [(each.stop, {*turns}.intersection(each)) for each in rounds]
    parts.append((len(chat), {*turns}.difference(*rounds)))
    return [
        [each if index in trained else _untrained(each) for index, each in enumerate(chat[:end])]
        for end, trained in parts
        if trained
    ]


def _thinks(message: Message) -> bool:
    inline = _THOUGHT_TAG.sub("", message["content"].rpartition("</think>")[0])
    thought = message.get("reasoning_content", "") + inline
    return message["role"] == "assistant" and bool(thought.strip())


def _untrained(message: Message) -> Message:
    kept = {key: value for key, value in message.items() if key not in RANGE_KEYS.values()}
    return kept | {"loss_weight": 0.0}
