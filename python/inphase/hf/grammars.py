"""Which tokens a grammar allows, by llguidance. A grammar is a text in its dialect of Lark."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import torch

from inphase import _engine
from inphase._engine import InputError
from inphase.hf.schema_cycles import endless_reference
from inphase.hf.source import ModelSource
from inphase.hf.tokenizer import Tokenizer, utf8_size
from inphase.runtime.messages import brief, first_line

if TYPE_CHECKING:  # few jobs need the library, so it is imported where it is used
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

MAX_GRAMMAR_LENGTH = 2**20  # characters
ANY_TEXT = "/(?s:.*)/"

# With free white space between JSON's tokens, a weak model often writes nothing else.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def json_rule(schema: object, is_lenient: bool = False) -> str:
    """A lenient rule ignores the keywords that cannot be enforced, and any other refuses them."""
    if not isinstance(schema, dict) or not isinstance(own := schema.get("x-guidance", {}), dict):
        raise InputError(f"a JSON Schema must be an object, got {brief(schema)}")
    if rounded := next(_rounded_integers(schema), None):
        raise InputError(f"a schema cannot ask for {rounded}: only integers up to 2^53 are exact")
    if endless := endless_reference(schema):
        raise InputError(
            f"the schema cannot be used: its $ref {brief(endless)} recurses without end, so no "
            "value fits it; give the recursion a way out, such as an optional property"
        )
    style = _JSON_STYLE | {"lenient": is_lenient} | own
    return f"%json {json.dumps(schema | {'x-guidance': style})}"


def _rounded_integers(part: object, is_literal: bool = False) -> Iterator[int]:
    """The library reads numbers as float64, and would force a neighbour in their place."""
    if isinstance(part, dict):
        for key, value in part.items():
            yield from _rounded_integers(value, is_literal or key in ("const", "enum"))
    elif isinstance(part, list):
        for value in part:
            yield from _rounded_integers(value, is_literal)
    elif is_literal and isinstance(part, int) and abs(part) > 2**53:
        yield part


def regex_rule(pattern: str) -> str:
    r"""`\d` is an ASCII digit, and `\w` any letter."""
    from llguidance import regex_to_lark

    utf8_size(pattern)
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise InputError("the pattern cannot be used: it ends in a backslash")
    return f"/{regex_to_lark(pattern, use_ascii='d')}/"


def text_rule(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def format_rule(response_format: object) -> str | None:
    """Of OpenAI's `response_format`. None if it leaves the reply free."""
    given: dict[str, Any] = response_format if isinstance(response_format, dict) else {}
    kind, wrapped = given.get("type"), given.get("json_schema")
    if kind == "text":
        return None
    if kind == "json_object":
        return json_rule({"type": "object"})
    if kind == "json_schema" and isinstance(wrapped, dict):
        return json_rule(wrapped.get("schema", {}))
    raise InputError(
        'response_format must be {"type": "json_object"} or '
        f'{{"type": "json_schema", "json_schema": {{"schema": ...}}}}, got {brief(response_format)}'
    )


@dataclass(frozen=True)
class Grammar:
    text: str
    reader: "Grammars"


class Grammars:
    """For one model. A reply that is complete may take any of `ends`, and no other reply may."""

    def __init__(self, source: ModelSource, ends: tuple[int, ...]) -> None:
        if source.tokenizer is None or not ends:
            raise InputError(
                "structured output needs a tokenizer.json and an end-of-sequence token"
            )
        self.ends = ends
        self.tokenizer: Tokenizer = source.tokenizer
        self._vocabulary = source.info.vocab_size
        self._compiled = lru_cache(maxsize=64)(self._compile)

    def for_engine(self) -> _engine.Grammars:
        return _engine.Grammars(self)

    def checked(self, text: str) -> Grammar:
        if len(text) > MAX_GRAMMAR_LENGTH:
            raise InputError(f"the grammar is over the limit of {MAX_GRAMMAR_LENGTH:,} characters")
        utf8_size(text)
        if failure := self._compiled(text).get_error():
            raise InputError(f"the schema or pattern cannot be used: {_cause(failure)}")
        return Grammar(text, self)

    def split_at_specials(self, text: str) -> list[str | int]:
        """A grammar's text never matches a special token, so those must be given by their ids."""
        pieces = self._specials.split(text)
        return [self.tokenizer.encode(x)[0] if n % 2 else x for n, x in enumerate(pieces) if x]

    def literal(self, text: str) -> str:
        """The rule for just this text, which may hold special tokens."""
        pieces = self.split_at_specials(text)
        return " ".join(f"<[{x}]>" if isinstance(x, int) else text_rule(x) for x in pieces) or '""'

    def text_through(self, name: str, end: str, text: str = ANY_TEXT) -> str:
        """Defines the rule `name`: some text, and then the first `end`."""
        first, *rest = self.split_at_specials(end)
        if isinstance(first, int):
            return f"{name}: {text} {self.literal(end)}"
        if not rest:
            return f"{name}[lazy]: {text} {text_rule(end)}"
        after = self.literal(end[len(first) :])
        return f"{name}: {name.upper()} {after}\n{name.upper()}: {text} {text_rule(first)}"

    # The engine calls these two, from the thread that samples.

    def start(self, grammar: str) -> "LLMatcher":
        return self._compiled(grammar).deep_copy()

    def advance(
        self, matchers: list["LLMatcher"], tokens: list[list[int]]
    ) -> tuple[torch.Tensor, list[str]]:
        """Each matcher's mask after its new tokens, and the cause if it has failed."""
        pairs = list(zip(matchers, tokens, strict=True))
        # Each call into the library lets go of the GIL, which another thread may then keep.
        if steps := [(matcher, new[0]) for matcher, new in pairs if len(new) == 1]:
            self._threads.consume_token_par(steps)
        for matcher, new in pairs:
            if len(new) > 1:
                matcher.consume_tokens(new)
        size = 4 * -(-self._llg_tokenizer.vocab_size // 32)
        masks = torch.empty(len(matchers), size, dtype=torch.uint8)
        places = [(matcher, row) for row, matcher in enumerate(matchers)]
        self._threads.unsafe_compute_mask_ptr(places, masks.data_ptr(), size, len(matchers))
        return masks, [_cause(x.get_error()) if x.is_error() else "" for x in matchers]

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        text = LLMatcher.grammar_from_lark(grammar)
        return LLMatcher(
            self._llg_tokenizer, text, log_level=0, limits=LLParserLimits(verbose_errors=False)
        )

    @cached_property
    def _llg_tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        size = max(self._vocabulary, max(self.tokenizer.vocabulary.values()) + 1)
        try:
            return LLTokenizer(self.tokenizer.to_json(), size, list(self.ends))
        except ValueError as error:
            raise InputError(
                f"structured output does not work with this tokenizer: {first_line(error)}"
            ) from None

    @cached_property
    def _specials(self) -> re.Pattern[str]:
        ids = self.tokenizer.vocabulary
        texts = [
            x for x in self.tokenizer.added_tokens if self._llg_tokenizer.is_special_token(ids[x])
        ]
        longest_first = map(re.escape, sorted(texts, key=len, reverse=True))
        return re.compile(f"({'|'.join(longest_first) or '(?!)'})")

    @cached_property
    def _threads(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor(torch.get_num_threads())


def grammars_of(source: ModelSource, more_ends: tuple[int, ...] = ()) -> Grammars:
    """Of `more_ends`, only added tokens count: a grammar's text may need any other."""
    added = source.tokenizer.added_ids if source.tokenizer else set()
    ends = [*source.stop_tokens, *(token for token in more_ends if token in added)]
    return _shared(source, tuple(dict.fromkeys(ends)))


_shared = lru_cache(maxsize=4)(Grammars)


def _cause(failure: str) -> str:
    """Without the lines of the grammar that the library quotes."""
    lines = (x.strip() for x in failure.splitlines() if not re.match(r"\s*\d*\s*\||\s*<", x))
    return re.sub(r"^at \d+\(\d+\): ", "", " ".join(filter(None, lines)))[:300] or "it failed"
