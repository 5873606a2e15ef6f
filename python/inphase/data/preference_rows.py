"""Reads a row of preferences, in any program's form, as one row to imitate for each reply."""

import re
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from inphase._engine import InputError
from inphase.data import chats, fields
from inphase.data.content import Content, ContentReader
from inphase.data.encoder import Encoder
from inphase.data.row_formats import Form, missing
from inphase.files import Record, unwrapped
from inphase.files.field_names import CHATS, FULL_ANSWERS, PROMPTS, folded
from inphase.hf.template import Message
from inphase.runtime.messages import brief

_PAIRS = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_response", "rejected_response"),
    ("response", "rejected_response"),
    ("messages", "rejected_response"),
    ("chosen_ids", "rejected_ids"),
    ("chosen_input_ids", "rejected_input_ids"),
)
_PROMPT_IDS = ("prompt_ids", "prompt_input_ids", "prompt")
_SINGLE_REPLIES = (*FULL_ANSWERS, "completion_ids", "completion_input_ids", *CHATS)
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")
_VERDICTS = ("kto_tag", "label")
_IS_DESIRABLE = {"true": True, "1": True, "false": False, "0": False}
_OWN_NAMES = {*(name for pair in _PAIRS for name in pair), *_PROMPT_IDS, *_SINGLE_REPLIES}
_OWN_NAMES |= {*_VERDICTS, *PROMPTS, "margin"}


@dataclass(slots=True)
class PreferenceContent(Content):
    replies: list[Content] = field(default_factory=list)  # the chosen one first
    desirable: bool = True
    margin: float = 0
    # Each reply is a whole text or list of ids, and the prompt is what they begin with.
    hides_prompt: bool = False


class PreferenceReader:
    def __init__(self, encoder: Encoder, algorithm: str) -> None:
        self._encoder = encoder
        self._algorithm = algorithm
        self._prompt_key = encoder.options.prompt_key
        self._reader_of = lru_cache(maxsize=None)(self._make_reader)

    def read(self, stored: Record) -> list[PreferenceContent]:
        """For KTO, a pair becomes two rows."""
        record = _with_usual_names(stored)
        given = {name for name, value in record.fields.items() if value is not None}
        names = next((pair for pair in _PAIRS if given.issuperset(pair)), None)
        if names is None and self._algorithm == "kto":
            return [self._read_single(stored, record)]
        if names is None:
            raise _not_a_pair(record)
        pair = self._read_pair(stored, record, names)
        if self._algorithm != "kto":
            return [pair]
        if pair.hides_prompt:
            raise record.error(self._prompt_key, "is missing, and KTO needs it beside plain text")
        return [
            replace(pair, replies=[reply], desirable=reply is pair.replies[0])
            for reply in pair.replies
        ]

    def _read_pair(
        self, stored: Record, record: Record, names: tuple[str, str]
    ) -> PreferenceContent:
        margin = _margin(record) if self._algorithm == "reward-model" else None
        rest = _without(record, *names, *(["margin"] if margin is not None else []))
        sides = {name: _parsed(record.fields[name]) for name in names}
        if names[0] == "messages":  # ms-swift's chat ends with the chosen reply
            rest, sides["messages"] = self._cut_before_reply(record, rest, "messages")
        hides_prompt = False
        if self._quotes_a_turn(record, sides):
            rest, sides = self._cut_where_they_part(record, rest, sides)
        elif not self._has_prompt(rest):
            if self._encoder.applies_template:
                sides = {name: _transcript_as_chat(side) for name, side in sides.items()}
            hides_prompt = not any(map(_is_chat, sides.values()))
            if hides_prompt:
                self._require_whole_texts(record, *sides.values())
            else:
                rest, sides = self._cut_where_they_part(record, rest, sides)
        replies = [self._reply(rest, name, side, hides_prompt) for name, side in sides.items()]
        return _joined(stored, replies, names, margin=margin or 0, hides_prompt=hides_prompt)

    def _read_single(self, stored: Record, record: Record) -> PreferenceContent:
        verdict = _first_given(record, _VERDICTS)
        if verdict is None:
            raise record.error("label", "is missing; KTO needs true or false beside each reply")
        word = (fields.label_text(record.fields[verdict]) or "").strip().lower()
        if word not in _IS_DESIRABLE:
            raise record.error(
                verdict, f"must be true or false, got {brief(record.fields[verdict])}"
            )
        key = self._encoder.options.label_key
        name = _first_given(record, _SINGLE_REPLIES if key == "label" else (key,))
        if name is None:
            problem = "is missing; --label-key names another field for the reply"
            raise record.error("completion" if key == "label" else key, problem)
        rest, side = _without(record, name, *_VERDICTS), _parsed(record.fields[name])
        if name in CHATS:
            rest, side = self._cut_before_reply(record, rest, name)
        reply = self._reply(rest, name, side, is_whole=False)
        return _joined(stored, [reply], (name,), desirable=_IS_DESIRABLE[word])

    def _quotes_a_turn(self, record: Record, sides: dict[str, Any]) -> bool:
        """Beside two whole chats, the prompt is often just one of their questions."""
        prompt = record.fields.get(self._prompt_key)
        if not isinstance(prompt, str) or not all(map(_is_chat, sides.values())):
            return False
        asked = [prompt.strip(), "user"]
        return all(
            any([turn["content"].strip(), turn["role"]] == asked for turn in chat)
            for chat in (chats.messages(record, name, side) for name, side in sides.items())
        )

    def _require_whole_texts(self, record: Record, first: Any, second: Any) -> None:
        """Or they are two bare replies, whose prompt has been lost."""
        key = self._prompt_key
        if key in record.fields:
            raise record.error(key, "is null")
        if str(first).split()[:1] != str(second).split()[:1]:
            raise missing(record, key, "--prompt-key")
        if isinstance(first, str) and self._encoder.applies_template:
            raise record.error(
                key,
                "is missing; --prompt-key names another field, and --no-apply-chat-template "
                "takes the two texts as they are, each with the prompt at its start",
            )

    def _has_prompt(self, rest: Record) -> bool:
        key = self._prompt_key.partition(".")[0]
        names = (*_PROMPT_IDS, *PROMPTS) if key == "prompt" else ()
        name = _first_given(rest, names)
        if name in CHATS:  # some sets repeat the chosen chat there
            return bool(chats.messages(rest, name)[-1]["role"] != "assistant")
        return name is not None or key != "prompt"

    def _cut_before_reply(
        self, record: Record, rest: Record, name: str
    ) -> tuple[Record, list[Message]]:
        chat = chats.messages(record, name)
        if chat[-1]["role"] != "assistant" or len(chat) == 1:
            raise record.error(name, "must be a chat that ends with the assistant's reply")
        return self._with_prompt(rest, chat[:-1]), chat[-1:]

    def _cut_where_they_part(
        self, record: Record, rest: Record, sides: dict[str, Any]
    ) -> tuple[Record, dict[str, Any]]:
        first, second = both = [chats.messages(record, name, side) for name, side in sides.items()]
        pairs = zip(first[:-1], second[:-1], strict=False)
        common = next((at for at, (a, b) in enumerate(pairs) if a != b), min(map(len, both)) - 1)
        if common == 0 or any(chat[common]["role"] != "assistant" for chat in both):
            raise record.error(
                self._prompt_key,
                "is missing, and the two chats do not begin with the same turns before a reply",
            )
        replies = {name: chat[common:] for name, chat in zip(sides, both, strict=True)}
        return self._with_prompt(rest, first[:common]), replies

    def _with_prompt(self, rest: Record, chat: list[Message]) -> Record:
        return replace(rest, fields=_without(rest, *CHATS).fields | {self._prompt_key: chat})

    def _reply(self, rest: Record, name: str, side: Any, is_whole: bool) -> Content:
        """With `is_whole`, `side` includes the prompt."""
        if _is_ids(side):
            key = _first_given(rest, _PROMPT_IDS) or "prompt_ids"
            prompt = [] if is_whole else unwrapped(rest.fields.get(key))
            if not (is_whole or _is_ids(prompt)):
                raise rest.error(key, f'must be token ids, as "{name}" is, got {brief(prompt)}')
            ids = {"input_ids": prompt + side, "loss_mask": [0] * len(prompt) + [1] * len(side)}
            others = _without(rest, key).fields
            return self._encoder.target_reader.read(replace(rest, fields=others | ids))
        if is_whole:
            if not isinstance(side, str) or not side.strip():
                raise rest.error(name, f"must be some text or a message list, got {brief(side)}")
            return self._encoder.target_reader.read(
                replace(rest, fields=rest.fields | {"text": side})
            )
        # SFT has no use for an empty reply, but a rejected one may well be so.
        is_empty = isinstance(side, str) and not side.strip()
        own = replace(rest, fields=rest.fields | {name: "-" if is_empty else side})
        content = self._reader_of(name).read(own)
        if content.answer is None:
            raise rest.error(
                content.form.prompt_field, f'already ends with a reply, beside "{name}"'
            )
        if isinstance(content.answer, list) and content.answer[0]["role"] in ("system", "user"):
            raise rest.error(name, "neither begins with the prompt nor with the assistant's reply")
        return self._encoder.with_answer(content, side) if is_empty else content

    def _make_reader(self, name: str) -> ContentReader:
        return self._encoder.target_reader_with(label_key=name)


def _with_usual_names(stored: Record) -> Record:
    values = {
        folded(name) if folded(name) in _OWN_NAMES - stored.fields.keys() else name: value
        for name, value in stored.fields.items()
    }
    if "preferred_output" in values and isinstance(asked := unwrapped(values.get("input")), dict):
        del values["input"]  # OpenAI's rows have their messages and tools in there
        values |= asked
    return replace(stored, fields=values)


def _without(record: Record, *names: str) -> Record:
    return replace(record, fields={k: x for k, x in record.fields.items() if k not in names})


def _first_given(record: Record, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if record.fields.get(name) is not None), None)


def _parsed(value: Any) -> Any:
    """Messages may be text in a table's cell. Any other text is the reply, even if it is JSON."""
    inner = unwrapped(value)
    return inner if _is_chat(inner) or chats.is_message(inner) else value


def _transcript_as_chat(value: Any) -> Any:
    """Anthropic's HH sets write a chat as one text."""
    before, *parts = _SPEAKER.split(value) if isinstance(value, str) else [value]
    if not parts or before.strip():
        return value
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": speaker, "content": text} for speaker, text in turns]


def _is_chat(value: object) -> bool:
    return isinstance(value, list) and bool(value) and chats.is_message(unwrapped(value[0]))


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and bool(value) and type(value[0]) in (int, float)


def _margin(record: Record) -> float | None:
    given = record.fields.get("margin")
    value = unwrapped(given)
    if given is None or given == "":
        return None
    if type(value) not in (int, float) or not abs(value) < 1e30:
        raise record.error("margin", f"must be a number, got {brief(given)}")
    return float(value)


def _not_a_pair(record: Record) -> InputError:
    name = "rejected" if record.fields.get("chosen") is not None else "chosen"
    if name in record.fields:
        return record.error(name, "is null")
    present = ", ".join(f'"{each}"' for each in list(record.fields)[:12]) or "no fields"
    is_for_kto = "kto_tag" in record.fields or record.fields.keys() >= {"completion", "label"}
    advice = "; single replies with labels are for --algorithm kto" * is_for_kto
    return record.error(name, f"is missing (the row has {present}){advice}")


def _joined(
    stored: Record, replies: list[Content], names: tuple[str, ...], **more: Any
) -> PreferenceContent:
    first = replies[0]
    if first.weight != 1:
        raise first.record.error("loss_weight", "is for SFT; a preference takes no weight")
    form = _with_reply_fields(first.form, names)
    more["images"] = max((reply.images for reply in replies), key=len)
    return PreferenceContent(stored, first.record, form, True, None, replies=replies, **more)


@lru_cache(maxsize=256)  # a set's statistics count its rows by the identity of their forms
def _with_reply_fields(form: Form, names: tuple[str, ...]) -> Form:
    return replace(form, reply_fields=names)
