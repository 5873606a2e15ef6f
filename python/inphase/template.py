"""Chat templates: rendered in Jinja's sandbox to the text that transformers gives."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jinja2

from inphase._engine import InputError
from inphase.messages import first_line
from inphase.sandbox import SandboxedTemplate

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

# Private-use characters, which survive `trim` and `tojson` and which no chat holds.
_REPLY = "\ue000reply\ue001"
_QUESTION = "\ue000question\ue001"


class ChatTemplate:
    def __init__(
        self, source: str, origin: str, variables: Mapping[str, Any], added_tokens: Iterable[str]
    ) -> None:
        try:
            self._template = SandboxedTemplate(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"the chat template of {origin} is not valid at its line {error.lineno}: "
                f"{error.message}"
            ) from None
        except (RecursionError, SyntaxError):  # Python limits the nesting of the compiled code
            raise InputError(f"the chat template of {origin} is nested too deeply") from None
        self._variables = variables
        tokens = sorted(filter(str.strip, added_tokens), key=len, reverse=True)
        self._end_of_turn = re.compile(rf"(\s*({'|'.join(map(re.escape, tokens))}))?")

    def render(
        self,
        messages: Sequence[Message],
        tools: Tools = None,
        add_generation_prompt: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        chat = {
            **(variables or {}),
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            return self._template.render({"documents": None, **self._variables, **chat})
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"the chat template failed ({first_line(error)})") from None

    def render_with_spans(
        self, messages: Sequence[Message], tools: Tools, turns: Iterable[int]
    ) -> tuple[str, list[tuple[int, int]]]:
        """The whole chat, and where in it lies what the model writes in the given turns.

        How a turn is rendered depends on its neighbours: Qwen drops reasoning before the last
        question, and joins consecutive tool results. So no part of the chat is rendered alone.
        Each turn is found by swapping it for a marker and seeing what stays the same.
        """
        text = self.render(messages, tools)
        return text, [self._span(text, messages, tools, turn) for turn in turns]

    @cached_property
    def turn_ending(self) -> str:
        """The special token that closes an assistant's turn, if one does."""
        text = self.render([_turn("user", _QUESTION), _turn("assistant", _REPLY)])
        found = self._end_of_turn.match(text.partition(_REPLY)[2])
        return (found and found[2]) or ""

    @cached_property
    def repeats(self) -> int:
        """How many times the template writes a message's text. Nearly all write it once."""
        chat = [_turn("user", _QUESTION), _turn("assistant", _REPLY)]
        text = self._try(chat) or self._try(chat[:1])
        return max(1, text.count(_QUESTION), text.count(_REPLY))

    @cached_property
    def ignored(self) -> frozenset[str]:
        """Which of `tools`, `tool_calls` and `reasoning_content` the template never writes."""
        question = _turn("user", _QUESTION)
        schema = {"type": "object", "properties": {}}
        function = {"name": _REPLY, "description": "A tool.", "parameters": schema}
        call = {"type": "function", "function": {"name": _REPLY, "arguments": {}}}
        texts = {
            "tools": self._try([question], [{"type": "function", "function": function}]),
            "tool_calls": self._try([question, _turn("assistant", "", tool_calls=[call])]),
            "reasoning_content": self._try(
                [question, _turn("assistant", "Yes.", reasoning_content=_REPLY)]
            ),
        }
        return frozenset(part for part, text in texts.items() if text and _REPLY not in text)

    def _try(self, messages: Sequence[Message], tools: Tools = None) -> str:
        """A template may refuse a chat that is made up to learn about it, yet take the user's."""
        try:
            return self.render(messages, tools)
        except InputError:
            return ""

    def _span(
        self, text: str, messages: Sequence[Message], tools: Tools, turn: int
    ) -> tuple[int, int]:
        swapped = [*messages[:turn], _turn("assistant", _REPLY), *messages[turn + 1 :]]
        before, marker, after = self.render(swapped, tools).partition(_REPLY)
        header, generation_prompt = self._openings
        opening = before.rfind(header)
        # The token that closes the turn is trained too, or the model would never stop.
        rest = self._end_of_turn.sub("", after, count=1)
        if not (marker and opening >= 0 and text.startswith(before[:opening] + header)):
            raise InputError(f"cannot find where the chat template starts message {turn + 1}")
        if not text.endswith(rest):
            raise InputError(f"cannot find where the chat template ends message {turn + 1}")
        given = generation_prompt if text.startswith(generation_prompt, opening) else header
        return opening + len(given), len(text) - len(rest)

    @cached_property
    def _openings(self) -> tuple[str, str]:
        """How every assistant turn begins, and how one begins when the model is asked for it.

        The second can be longer: Qwen3.5's goes on to open a think block.
        """
        question = [_turn("user", _QUESTION)]
        plain = self.render(question)
        asked = self.render(question, add_generation_prompt=True)
        generation_prompt = asked.removeprefix(plain) if asked.startswith(plain) else ""
        history = self.render([*question, _turn("assistant", _REPLY), _turn("user", "And?")])
        between = history.partition(_QUESTION)[2].partition(_REPLY)[0]
        header = generation_prompt
        while header not in between:
            header = header[:-1]
        return header, generation_prompt


def _turn(role: str, content: str, **more: Any) -> Message:
    return {"role": role, "content": content, **more}
