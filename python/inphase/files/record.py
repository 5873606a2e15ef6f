"""A row of a data file."""

from dataclasses import dataclass
from typing import Any

from inphase._engine import InputError
from inphase.runtime.messages import printable


@dataclass(slots=True)
class Record:
    """One row of a data file, with its place there."""

    place: str
    fields: dict[str, Any]
    # The fields with values of Arrow's JSON type still as text, if there are any.
    unparsed: dict[str, Any] | None = None
    folder: str = ""  # of its file, which its images' paths are relative to

    def error(self, field: str, problem: str) -> InputError:
        return InputError(printable(f'{self.place}: "{field}" {problem}'))
