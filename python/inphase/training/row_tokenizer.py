"""`Trainer.tokenizer`: between text and ids, exactly as `inphase train` does it."""

from collections.abc import Iterable, Mapping
from typing import Any

from inphase._engine import InputError
from inphase.data.dataset import Example, prompt_set, target_set
from inphase.data.encoder import Encoder
from inphase.data.named_fields import with_usual_names
from inphase.files import Record
from inphase.hf.template import Message
from inphase.hf.tokenizer import Tokenizer
from inphase.model import Reply, token_ids
from inphase.runtime.messages import brief


class RowTokenizer:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder

    def encode_prompt(self, prompt: str | list[Message] | Mapping[str, Any]) -> list[int]:
        """The ids after which the model replies to a text, a chat or a data set's row."""
        example = self._prompt(prompt, "the prompt")
        if example.images:
            raise InputError("the prompt has images, which ids cannot hold; use encode_prompts")
        return example.row.tokens

    def encode_prompts(
        self, prompts: Iterable[str | list[Message] | Mapping[str, Any]]
    ) -> list[dict[str, Any]]:
        """Each as a dict of `input_ids` and any `images`, which `sample` takes."""
        if isinstance(prompts, str | Mapping):
            raise InputError(f"prompts must be a list, got {brief(prompts)}")
        return [_ids_of(self._prompt(x, f"prompts[{index}]")) for index, x in enumerate(prompts)]

    def encode_rows(
        self, rows: Iterable[list[Message] | Mapping[str, Any]]
    ) -> list[dict[str, Any]]:
        """Chats, or a data set's rows, as the `input_ids` and `weights` that SFT trains on.

        As in a run, a row beyond `max_length` is left out and named, and one may become several.
        """
        if isinstance(rows, str | Mapping):
            raise InputError(f"rows must be a list, got {brief(rows)}")
        given = (_target_record(f"rows[{index}]", row) for index, row in enumerate(rows))
        records = with_usual_names(given, self._encoder.options)
        return [
            _ids_of(each) | {"weights": each.row.weights or [*map(float, each.row.loss_mask)]}
            for each in target_set("encode_rows", records, self._encoder).examples
        ]

    def encode(self, text: str) -> list[int]:
        """With no template, and no token added."""
        if not isinstance(text, str):
            raise InputError(f"encode takes one text, got {brief(text)}")
        return self._tokenizer.encode(text)

    def decode(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode(token_ids(ids, "ids", self._encoder.source.info.vocab_size))

    def reply_text(self, reply: Reply) -> str:
        """Without its stop token, as a reward gets it."""
        if not isinstance(reply, Reply):
            raise InputError(f"reply_text takes a reply that `sample` gave, got {brief(reply)}")
        return self._tokenizer.decode(reply.tokens if reply.truncated else reply.tokens[:-1])

    def _prompt(self, prompt: str | list[Message] | Mapping[str, Any], place: str) -> Example:
        options = self._encoder.options
        fields = prompt if isinstance(prompt, Mapping) else {options.prompt_key: prompt}
        records = with_usual_names([Record(place, _plain(fields))], options)
        return prompt_set(place, records, self._encoder, max_new_tokens=1).examples[0]

    @property
    def _tokenizer(self) -> Tokenizer:
        source = self._encoder.source
        if source.tokenizer is None:
            raise InputError(f"{source.name} has no tokenizer.json, so text cannot be used")
        return source.tokenizer


def _ids_of(example: Example) -> dict[str, Any]:
    images = {"images": [image for _, image in example.images]} if example.images else {}
    return {"input_ids": example.row.tokens, **images}


def _target_record(place: str, row: object) -> Record:
    fields = _plain(row if isinstance(row, Mapping) else {"messages": row})
    if lost := fields.keys() & {"advantages", "logprobs"}:
        raise InputError(f'{place} has "{min(lost)}", which encode_rows would not carry over')
    if "input_ids" in fields and "weights" in fields:
        if "loss_weights" in fields:
            raise InputError(f'{place} has both "weights" and "loss_weights"')
        fields["loss_weights"] = fields.pop("weights")
    return Record(place, fields)


def _plain(value: Any) -> Any:
    """As a file would hold it: with lists for tensors, arrays and tuples."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    return [*map(_plain, value)] if isinstance(value, list | tuple) else value
