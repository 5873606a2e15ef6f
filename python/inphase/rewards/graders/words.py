"""Rewards that compare words: exact and f1."""

import re
import string
from collections import Counter

from inphase._engine import InputError
from inphase.rewards.graders.final_answer import END_THINK, THINK, FinalAnswer
from inphase.runtime.messages import brief

# What belongs to a number stays, or -5 would be 5 and 1/2 would be 12.
_PUNCTUATION = re.compile(
    r"((?<!\w)-(?=\.?\d)|(?<![A-Za-z.])\.(?=\d)|(?<=\d)(?:[/:-]|,(?!\d{3}\b))(?=\d))"
    rf"|[{re.escape(string.punctuation)}]"
)
_OR = re.compile(r"\b(?:or|maybe|perhaps|possibly)\b", re.IGNORECASE)
_SEPARATOR = re.compile(rf"{_OR.pattern}|\band\b|[;|\n]|,(?!\d)|(?<!\d)/", re.IGNORECASE)
_NUMBERS_OR_LETTERS = re.compile(r"(-?[\d.]+ )+|([a-z] )+")
_ARTICLES = {"a", "an", "the"}
_ALL_OR_NOTHING = (["yes"], ["no"], ["noanswer"])


def exact(answer: FinalAnswer, label: str) -> float:
    return float(answer.text.strip() == label.strip())


def check_exact_label(label: str) -> None:
    if THINK in label or END_THINK in label:
        raise InputError(f"holds a thought, but only what follows one is compared: {brief(label)}")


def f1(answer: FinalAnswer, label: str) -> float:
    if _is_list_of_guesses(answer.text, label):
        return 0.0
    given, wanted = _words(answer.text), _words(label)
    if set(wanted) - _ARTICLES:  # else the label is one, such as the choice A
        given, wanted = ([w for w in words if w not in _ARTICLES] for words in (given, wanted))
    if given != wanted and (given in _ALL_OR_NOTHING or wanted in _ALL_OR_NOTHING):
        return 0.0
    shared = (Counter(given) & Counter(wanted)).total()
    return 2 * shared / (len(given) + len(wanted)) if shared else 0.0


def check_f1_label(label: str) -> None:
    check_exact_label(label)
    if not _words(label):
        raise InputError(f"has only punctuation, which f1 drops: {brief(label)}")


def _is_list_of_guesses(text: str, label: str) -> bool:
    """F1 would pay n guesses 2/(n + 1), which is more than the 1/n that one of them earns."""
    given, wanted = _words(text), _words(label)
    if len(wanted) == 1 and _NUMBERS_OR_LETTERS.fullmatch(" ".join([*given, *wanted, ""])):
        return len(set(given)) > 1
    items = _items(text)
    is_several = len(items) > (1 if _OR.search(text) else 2)  # "Paris, France" is one answer
    # The first item may also hold the words that lead up to the list.
    are_guesses = all(len(item) <= len(wanted) + 1 for item in items[1:])
    return is_several and are_guesses and len(_items(label)) == 1


def _items(text: str) -> list[list[str]]:
    return [words for part in _SEPARATOR.split(text) if (words := _words(part))]


def _words(text: str) -> list[str]:
    return _PUNCTUATION.sub(r"\1", text.lower()).split()
