"""Turns a data row into token ids: a prompt to answer, or a sequence to imitate."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from inphase import fields
from inphase._engine import InputError
from inphase.files import Record, read_text
from inphase.messages import brief, suggestion
from inphase.source import ModelSource
from inphase.template import ChatTemplate, Message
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

    def prompt(self, record: Record) -> Prompt:
        label = record.fields.get(self.options.label_key)
        field = self._main_field(record)
        if field == "input_ids":
            tokens = fields.token_ids(record, self.source.info.vocab_size)
            tokenizer = self.source.tokenizer
            return Prompt(tokens, tokenizer.decode(tokens) if tokenizer else "", label)
        given = self._text_or_chat(record, field)
        if isinstance(given, list) and given[-1]["role"] == "assistant" and len(given) > 1:
            *given, answer = given
            label = answer["content"] if label is None else label
        tools = fields.tools(record)
        with _blaming(record, field):
            if isinstance(given, str) and not self._wraps_strings():
                tokens = self._tokenizer.encode(given, add_special_tokens=True)
            else:
                text = self._template.render(self._chat(given), tools, add_generation_prompt=True)
                tokens = self._tokenizer.encode(text)
            return Prompt(self._checked(tokens), given, label)

    def targets(self, record: Record) -> tuple[list[int], list[int]]:
        """A whole sequence, and which of its tokens to learn."""
        field = self._main_field(record)
        if field == "input_ids":
            tokens = fields.token_ids(record, self.source.info.vocab_size)
            return tokens, fields.loss_mask(record, len(tokens))
        given = self._text_or_chat(record, field)
        tools = fields.tools(record)
        if isinstance(given, list) and (field == "messages" or given[-1]["role"] == "assistant"):
            chat = self._chat(given)
            turns = [i for i, message in enumerate(chat) if message["role"] == "assistant"]
            if not turns:
                raise record.error(field, "has no assistant turn to learn from")
        else:
            answer = self.label_text(record, record.fields.get(self.options.label_key))
            with _blaming(record, field):
                if isinstance(given, str) and not self._wraps_strings():
                    return self._plain_targets(given, answer)
            chat = [*self._chat(given), {"role": "assistant", "content": answer}]
            turns = [len(chat) - 1]
        with _blaming(record, field):
            text, spans = self._template.render_with_spans(chat, tools, turns)
            tokens, mask = self._tokenizer.encode_marking(text, spans)
            return self._checked(tokens), mask

    def label_text(self, record: Record, label: object) -> str:
        key = self.options.label_key
        if label is None and key not in record.fields:
            raise _missing(record, key, "--label-key")
        text = fields.label_text(label)
        if text is None or not text.strip():
            raise record.error(key, f"must be some text or a number, got {brief(label)}")
        return text

    def _plain_targets(self, prompt: str, answer: str) -> tuple[list[int], list[int]]:
        # Encoded apart, so that the prompt's ids are the ones it has when it is asked later.
        given = self._checked(self._tokenizer.encode(prompt, add_special_tokens=True))
        learnt = self._checked(self._tokenizer.encode(answer)) + self.source.stop_tokens[:1]
        return given + learnt, [0] * len(given) + [1] * len(learnt)

    def _main_field(self, record: Record) -> str:
        candidates = ["input_ids", self.options.prompt_key, "messages"]
        for field in candidates:
            if record.fields.get(field) is not None:
                return field
        for field in candidates:
            if field in record.fields:
                raise record.error(field, "is null")
        raise _missing(record, self.options.prompt_key, "--prompt-key")

    def _text_or_chat(self, record: Record, field: str) -> str | list[Message]:
        value = record.fields[field]
        if field == "messages" or isinstance(value, list):
            return fields.messages(record, field)
        if not isinstance(value, str) or not value.strip():
            raise record.error(field, f"must be some text or a message list, got {brief(value)}")
        return value

    def _chat(self, given: str | list[Message]) -> list[Message]:
        chat = [{"role": "user", "content": given}] if isinstance(given, str) else given
        if self.options.system_prompt is None or chat[0]["role"] == "system":
            return chat
        return [{"role": "system", "content": self.options.system_prompt}, *chat]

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
        return ChatTemplate(
            self._template_source,
            self.options.chat_template or self.source.name,
            self._tokenizer.named_tokens | (self.options.chat_template_kwargs or {}),
            self._tokenizer.added_tokens,
        )


@contextmanager
def _blaming(record: Record, field: str) -> Iterator[None]:
    """Add the row's place to the errors of code that knows nothing of rows."""
    try:
        yield
    except InputError as error:
        raise record.error(field, f"cannot be encoded: {error}") from None


def _missing(record: Record, key: str, flag: str) -> InputError:
    present = [f'"{name}"' for name in record.fields]
    return record.error(
        key,
        f"is missing (the row has {', '.join(present[:12]) or 'no fields'}); "
        f"{flag} names another field{suggestion(repr(key), present)}",
    )
