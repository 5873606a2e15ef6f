"""Takes slime's flags out of a command line."""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass, field

from inphase.runtime.messages import say, suggestion
from inphase.slime.flags import FLAGS, rule_of
from inphase.slime.rules import Combined, Renamed, Rule, Sets, Variable

Given = dict[str, list[str]]


@dataclass
class CommandLine:
    given: Given = field(default_factory=dict)  # slime's flags, with their values
    rest: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)


def split_flags(argv: list[str], ours: Collection[str]) -> CommandLine:
    """A line without any of slime's flags is left whole."""
    names = (word.partition("=")[0] for word in itertools.takewhile("--".__ne__, argv))
    if not any(name[:2] == "--" and name not in ours and rule_of(name[2:]) for name in names):
        return CommandLine(rest=argv)
    line = CommandLine()
    words = list(argv)
    while words and words[0] != "--":
        word = words.pop(0)
        spelling, has_value, value = word.partition("=")
        if not word.startswith("--") or spelling in ours or " " in spelling:
            line.rest.append(word)
            continue
        following = list(itertools.takewhile(lambda each: not each.startswith("--"), words))
        rule = rule_of(spelling[2:])
        count = _word_count(rule)
        values = [value] if has_value else following[:count]
        del words[: 0 if has_value else len(values)]
        if rule is None:
            known = [*ours, *(f"--{name}" for name in FLAGS)]
            line.refusals.append(f"unknown option {spelling}{suggestion(spelling, known)}")
        elif count is not None and len(values) != count:
            line.refusals.append(f"{spelling} takes {'one value' if count else 'no value'}")
        else:
            _add(line, spelling, values)
    line.rest += words
    return line


def number_or_text(word: str) -> float | str:
    try:
        number = float(word)
    except ValueError:
        return word
    return int(number) if number.is_integer() else number if math.isfinite(number) else word


def _add(line: CommandLine, spelling: str, values: list[str]) -> None:
    if line.given.get(spelling[2:], values) != values:
        if spelling.endswith("prompt-data"):
            line.refusals.append(f"{spelling} is given twice, and the first would be left out")
        else:
            say(f"{spelling} is given twice, and as in slime the last counts")
    line.given[spelling[2:]] = values


def _word_count(rule: Rule | None) -> int | None:
    if isinstance(rule, Combined):
        return rule.words
    if isinstance(rule, Renamed):
        return None if rule.option == "stop_token_ids" else 1
    if isinstance(rule, Variable):
        return 1
    return 0 if isinstance(rule, Sets) else None
