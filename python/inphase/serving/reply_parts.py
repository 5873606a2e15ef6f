"""Splits a chat reply into reasoning, content and tool calls."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from inphase.hf.template import Tools
from inphase.serving.answer import unfinished_end
from inphase.serving.strict_tools import fits
from inphase.serving.tool_calls import READERS, Call, Read, llama_calls

_THINK, _END_THINK = "<think>", "</think>"
_OPENING = re.compile("|".join(map(re.escape, READERS)))


@dataclass(frozen=True)
class Parts:
    reasoning: str
    content: str
    calls: list[Call]


def asks_for_bare_calls(prompt: str) -> bool:
    """Llama calls a tool by a reply of plain JSON. Other families' prompts show their markers."""
    return "<|start_header_id|>" in prompt or not _OPENING.search(prompt)


def split_reply(
    text: str, is_thinking: bool | None, tools: Tools, is_whole: bool, has_bare_calls: bool = True
) -> Parts:
    """While a reply is streamed, each part is a prefix of its final value.

    If `is_thinking` is None, a thought stays in the content.
    """
    reasoning, start = "", text.lstrip()
    if not is_whole and _THINK.startswith(start):
        return Parts("", "", [])
    if is_thinking is not None and (is_thinking or start.startswith(_THINK)):
        reasoning, text = _split_thought(start.removeprefix(_THINK), tools, is_whole)
    content, calls = _split_calls(text, tools, is_whole, has_bare_calls) if tools else (text, [])
    return Parts(reasoning.strip(), content if is_whole and not calls else content.rstrip(), calls)


def _split_thought(text: str, tools: Tools, is_whole: bool) -> tuple[str, str]:
    """A call ends a thought that is never closed."""
    reasoning, has_ended, rest = text.partition(_END_THINK)
    if has_ended:
        return reasoning, rest.lstrip()
    opening = _OPENING.search(text) if tools else None
    if opening and not is_whole:
        return text[: opening.start()], ""
    if opening and _split_calls(text[opening.start() :], tools, True, False)[1]:
        return text[: opening.start()], text[opening.start() :]
    return text if is_whole else _without_start_of([_END_THINK, *READERS], text), ""


def _without_start_of(markers: Iterable[str], text: str) -> str:
    return text[: len(text) - unfinished_end(text, markers)]


def _allowed(read: Read, tools: Tools) -> Read:
    return read if read and all(fits(c.name, c.arguments, tools) for c in read[0]) else None


def _split_calls(
    text: str, tools: Tools, is_whole: bool, has_bare_calls: bool
) -> tuple[str, list[Call]]:
    """What is no proper call stays in the content."""
    content = ""
    calls: list[Call] = []
    if has_bare_calls and text.lstrip().startswith("{"):
        if not is_whole:
            return "", []
        calls, text = _allowed(llama_calls(text, tools, True), tools) or ([], text)
    while opening := _OPENING.search(text):
        content += text[: opening.start()]
        text = text[opening.end() :]
        if read := _allowed(READERS[opening[0]](text, tools, is_whole), tools):
            calls, text = calls + read[0], read[1]
        elif is_whole:
            content += opening[0]
        else:
            return content, calls
    return content + (text if is_whole else _without_start_of(READERS, text)), calls
