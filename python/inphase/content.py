"""What a row says, whatever its form: checked, but not yet rendered or tokenized."""

from dataclasses import dataclass
from typing import Any

from inphase import chats, fields
from inphase.field_names import CHATS
from inphase.files import Record
from inphase.forms import ALPACA, SHAREGPT, TOKEN_IDS, Form, Recogniser, missing
from inphase.messages import brief
from inphase.template import Message, Tools
from inphase.text_options import TextOptions

_USUAL_LABELS = {"instruction": "output", "question": "answer", "problem": "answer"}


@dataclass(slots=True)
class Content:
    stored: Record  # as the file has it
    record: Record  # with its fields under their usual names
    form: Form
    imitates: bool
    label: Any
    given: str | list[Message] = ""  # the prompt, or a whole chat to imitate
    tools: Tools = None
    answer: str | list[Message] | None = None  # what is imitated after `given`
    label_is_a_turn: bool = False  # and so not the form's field
    ids: list[int] | None = None  # in place of all text
    mask: list[int] | None = None


class ContentReader:
    def __init__(self, options: TextOptions, vocab_size: int, imitates: bool) -> None:
        self._recogniser = Recogniser(options, imitates)
        self._label_key = options.label_key
        self._vocab_size = vocab_size
        self._imitates = imitates

    def read(self, stored: Record) -> Content:
        form, record = self._recogniser.recognise(stored)
        label = record.fields[form.label_field] if form.label_field else None
        content = Content(stored, record, form, self._imitates, label)
        if form.name == TOKEN_IDS:
            content.ids = fields.token_ids(record, self._vocab_size)
            if self._imitates:
                content.mask = fields.loss_mask(record, len(content.ids))
            return content
        content.given = _given(record, form)
        if "tools" in record.fields:
            tools = fields.tools(record)
            content.tools = chats.wrapped_tools(tools) if form.name == SHAREGPT else tools
        if self._imitates:
            self._find_answer(content)
        else:
            self._take_off_answer(content)
        return content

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

    def _take_off_answer(self, content: Content) -> None:
        chat = content.given
        if isinstance(chat, list) and chat[-1]["role"] == "assistant" and len(chat) > 1:
            content.given = chat[:-1]
            if content.label is None or content.form.label_field != self._label_key:
                content.label, content.label_is_a_turn = chat[-1]["content"], True

    def _find_answer(self, content: Content) -> None:
        form, record = content.form, content.record
        if isinstance(content.given, list):
            roles = [message["role"] for message in content.given]
            is_a_chat = form.prompt_field in CHATS
            if roles[-1] == "assistant" or (self._is_whole(form) and "assistant" in roles):
                content.label_is_a_turn = True
                return
            if is_a_chat and form.label_field is None:
                raise record.error(form.prompt_field, "has no assistant turn to learn from")
        label = content.label
        if form.label_field and isinstance(label, list) and label and isinstance(label[0], dict):
            content.answer = chats.messages(record, form.label_field)
        else:
            content.answer = self.label_text(content)

    def _is_whole(self, form: Form) -> bool:
        """Whether a chat that ends in another's turn is all there is, and no prompt to a label."""
        return form.prompt_field == "messages" or (
            form.prompt_field in CHATS and form.label_field != self._label_key
        )


def label_field(content: Content) -> str:
    """The field that the label came from."""
    form = content.form
    return form.prompt_field if content.label_is_a_turn else form.label_field or "label"


def _given(record: Record, form: Form) -> str | list[Message]:
    field = form.prompt_field
    value = record.fields[field]
    given: str | list[Message]
    if isinstance(value, list) or field == "messages" or form.name == SHAREGPT:
        given = chats.messages(record, field)
    else:
        text = fields.label_text(value)
        if text is not None and form.name == ALPACA:
            text = "\n".join(filter(str.strip, [text, fields.optional_text(record, "input")]))
        if text is None or not text.strip():
            raise record.error(field, f"must be some text or a message list, got {brief(value)}")
        given = text
    return _with_context(record, given) if form.name in (ALPACA, SHAREGPT) else given


def _with_context(record: Record, given: str | list[Message]) -> str | list[Message]:
    """Alpaca and ShareGPT keep the system prompt and earlier turns in fields of their own."""
    system = fields.optional_text(record, "system")
    history = chats.alpaca_history(record) if isinstance(given, str) else []
    if not system and not history:
        return given
    chat = [*history, {"role": "user", "content": given}] if isinstance(given, str) else given
    if not system or chat[0] == {"role": "system", "content": system}:
        return chat
    if chat[0]["role"] == "system":
        raise record.error("system", "differs from the system turn that the chat begins with")
    return [{"role": "system", "content": system}, *chat]
