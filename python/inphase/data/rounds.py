"""A chat whose template forgets earlier reasoning is learnt round by round.

Rendered whole, its earlier replies would lose their reasoning, and teach the model to answer
without any. So each round that thinks is learnt as the model meets it: at the end of a chat.
"""

import itertools
import re
from collections.abc import Sequence

from inphase.data.turn_weights import RANGE_KEYS
from inphase.hf.template import Message

_THOUGHT_TAG = re.compile(r"</?think>")


def thinking_rounds(chat: list[Message], turns: Sequence[int]) -> list[range]:
    """Those before the last in which one of the given turns has reasoning."""
    starts = [index for index, message in enumerate(chat) if message["role"] == "user"]
    thinking = {index for index in turns if _thinks(chat[index])}
    rounds = itertools.starmap(range, itertools.pairwise([0, *starts]))
    return [each for each in rounds if not thinking.isdisjoint(each)]


def split_chat(
    chat: list[Message], turns: Sequence[int], rounds: Sequence[range]
) -> list[list[Message]]:
    """A chat up to the end of each round, and the whole. Each turn is trained in one of them."""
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
