"""Turns a data row into token ids: a prompt to answer, or a sequence to imitate."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from inphase._engine import InputError
from inphase.content import Content, ContentReader
from inphase.files import read_text
from inphase.source import ModelSource
from inphase.template import ChatTemplate, Message, Tools
from inphase.text_options import TextOptions
from inphase.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    given: str | list[Message]  # as the row has it
    label: Any


class Encoder:
    def __init__(self, source: ModelSource, options: TextOptions) -> None:
        self.source = source
        self.options = options
        self.own_template = read_text(options.chat_template) if options.chat_template else None
        self.prompt_reader = ContentReader(options, source.info.vocab_size, imitates=False)
        self.target_reader = ContentReader(options, source.info.vocab_size, imitates=True)
        self.uses_template = False

    def encode_prompt(self, content: Content) -> Prompt:
        if content.ids is not None:
            tokenizer = self.source.tokenizer
            text = tokenizer.decode(content.ids) if tokenizer else ""
            return Prompt(content.ids, text, content.label)
        with _blaming(content):
            (text,) = self._texts(content)
            tokens = self._tokenizer.encode(text, add_special_tokens=self._is_plain(content))
            return Prompt(self._checked(tokens), content.given, content.label)

    def encode_targets(self, content: Content) -> tuple[list[int], list[int]]:
        """A whole sequence, and which of its tokens to learn."""
        if content.ids is not None and content.mask is not None:
            return content.ids, content.mask
        with _blaming(content):
            if self._is_plain(content):
                return self._plain_targets(*self._texts(content))
            chat = self._chat(content)
            turns = self._learnt_turns(content, chat)
            text, spans = self._template.render_with_spans(chat, content.tools, turns)
            tokens, mask = self._tokenizer.encode_marking(text, spans)
            return self._checked(tokens), mask

    def render_chat(self, chat: list[Message], tools: Tools, variables: dict[str, Any]) -> str:
        """The text after which the model replies."""
        return self._template.render(self._with_system_prompt(chat), tools, True, variables)

    def lengths(self, contents: Sequence[Content]) -> list[int]:
        """How many tokens each row of text has: faster than encoding them one by one."""
        texts = []
        for content in contents:
            with _blaming(content):
                texts.append(self._texts(content))
        counts = iter(self._tokenizer.count([text for each in texts for text in each]))
        return [
            sum(next(counts) for _ in each) + self._tokens_around(content)
            for content, each in zip(contents, texts, strict=True)
        ]

    def learns_nothing(self, content: Content) -> bool:
        if content.mask is not None:
            return not any(content.mask[1:])
        if isinstance(content.answer, str):
            return False
        return not any(map(self._is_learnt, reversed(content.answer or self._chat(content))))

    def ignored_parts(self, content: Content) -> list[str]:
        """Which of the row's tools, tool calls and reasoning the model will never see."""
        if isinstance(content.given, str) and not content.tools:
            return []
        if self._is_plain(content):
            return ["tools"]
        parts = {"tools"} if content.tools else set()
        for message in self._chat(content):
            if len(message) > 2:
                parts.update(key for key in message if message[key])
        return sorted(self._template.ignored & parts)

    def repeats(self, content: Content) -> int:
        """How many times the row's text is written out."""
        return 1 if self._is_plain(content) else self._template.repeats

    def unstopped_ending(self) -> int | None:
        """The id with which the template in use ends a reply, if the model does not stop there."""
        if not self.uses_template:
            return None
        try:
            ids = self._tokenizer.encode(self._template.turn_ending)
        except InputError:  # a template for prompts alone need not take a reply
            return None
        return ids[0] if len(ids) == 1 and ids[0] not in self.source.stop_tokens else None

    def _is_plain(self, content: Content) -> bool:
        is_text = isinstance(content.given, str) and not isinstance(content.answer, list)
        return is_text and not self._wraps_strings()

    def _texts(self, content: Content) -> list[str]:
        """What is tokenized, piece by piece."""
        if self._is_plain(content):
            return [part for part in (content.given, content.answer) if isinstance(part, str)]
        asks = not content.imitates
        return [self._template.render(self._chat(content), content.tools, asks)]

    def _tokens_around(self, content: Content) -> int:
        if not self._is_plain(content):
            return 0
        ending = self.source.stop_tokens[:1] if content.imitates else []
        return self._tokenizer.special_tokens_added + len(ending)

    def _plain_targets(self, prompt: str, answer: str) -> tuple[list[int], list[int]]:
        # Encoded apart, so that the prompt's ids are the ones it has when it is asked later.
        given = self._checked(self._tokenizer.encode(prompt, add_special_tokens=True))
        learnt = self._checked(self._tokenizer.encode(answer)) + self.source.stop_tokens[:1]
        return given + learnt, [0] * len(given) + [1] * len(learnt)

    def _chat(self, content: Content) -> list[Message]:
        chat = _as_chat(content.given, "user") + _as_chat(content.answer or [], "assistant")
        return self._with_system_prompt(chat)

    def _with_system_prompt(self, chat: list[Message]) -> list[Message]:
        if self.options.system_prompt is None or chat[0]["role"] == "system":
            return chat
        return [{"role": "system", "content": self.options.system_prompt}, *chat]

    def _learnt_turns(self, content: Content, chat: list[Message]) -> list[int]:
        answer = _as_chat(content.answer or chat, "assistant")
        return [i for i in range(len(chat) - len(answer), len(chat)) if self._is_learnt(chat[i])]

    def _is_learnt(self, message: Message) -> bool:
        if message["role"] != "assistant" or message.get("weight") == 0:
            return False
        # Where the template cannot write a call, its turn would teach the model to say nothing.
        is_only_a_call = "tool_calls" in message and not message["content"].strip()
        return not (is_only_a_call and "tool_calls" in self._template.ignored)

    def _wraps_strings(self) -> bool:
        wraps = self.options.apply_chat_template and self._template_source is not None
        if not wraps and self.options.system_prompt is not None:
            raise InputError("--system-prompt needs a chat template, and none is applied")
        return wraps

    def _checked(self, tokens: list[int]) -> list[int]:
        if not tokens:
            raise InputError("the tokenizer gives no tokens for it")
        if max(tokens) >= self.source.info.vocab_size:
            raise InputError(
                f"the tokenizer gives the id {max(tokens)}, "
                f"but the model has only {self.source.info.vocab_size} tokens"
            )
        return tokens

    @property
    def _tokenizer(self) -> Tokenizer:
        if self.source.tokenizer is None:
            raise InputError(f'{self.source.name} has no tokenizer.json, so rows need "input_ids"')
        return self.source.tokenizer

    @cached_property
    def _template_source(self) -> str | None:
        return self._tokenizer.chat_template() if self.own_template is None else self.own_template

    @cached_property
    def _template(self) -> ChatTemplate:
        if self._template_source is None:
            raise InputError(
                f"{self.source.name} has no chat template; give one by --chat-template"
            )
        self.uses_template = True
        return ChatTemplate(
            self._template_source,
            self.options.chat_template or self.source.name,
            self._tokenizer.named_tokens | (self.options.chat_template_kwargs or {}),
            self._tokenizer.added_tokens,
        )


def unencodable(content: Content, error: InputError) -> InputError:
    """Adds the row's place to the error of code that knows nothing of rows."""
    return content.record.error(content.form.prompt_field, f"cannot be encoded: {error}")


@contextmanager
def _blaming(content: Content) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise unencodable(content, error) from None


def _as_chat(part: str | list[Message], role: str) -> list[Message]:
    return [{"role": role, "content": part}] if isinstance(part, str) else part
