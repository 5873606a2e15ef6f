"""The `math` reward, by Math-Verify."""

import re
import threading
from functools import lru_cache
from typing import Any

from inphase._engine import InputError
from inphase.graders.words import after_thinking
from inphase.messages import brief

_NUMBER = r"-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?"
# Only a number at the very end counts, as "####" also starts a heading in Markdown.
_GSM8K_ENDING = re.compile(rf"####\s*\$?({_NUMBER})\.?\s*$")


def math(response: str, label: str) -> float:
    import math_verify

    answer = after_thinking(response)
    if ending := _GSM8K_ENDING.search(answer):
        answer = _boxed(ending[1])
    found = math_verify.parse(answer, parsing_timeout=_timeout_seconds())
    return float(math_verify.verify(_parse_label(label), found, timeout_seconds=_timeout_seconds()))


def check_math_label(label: str) -> None:
    """A label that cannot be read would score every reply zero."""
    if not re.fullmatch(_NUMBER, _final_answer(label)) and not _parse_label(label):
        raise InputError(f"holds no answer that the math reward can read: {brief(label)}")


@lru_cache(maxsize=4096)
def _parse_label(label: str) -> Any:
    import math_verify

    answer = _final_answer(label)
    if not answer:
        return []
    # math-verify looks for maths within prose, and misses a bare expression such as \sqrt{2}.
    is_delimited = "\\boxed" in answer or answer.count("$") - answer.count("\\$") >= 2
    text = answer if is_delimited else _boxed(answer)
    return math_verify.parse(text, parsing_timeout=_timeout_seconds())


def _final_answer(label: str) -> str:
    return label.rpartition("####")[2].strip()


def _boxed(answer: str) -> str:
    plain = answer.replace(",", "") if re.fullmatch(_NUMBER, answer) else answer
    return f"\\boxed{{{plain}}}"


def _timeout_seconds() -> int | None:
    """math-verify times out by a signal, which only the main thread can have."""
    return 5 if threading.current_thread() is threading.main_thread() else None
