"""The `math` reward: the reply's conclusion, compared with the label's as mathematics."""

import re

from inphase._engine import InputError
from inphase.graders.equality import are_equal
from inphase.graders.final_answer import END_THINK, FinalAnswer, is_hedge, last_boxes
from inphase.graders.prose import conclusions
from inphase.messages import brief

_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")
_DELIMITED = re.compile(r"(?<!\\)\$.+(?<!\\)\$|\\\(.+\\\)|\\\[.+\\\]", re.DOTALL)
_PROSE = re.compile(r"(?<![\\A-Za-z])([A-Za-z]{2,}[,.]? +){2}[A-Za-z]{2}")
_MOST_ANSWERS = 20
_LONGEST_WORDING = 8  # words


def math(answer: FinalAnswer, label: str) -> float:
    given, wanted = conclusions(answer), _wanted(label)
    if not given or len(given) > _MOST_ANSWERS:
        return 0.0
    has_several = bool(re.search(r",|\\pm|\\cup", wanted)) or is_hedge(wanted)
    if not has_several and any(map(is_hedge, given)):
        return 0.0
    if all(are_equal(_without_commas(each), wanted) for each in given):
        return 1.0
    return float(len(given) > 1 and are_equal(", ".join(given), wanted))


def check_label(label: str) -> None:
    """A label that cannot be read would score every reply zero."""
    if not _wanted(label):
        raise InputError(f"holds no answer that the math reward can read: {brief(label)}")


def _wanted(label: str) -> str:
    """A label is a bare answer, or a solution that marks one."""
    text = label.rpartition(END_THINK)[2].rpartition("####")[2].strip()
    if "\\boxed" in text:
        return ", ".join(map(_without_commas, last_boxes(text))).strip()
    is_prose = _PROSE.search(re.sub(r"\\text\w*\{[^{}]*\}", "", text))
    if _DELIMITED.search(text) or (
        is_prose and re.search(r"\d", text) and "answer" in text.lower()
    ):
        return ", ".join(map(_without_commas, conclusions(FinalAnswer(text))))
    if is_prose and len(text.split()) > _LONGEST_WORDING:
        return ""
    return _without_commas(text) if re.search(r"[^\s.,;:?{}$]", text) else ""


def _without_commas(answer: str) -> str:
    return answer.replace(",", "") if _THOUSANDS.fullmatch(answer.strip()) else answer
