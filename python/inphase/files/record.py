"""A row of a data file."""

from dataclasses import dataclass
from typing import Any

from inphase._engine import InputError


@dataclass(slots=True)
class Record:
    """One row of a data file, with its place there."""

    place: str
    fields: dict[str, Any]

    def error(self, field: str, problem: str) -> InputError:
        return InputError(f'{self.place}: "{field}" {problem}')
