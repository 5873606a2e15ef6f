"""DAPO's reward: the integer on the last line that says "Answer:"."""

import re
from decimal import Decimal
from typing import Any

from inphase._engine import InputError
from inphase.rewards.graders.final_answer import MOST_REVISIONS, FinalAnswer, is_hedge
from inphase.runtime.messages import brief

_TAIL = 300  # characters that are read
_LONGEST_LABEL = 300  # digits
_SEVERAL = re.compile(
    r"\d\$?(\s+|, *)\$?-?(?!\d{3}\b)\d"  # unless they group thousands
    r"|\d\$?\s*(;|and|to)\s*\$?-?\d|\d\$\s*/\s*\$-?\d|=[^=]*\d\$?, +\$?\w+ *="
)
_NOT_A_VALUE = re.compile(r"[!<>]=|^\W*not\b", re.IGNORECASE)
_ANSWER = re.compile(r"answer\s*:\s*([^\n]+)", re.IGNORECASE)
# What DAPO's rules drop around a number: some units and nouns, and some of LaTeX.
_DROPPED = re.compile(
    r"cents|cm|degrees|digits|dollars|edges|feet|gm|hours|inches|integers|km|meals|meters|minutes|"
    r"mph|multiples|points|pounds|square|students|units|ways|"
    r'\\text\{[ms.]?\}(\^[23])?|\\mathrm\{th\}|\^\\circ|\^\{\\circ\}|\\;|,\\!|\{,\}|"|\\l?dots'
)


def dapo(answer: FinalAnswer, label: str) -> dict[str, Any]:
    text = answer.text[-_TAIL:]
    lines = _ANSWER.findall(text[: text.rfind("\n") + 1] if answer.is_cut_off else text)
    is_list = len(set(map(_bare, lines))) > MOST_REVISIONS
    is_single = lines and not is_list and _is_one_value(lines[-1])
    given = _bare(lines[-1]) if is_single else "[INVALID]"
    is_right = given == _integer(label)
    return {"score": 1.0 if is_right else -1.0, "acc": is_right, "pred": given}


def check_label(label: str) -> None:
    _integer(label)


def _is_one_value(line: str) -> bool:
    return not (is_hedge(line) or _SEVERAL.search(line) or _NOT_A_VALUE.search(line))


def _integer(label: str) -> str:
    try:
        number = Decimal(_bare(label))
        is_list = _SEVERAL.search(label)
        if not is_list and number.adjusted() < _LONGEST_LABEL and number == int(number):
            return str(int(number))
    except (ValueError, ArithmeticError):
        pass
    raise InputError(f"is not the integer that the dapo reward needs: {brief(label)}")


def _bare(answer: str) -> str:
    text = re.sub(r"an? |\\\$|\\? ", "", answer.rpartition("=")[2].replace(".$", "$"))
    text = _DROPPED.sub("", text.replace("mbox", "text"))
    if maths := re.search(r"\$(.*?)\$", text):
        text = maths[1]
    text = re.sub(r"\\(?:text|textbf|overline)\{(.*?)\}", r"\1", text)
    text = re.sub(r"\\boxed\{(.*)\}", r"\1", text).replace("$", "").strip()
    return text.replace(",", "") if text.replace(",", "").removeprefix("-").isdigit() else text
