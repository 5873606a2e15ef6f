"""Recognises, from the names of a row's fields, which of them hold the prompt and the label."""

from dataclasses import dataclass
from typing import Any

from inphase._engine import InputError
from inphase.config.text_options import TextOptions
from inphase.data import fields
from inphase.files import Record, field_names
from inphase.files.field_names import CHATS, FULL_ANSWERS, KNOWN, PROMPTS, SHORT_ANSWERS, folded
from inphase.runtime.messages import suggestion

ALPACA, SHAREGPT, TOKEN_IDS, VERL = "Alpaca", "ShareGPT", "token ids", "verl"
TEXT = "text"
# The fields, besides a prompt and a label, that bear on a row's tokens.
_OF_CHATS = {*field_names.TOOLS, *field_names.SYSTEMS, *field_names.VARIABLES, "history"}
_EXTRAS = {*_OF_CHATS, *field_names.MEDIA, *field_names.MASKS, *field_names.TOKEN_WEIGHTS}
_EXTRAS |= {"kto_tag", "loss_weight"}


@dataclass(frozen=True, eq=False)
class Form:
    name: str
    prompt_field: str
    label_field: str | None
    spellings: dict[str, str]  # the row's own name for each field, by the usual one
    context_fields: tuple[str, ...]  # they are added to a prompt that is a string
    has_extras: bool
    reply_fields: tuple[str, ...] = ()  # of a preference

    def used(self, imitates: bool, has_label: bool) -> set[str]:
        """The fields that are read, as the row spells them."""
        used = {self.prompt_field, *self.context_fields, *field_names.MEDIA, "metadata"}
        used.update(["loss_weight"] if imitates else ["max_new_tokens", "data_source"])
        if has_label and self.label_field:
            used.add(self.label_field)
            used.update(["reasoning_content"] if imitates else [])
        if self.name == TOKEN_IDS:
            used.update(field_names.TOKEN_FIELDS if imitates else ["attention_mask"])
        elif self.name != TEXT:
            used |= _OF_CHATS
        if self.name == VERL and "metadata" not in self.spellings:
            used |= {"extra_info", "data_source"}
        used |= {name.partition(".")[0] for name in used}
        return {own for usual, own in self.spellings.items() if usual in used}


@dataclass(frozen=True)
class _Reading:
    """What holds for all rows with the same fields."""

    # A table's rows have all its columns, so the first label and prompt that are not null count.
    forms_by_label: dict[str | None, list[Form]]
    renamed: dict[str, str]  # the usual name of each field that has another
    paths: list[str]  # into nested fields

    def forms_for(self, record: Record) -> list[Form]:
        for label, forms in self.forms_by_label.items():
            if label is None or record.fields[label] is not None:
                return forms
        return []


class Recogniser:
    """`imitates` is for SFT, which prefers a whole solution to the final answer alone."""

    def __init__(self, options: TextOptions, imitates: bool) -> None:
        self._options = options
        self._imitates = imitates
        # A flag that names a field leaves no choice.
        named = (options.prompt_key, "input_ids", "messages")
        answers = FULL_ANSWERS + SHORT_ANSWERS if imitates else SHORT_ANSWERS + FULL_ANSWERS
        self._prompts = ("input_ids", *PROMPTS) if options.prompt_key == "prompt" else named
        others = (name for name in field_names.OTHER_ANSWERS if name != folded(options.prompt_key))
        self._labels = (
            ("label", *answers, *others) if options.label_key == "label" else (options.label_key,)
        )
        self._readings: dict[tuple[str, ...], _Reading] = {}

    def recognise(self, record: Record) -> tuple[Form, Record]:
        """The row's form, and the row with its fields under their usual names."""
        names = tuple(record.fields)
        if (reading := self._readings.get(names)) is None:
            reading = self._readings[names] = self._reading(record)
        if reading.renamed or reading.paths:
            values: dict[str, Any] = {
                reading.renamed.get(name, name): value for name, value in record.fields.items()
            }
            values |= {path: fields.nested(values, path) for path in reading.paths}
            record = Record(record.place, values)
        forms = reading.forms_for(record)
        for form in forms:
            if record.fields[form.prompt_field] is not None:
                return form, record
        if forms:
            raise record.error(forms[0].prompt_field, "is null")
        raise missing(record, self._options.prompt_key, "--prompt-key")

    def _reading(self, record: Record) -> _Reading:
        spellings = self._spellings(record)
        wanted = (*self._prompts, *self._labels)
        paths = [n for n in wanted if n not in spellings and n.partition(".")[0] in spellings]
        present = {*spellings, *paths}
        labels = [name for name in self._labels if name in present]
        prompts = [name for name in self._prompts if name in present]
        if not self._imitates and "segments" in prompts:
            prompts.remove("segments")
        forms: dict[str | None, list[Form]] = {
            label: [self._form(name, label, spellings) for name in prompts] for label in labels
        }
        if self._imitates:
            # Some chat sets repeat the first question as "prompt", which has no answer of its own.
            prompts.sort(key=lambda name: name not in ("input_ids", *CHATS))
        # Where all labels are null, the first is the one that an error names.
        forms[None] = [
            self._form(name, None if self._is_whole(name) else next(iter(labels), None), spellings)
            for name in prompts
        ]
        renamed = {own: usual for usual, own in spellings.items() if own != usual}
        return _Reading(forms, renamed, paths)

    def _spellings(self, record: Record) -> dict[str, str]:
        keys = (self._options.prompt_key, self._options.label_key)
        roots = (key.partition(".")[0] for key in keys)
        usual_names = {folded(name): name for name in (*KNOWN, *roots, *keys)}
        spellings: dict[str, str] = {}
        for own in record.fields:
            usual = usual_names.get(folded(own), own)
            if usual in record.fields:
                usual = own
            if usual in spellings:
                raise record.error(
                    own,
                    f'and "{spellings[usual]}" could both be "{usual}"; rename or remove one',
                )
            spellings[usual] = own
        return spellings

    def _is_whole(self, prompt: str) -> bool:
        """Whether the field can be learnt with no label."""
        return self._imitates and prompt == "text"

    def _form(self, prompt: str, label: str | None, spellings: dict[str, str]) -> Form:
        is_recognised = self._options.prompt_key == "prompt" and prompt not in CHATS
        questions = field_names.QUESTIONS if prompt == "instruction" else ()
        added = (*questions, *field_names.CONTEXTS) if is_recognised else ()
        contexts = [name for name in added if name in spellings]
        others = tuple(name for name in contexts if name not in (prompt, label))
        has_extras = not _EXTRAS.isdisjoint(spellings)
        return Form(self._name(prompt, label), prompt, label, spellings, others, has_extras)

    def _name(self, prompt: str, label: str | None) -> str:
        is_chosen = prompt == self._options.prompt_key
        if prompt == "input_ids":
            return TOKEN_IDS
        if prompt == "segments" or (label is None and self._is_whole(prompt)):
            return TEXT
        if label == "reward_model.ground_truth":
            return VERL
        if prompt == "messages":
            return "OpenAI messages"
        if prompt in CHATS and not is_chosen:
            return SHAREGPT
        if prompt == "instruction" and not is_chosen:
            return ALPACA
        return f"{prompt}/{label}" if label else "prompts"


def missing(record: Record, key: str, flag: str) -> InputError:
    present = [f'"{name}"' for name in record.fields]
    nearest = suggestion(f'"{key}"', present)
    return record.error(
        key,
        f"is missing (the row has {', '.join(present[:12]) or 'no fields'}); "
        f"{flag} names another field{nearest}",
    )
