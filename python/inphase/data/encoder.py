"""Turns a data row into token ids: a prompt to answer, or a sequence to imitate."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeVar

from inphase._engine import InputError
from inphase.config.options import EvalOptions, GenerateOptions, TrainOptions
from inphase.config.schema import options_of
from inphase.config.text_options import TextOptions
from inphase.data import chats
from inphase.data.content import Content, ContentReader
from inphase.data.dialect import Dialect
from inphase.data.row_images import count_images
from inphase.data.thoughts import has_reasoning, split_chat, thinking_rounds
from inphase.data.turn_spans import TargetWriter
from inphase.data.turn_weights import is_trained
from inphase.files import Record, read_text
from inphase.files.image_sources import Access, Spool
from inphase.hf.images import LazyImage, Placed
from inphase.hf.source import ModelSource
from inphase.hf.template import ChatTemplate, Message, Tools
from inphase.hf.tokenizer import UNCOUNTED, Tokenizer
from inphase.runtime.messages import printable, say

_MOST_COUNTED_IMAGE_TOKENS = 2**20
_EDGE = 64  # characters, more than any special token has
Options = TypeVar("Options", TrainOptions, EvalOptions, GenerateOptions)


class FarTooLong(Exception):
    """A row surely has more tokens than the limit, and they were not counted."""


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    given: str | list[Message]  # as the row has it
    label: Any


class Encoder:
    def __init__(self, source: ModelSource, options: TextOptions) -> None:
        self.source = source
        self.options = options
        if "tools" in (options.chat_template_kwargs or {}):
            raise InputError('--chat-template-kwargs cannot set "tools"; give each row its own')
        self.own_template = read_text(options.chat_template) if options.chat_template else None
        self.processor = source.image_processor(options.min_image_pixels, options.max_image_pixels)
        self.spool = Spool(Access(fetches=options.fetch_image_urls))
        self.prompt_reader = self._reader(options, imitates=False)
        self.target_reader = self._reader(options, imitates=True)
        self.uses_template = False
        self._compiled = lru_cache(maxsize=None)(self._compile)
        self._formats = lru_cache(maxsize=64)(self._format)

    def target_reader_with(self, label_key: str) -> ContentReader:
        own = {name: getattr(self.options, name) for name in options_of(TextOptions)}
        return self._reader(replace(TextOptions(**own), label_key=label_key), imitates=True)

    @property
    def applies_template(self) -> bool:
        """Whether a prompt that is a string becomes a turn of a chat."""
        return self._wraps_strings()

    def with_answer(self, content: Content, text: str) -> Content:
        """Unlike a row's own answer, this one may be empty."""
        return replace(
            content, answer=text if self._is_plain(content) else _as_chat(text, "assistant")
        )

    def encode_prompt(self, content: Content, limit: int = UNCOUNTED) -> Prompt:
        if content.ids is not None:
            tokenizer = self.source.tokenizer
            text = tokenizer.decode(content.ids) if tokenizer and len(content.ids) <= limit else ""
            return Prompt(content.ids, text, content.label)
        with _blaming(content):
            (text,) = self._texts(content, limit)
            tokens = self._tokenizer.encode(text, self._is_plain(content) and self.options.add_bos)
            return Prompt(self._checked(tokens), content.given, content.label)

    def encode_targets(
        self, content: Content, limit: int = UNCOUNTED
    ) -> tuple[list[int], list[float]]:
        """A whole sequence, and the factor of each token's loss."""
        if content.ids is not None and content.weights is not None:
            return content.ids, content.weights
        with _blaming(content):
            if self._is_plain(content):
                return self._plain_targets(content, self._texts(content, limit))
            chat = self._chat(content)
            sizes = (len(each["content"]) + len(each.get("reasoning_content", "")) for each in chat)
            if sum(sizes) > limit:
                self._texts(content, limit)  # may raise FarTooLong, before the search for its turns
            dialect, writer = self._format_of(content.tools, content.variables)
            dialect.refuse_losses(chat, content.tools)
            text, spans = writer.write(chat, content.tools, self._trained_turns(content, chat))
            self._refuse_far_longer(text, limit)
            tokens, weights = self._tokenizer.encode_weighing(text, spans)
            return self._checked(tokens), weights

    def has_image_tokens(self, content: Content) -> bool:
        if content.images or content.ids is None or self.processor is None:
            return bool(content.images)
        return self.processor.pad_id in content.ids

    def with_images(
        self, content: Content, tokens: list[int], limit: int, *beside: list[float]
    ) -> tuple[list[int], Placed]:
        """The ids with each image's tokens in its place. The lists `beside` grow with them."""
        if self.processor is None or not self.has_image_tokens(content):
            return tokens, ()
        if sum(image.tokens for image in content.images) > max(limit, _MOST_COUNTED_IMAGE_TOKENS):
            raise FarTooLong
        with _blaming(content):
            if not content.images:
                return tokens, self.processor.place(tokens, [])
            return self.processor.expand(tokens, content.images, *beside)

    def render_chat(
        self,
        chat: list[Message],
        tools: Tools,
        variables: dict[str, Any] | None,
        asks: bool = True,
        continues: bool = False,
    ) -> str:
        """The text after which the model replies: in a new turn, or in the last if it continues."""
        chat = self._with_system_prompt(chat)
        dialect, _ = self._format_of(tools, variables)
        dialect.refuse_losses(chat, tools)
        return (
            dialect.render_unfinished(chat, tools)
            if continues
            else dialect.render(chat, tools, asks)
        )

    def lengths(self, contents: Sequence[Content], limit: int) -> list[int]:
        """How many tokens each row of text has: faster than encoding them one by one."""
        texts: list[list[str]] = []
        for content in contents:
            try:
                with _blaming(content):
                    texts.append(self._texts(content, limit, is_final=True))
            except FarTooLong:
                texts.append([])
        counts = iter(self._tokenizer.count([text for each in texts for text in each]))
        return [
            sum(next(counts) for _ in each) + self._tokens_around(content, each)
            if each
            else UNCOUNTED
            for content, each in zip(contents, texts, strict=True)
        ]

    def learns_nothing(self, content: Content) -> bool:
        if not content.weight:
            return True
        if content.weights is not None:
            return not any(content.weights[1:])
        if content.segments is not None:
            return not any(weight for _, weight in content.segments)
        if isinstance(content.answer, str):
            return False
        return not any(map(is_trained, reversed(content.answer or self._chat(content))))

    def by_rounds(self, content: Content) -> list[Content]:
        """A row to imitate, as several if the template would forget some of its reasoning."""
        if not isinstance(content.answer or content.given, list):
            return [content]
        chat = self._chat(content)
        turns = self._trained_turns(content, chat) if any(map(has_reasoning, chat[:-1])) else []
        if not turns or not (rounds := thinking_rounds(chat, turns)):
            return [content]
        with _blaming(content):
            dialect, _ = self._format_of(content.tools, content.variables)
        if not dialect.forgets_reasoning(bool(content.tools)):
            return [content]
        parts = split_chat(chat, turns, rounds)
        record, rows = content.record, []
        for number, part in enumerate(parts, start=1):
            own = Record(f"{record.place} (part {number})", record.fields) if parts[1:] else record
            row = replace(content, record=own, given=part, answer=None, continues=False)
            rows.append(replace(row, images=content.images[: count_images(part)]))
        return rows

    def repeats(self, content: Content) -> int:
        """How many times the row's text is written out."""
        if self._is_plain(content):
            return 1
        return self._format_of(content.tools, content.variables)[0].repeats

    def unstopped_ending(self) -> int | None:
        """The id with which the template in use ends a reply, if the model does not stop there."""
        ending = self.turn_ending() if self.uses_template else None
        return None if ending in self.source.stop_tokens else ending

    def turn_ending(self) -> int | None:
        """The id with which the template ends a reply, if that is a special token."""
        try:
            ids = self._tokenizer.encode(self._format_of(None, None)[0].turn_ending)
        except InputError:  # a template for prompts alone need not take a reply
            return None
        return ids[0] if len(ids) == 1 else None

    def _reader(self, options: TextOptions, imitates: bool) -> ContentReader:
        size, images = self.source.info.vocab_size, (self._open_images, self.processor is not None)
        return ContentReader(options, size, imitates, self._wraps_strings, *images)

    def _open_images(self, record: Record, given: list[Any]) -> tuple[LazyImage, ...]:
        place = printable(record.place)
        if self.processor is None:
            raise InputError(f"{place}: the row has an image, but {self.source.why_no_images}")
        access = Access(record.folder, self.options.fetch_image_urls)
        return tuple(
            self.processor.open(image, f"{place}: image {number}", access, self.spool)
            for number, image in enumerate(given, start=1)
        )

    def _is_plain(self, content: Content) -> bool:
        is_text = isinstance(content.given, str) and not isinstance(content.answer, list)
        return content.segments is not None or (is_text and not self._wraps_strings())

    def _texts(self, content: Content, limit: int, is_final: bool = False) -> list[str]:
        """What is tokenized, piece by piece. A chat to imitate is exact only if `is_final`."""
        if content.segments is not None:
            texts = [text for text, _ in content.segments]
        elif self._is_plain(content):
            texts = [part for part in (content.given, content.answer) if isinstance(part, str)]
        elif content.imitates:
            chat, tools = self._chat(content), content.tools
            dialect, writer = self._format_of(tools, content.variables)
            turns = self._trained_turns(content, chat)
            texts = [dialect.render(writer.prepared(chat, turns), tools)]
            if is_final and any(has_reasoning(chat[index]) for index in turns):
                self._refuse_far_longer(texts[0], limit)
                texts = [writer.write(chat, tools, turns)[0]]
        else:
            chat, continues = self._chat(content), content.continues
            texts = [self.render_chat(chat, content.tools, content.variables, True, continues)]
        self._refuse_far_longer("".join(texts), limit)
        return texts

    def _refuse_far_longer(self, text: str, limit: int) -> None:
        if self._tokenizer.is_far_longer(text, limit):
            raise FarTooLong

    def _tokens_around(self, content: Content, texts: list[str]) -> int:
        if not self._is_plain(content) or content.form.prompt_field == "segments":
            return 0
        # How a text begins and ends decides which special tokens it still needs.
        start, end = texts[0][:_EDGE], self._tokenizer.encode(texts[-1][-_EDGE:])
        opened = self._tokenizer.encode(start, self.options.add_bos)
        ending = self._ending(end) if content.imitates else []
        return len(opened) - len(self._tokenizer.encode(start)) + len(ending)

    def _plain_targets(self, content: Content, texts: list[str]) -> tuple[list[int], list[float]]:
        """The texts are encoded apart, so that a prompt's ids are those it has when it is asked."""
        factors = [weight for _, weight in content.segments] if content.segments else [0, 1]
        is_verbatim = content.form.prompt_field == "segments"
        tokens: list[int] = []
        weights: list[float] = []
        for index, (text, factor) in enumerate(zip(texts, factors, strict=True)):
            ids = self._tokenizer.encode(text, self.options.add_bos and not (index or is_verbatim))
            tokens += ids if is_verbatim or not text else self._checked(ids)
            weights += [factor] * len(ids)
        ending = [] if is_verbatim else self._ending(tokens)
        return self._checked(tokens + ending), weights + [factors[-1]] * len(ending)

    def _ending(self, tokens: list[int]) -> list[int]:
        stops = self.source.stop_tokens
        return [] if tokens and tokens[-1] in stops else stops[:1]

    def _chat(self, content: Content) -> list[Message]:
        given, answer = _as_chat(content.given, "user"), _as_chat(content.answer or [], "assistant")
        if content.continues and answer and answer[0]["role"] == "assistant":
            given, answer = given[:-1], [chats.continued(given[-1], answer[0]), *answer[1:]]
        return self._with_system_prompt(given + answer)

    def _with_system_prompt(self, chat: list[Message]) -> list[Message]:
        if self.options.system_prompt is None or chat[0]["role"] == "system":
            return chat
        return [{"role": "system", "content": self.options.system_prompt}, *chat]

    def _trained_turns(self, content: Content, chat: list[Message]) -> list[int]:
        answer = _as_chat(content.answer or chat, "assistant")
        return [i for i in range(len(chat) - len(answer), len(chat)) if is_trained(chat[i])]

    def _wraps_strings(self) -> bool:
        wraps = self.options.apply_chat_template and self._template_source(False) is not None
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

    def _template_source(self, has_tools: bool) -> str | None:
        if self.own_template is not None:
            return self.own_template
        return self._tokenizer.chat_template(has_tools)

    def _format_of(
        self, tools: Tools, variables: dict[str, Any] | None
    ) -> tuple[Dialect, TargetWriter]:
        return self._formats(
            bool(tools), json.dumps(variables, default=repr) if variables else "{}"
        )

    def _format(self, has_tools: bool, variables: str) -> tuple[Dialect, TargetWriter]:
        """A template is probed anew for each setting of its variables."""
        if (source := self._template_source(has_tools)) is None:
            raise InputError(
                f"{self.source.name} has no chat template; give one by --chat-template"
            )
        self.uses_template = True
        dialect = Dialect(self._compiled(source).with_variables(json.loads(variables)))
        return dialect, TargetWriter(dialect)

    def _compile(self, source: str) -> ChatTemplate:
        return ChatTemplate(
            source,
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


def stopping_where_taught(options: Options, encoder: Encoder) -> Options:
    """A base model does not know the token with which a chat template ends a reply."""
    ending = encoder.unstopped_ending()
    if ending is None or ending in options.stop_token_ids:
        return options
    say(f"the chat template ends a reply with the token {ending}, so the model will stop there")
    return replace(options, stop_token_ids=(*options.stop_token_ids, ending))


def mention_endless_template(encoder: Encoder) -> None:
    if encoder.uses_template and encoder.turn_ending() is None:
        say(
            "the chat template ends a reply with no special token of this tokenizer, so it does "
            "not teach the model to stop; put {{ eos_token }} after an assistant's text"
        )
