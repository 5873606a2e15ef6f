"""A model's tokenizer, read from its own tokenizer.json.

transformers' AutoTokenizer is not used: for Qwen3.5 it swaps in the regex of another model.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from inphase._engine import InputError
from inphase.files import read_json_object, read_text
from inphase.messages import first_line


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        text = read_text(folder / "tokenizer.json")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing more specific
            raise InputError(f"cannot read {folder / 'tokenizer.json'}: {error}") from None
        # A file saved in mid-use remembers these, and would cut or pad rows without a word.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._config = self._read("special_tokens_map.json") | self._read("tokenizer_config.json")

    @property
    def named_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and the like, which templates use as variables."""
        texts = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in self._config.items()
            if name.endswith("_token")
        }
        return {name: text for name, text in texts.items() if isinstance(text, str)}

    @property
    def added_tokens(self) -> list[str]:
        return [token.content for token in self._tokenizer.get_added_tokens_decoder().values()]

    @property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    @property
    def special_tokens_added(self) -> int:
        """How many ids `add_special_tokens` adds to a text."""
        return int(self._tokenizer.num_special_tokens_to_add(False))

    @property
    def eos_id(self) -> int | None:
        eos = self.named_tokens.get("eos_token")
        return None if eos is None else self._tokenizer.token_to_id(eos)

    def fingerprint(self) -> str:
        """Of the file's values, whatever its spacing and the library's version."""
        values = json.dumps(self._read("tokenizer.json"), sort_keys=True)
        return hashlib.sha256(values.encode()).hexdigest()

    def chat_template(self) -> str | None:
        if (self._folder / "chat_template.jinja").exists():
            return read_text(self._folder / "chat_template.jinja")
        template = (self._read("chat_template.json") | self._config).get("chat_template")
        if isinstance(template, list):
            named = {item.get("name"): item for item in template if isinstance(item, dict)}
            template = named.get("default", {}).get("template")
        return template if isinstance(template, str) else None

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return list(self._encode(text, add_special_tokens).ids)

    def encode_marking(
        self, text: str, spans: Sequence[tuple[int, int]]
    ) -> tuple[list[int], list[int]]:
        """The text's ids, and for each whether it overlaps one of the ordered character spans."""
        encoding = self._encode(text, add_special_tokens=False)
        marks = []
        remaining = list(reversed(spans))
        for start, end in encoding.offsets:
            while remaining and remaining[-1][1] <= start:
                remaining.pop()
            marks.append(int(bool(remaining) and end > remaining[-1][0]))
        return list(encoding.ids), marks

    def count(self, texts: list[str]) -> list[int]:
        """How many ids each text has, without special tokens. It uses every core."""
        try:
            encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:
            raise InputError(f"the tokenizer failed ({first_line(error)})") from None
        return [len(encoding) for encoding in encodings]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        """Embeddings are padded beyond the vocabulary; an id from there decodes to nothing."""
        return str(self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens))

    def _encode(self, text: str, add_special_tokens: bool) -> Any:
        utf8_size(text)
        try:
            return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        except Exception as error:
            raise InputError(f"the tokenizer failed ({first_line(error)})") from None

    def _read(self, name: str) -> dict[str, Any]:
        path = self._folder / name
        return read_json_object(path) if path.exists() else {}


def utf8_size(text: str) -> int:
    """The text's bytes. It refuses the lone surrogates that JSON's escapes can spell."""
    try:
        return len(text.encode())
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise InputError(f"the text holds {half}, which is half of a character") from None
