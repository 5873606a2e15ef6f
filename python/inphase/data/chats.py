"""A row's messages, from the spellings of other programs to the one that templates take."""

import re
from typing import Any

from inphase.data import fields
from inphase.data.message_parts import Parts, content_text, function_calls, sorted_parts, tool_call
from inphase.data.row_images import OWN_IMAGES, is_own
from inphase.data.turn_weights import Needs, Ranges, settle_weights, weight_of
from inphase.files import Record, unwrapped
from inphase.files.field_names import MEDIA
from inphase.hf.template import REASONING_KEYS, Message, Tools
from inphase.runtime.messages import brief

# Templates skip a message whose role they do not know, without a word.
_ROLES = ("system", "user", "assistant", "tool")
_CALLERS = ("function_call", "tool_call")
_RESULTS = ("observation", "observations", "function", "function_response", "tool_response")
_OTHER_ROLES = {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", *_CALLERS), "assistant"),
    **dict.fromkeys((*_RESULTS, "ipython"), "tool"),
}
_KEYS = {"from": "role", "value": "content", "role": "role", "content": "content"}
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_ITEM_TYPES = ("function_call", "function_call_output", "reasoning")


def messages(record: Record, field: str, value: Any = None) -> list[Message]:
    """Those in `value`, if it is given in place of the field's own."""
    value = unwrapped(record.fields[field]) if value is None else value
    if not isinstance(value, list) or not value:
        raise record.error(field, f"must be a list of messages, got {brief(value)}")
    chat: list[Message] = []
    for number, item in enumerate(value, start=1):
        try:
            _append(chat, item)
        except Needs as fault:
            needs, got = fault.args
            raise record.error(field, f"message {number} needs {needs}, got {brief(got)}") from None
    return _with_thoughts_joined(chat)


def is_message(value: object) -> bool:
    return isinstance(value, dict) and (
        any(key.strip().lower() in ("role", "from") for key in value)
        or value.get("type") in _ITEM_TYPES
    )


def without_repeat(
    given: str | list[Message], answer: list[Message]
) -> tuple[str | list[Message], list[Message]]:
    """In TRL's preference sets, a reply may be the whole chat, with the prompt at its start."""
    chat = [{"role": "user", "content": given}] if isinstance(given, str) else given
    own, first = (int(each[0]["role"] == "system") for each in (chat, answer))
    end = first + len(chat) - own
    asked, repeated = (
        [(each["role"], each["content"].strip()) for each in part]
        for part in (chat[own:], answer[first:end])
    )
    if not asked or asked != repeated or end == len(answer):
        return given, answer
    return [*(answer[:first] or chat[:own]), *chat[own:]], answer[end:]


def alpaca_history(record: Record) -> list[Message]:
    pairs = unwrapped(record.fields.get("history")) or []
    if isinstance(pairs, list) and pairs and all(isinstance(each, dict) for each in pairs):
        return messages(record, "history")
    if not isinstance(pairs, list) or not all(map(_is_pair_of_texts, pairs)):
        raise record.error("history", f"must be pairs of question and reply, got {brief(pairs)}")
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def wrapped_tools(tools: Tools) -> Tools:
    """ShareGPT lists bare functions, where models are shown OpenAI's wrapping of them."""
    return tools and [
        tool if "function" in tool else {"type": "function", "function": tool} for tool in tools
    ]


def take_tools(record: Record, chat: list[Message]) -> list[dict[str, Any]]:
    """Removes those that messages carry, as DeepSeek's do, since few templates look there."""
    holders = (Record(record.place, {"tools": x.pop("tools")}) for x in chat if "tools" in x)
    return [tool for each in holders for tool in wrapped_tools(fields.tools(each)) or ()]


def continued(start: Message, rest: Message) -> Message:
    """One turn, of which `start` is given to the model and `rest` is learnt."""
    given = len(start["content"])
    ranges = [(a + given, b + given, factor) for a, b, factor in rest.get("content_weights", ())]
    turn = rest | {"content": start["content"] + rest["content"], "is_prefilled": True}
    if "reasoning_content" in start:
        turn["reasoning_content"] = start["reasoning_content"]
    return turn | {"content_weights": [(0, given, 0.0), *ranges]}


def _append(chat: list[Message], item: object) -> None:
    given = unwrapped(item)  # `datasets` stores a message as JSON text if their keys differ
    if not isinstance(given, dict):
        raise Needs('to be an object with "role" and "content"', item)
    if len(given) == 2 and given.get("role") in _ROLES and isinstance(given.get("content"), str):
        chat.append(given.copy())
        return
    message = _as_message(_respelt(given))
    if "role" not in message and (turns := _rounds(message)):
        for turn in turns:
            _append(chat, turn)
        return
    role = _role(message.get("role"))
    if _OTHER_ROLES.get(role, role) not in _ROLES:
        raise Needs(f'a "role" out of {", ".join(_ROLES)}', message.get("role", given))
    message["role"] = _OTHER_ROLES.get(role, role)
    if role in _CALLERS:
        calls = message.pop("content", None)
        if isinstance(calls, str):
            if thought := _THOUGHT.match(calls):  # LLaMA-Factory lets a call begin with one
                message["reasoning_content"], calls = thought[1].strip(), calls[thought.end() :]
            calls = calls.strip().removeprefix("<tool_call>").removesuffix("</tool_call>")
        message["tool_calls"] = function_calls(calls)
    elif "function_call" in message and not message.get("tool_calls"):
        message["tool_calls"] = function_calls(message.pop("function_call"))
    results = _settle(message)
    for result in results:
        _append(chat, result)
    if role == "tool_call" and chat and chat[-1]["role"] == "assistant":
        _add_calls(chat[-1], message)
    elif message["content"] or not results:
        chat.append(message)


def _respelt(given: Message) -> Message:
    # Tables give every message every key, and templates ask whether a key is present.
    present = {key: value for key, value in given.items() if value is not None}
    message: Message = {}
    for key, value in present.items():
        usual = _KEYS.get(key.strip().lower(), key)
        message[key if usual in present else usual] = value
    return message


def _role(given: object) -> str:
    return str(given).strip().lower().replace("-", "_")


def _rounds(pair: Message) -> list[Message]:
    """ms-swift also takes a question and its reply as one object, `{"human": …, "gpt": …}`."""
    roles = {_OTHER_ROLES.get(_role(key), _role(key)): text for key, text in pair.items()}
    if not {"user", "assistant"} <= roles.keys():
        return []
    return [{"role": role, "content": roles[role]} for role in _ROLES[:3] if role in roles]


def _settle(message: Message) -> list[Message]:
    """Brings the texts, calls and weights to one form. Returns any tool results among the parts."""
    content: Any = message.get("content", message.get("refusal"))
    parts = sorted_parts(content) if _has_parts(content, message["role"]) else Parts()
    calls = unwrapped(message.pop("tool_calls", None)) or []
    if not isinstance(calls, list):
        raise Needs('a list of objects as its "tool_calls"', calls)
    if calls := [*parts.calls, *map(tool_call, calls)]:
        message["tool_calls"] = calls
    if any(map(message.get, MEDIA)):
        raise Needs(
            'any images as parts of its "content" (audio and video are not supported)',
            list(message),
        )
    if parts.images and message["role"] == "assistant":
        raise Needs("to be text, as it is the assistant's", parts.images[0]["type"])
    if parts.images:
        message[OWN_IMAGES] = [part for part in parts.images if is_own(part)]
    if not isinstance(stated := message.get("reasoning_content", ""), str | list):
        raise Needs('text as its "reasoning_content"', stated)
    reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), None)
    if isinstance(reasoning, list):
        listed = sorted_parts(reasoning)
        if listed.images:
            raise Needs("text as its reasoning", listed.images[0]["type"])
        parts.reasoning.pieces += listed.content.pieces + listed.reasoning.pieces
    elif isinstance(reasoning, str):
        parts.reasoning.pieces.insert(0, (reasoning, None))
    if str(parts.reasoning) or "reasoning_content" in message:
        message["reasoning_content"] = str(parts.reasoning)
    if _has_parts(content, message["role"]) or (content is None and (calls or reasoning)):
        message["content"] = str(parts.content)
    else:
        message["content"] = content_text(content, message["role"])
    texts = {"content": parts.content, "reasoning_content": parts.reasoning}
    settle_weights(message, {key: text.ranges() for key, text in texts.items()})
    return parts.results


def _has_parts(content: object, role: str) -> bool:
    """A tool's result may also be a list of its own data."""
    if not isinstance(content, list):
        return False
    is_part = (isinstance(each, dict) and ("type" in each or "text" in each) for each in content)
    return role != "tool" or (bool(content) and all(is_part))


def _add_calls(turn: Message, calling: Message) -> None:
    """ms-swift gives each call of a turn a message of its own, after the turn's text."""
    before, weight = weight_of(turn), weight_of(calling)
    if before != weight:
        if "tool_calls" in turn:
            raise Needs("the weight of the call before it, as both are one turn", weight)
        whole: Ranges = [(0, len(turn["content"]), before)]
        turn.setdefault("content_weights", whole)
        turn["loss_weight"] = weight
    if thought := calling.get("reasoning_content"):
        turn["reasoning_content"] = f"{turn.get('reasoning_content', '')}\n{thought}".lstrip("\n")
    turn["tool_calls"] = turn.get("tool_calls", []) + calling["tool_calls"]


def _is_pair_of_texts(pair: object) -> bool:
    return isinstance(pair, list) and [type(text) for text in pair] == [str, str]


def _as_message(item: Message) -> Message:
    """OpenAI's Responses and Harmony make items of reasoning and calls. Others pass unchanged."""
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


def _with_thoughts_joined(chat: list[Message]) -> list[Message]:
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
