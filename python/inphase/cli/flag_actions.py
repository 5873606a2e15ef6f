"""argparse keeps the last value of a repeated flag. These actions lose none in silence."""

import argparse
from typing import Any

from inphase._engine import InputError
from inphase.runtime.messages import brief, say

_SEVERAL = {
    "data": "to read several files, give their folder or a glob such as 'sets/*.jsonl'",
    "eval_data": "--eval-sets takes several sets",
}


class Once(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, values)
        _refuse_change(self, earlier, values)


class Overrides(argparse.Action):
    """For a flag with one value, which scripts give again after their shared flags."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        if getattr(namespace, self.dest) not in (None, values):
            say(f"{self.option_strings[0]} is given twice, and the last value counts")
        setattr(namespace, self.dest, values)


def _refuse_change(action: argparse.Action, earlier: object, now: object) -> None:
    if earlier is None or earlier == now:
        return
    # The values of other flags may be keys, or URLs that hold one.
    values = f", as {brief(earlier)} and as {brief(now)}" if action.dest in _SEVERAL else ""
    remedy = _SEVERAL.get(action.dest, "give it once")
    raise InputError(f"{action.option_strings[0]} is given twice{values}; {remedy}")
