"""OpenAI's Responses and Harmony give a turn's reasoning and its calls items of their own."""

from typing import Any

from inphase.data.turn_weights import weight_of
from inphase.hf.template import Message

ITEM_TYPES = ("function_call", "function_call_output", "reasoning")


def as_message(item: Message) -> Message:
    """Any other message is returned as it is."""
    kind = None if "role" in item else item.get("type")
    if kind == "function_call":
        call = {"name": item.get("name"), "arguments": item.get("arguments")}
        return {"role": "tool_call", "content": {"id": item.get("call_id"), "function": call}}
    if kind == "function_call_output":
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
    if kind == "reasoning":
        thought: Any = item.get("content") or item.get("summary") or ""
        item = {"role": "assistant", "channel": "analysis", "content": thought}
    if item.get("role") == "assistant" and item.get("channel") == "analysis":
        return item | {"content": "", "reasoning_content": item.get("content", "")}
    return item


def with_thoughts_joined(chat: list[Message]) -> list[Message]:
    """Reasoning that stands alone belongs to the reply after it."""
    joined: list[Message] = []
    for message in chat:
        last = joined[-1] if joined else {}
        is_alone = last.get("channel") == "analysis" and "tool_calls" not in last
        if is_alone and last["role"] == message["role"] == "assistant":
            joined[-1] = _thinking_first(last, message)
        else:
            joined.append(message)
    return joined


def _thinking_first(thought: Message, reply: Message) -> Message:
    first, rest = (each.get("reasoning_content", "") for each in (thought, reply))
    first += "\n" * bool(first and rest)
    turn = reply | {"reasoning_content": first + rest}
    own, later = (each.get("reasoning_weights", []) for each in (thought, reply))
    if own or later or weight_of(thought) != weight_of(reply):
        shifted = [(start + len(first), end + len(first), factor) for start, end, factor in later]
        turn["reasoning_weights"] = (own or [(0, len(first), weight_of(thought))]) + shifted
    return turn
