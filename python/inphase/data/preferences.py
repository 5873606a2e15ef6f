"""Sets of preferences, as token ids: pairs for DPO and reward models, single replies for KTO."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from inphase import _engine
from inphase._engine import InputError, Row
from inphase.data.content import Content
from inphase.data.dataset import Dataset, Example, Targets, whole_rows
from inphase.data.dataset_stats import ChunkStats
from inphase.data.encoder import Encoder
from inphase.data.large_sets import LengthBounds
from inphase.data.preference_rows import PreferenceContent, PreferenceReader
from inphase.files import Record

_SAME_REPLIES = "the two replies are the same"
_BATCH_ROWS = 256


@dataclass(frozen=True, slots=True)
class PreferenceExample(Example):
    """`row` is the first reply's, and `length` the longest one's."""

    replies: tuple[Example, ...] = ()
    desirable: bool = True
    margin: float = 0

    @property
    def packed_length(self) -> int:
        """A pair's common beginning counts once."""
        first, last = (each.row.tokens for each in (self.replies[0], self.replies[-1]))
        return len(first) + len(last) - _common_length(first, last)


def preference_set(
    name: str, records: Iterable[Record], encoder: Encoder, algorithm: str, on_demand: bool = False
) -> Dataset:
    return _Preferences(name, encoder, algorithm).collect(records, on_demand)


def preferences_at(data: Dataset, indices: Iterable[int]) -> list[_engine.Preference]:
    found = (data.examples[index] for index in indices)
    examples = [each for each in found if isinstance(each, PreferenceExample)]
    rows = iter(whole_rows([reply for each in examples for reply in each.replies]))
    return [
        _engine.Preference([next(rows) for _ in each.replies], each.desirable, each.margin)
        for each in examples
    ]


def scored_length(tokens: list[int], pad_id: int | None) -> int:
    """transformers reads a reward model's output at the last token that is not padding."""
    return next((end for end in range(len(tokens), 0, -1) if tokens[end - 1] != pad_id), 1)


class _Preferences(Targets):
    def __init__(self, name: str, encoder: Encoder, algorithm: str) -> None:
        super().__init__(name, encoder)
        self._reader = PreferenceReader(encoder, algorithm)
        self._is_scored = algorithm == "reward-model"
        self._pad_id = encoder.source.pad_id

    def _read(self, record: Record) -> list[Content]:
        return [*self._reader.read(record)]

    def _with_bounds(
        self, contents: Iterator[Content], bounds: LengthBounds
    ) -> Iterator[tuple[Content, int]]:
        while batch := list(itertools.islice(contents, _BATCH_ROWS)):
            found = bounds.of(reply for content in batch for reply in _replies(content))
            for content in batch:
                yield content, max(next(found)[1] for _ in _replies(content))

    def _encode(self, content: Content) -> Example:
        if not isinstance(content, PreferenceContent):
            return super()._encode(content)
        replies = [self._encode(reply) for reply in content.replies]
        first, last = (each.row.tokens for each in (replies[0], replies[-1]))
        hidden = _common_length(first[:-1], last[:-1]) if content.hides_prompt else 0
        own = tuple(
            self._as_trained(reply, source, hidden)
            for reply, source in zip(replies, content.replies, strict=True)
        )
        return PreferenceExample(
            *(content.record.place, own[0].row, max(reply.length for reply in replies)),
            replies=own,
            desirable=content.desirable,
            margin=content.margin,
        )

    def _as_trained(self, reply: Example, source: Content, hidden: int) -> Example:
        """The first `hidden` tokens are the prompt's, whatever the mask says."""
        tokens, mask = reply.row.tokens, [0] * hidden + reply.row.loss_mask[hidden:]
        if reply.row.weights or not any(mask):
            problem = "weights, which are for SFT" if reply.row.weights else "no token to learn"
            raise InputError(f"{reply.place}: a reply has {problem}")
        if reply.images and self._is_scored:
            raise InputError(f"{reply.place}: the row has an image, but a reward model takes none")
        if reply.images and reply.images[-1][0] > mask.index(1):
            raise InputError(f"{reply.place}: a reply has an image, which only its prompt may")
        if self._is_scored:
            tokens = tokens[: max(scored_length(tokens, self._pad_id), 2)]
            mask = [0] * (len(tokens) - 1) + [1]
        elif not isinstance(source.answer, list) or source.answer[-1]["role"] == "assistant":
            # As in TRL, the reply includes what a template writes after the end of its turn.
            end = len(mask) - mask[::-1].index(1)
            mask[end:] = [1] * (len(mask) - end)
        return Example(reply.place, Row(tokens, mask), len(tokens), images=reply.images)

    def _note(self, content: Content, length: int, stats: ChunkStats) -> None:
        texts = [(each.answer, each.segments, each.ids) for each in _replies(content)]
        if texts[1:] == texts[:1]:
            stats.remarks.add(_SAME_REPLIES, content.record.place)

    def _report(self, kept: int) -> None:
        if self._stats.remarks.rows[_SAME_REPLIES] == kept:
            raise InputError(f"{self._name}: in every row {_SAME_REPLIES}")
        super()._report(kept)


def _replies(content: Content) -> list[Content]:
    return content.replies if isinstance(content, PreferenceContent) else [content]


def _common_length(first: list[int], second: list[int]) -> int:
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
