"""A message's content as a list of parts, sorted into text, images, reasoning and tool use."""

import json
from dataclasses import dataclass, field
from typing import Any

from inphase.data.fields import label_text
from inphase.data.row_images import OWN_MARK, is_own
from inphase.data.turn_weights import Needs, Ranges, stated_weight
from inphase.files import unwrapped
from inphase.files.image_sources import PART_TYPES
from inphase.hf.images import PLACEHOLDER
from inphase.hf.template import Message

_TEXT_TYPES = (None, "text", "input_text", "output_text", "refusal")
_REASONING_TYPES = ("reasoning", "reasoning_text", "summary_text", "thinking")
_TEXT_KEYS = ("text", "value", "content", "refusal", "thinking", "reasoning")


@dataclass
class Text:
    pieces: list[tuple[str, float | None]] = field(default_factory=list)

    def __str__(self) -> str:
        return "".join(text for text, _ in self.pieces)

    def ranges(self) -> Ranges:
        """Nothing, unless a piece has a weight of its own."""
        if all(weight is None for _, weight in self.pieces):
            return []
        ranges: Ranges = []
        end = 0
        for text, weight in self.pieces:
            start, end = end, end + len(text)
            ranges.append((start, end, 1.0 if weight is None else weight))
        return ranges


@dataclass
class Parts:
    content: Text = field(default_factory=Text)
    reasoning: Text = field(default_factory=Text)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    images: list[dict[str, Any]] = field(default_factory=list)  # also those that only mark a place


def sorted_parts(given: list[Any]) -> Parts:
    parts = Parts()
    for item in given:
        part = {"text": item} if isinstance(item, str) else item
        if not isinstance(part, dict):
            raise Needs('text as its "content"', given)
        kind = part.get("type")
        text = next((part[key] for key in _TEXT_KEYS if part.get(key) is not None), None)
        if kind == "tool_call":
            parts.calls += function_calls(part.get("tool_call") or text or part)
        elif kind == "tool_use":
            call = {"id": part.get("id"), "name": part.get("name"), "arguments": part.get("input")}
            parts.calls += function_calls(call)
        elif kind == "tool_result":
            result = {"role": "tool", "tool_call_id": part.get("tool_use_id")}
            parts.results.append(result | {"content": "" if text is None else text})
        elif kind in PART_TYPES:
            parts.images.append(part)
            parts.content.pieces.append((OWN_MARK if is_own(part) else PLACEHOLDER, None))
        elif part.get("image") or part.get("image_url"):
            raise Needs('each image in a part whose "type" is "image"', list(part))
        elif kind in _TEXT_TYPES + _REASONING_TYPES and isinstance(text, str):
            whole = parts.reasoning if kind in _REASONING_TYPES else parts.content
            whole.pieces.append((text, stated_weight(part)))
        else:
            raise Needs('text or images as its "content" (audio and video are not supported)', part)
    return parts


def content_text(content: object, role: str) -> str:
    if role == "tool" and isinstance(content, dict | list):
        return json.dumps(content, ensure_ascii=False, default=repr)
    if (text := label_text(content)) is None:
        raise Needs('text as its "content"', content)
    return text


def function_calls(given: object) -> list[dict[str, Any]]:
    value = unwrapped(given)
    calls = [tool_call(call) for call in (value if isinstance(value, list) else [value])]
    if not calls:
        raise Needs('a function call in JSON, with "name" and "arguments"', given)
    return calls


def tool_call(given: object) -> dict[str, Any]:
    """In OpenAI's wrapping, but with the arguments as an object, as templates expect them."""
    call = unwrapped(given)
    function = unwrapped(call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Needs('a function call in JSON, with "name" and "arguments"', given)
    stated = function.get("arguments")
    arguments = unwrapped(function.get("parameters") if stated is None else stated)
    outer = {"id": call.get("id")} if function is call else call
    return {
        "type": "function",
        **{key: value for key, value in outer.items() if value is not None},
        "function": {
            **{key: x for key, x in function.items() if x is not None and key != "parameters"},
            "arguments": {} if arguments is None else arguments,
        },
    }
