"""Reads tool calls as the models of each family write them.

Each reader gets the text after its opening marker. It returns the calls there and the text after
them, or None if there is no complete call, and what follows a complete one never changes it.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from inphase.hf.template import Tools
from inphase.serving.tool_schemas import DECODER, Parameters, from_json


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: str | None = None  # Kimi writes its own, and its template shows it to the model again


Read = tuple[list[Call], str] | None
# It takes the text, the tools, and whether the reply has ended.
Reader = Callable[[str, Tools, bool], Read]

_BAR = "\uff5c"  # DeepSeek's markers have full-width bars
_DSML = f"{_BAR}DSML{_BAR}"
_DSML_BLOCKS = ("function_calls", "tool_calls", " calls")  # of V3.2, V4 and V4.1


def _marker(words: str) -> str:
    return f"<{_BAR}{words.replace(' ', chr(0x2581))}{_BAR}>"


def _tool_call(text: str, tools: Tools, is_whole: bool) -> Read:
    """Qwen's JSON or XML, or GLM's name and tags. A reply may end without the closing tag."""
    text = text.lstrip()
    closing = r"\s*(</tool_call>|\Z)" if is_whole else r"\s*</tool_call>"
    if text.startswith("<function="):
        if not (end := re.search(f"</function>{closing}", text)):
            return None
        functions = re.split(r"</function>\s*(?=<function=)", text[: end.start()])
        return _all([_xml_call(each, tools) for each in functions], text[end.end() :])
    if name := re.match(r"[\w.:/-]+", text):
        return _glm_call(name[0], text[name.end() :], tools, closing)
    value, rest = _json_start(text)
    end = re.match(closing, rest)
    return _all([_json_call(value)], rest[end.end() :]) if end else None


def _xml_call(text: str, tools: Tools) -> Call | None:
    if not (head := re.match(r"<function=([^>\n]+)>\s*", text)):
        return None
    name, body = head[1].strip(), text[head.end() :]
    declared = Parameters(tools, name)
    # A tag is part of a value, unless the value before it is closed, or the model plainly forgot.
    tags: list[re.Match[str]] = []
    for tag in re.finditer(r"<parameter=([^>\n]+)>", body):
        before = body[tags[-1].end() if tags else 0 : tag.start()]
        is_new = tag[1] in declared and all(tag[1] != each[1] for each in tags)
        if not tags or before.rstrip().endswith("</parameter>") or (is_new and before[-1:] == "\n"):
            tags.append(tag)
    if body[: tags[0].start() if tags else None].strip():
        return None
    arguments = {}
    for tag, following in zip(tags, [*tags[1:], None], strict=False):
        value = body[tag.end() : following.start() if following else None]
        if value.rstrip().endswith("</parameter>"):
            value = value.rstrip().removesuffix("</parameter>")
        value = value.removeprefix("\n").removesuffix("\n")
        arguments[tag[1].strip()] = declared.typed(tag[1].strip(), value)
    return Call(name, arguments)


def _glm_call(name: str, text: str, tools: Tools, closing: str) -> Read:
    """A closing tag is part of a value, unless another key or the end of the call follows."""
    argument = re.compile(
        rf"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*<arg_key>|{closing})",
        re.DOTALL,
    )
    declared, arguments = Parameters(tools, name), {}
    while found := argument.match(text):
        arguments[found[1].strip()] = declared.typed(found[1].strip(), found[2])
        text = text[found.end() :]
    # A bare word at the end of a reply may be a name that was cut off.
    end = re.match(closing if arguments else r"\s*</tool_call>", text)
    return ([Call(name, arguments)], text[end.end() :]) if end else None


def _kimi(text: str, tools: Tools, is_whole: bool) -> Read:
    inside, end, rest = text.partition("<|tool_calls_section_end|>")
    if not (end or is_whole):
        return None
    calls = []
    for piece in inside.split("<|tool_call_end|>")[:-1]:
        begun = piece.partition("<|tool_call_begin|>")[2]
        label, _, arguments = begun.partition("<|tool_call_argument_begin|>")
        name = re.sub(r"^functions\.|:\d+$", "", label.strip())
        call = _json_call({"name": name, "arguments": arguments})
        calls.append(call and replace(call, id=label.strip()))
    return _all(calls, rest)


def _minimax(text: str, tools: Tools, is_whole: bool) -> Read:
    inside, end, rest = text.partition("</minimax:tool_call>")
    if not (end or is_whole):
        return None
    invoke = r'<invoke name="([^"]+)">(.*?)</invoke>(?=\s*(?:<invoke |\Z))'
    if re.sub(invoke, "", inside, flags=re.DOTALL).strip():
        return None
    found = re.findall(invoke, inside, re.DOTALL)
    return _all([_minimax_call(name, body, tools) for name, body in found], rest)


def _minimax_call(name: str, body: str, tools: Tools) -> Call | None:
    parameter = r'<parameter name="([^"]*)">(.*?)</parameter>(?=\s*(?:<parameter |\Z))'
    if re.sub(parameter, "", body, flags=re.DOTALL).strip():
        return None
    declared, found = Parameters(tools, name), re.findall(parameter, body, re.DOTALL)
    return Call(name, {key: declared.typed(key, value) for key, value in found})


def _mistral(text: str, tools: Tools, is_whole: bool) -> Read:
    """A JSON list of calls or, since 2025, one call's name and arguments."""
    if named := re.match(r"\s*([\w.:/-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*", text):
        arguments, rest = _json_start(text[named.end() :])
        return ([Call(named[1], arguments)], rest) if isinstance(arguments, dict) else None
    listed, rest = _json_start(text.lstrip())
    return _all([_json_call(each) for each in listed], rest) if isinstance(listed, list) else None


def llama_calls(text: str, tools: Tools, is_whole: bool) -> Read:
    """JSON objects, parted by semicolons. Nothing closes them but the end of the reply."""
    calls: list[Call] = []
    while is_whole:
        value, rest = _json_start(text.lstrip(" \n;"))
        if value is None and not calls:
            value, rest = from_json(text), ""
        has_arguments = isinstance(value, dict) and value.keys() & {"parameters", "arguments"}
        if not has_arguments or (call := _json_call(value)) is None:
            break
        calls.append(call)
        text = rest
    return (calls, text.lstrip(" \n;")) if calls else None


def _dsml(text: str, tools: Tools, is_whole: bool) -> Read:
    end = re.search(f"</{_DSML}({'|'.join(_DSML_BLOCKS)})>", text)
    if end is None and not is_whole:
        return None
    invoke = rf'<{_DSML} ?invoke\s+name="([^"]+)"\s*(?:/>|>(.*?)</{_DSML} ?invoke>)'
    found = re.findall(invoke, text[: end.start() if end else None], re.DOTALL)
    return _all([_dsml_call(*each) for each in found], text[end.end() :] if end else "")


def _dsml_call(name: str, body: str) -> Call | None:
    if body.lstrip().startswith("{"):
        return _json_call({"name": name, "arguments": body})
    parameter = (
        rf'<{_DSML} ?parameter\s+name="([^"]*)"\s+string="(true|false)"\s*>'
        rf"(.*?)</{_DSML} ?parameter>"
    )
    if re.sub(parameter, "", body, flags=re.DOTALL).strip():
        return None
    found = re.findall(parameter, body, re.DOTALL)
    return Call(name, {key: x if is_text == "true" else from_json(x) for key, is_text, x in found})


def _deepseek_v3(text: str, tools: Tools, is_whole: bool) -> Read:
    """As V3.1 and V3.2-Exp write it, or with the type and a fenced block, as V3 does."""
    inside, end, rest = text.partition(_marker("tool calls end"))
    if not (end or is_whole):
        return None
    calls = []
    for piece in inside.split(_marker("tool call end"))[:-1]:
        name, _, arguments = piece.partition(_marker("tool call begin"))[2].partition(
            _marker("tool sep")
        )
        if fenced := re.fullmatch(r"([^\n]+)\n```json\n(.*)\n```\s*", arguments, re.DOTALL):
            name, arguments = fenced.groups()
        calls.append(_json_call({"name": name.strip(), "arguments": arguments}))
    return _all(calls, rest)


def _json_start(text: str) -> tuple[Any, str]:
    """The value that the text begins with, whose strings may hold any marker, and what follows."""
    try:
        value, end = DECODER.raw_decode(text)
    except (ValueError, RecursionError):
        return None, text
    return value, text[end:]


def _json_call(value: object) -> Call | None:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str) or not value["name"]:
        return None
    arguments = value.get("arguments", value.get("parameters"))
    if isinstance(arguments, str):
        arguments = from_json(arguments) if arguments.strip() else None
    return Call(value["name"], arguments or {}) if isinstance(arguments, dict | None) else None


def _all(calls: list[Call | None], rest: str) -> Read:
    proper = [call for call in calls if call]
    return (proper, rest) if proper and len(proper) == len(calls) else None


READERS: dict[str, Reader] = {
    "<tool_call>": _tool_call,
    "<|tool_calls_section_begin|>": _kimi,
    "<minimax:tool_call>": _minimax,
    "[TOOL_CALLS]": _mistral,
    "<|python_tag|>": llama_calls,
    **{f"<{_DSML}{block}>": _dsml for block in _DSML_BLOCKS},
    _marker("tool calls begin"): _deepseek_v3,
}
