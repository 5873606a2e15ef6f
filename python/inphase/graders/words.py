"""Rewards that compare words: exact and f1."""

import re
import string
from collections import Counter

from inphase._engine import InputError
from inphase.graders.final_answer import END_THINK, THINK, FinalAnswer
from inphase.messages import brief

# A minus sign or a decimal point is a part of its number.
_PUNCTUATION = re.compile(
    rf"((?<!\w)-(?=\d)|(?<=\d)\.(?=\d))|[{re.escape(string.punctuation)}]",
)
_ARTICLES = {"a", "an", "the"}
_ALL_OR_NOTHING = (["yes"], ["no"], ["noanswer"])


def exact(answer: FinalAnswer, label: str) -> float:
    return float(answer.text.strip() == label.strip())


def check_exact_label(label: str) -> None:
    if THINK in label or END_THINK in label:
        raise InputError(f"holds a thought, but only what follows one is compared: {brief(label)}")


def f1(answer: FinalAnswer, label: str) -> float:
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


def _words(text: str) -> list[str]:
    return _PUNCTUATION.sub(r"\1", text.lower()).split()
