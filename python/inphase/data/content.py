"""What a row says, whatever its form: checked, but not yet rendered or tokenized."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from inphase._engine import InputError
from inphase.config.text_options import TextOptions
from inphase.data import chats, fields
from inphase.data.null_keys import is_filled, without_nulls
from inphase.data.row_formats import (
    ALPACA,
    SHAREGPT,
    TEXT,
    TOKEN_IDS,
    VERL,
    Form,
    Recogniser,
    missing,
)
from inphase.data.row_images import (
    OWN_IMAGES,
    listed_images,
    mark_places,
    overlooked_field,
    shows_images,
    take_images,
)
from inphase.data.token_rows import read_tokens
from inphase.data.turn_weights import row_weight, weight_of
from inphase.files import Record, unwrapped
from inphase.files.field_names import (
    CHATS,
    CHOICES,
    FULL_ANSWERS,
    IMAGES,
    MASKS,
    MEDIA,
    SHORT_ANSWERS,
    SYSTEMS,
    TOKEN_WEIGHTS,
)
from inphase.hf.images import PLACEHOLDER, LazyImage
from inphase.hf.template import Message, Tools
from inphase.runtime.messages import brief

_USUAL_LABELS = {"instruction": "output", "question": "answer", "problem": "answer"}
_TRUTHS = ("true", "false")


@dataclass(slots=True)
class Content:
    stored: Record  # as the file has it
    record: Record  # with its fields under their usual names
    form: Form
    imitates: bool  # it is a row for SFT
    label: Any
    given: str | list[Message] = ""  # the prompt, or a whole chat to imitate
    tools: Tools = None
    variables: dict[str, Any] | None = None  # the row's own, for the chat template
    answer: str | list[Message] | None = None  # what is imitated after `given`
    label_is_a_turn: bool = False  # and so not the form's field
    continues: bool = False  # the reply goes on with the last turn of `given`
    segments: list[tuple[str, float]] | None = None  # texts for no template, with their weights
    ids: list[int] | None = None  # in place of all text
    weights: list[float] | None = None  # of each id's loss
    weight: float = 1  # of the whole row's loss
    images: tuple[LazyImage, ...] = ()  # one for each placeholder in its text or ids


class ContentReader:
    """`wraps_strings` tells whether a prompt that is a string becomes a turn of a chat.

    `open_images` takes a row and what it names as images, and refuses if the model takes none.
    """

    def __init__(
        self,
        options: TextOptions,
        vocab_size: int,
        imitates: bool,
        wraps_strings: Callable[[], bool],
        open_images: Callable[[Record, list[Any]], tuple[LazyImage, ...]],
        takes_images: bool,
    ) -> None:
        self._recogniser = Recogniser(options, imitates)
        self._label_key = options.label_key
        self._vocab_size = vocab_size
        self._imitates = imitates
        self._wraps_strings = wraps_strings
        self._open_images = open_images
        self._takes_images = takes_images

    def read(self, stored: Record) -> Content:
        form, record = self._recogniser.recognise(stored)
        label = record.fields[form.label_field] if form.label_field else None
        content = Content(stored, record, form, self._imitates, label)
        if form.has_extras:
            self._refuse_untrainable(record, form)
            content.weight = row_weight(record) if self._imitates else 1
        listed = listed_images(record) if form.has_extras else None
        if form.name == TOKEN_IDS:
            content.images = self._open_images(stored, listed) if listed else ()
            content.ids, weights = read_tokens(record, self._vocab_size, self._imitates)
            content.weights = weights if self._imitates else None
            return content
        if form.name == TEXT:
            if listed:
                raise record.error(form.prompt_field, "has images beside it, which need a prompt")
            content.segments = fields.segments(record, form.prompt_field)
            return content
        self._read_prompt(content)
        if self._imitates:
            self._find_answer(content)
        else:
            self._take_off_answer(content)
        if content.tools:
            self._refuse_unseen_tools(content)
        if label is not None and form.label_field == "label":
            self._refuse_verdict(content)
        self._read_images(content, listed)
        return content

    def _read_images(self, content: Content, listed: list[Any] | None) -> None:
        given, answer = content.given, content.answer
        is_plain = isinstance(given, str) and not isinstance(answer, list)
        may_overlook = listed is None and self._takes_images
        if may_overlook and (name := overlooked_field(content.record, given)):
            problem = "holds an image that nothing reads; name it with --image-key, or remove it"
            raise content.record.error(name, problem)
        if listed is None and is_plain and PLACEHOLDER not in given:
            return
        chat = [{"role": "user", "content": given}] if isinstance(given, str) else given
        if isinstance(answer, list):
            chat = chat + answer
        # To a model without a vision tower, a placeholder is plain text.
        if self._takes_images:
            if listed is None and not shows_images(chat):
                return
        elif not listed and not any(OWN_IMAGES in message for message in chat):
            return
        if listed is not None:
            mark_places(chat, len(listed))
        try:
            found = take_images(chat, listed or [], all_of_them=True) if self._takes_images else []
        except InputError as error:
            raise content.record.error(content.form.prompt_field, str(error)) from None
        if isinstance(given, str):
            content.given = chat[0]["content"]
        content.images = self._open_images(content.stored, found)

    def label_text(self, content: Content) -> str:
        text = fields.label_text(content.label)
        if text is not None and text.strip():
            return text
        if content.label is None and content.form.label_field is None:
            key = self._label_key
            usual = _USUAL_LABELS.get(content.form.prompt_field, key) if key == "label" else key
            raise missing(content.stored, usual, "--label-key")
        if content.label_is_a_turn:
            raise content.record.error(
                content.form.prompt_field, "ends in an assistant turn with no text to be the label"
            )
        raise content.record.error(
            label_field(content), f"must be some text or a number, got {brief(content.label)}"
        )

    def _refuse_untrainable(self, record: Record, form: Form) -> None:
        for name in MEDIA:
            is_read = name in (form.prompt_field, form.label_field)
            if not is_read and name not in IMAGES and unwrapped(record.fields.get(name)):
                raise record.error(
                    name,
                    "is part of the prompt, but audio, video and processed pixels are not "
                    "supported; to train on the rest alone, remove the field",
                )
        if record.fields.get("kto_tag") is not None:
            raise record.error("kto_tag", "marks a row for KTO (--algorithm kto)")
        if self._imitates and form.name != TOKEN_IDS:
            for name in (*MASKS, *TOKEN_WEIGHTS):
                if unwrapped(record.fields.get(name)) not in (None, []):
                    raise record.error(name, 'weighs single tokens, and needs their "input_ids"')

    def _refuse_unseen_tools(self, content: Content) -> None:
        """A prompt that was rendered beforehand names its tools itself."""
        text = content.given
        if not isinstance(text, str) or isinstance(content.answer, list) or self._wraps_strings():
            return
        if not all(name and name in text for name in fields.tool_names(content.tools)):
            raise content.record.error(
                "tools",
                "are not in the prompt, and no chat template is applied to write them; "
                "apply one, or remove the field",
            )

    def _refuse_verdict(self, content: Content) -> None:
        """Beside a reply, a label of true or false says whether that reply is a good one."""
        word = (fields.label_text(content.label) or "").lower()
        if word not in (*_TRUTHS, "0", "1"):
            return
        given = content.record.fields
        has_reply = self._imitates and (
            content.label_is_a_turn or any(given.get(name) is not None for name in FULL_ANSWERS)
        )
        is_trls = given.get("completion") is not None and (self._imitates or word in _TRUTHS)
        if is_trls or (has_reply and word in _TRUTHS):
            raise content.record.error(
                "label",
                f"is {word} beside a reply, as in rows for KTO (--algorithm kto); to "
                'imitate the good replies, keep only their rows and remove "label"',
            )

    def _read_prompt(self, content: Content) -> None:
        form, record = content.form, content.record
        field = form.prompt_field
        value = record.fields[field]
        is_chat = isinstance(value, list) or field == "messages" or form.name == SHAREGPT
        if is_chat:
            value = unwrapped(value)
        variables = fields.template_variables(record) if form.has_extras else {}
        if "tools" in variables:  # as in TRL, they take the place of the row's
            record = Record(record.place, record.fields | {"tools": variables.pop("tools")})
        tools = fields.tools(record) if form.has_extras else None
        if (is_chat or tools) and is_filled([value, content.label], tools):
            value, tools = without_nulls(value), without_nulls(tools)
            content.label = without_nulls(content.label)
        content.given = chats.messages(record, field, value) if is_chat else _text(record, form)
        if form.has_extras:
            is_bare = form.name == SHAREGPT or record.fields.get("tools") is None
            content.tools = chats.wrapped_tools(tools) if is_bare else tools
            content.given = self._with_earlier_turns(record, form, content.given)
            if variables.pop("continue_final_message", False) and isinstance(content.given, list):
                content.given[-1]["prefix"] = True
            content.variables = variables or None
        if isinstance(content.given, list) and (more := chats.take_tools(record, content.given)):
            own = content.tools or []
            content.tools = own + [tool for tool in more if tool not in own]

    def _with_earlier_turns(
        self, record: Record, form: Form, given: str | list[Message]
    ) -> str | list[Message]:
        """The system prompt and earlier turns may have fields of their own."""
        others = (name for name in SYSTEMS if name not in (form.prompt_field, form.label_field))
        name = next((name for name in others if fields.optional_text(record, name)), None)
        system = fields.optional_text(record, name) if name else ""
        chat = given
        if isinstance(chat, str):
            history = chats.alpaca_history(record)
            if not history and not system:
                return given
            if not history and form.name != ALPACA and not self._wraps_strings():
                return chat if system.strip() in chat else f"{system}\n\n{chat}"
            chat = [*history, {"role": "user", "content": chat}]
        if name is None:
            return chat
        if chat[0]["role"] != "system":
            return [{"role": "system", "content": system}, *chat]
        if system.strip() not in chat[0]["content"]:
            raise record.error(name, "differs from the system turn that the chat begins with")
        return chat

    def _take_off_answer(self, content: Content) -> None:
        chat = content.given
        if not isinstance(chat, list) or chat[-1]["role"] != "assistant" or len(chat) == 1:
            return
        if _begins_reply(content, chat[-1]):
            content.continues = True
            return
        content.given = chat[:-1]
        outranks = content.form.label_field in (self._label_key, *SHORT_ANSWERS, "solution")
        if content.label is None or not outranks:
            content.label, content.label_is_a_turn = chat[-1]["content"], True

    def _find_answer(self, content: Content) -> None:
        form, record, chat = content.form, content.record, content.given
        if isinstance(chat, list):
            roles = [message["role"] for message in chat]
            ends_in_reply = roles[-1] == "assistant"
            if roles == ["assistant"] and len(chat[0].keys() - {"loss_weight"}) == 2:
                # ms-swift's rows for pre-training
                content.segments = [(chat[0]["content"], weight_of(chat[0]))]
                content.label_is_a_turn = True
                return
            if not ends_in_reply and content.label is None and record.fields.get("chosen"):
                raise record.error(
                    "chosen",
                    "holds the reply; to learn it, give --label-key chosen, or use --algorithm dpo",
                )
            content.continues = ends_in_reply and _begins_reply(content, chat[-1])
            is_whole = ends_in_reply or (self._is_whole(form) and "assistant" in roles)
            if is_whole and not (content.continues and content.label is not None):
                content.label_is_a_turn, content.continues = True, False
                return
            if form.prompt_field in CHATS and form.label_field is None:
                raise record.error(form.prompt_field, "has no assistant turn to learn from")
        label = content.label
        if isinstance(label, str) and label.startswith(("{'role'", "{'content'", "{'from'")):
            label = unwrapped(label)  # one message, in a table's cell
        label = [label] if chats.is_message(label) else label
        if form.label_field and isinstance(label, list) and label and chats.is_message(label[0]):
            answer = chats.messages(record, form.label_field, label)
            content.given, content.answer = chats.without_repeat(chat, answer)
            return
        text = self.label_text(content)
        _refuse_index(content, text)
        if (
            thought := fields.optional_text(record, "reasoning_content")
        ) and "</think>" not in text:
            text = f"<think>\n{thought.strip()}\n</think>\n\n{text}"
        content.answer = text

    def _is_whole(self, form: Form) -> bool:
        """Whether a chat that ends in another's turn is all there is, and no prompt to a label."""
        is_named = form.label_field == self._label_key
        is_label_of_a_chat = form.prompt_field == "messages" and self._label_key == "label"
        return form.prompt_field in CHATS and (not is_named or is_label_of_a_chat)


def label_field(content: Content) -> str:
    """The field that the label came from."""
    form = content.form
    return form.prompt_field if content.label_is_a_turn else form.label_field or "label"


def _refuse_index(content: Content, answer: str) -> None:
    """Sets count their choices from 0 or from 1, and a row does not say which."""
    for name in content.form.context_fields if answer.isdecimal() else ():
        listed = fields.choices(content.record, name) if name in CHOICES else None
        places = map(str, range(len(listed) + 1)) if listed else ()
        if listed and answer in places and answer not in (*listed, *listed.values()):
            raise content.record.error(
                label_field(content),
                f'is {answer}, the place of one of the "{name}"; to learn it, give its letter or '
                "its text",
            )


def _begins_reply(content: Content, last: Message) -> bool:
    """Whether a final assistant turn is the start of the reply, rather than the answer."""
    form = content.form
    is_prompt = form.prompt_field == "prompt" or (form.name == VERL and not content.imitates)
    is_open = (is_prompt and content.label is not None) or last.get("prefix") is True
    return is_open and "tool_calls" not in last


def _text(record: Record, form: Form) -> str:
    value = record.fields[form.prompt_field]
    text = fields.label_text(value)
    if text is not None:
        for name in form.context_fields:
            listed = fields.choices(record, name) if name in CHOICES else None
            if listed is None:
                more = fields.context_text(record, name)
            else:
                more = fields.choices_text(listed, text)
            # Beside a finished prompt, such a field may be what the prompt was made from.
            if more and ((form.name, name) == (ALPACA, "input") or more.strip() not in text):
                text = f"{text}\n{more}" if text.strip() else more
    if text is None or not text.strip():
        problem = f"must be some text or a message list, got {brief(value)}"
        raise record.error(form.prompt_field, problem)
    return text
