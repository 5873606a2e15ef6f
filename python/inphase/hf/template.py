"""Chat templates: rendered in Jinja's sandbox to the text that transformers gives."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jinja2

from inphase._engine import InputError
from inphase.hf.sandbox import SandboxedTemplate
from inphase.runtime.messages import first_line

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

# What templates and servers call an assistant's reasoning. The first is our own name for it.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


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
        # It matches the special token, if there is one, that closes a turn after its text.
        self.end_of_turn = re.compile(rf"(\s*({'|'.join(map(re.escape, tokens))}))?")

    def render(
        self,
        messages: Sequence[Message],
        tools: Tools = None,
        add_generation_prompt: bool = False,
    ) -> str:
        chat = {
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            return self._template.render({"documents": None, **self._variables, **chat})
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"the chat template failed ({first_line(error)})") from None

    def with_variables(self, variables: Mapping[str, Any]) -> "ChatTemplate":
        other = copy.copy(self)
        other._variables = {**self._variables, **variables}
        return other
