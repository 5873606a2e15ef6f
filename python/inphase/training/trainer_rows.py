"""The rows that a user's own loop gives to the Trainer, checked and laid end to end."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from inphase._engine import InputError
from inphase.files.field_names import LABELS, TOKEN_WEIGHTS
from inphase.model import IdReader, engine_rows, token_ids
from inphase.runtime.messages import brief, suggestion

Row = Mapping[str, Any]

_LAYOUT = ("input_ids", "images", "attention_mask", "position_ids", "seq_lengths")
_ROUNDING = 1e-3  # by which a certain token's log-probability may pass 0
_OTHER_WEIGHTS = (*LABELS, *TOKEN_WEIGHTS, "loss_weight", "target_tokens")


class TrainerRows:
    """A tensor here has a value for every token of every row, but each row's first."""

    def __init__(
        self, rows: Iterable[Row], vocab_size: int, context: int, reader: IdReader
    ) -> None:
        is_list = isinstance(rows, Iterable) and not isinstance(rows, Mapping)
        self._rows = list(rows) if is_list else []
        if not self._rows:
            raise InputError(f"rows must be a list of one or more dicts, got {brief(rows)}")
        self.ids: list[list[int]] = []
        for index, row in enumerate(self._rows):
            if not isinstance(row, Mapping) or "input_ids" not in row:
                raise InputError(f'rows[{index}] must be a dict with "input_ids", got {brief(row)}')
            self.ids.append(token_ids(row["input_ids"], f'rows[{index}]["input_ids"]', vocab_size))
            if not self.ids[-1]:
                raise InputError(f'rows[{index}]["input_ids"] is empty')
            if (length := len(self.ids[-1])) > context:
                raise InputError(f"rows[{index}] has {length} tokens, but the context is {context}")
            if not _is_one_sequence(row, length):
                raise InputError(
                    f"rows[{index}] is padded or packed; give each sequence a row of its own "
                    "without padding, as `tokenizer.encode_rows` does"
                )
        self.images = reader.images(self._rows, self.ids, "rows")
        self.for_engine = engine_rows(self.ids, self.images)

    def by_row(self, values: torch.Tensor) -> list[torch.Tensor]:
        return list(torch.split(values, [len(ids) - 1 for ids in self.ids]))

    def weights(self, advantages: torch.Tensor | None = None) -> torch.Tensor:
        """In a row without any, each token has a weight of 1, unless its advantage is 0."""
        usual = self.by_row(advantages != 0) if advantages is not None else None
        parts = []
        for index, row in enumerate(self._rows):
            given = [self._values(index, key) for key in ("weights", "loss_mask") if key in row]
            if not given and usual is not None:
                given = [usual[index].numpy()]
            parts.append(np.prod([np.ones(len(self.ids[index]) - 1), *given], axis=0))
        return torch.from_numpy(np.concatenate(parts))

    def sampled_logprobs(self, weights: torch.Tensor) -> torch.Tensor | None:
        if not any("logprobs" in row for row in self._rows):
            return None
        values = self.column("logprobs", read_where=weights)
        for index, own in enumerate(self.by_row(values.where(weights != 0, 0))):
            if (own > _ROUNDING).any():
                raise InputError(
                    f'rows[{index}]["logprobs"] has {own.max():.3g}, but a log-probability is at '
                    "most 0; give neither probabilities nor losses"
                )
        return values

    def column(self, key: str, read_where: torch.Tensor | None = None) -> torch.Tensor:
        """Of every row. Where `read_where` is 0, a value need not be a number."""
        reads = None if read_where is None else self.by_row(read_where != 0)
        parts = [
            self._values(index, key, True if reads is None else reads[index].numpy())
            for index in range(len(self._rows))
        ]
        return torch.from_numpy(np.concatenate(parts))

    def _values(self, index: int, key: str, is_read: Any = True) -> Any:
        name, length = f'rows[{index}]["{key}"]', len(self.ids[index])
        if key not in self._rows[index]:
            raise InputError(f'rows[{index}] lacks "{key}"{suggestion(key, self._keys(index))}')
        given = self._rows[index][key]
        try:
            plain = given.tolist() if isinstance(given, torch.Tensor) else given
            values = np.asarray(plain, np.float64)
        except (TypeError, ValueError):
            values = np.zeros(())
        if values.ndim != 1:
            raise InputError(f"{name} must be a list of numbers, got {brief(given)}")
        if len(values) != length:
            raise InputError(
                f"{name} has {len(values)} values, but needs one for each of the row's {length} "
                "tokens; the first is ignored"
            )
        if not np.isfinite(values[1:]).all(where=is_read):
            raise InputError(f"{name} has a value that is not a finite number")
        return values[1:]

    def _keys(self, index: int) -> list[str]:
        return [key for key in self._rows[index] if isinstance(key, str)]

    def refuse_unread_keys(self, read: Collection[str]) -> None:
        """Other keys may ride along, unless they seem meant to steer a built-in loss."""
        for index, row in enumerate(self._rows):
            for key in self._keys(index):
                if key not in (*read, *_LAYOUT) and (fault := _why_misleading(key, row, read)):
                    raise InputError(f'rows[{index}] has "{key}", {fault}')


def _why_misleading(key: str, row: Row, read: Collection[str]) -> str:
    if key in _OTHER_WEIGHTS or "mask" in key:
        return (
            'which this loss does not read; give "weights", as `tokenizer.encode_rows` makes them'
        )
    for meant in read:
        is_alike = suggestion(key, [meant]) or (meant == "logprobs" and "prob" in key)
        if meant not in row and is_alike:
            return f'which this loss does not read; did you mean "{meant}"?'
    if key == "advantages" and not row.keys() & {"weights", "loss_mask"}:
        return 'but cross_entropy would train all of its tokens alike; did you mean loss="ppo"?'
    return ""


def _is_one_sequence(row: Row, length: int) -> bool:
    layout = {
        "attention_mask": [1] * length,
        "position_ids": range(length),
        "seq_lengths": [length],
    }
    return all(np.array_equal(row.get(key, plain), plain) for key, plain in layout.items())
