"""Splits a chat reply into reasoning, content and tool calls, as Qwen's models write them."""

import json
import re
from dataclasses import dataclass
from typing import Any

from inphase.serving.answer import unfinished_end
from inphase.template import Tools

_THINK, _END_THINK = "<think>", "</think>"
_CALL, _END_CALL = "<tool_call>", "</tool_call>"
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_END_PARAMETER = "</parameter>"
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?", re.DOTALL)


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Parts:
    reasoning: str
    content: str
    calls: list[Call]


def opens_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith(_THINK)


def split_reply(text: str, is_thinking: bool, tools: Tools, is_whole: bool) -> Parts:
    """Of a text that goes on, each part is a prefix of what it will be."""
    reasoning, start = "", text.lstrip()
    if not is_whole and _THINK.startswith(start):
        return Parts("", "", [])
    if is_thinking or start.startswith(_THINK):
        reasoning, has_ended, text = start.removeprefix(_THINK).partition(_END_THINK)
        if not (has_ended or is_whole):
            reasoning = _without_start_of(_END_THINK, reasoning)
        text = text.lstrip()
    content, calls = _split_calls(text, tools, is_whole) if tools else (text, [])
    return Parts(reasoning.strip(), content if is_whole and not calls else content.rstrip(), calls)


def _without_start_of(marker: str, text: str) -> str:
    return text[: len(text) - unfinished_end(text, [marker])]


def _split_calls(text: str, tools: list[dict[str, Any]], is_whole: bool) -> tuple[str, list[Call]]:
    """What is no proper call stays in the content."""
    content = ""
    calls: list[Call] = []
    while True:
        before, opening, rest = text.partition(_CALL)
        inside, closing, after = rest.partition(_END_CALL)
        if not closing:
            settled = before if opening else _without_start_of(_CALL, before)
            return content + (text if is_whole else settled), calls
        call = _read_call(inside.strip(), tools)
        content += before if call else before + opening + inside + closing
        calls += [call] if call else []
        text = after


def _read_call(text: str, tools: list[dict[str, Any]]) -> Call | None:
    if function := _FUNCTION.fullmatch(text):
        *pieces, rest = function[2].split(_END_PARAMETER)
        found = [_PARAMETER.fullmatch(piece) for piece in pieces]
        if rest.strip() or not all(found):
            return None
        name = function[1]
        return Call(name, {p[1]: _typed(p[2], _type_of(tools, name, p[1])) for p in found if p})
    value = _from_json(text)
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return None
    arguments = value.get("arguments", {})
    arguments = _from_json(arguments) if isinstance(arguments, str) else arguments
    return Call(value["name"], arguments) if isinstance(arguments, dict) else None


def _type_of(tools: list[dict[str, Any]], function: str, parameter: str) -> object:
    try:
        (own,) = (tool["function"] for tool in tools if tool["function"]["name"] == function)
        schema = own["parameters"]["properties"][parameter]
        return schema.get("type") or [each.get("type") for each in schema["anyOf"]]
    except (AttributeError, KeyError, TypeError, ValueError):
        return "string"


def _typed(text: str, kind: object) -> Any:
    """The XML form writes every value as text, so only the tool's schema tells 7 from "7"."""
    if kind == "string" or (isinstance(kind, list) and "string" in kind):
        return text
    return _from_json({"True": "true", "False": "false", "None": "null"}.get(text, text))


def _from_json(text: str) -> Any:
    """Or the text itself."""
    try:
        return json.loads(text, parse_constant=str, strict=False)
    except (ValueError, RecursionError):
        return text
