"""DAPO's reward: the integer on the last line that says "Answer:"."""

import re
from typing import Any

from inphase._engine import InputError
from inphase.messages import brief

_TAIL = 300  # characters that are read
_ANSWER = re.compile(r"answer\s*:\s*([^\n]+)", re.IGNORECASE)
# What DAPO's rules drop around a number: some units and nouns, and some of LaTeX.
_DROPPED = re.compile(
    r"cents|cm|degrees|digits|dollars|edges|feet|gm|hours|inches|integers|km|meals|meters|minutes|"
    r"mph|multiples|points|pounds|square|students|units|ways|"
    r'\\text\{[ms.]?\}(\^[23])?|\\mathrm\{th\}|\^\\circ|\^\{\\circ\}|\\;|,\\!|\{,\}|"|\\l?dots'
)


def dapo(response: str, label: str) -> dict[str, Any]:
    answers = _ANSWER.findall(response[-_TAIL:])
    given = _bare(answers[-1]) if answers else "[INVALID]"
    is_right = given == _integer(label)
    return {"score": 1.0 if is_right else -1.0, "acc": is_right, "pred": given}


def check_label(label: str) -> None:
    _integer(label)


def _integer(label: str) -> str:
    try:
        return str(int(float(_bare(label))))
    except (ValueError, OverflowError):
        raise InputError(f"is not the integer that the dapo reward needs: {brief(label)}") from None


def _bare(answer: str) -> str:
    text = re.sub(r"an? |\\\$|\\? ", "", answer.rpartition("=")[2].replace(".$", "$"))
    text = _DROPPED.sub("", text.replace("mbox", "text"))
    if maths := re.search(r"\$(.*?)\$", text):
        text = maths[1]
    text = re.sub(r"\\(?:text|textbf|overline)\{(.*?)\}", r"\1", text)
    text = re.sub(r"\\boxed\{(.*)\}", r"\1", text).replace("$", "").strip()
    return text.replace(",", "") if text.replace(",", "").isdigit() else text
