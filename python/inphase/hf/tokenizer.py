"""A model's tokenizer, read from its own tokenizer.json.

transformers' AutoTokenizer is not used: for Qwen3.5 it swaps in the regex of another model.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from inphase._engine import InputError
from inphase.files import read_json_object, read_text
from inphase.runtime.messages import first_line

UNCOUNTED = 2**62  # stands for the length of a text that is far longer than any limit
_PIECE_LENGTH = 2**16
_MOST_IDS_FROM_A_CUT = 64  # a cut through a special token leaves its letters
# Byte-level BPE spells a visible byte as itself, and the others, in order, from U+0100 on.
_INVISIBLE_BYTES = (*range(33), *range(127, 161), 173)
_BYTE_OF_LETTER = {chr(byte): byte for byte in range(256) if byte not in _INVISIBLE_BYTES}
_BYTE_OF_LETTER |= {chr(256 + place): byte for place, byte in enumerate(_INVISIBLE_BYTES)}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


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
        self._config = self._read("tokenizer_config.json")
        if "added_tokens_decoder" in self._config:
            self._add_tokens(self._config["added_tokens_decoder"])
        else:  # as in transformers, only an older folder's map counts, and it comes first
            self._config |= self._read("special_tokens_map.json")

    @property
    def named_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and the like, which templates use as variables."""
        named = {name: token for name, token in self._config.items() if name.endswith("_token")}
        if isinstance(extra := self._config.get("extra_special_tokens"), dict):
            named |= extra
        texts = {name: x.get("content") if isinstance(x, dict) else x for name, x in named.items()}
        return {name: text for name, text in texts.items() if isinstance(text, str)}

    @property
    def added_tokens(self) -> list[str]:
        return [token.content for token in self._tokenizer.get_added_tokens_decoder().values()]

    @property
    def added_ids(self) -> set[int]:
        return set(self._tokenizer.get_added_tokens_decoder())

    def to_json(self) -> str:
        """A tokenizer.json, with the tokens that only the config adds."""
        return str(self._tokenizer.to_str())

    @property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    @property
    def eos_id(self) -> int | None:
        return self.id_of("eos_token")

    def id_of(self, name: str) -> int | None:
        """Of a token that the config names, such as "pad_token"."""
        token = self.named_tokens.get(name)
        return None if token is None else self._tokenizer.token_to_id(token)

    def fingerprint(self) -> str:
        """A hash of tokenizer.json's values, independent of its spacing and of the library."""
        values = json.dumps(self._read("tokenizer.json"), sort_keys=True)
        return hashlib.sha256(values.encode()).hexdigest()

    def chat_template(self, has_tools: bool = False) -> str | None:
        """The one that transformers picks."""
        names = ("tool_use", "default") if has_tools else ("default",)
        return next((self._templates[name] for name in names if name in self._templates), None)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """A text that begins with the opening token does not get a second one."""
        encoding = self._encode(text, add_special_tokens)
        ids = list(encoding.ids)
        is_doubled = ids[1:2] == ids[:1] and encoding.special_tokens_mask[:2] == [1, 0]
        return ids[1:] if add_special_tokens and is_doubled else ids

    def encode_weighing(
        self, text: str, spans: Sequence[tuple[int, int, float]]
    ) -> tuple[list[int], list[float]]:
        """The text's ids, each with the least weight of the ordered spans that it meets, or 0."""
        encoding = self._encode(text, add_special_tokens=False)
        weights: list[float] = []
        first = 0
        for start, end in encoding.offsets:
            while first < len(spans) and spans[first][1] <= start:
                first += 1
            weight, index = None, first
            while index < len(spans) and spans[index][0] < end:
                weight = spans[index][2] if weight is None else min(weight, spans[index][2])
                index += 1
            weights.append(weight or 0)
        return list(encoding.ids), weights

    def is_far_longer(self, text: str, limit: int) -> bool:
        """Whether a text surely has more than `limit` ids, at a cost that the limit bounds.

        Encoding takes some hundred bytes for each character, so a long text is counted in pieces.
        """
        if len(text) <= max(_PIECE_LENGTH, limit):
            return False
        counted = 0
        for start in range(0, len(text), _PIECE_LENGTH):
            piece = text[start : start + _PIECE_LENGTH]
            utf8_size(piece)
            counted += self.count([piece])[0] - _MOST_IDS_FROM_A_CUT
            if counted > limit:
                return True
        return False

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

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """What each id adds to a text in UTF-8, which may be a part of a character."""
        ids = range(max(self._tokenizer.get_vocab().values()) + 1)
        before = self.encode("a")[-1:]  # a decoder may drop the first token's space
        start = len(self.decode(before))
        pairs = [[*before, each] for each in ids]
        texts = self._tokenizer.decode_batch(pairs, skip_special_tokens=False)
        return [
            _spelt_bytes(self._tokenizer.id_to_token(each) or "")
            if "\ufffd" in text
            else text[start:].encode()
            for each, text in zip(ids, texts, strict=True)
        ]

    @cached_property
    def _templates(self) -> dict[str, str]:
        """By name. Any file of a template takes the place of all that the config holds."""
        others = (self._folder / "additional_chat_templates").glob("*.jinja")
        paths = {"default": self._folder / "chat_template.jinja"} | {p.stem: p for p in others}
        if files := {name: read_text(path) for name, path in paths.items() if path.exists()}:
            return files
        held = self._config.get("chat_template")
        for name in ("chat_template.json", "processor_config.json"):
            held = held or self._read(name).get("chat_template")
        if isinstance(held, list):
            held = {str(x.get("name")): x.get("template") for x in held if isinstance(x, dict)}
        named = held if isinstance(held, dict) else {"default": held}
        return {name: text for name, text in named.items() if isinstance(text, str)}

    def _add_tokens(self, by_id: Any) -> None:
        """Those that only the config lists. transformers gives them the next ids, in order."""
        try:
            for _, token in sorted(by_id.items(), key=lambda pair: int(pair[0])):
                if self._tokenizer.token_to_id(token["content"]) is None:
                    flags = {name: token[name] for name in _TOKEN_FLAGS if name in token}
                    self._tokenizer.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
        except (AttributeError, KeyError, TypeError, ValueError):
            path = self._folder / "tokenizer_config.json"
            raise InputError(f'{path}: "added_tokens_decoder" must map ids to tokens') from None

    def _encode(self, text: str, add_special_tokens: bool) -> Any:
        utf8_size(text)
        try:
            if len(text) > _PIECE_LENGTH:  # only the batch call releases the GIL
                batch = self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
                return batch[0]
            return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        except Exception as error:
            raise InputError(f"the tokenizer failed ({first_line(error)})") from None

    def _read(self, name: str) -> dict[str, Any]:
        path = self._folder / name
        return read_json_object(path) if path.exists() else {}


def _spelt_bytes(token: str) -> bytes:
    """A vocabulary spells a byte as `<0xE4>`, or with the letters of byte-level BPE."""
    if found := re.fullmatch(r"<0x([0-9A-F]{2})>", token):
        return bytes.fromhex(found[1])
    if not _BYTE_OF_LETTER.keys() >= set(token):
        return token.encode()
    return bytes(_BYTE_OF_LETTER[letter] for letter in token)


def utf8_size(text: str) -> int:
    """The text's bytes. It refuses the lone surrogates that JSON's escapes can spell."""
    try:
        return len(text.encode())
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise InputError(f"the text holds {half}, which is half of a character") from None
