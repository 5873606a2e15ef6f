"""Splits a reply in gpt-oss's chat format, harmony, into reasoning, content and tool calls.

A reply is a run of messages. Each has a header, which names a channel and perhaps a recipient.
"""

import re

from inphase.hf.template import Tools
from inphase.serving.answer import unfinished_end
from inphase.serving.reply_parts import Parts
from inphase.serving.strict_tools import fits
from inphase.serving.tool_calls import Call
from inphase.serving.tool_schemas import from_json

_START, _BODY = "<|start|>assistant", "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_END = re.compile("|".join(map(re.escape, _ENDS)))


def open_header(prompt: str) -> str | None:
    """As much of a header as the prompt ends in, or None if it is in another format."""
    _, start, last = prompt.rpartition(_START)
    if not start or _END.search(last) or not prompt.startswith("<|start|>"):
        return None
    header, body, _ = last.partition(_BODY)
    return header + body


def split_harmony(text: str, tools: Tools, is_whole: bool) -> Parts:
    """While a reply is streamed, each part is a prefix of its final value."""
    if not is_whole:
        text = text[: len(text) - unfinished_end(text, _ENDS)]
    thoughts: list[str] = []
    contents: list[str] = []
    calls: list[Call] = []
    messages = _END.split(text)
    for index, message in enumerate(messages):
        is_closed = is_whole or index + 1 < len(messages)
        header, has_body, body = message.partition(_BODY)
        if recipient := re.search(r"\bto=(?:functions\.)?([^\s<]+)", header) if has_body else None:
            if not is_closed:
                continue
            arguments = from_json(body) if tools else None
            if isinstance(arguments, dict) and fits(recipient[1], arguments, tools):
                calls.append(Call(recipient[1], arguments))
            else:
                contents.append(body)
        elif has_body:
            (thoughts if "<|channel|>analysis" in header else contents).append(body)
        elif is_closed and "<|" not in message:  # plain text, with no header at all
            contents.append(message)
    reasoning, content = ("\n".join(filter(None, each)) for each in (thoughts, contents))
    return Parts(reasoning, content, calls)
