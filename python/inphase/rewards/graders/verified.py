"""The `math` reward: the reply's conclusion, compared with the label's as mathematics."""

import re

from inphase._engine import InputError
from inphase.rewards.graders.equality import are_equal
from inphase.rewards.graders.final_answer import END_THINK, FinalAnswer, boxes, is_hedge
from inphase.rewards.graders.prose import conclusions
from inphase.runtime.messages import brief

_DELIMITED = re.compile(r"(?<!\\)\$.+(?<!\\)\$|\\\(.+\\\)|\\\[.+\\\]", re.DOTALL)
_PROSE = re.compile(r"(?<![\\A-Za-z])([A-Za-z]{2,}[,.]? +){2}[A-Za-z]{2}")
_JOINS = re.compile(r"^(?![^$]*\w\.\s).*(\band\b|\bor\b|,)", re.DOTALL)
_MOST_ANSWERS = 20
_LONGEST_WORDING = 8  # words


def math(answer: FinalAnswer, label: str) -> float:
    given, wanted = conclusions(answer), _wanted(label)
    if not given or len(given) > _MOST_ANSWERS:
        return 0.0
    has_several = bool(re.search(r",(?!(\\!)?\d{3})|\\pm|\\cup", wanted)) or is_hedge(wanted)
    if not has_several and any(map(is_hedge, given)):
        return 0.0
    if all(are_equal(each, wanted) for each in given):
        return 1.0
    # The parts of one answer may stand in boxes of their own.
    lists = (given, _joined_boxes(answer.text)) if has_several else ()
    parts = (", ".join(each) for each in lists if 1 < len(each) <= _MOST_ANSWERS)
    return float(any(are_equal(each, wanted) for each in parts))


def check_label(label: str) -> None:
    """A label that cannot be read would score every reply zero."""
    if not _wanted(label):
        raise InputError(f"holds no answer that the math reward can read: {brief(label)}")


def _wanted(label: str) -> str:
    """A label is a bare answer, or a solution that marks one."""
    text = label.rpartition(END_THINK)[2].rpartition("####")[2].strip()
    if "\\boxed" in text:
        return ", ".join(_joined_boxes(text)).strip()
    is_prose = _PROSE.search(re.sub(r"\\text\w*\{[^{}]*\}", "", text))
    if _DELIMITED.search(text) or (
        is_prose and re.search(r"\d", text) and "answer" in text.lower()
    ):
        return ", ".join(conclusions(FinalAnswer(text)))
    if is_prose and len(text.split()) > _LONGEST_WORDING:
        return ""
    return text if re.search(r"[^\s.,;:?{}$]", text) else ""


def _joined_boxes(text: str) -> list[str]:
    """The last box, and those before it that "and", "or" or a comma joins to it."""
    found = boxes(text)
    first = len(found) - 1
    while first > 0 and _JOINS.search(text[found[first - 1].end : found[first].start]):
        first -= 1
    return list(dict.fromkeys(box.content for box in found[first:]))
