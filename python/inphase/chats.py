"""A row's messages, from OpenAI's or ShareGPT's spelling to the one that templates take."""

import json
from typing import Any

from inphase.fields import label_text
from inphase.files import Record, unwrapped
from inphase.messages import brief
from inphase.template import Message, Tools

# Templates skip a message whose role they do not know, without a word.
_ROLES = ("system", "user", "assistant", "tool")
_OTHER_ROLES = {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
_KEYS = {"from": "role", "value": "content", "role": "role", "content": "content"}


class _Needs(Exception):
    """Says what a message should have had, and what it has."""


def messages(record: Record, field: str) -> list[Message]:
    value = unwrapped(record.fields[field])
    if not isinstance(value, list) or not value:
        raise record.error(field, f"must be a list of messages, got {brief(value)}")
    chat: list[Message] = []
    try:
        for item in value:
            chat.append(_message(item))
    except _Needs as fault:
        needs, got = fault.args
        problem = f"message {len(chat) + 1} needs {needs}, got {brief(got)}"
        raise record.error(field, problem) from None
    return chat


def alpaca_history(record: Record) -> list[Message]:
    pairs = unwrapped(record.fields.get("history")) or []
    if not isinstance(pairs, list) or not all(map(_is_pair_of_texts, pairs)):
        raise record.error("history", f"must be pairs of question and reply, got {brief(pairs)}")
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def wrapped_tools(tools: Tools) -> Tools:
    """ShareGPT lists bare functions, where models are shown OpenAI's wrapping of them."""
    return tools and [_wrapped(tool) for tool in tools]


def _message(given: object) -> Message:
    if not isinstance(given, dict):
        raise _Needs('to be an object with "role" and "content"', given)
    if len(given) == 2 and given.get("role") in _ROLES and isinstance(given.get("content"), str):
        return given.copy()
    # Tables give every message every key, and templates ask whether a key is present.
    message = {key: value for key, value in given.items() if value is not None}
    if message.get("role") not in _ROLES or "content" not in message or "function_call" in message:
        message = _respelt(message)
    if not isinstance(message.get("content"), str):
        message["content"] = _text(message)
    if "tool_calls" in message:
        calls = unwrapped(message.pop("tool_calls")) or []
        if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
            raise _Needs('a list of objects as its "tool_calls"', calls)
        if calls:
            message["tool_calls"] = [_tool_call(call) for call in calls]
    return message


def _respelt(given: Message) -> Message:
    message: Message = {}
    for key, value in given.items():
        usual = _KEYS.get(key.strip().lower(), key)
        message[key if usual in given else usual] = value
    role = str(message.get("role")).strip().lower()
    if _OTHER_ROLES.get(role, role) not in _ROLES:
        raise _Needs(f'a "role" out of {", ".join(_ROLES)}', message.get("role", given))
    message["role"] = _OTHER_ROLES.get(role, role)
    if role == "function_call":
        message["tool_calls"] = _function_calls(message.pop("content", None))
    elif "function_call" in message and "tool_calls" not in message:
        message["tool_calls"] = _function_calls(message.pop("function_call"))
    return message


def _text(message: Message) -> str:
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        return "".join(part["text"] for part in content)
    if message["role"] == "tool" and isinstance(content, dict):
        return json.dumps(content, ensure_ascii=False, default=repr)
    if (text := label_text(content)) is None:
        raise _Needs('text as its "content"', content)
    return text


def _function_calls(given: object) -> list[dict[str, Any]]:
    value = unwrapped(given)
    calls = value if isinstance(value, list) else [value]
    if not calls or not all(isinstance(call, dict) and "name" in call for call in calls):
        raise _Needs('a function call in JSON, with "name" and "arguments"', given)
    return [_wrapped({**call, "arguments": call.get("arguments", {})}) for call in calls]


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's format has the arguments as a JSON string, where templates expect an object."""
    if isinstance(call.get("function"), dict):
        return {**call, "function": _tool_call(call["function"])}
    return {**call, "arguments": unwrapped(call["arguments"])} if "arguments" in call else call


def _wrapped(function: dict[str, Any]) -> dict[str, Any]:
    return function if "function" in function else {"type": "function", "function": function}


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _is_pair_of_texts(pair: object) -> bool:
    return isinstance(pair, list) and [type(text) for text in pair] == [str, str]
