"""How a chat template wants its messages spelt, and what it cannot write at all.

Templates drop what they do not expect without a word: a key by another name, a role, a call. So
each is tried on small made-up chats, and rows are then spelt its way, or refused.
"""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from inphase._engine import InputError
from inphase.data.fields import tool_names
from inphase.hf.images import PLACEHOLDER
from inphase.hf.template import REASONING_KEYS, ChatTemplate, Message, Tools

# Private-use characters, which survive `trim` and `tojson` and which no chat holds.
REPLY = "\ue000reply\ue001"
QUESTION = "\ue000question\ue001"
_OTHER = "\ue000other\ue001"
_IMAGE = {"type": "image"}
_CALL_ID = "call00001"  # Mistral's templates want nine characters


def turn(role: str, content: Any, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


class Dialect:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template

    def render(self, chat: Sequence[Message], tools: Tools = None, asks: bool = False) -> str:
        """With `asks`, the text ends where the model begins a new turn."""
        return self.template.render([self._spelt(message) for message in chat], tools, asks)

    def render_unfinished(self, chat: Sequence[Message], tools: Tools) -> str:
        """The text up to the end of the last turn's content, for the model to go on from."""
        *earlier, last = chat
        content: str = last["content"]
        text = self.render([*earlier, last | {"content": f"{content}{REPLY} "}], tools)
        written, found, rest = text.rpartition(REPLY)
        if not found:
            raise InputError("the chat template does not write the turn that is to be continued")
        if last["role"] == "assistant" and content.lstrip().startswith("<think>"):
            # Templates cut out or rewrite a thought, and some close an empty one before any text.
            asked = self.render(earlier, tools, asks=True)
            if asked.rstrip().endswith("<think>"):
                return asked + content.lstrip().removeprefix("<think>").lstrip("\n")
            if not asked.rstrip().endswith("</think>"):
                return asked + content
        return written if rest.startswith(" ") else written.rstrip()

    def refuse_losses(self, chat: Sequence[Message], tools: Tools) -> None:
        """Raises if the chat has a part that the template never writes."""
        if tools and not self._writes_tools and not _describes(chat, tools):
            _refuse("tools")
        for index, message in enumerate(chat):
            if "tool_calls" in message and self._call_spelling is None:
                _refuse("tool calls")
            if message["role"] == "tool" and not self._writes_results:
                _refuse("tools' results")
            if message["role"] == "system" and not self._writes_system[min(index, 1)]:
                _refuse("a system turn after the first turn" if index else "a system turn")

    def attempt(self, chat: Sequence[Message], tools: Tools = None, asks: bool = False) -> str:
        """Empty if the template refuses. It may refuse a probe, yet take the user's chats."""
        return self._probe([self._spelt(message) for message in chat], tools, asks)

    @cached_property
    def closing(self) -> str:
        """What closes an assistant's turn: a special token, or several if every turn has them."""
        chat = [turn("user", QUESTION), turn("assistant", REPLY), turn("user", "And?")]
        last, past = (self.attempt(each).partition(REPLY)[2].rstrip() for each in (chat[:2], chat))
        end_of_turn = self.template.end_of_turn
        if past.startswith(last) and not end_of_turn.sub("", last):
            return last
        found = end_of_turn.match(last)
        return found[0] if found else ""

    @property
    def turn_ending(self) -> str:
        """The special token with which an assistant's turn ends, if there is one."""
        tokens = [token for _, token in self.template.end_of_turn.findall(self.closing) if token]
        return tokens[-1] if tokens else ""

    @cached_property
    def repeats(self) -> int:
        """How many times the template writes a message's text. Nearly all write it once."""
        chat = [turn("user", QUESTION), turn("assistant", REPLY)]
        text = self.attempt(chat) or self.attempt(chat[:1])
        return max(1, text.count(QUESTION), text.count(REPLY))

    @cached_property
    def reasoning_key(self) -> str | None:
        """The key from which the template writes a last turn's reasoning, if there is one."""
        for key in REASONING_KEYS:
            if REPLY in self._as_given([turn("user", "Q"), turn("assistant", "A", **{key: REPLY})]):
                return key
        return None

    @cached_property
    def doubles_thoughts(self) -> bool:
        """Whether it puts an empty thought before a text that has one."""
        thinking = turn("assistant", "<think>\nT\n</think>\n\nA")
        text = self.attempt([turn("user", QUESTION), thinking])
        return text.partition(QUESTION)[2].count("</think>") > 1

    def forgets_reasoning(self, has_tools: bool) -> bool:
        """Whether reasoning is left out once the user has spoken again."""
        return self._forgets_reasoning[has_tools]

    @cached_property
    def _forgets_reasoning(self) -> list[bool]:
        """Without tools, and with them: DeepSeek's then keeps it."""
        thinking = turn("assistant", f"<think>\n{REPLY}\n</think>\n\nA")
        if self.reasoning_key:
            thinking = turn("assistant", "A", reasoning_content=REPLY)
        chat = [turn("user", "Q"), thinking, turn("user", "And?")]
        return [not self._writes(chat, tools) for tools in (None, _tools())]

    def _spelt(self, message: Message) -> Message:
        if "reasoning_content" in message and self.reasoning_key:
            message = message | {self.reasoning_key: message["reasoning_content"]}
        if "tool_calls" in message and self._call_spelling:
            message = _with_calls_spelt(message, *self._call_spelling)
        return self._with_parts(message)

    def _with_parts(self, message: Message) -> Message:
        content = message["content"]
        if not isinstance(content, str):
            return message
        if PLACEHOLDER in content and message["role"] != "assistant" and self._writes_images:
            # The template may number the images, or refuse them in this turn.
            pieces = filter(None, re.split(f"({re.escape(PLACEHOLDER)})", content))
            parts = [_IMAGE if x == PLACEHOLDER else {"type": "text", "text": x} for x in pieces]
            return message | {"content": parts}
        if not self._wants_parts:
            return message
        return message | {"content": [{"type": "text", "text": content}]}

    @cached_property
    def _writes_images(self) -> bool:
        return PLACEHOLDER in self._probe([turn("user", [_IMAGE])])

    @cached_property
    def _wants_parts(self) -> bool:
        """Templates of models that see images may take no plain string."""
        as_text, as_parts = (
            REPLY in self._probe([turn("user", content)])
            for content in (REPLY, [{"type": "text", "text": REPLY}])
        )
        return as_parts and not as_text

    @cached_property
    def _call_spelling(self) -> tuple[bool, bool] | None:
        """Whether arguments must be JSON text, and whether a call's empty content must be None."""
        texts = {
            (as_text, as_none): self._as_given(
                [turn("user", "Q"), _with_calls_spelt(_calling(REPLY), as_text, as_none)], _tools()
            )
            for as_none in (False, True)
            for as_text in (False, True)
        }
        written = (spelling for spelling, text in texts.items() if REPLY in text)
        return next(written, None if any(texts.values()) else (False, False))

    @cached_property
    def _writes_tools(self) -> bool:
        return self._writes([turn("user", "Q")], _tools(REPLY))

    @cached_property
    def _writes_results(self) -> bool:
        result = turn("tool", REPLY, name="f", tool_call_id=_CALL_ID)
        return self._writes([turn("user", "Q"), _calling("x"), result], _tools())

    @cached_property
    def _writes_system(self) -> tuple[bool, bool]:
        """As the first turn, and later."""
        chat = [turn("system", _OTHER), turn("user", "Q"), turn("assistant", "A")]
        later = self.attempt([*chat, turn("system", REPLY), turn("user", "And?")])
        first = self._writes([turn("system", REPLY), turn("user", "Q")])
        return first, not later or (REPLY in later and _OTHER in later)

    def _writes(self, chat: Sequence[Message], tools: Tools = None) -> bool:
        """True also if it refuses the probe: the real chat will then raise its own error."""
        text = self.attempt(chat, tools)
        return not text or REPLY in text

    def _as_given(self, chat: Sequence[Message], tools: Tools = None) -> str:
        return self._probe([self._with_parts(message) for message in chat], tools)

    def _probe(self, chat: Sequence[Message], tools: Tools = None, asks: bool = False) -> str:
        try:
            return self.template.render(chat, tools, asks)
        except InputError:
            return ""


def _tools(name: str = "f") -> Tools:
    schema = {"type": "object", "properties": {"a": {"type": "string", "description": "A text."}}}
    function = {"name": name, "description": "A tool.", "parameters": schema}
    return [{"type": "function", "function": function}]


def _calling(argument: str) -> Message:
    function = {"name": "f", "arguments": {"a": argument}}
    call = {"id": _CALL_ID, "type": "function", "function": function}
    return turn("assistant", "", tool_calls=[call])


def _with_calls_spelt(message: Message, as_text: bool, as_none: bool) -> Message:
    calls = []
    for call in message["tool_calls"]:
        function = call["function"]
        if as_text and not isinstance(function["arguments"], str):
            arguments = json.dumps(function["arguments"], ensure_ascii=False, default=repr)
            function = function | {"arguments": arguments}
        calls.append(call | {"function": function})
    content = None if as_none and not message["content"].strip() else message["content"]
    return message | {"content": content, "tool_calls": calls}


def _describes(chat: Sequence[Message], tools: list[dict[str, Any]]) -> bool:
    """Some sets spell the tools out in the system turn, and list them beside it."""
    system = chat[0]["content"] if chat[0]["role"] == "system" else ""
    return all(f'"{name}"' in system or f"'{name}'" in system for name in tool_names(tools))


def _refuse(part: str) -> None:
    raise InputError(
        f"the chat template does not write {part}, so the model would never see them; "
        "remove them, or give a template that does by --chat-template"
    )
