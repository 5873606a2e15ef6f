"""The rows that a user's own loop gives to the Trainer, checked and laid end to end."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from inphase._engine import InputError
from inphase.files.field_names import LABELS, MASKS, TOKEN_WEIGHTS
from inphase.model import token_ids
from inphase.runtime.messages import brief, suggestion

Row = Mapping[str, Any]

_PER_TOKEN = ("weights", "advantages", "logprobs")
_OTHER_MASKS = (*LABELS, *MASKS, *TOKEN_WEIGHTS)


class TrainerRows:
    """A tensor here has a value for every token of every row, but each row's first."""

    def __init__(self, rows: Iterable[Row], vocab_size: int) -> None:
        self._rows = [] if isinstance(rows, Mapping) else list(rows)
        if not self._rows:
            raise InputError(f"rows must be a list of one or more dicts, got {brief(rows)}")
        self.ids: list[list[int]] = []
        for index, row in enumerate(self._rows):
            if not isinstance(row, Mapping) or "input_ids" not in row:
                raise InputError(f'rows[{index}] must be a dict with "input_ids", got {brief(row)}')
            self.ids.append(token_ids(row["input_ids"], f'rows[{index}]["input_ids"]', vocab_size))
            if not self.ids[-1]:
                raise InputError(f'rows[{index}]["input_ids"] is empty')

    def by_row(self, values: torch.Tensor) -> list[torch.Tensor]:
        return list(torch.split(values, [len(ids) - 1 for ids in self.ids]))

    def weights(self, advantages: torch.Tensor | None = None) -> torch.Tensor:
        """In a row without any, each token has a weight of 1, unless its advantage is 0."""
        self._refuse_keys_that_would_be_ignored()
        usual = self.by_row(advantages != 0) if advantages is not None else None
        parts = []
        for index, row in enumerate(self._rows):
            given = [self._values(index, key) for key in ("weights", "loss_mask") if key in row]
            if not given and usual is not None:
                given = [usual[index].numpy()]
            parts.append(np.prod([np.ones(len(self.ids[index]) - 1), *given], axis=0))
        return torch.from_numpy(np.concatenate(parts))

    def has(self, key: str) -> bool:
        return any(key in row for row in self._rows)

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

    def _refuse_keys_that_would_be_ignored(self) -> None:
        for index, row in enumerate(self._rows):
            for key in self._keys(index):
                if key in (*_PER_TOKEN, "input_ids", "loss_mask"):
                    continue
                if key in _OTHER_MASKS or (key == "attention_mask" and not all(row[key])):
                    raise InputError(
                        f'rows[{index}] has "{key}", which a loss does not read; '
                        '`trainer.tokenizer.encode_rows` turns it into "weights"'
                    )
                for meant in _PER_TOKEN:
                    if meant not in row and suggestion(key, [meant]):
                        raise InputError(f'rows[{index}] has "{key}"; did you mean "{meant}"?')
