"""Whether two answers in LaTeX are the same, by Math-Verify and stricter rules.

Math-Verify rounds to six decimal places, so that all small numbers are equal to it.
"""

import re
import threading
from decimal import Decimal
from functools import lru_cache
from typing import Any

from inphase.rewards.graders.wording import differ_in_wording

_DIGITS = 40  # to which values are worked out
_EXACT, _FLOAT_NOISE, _ROUNDED = 1e-30, 1e-12, 5e-6  # relative differences
_LEAST_ROUNDED_DIGITS = 5
_SCIENTIFIC = re.compile(r"(?<![\w.])(\d+\.?\d*|\.\d+)[eE]([+-]?\d{1,4})(?![\w.])")
_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")
_TEXT = re.compile(r"\\(?:text|textbf|textit|mathrm|mathbf|mbox)\b")


def are_equal(given: str, wanted: str) -> bool:
    import math_verify

    given, wanted = _tidied(given), _tidied(wanted)
    if ":" not in wanted:  # 3:00 is 3 o'clock
        given = re.sub(r"(?<=\d):00\b", "", given)
    if _spelling(given) == _spelling(wanted):
        return bool(_spelling(given))
    if differ_in_wording(given, wanted):
        return False
    ours, theirs = _parse(given), _parse(wanted)
    if not ours or not theirs:
        return False
    if _is_number(ours[0]) and _is_number(theirs[0]):
        return _same_or_in_percent(ours[0], theirs[0])
    is_verified = math_verify.verify(theirs, ours, timeout_seconds=_timeout_seconds())
    return bool(is_verified) and _have_the_same_values(ours[0], theirs[0])


def _tidied(answer: str) -> str:
    """Without LaTeX's thin spaces, and without the commas of a number such as 10,080."""
    text = re.sub(r"(?<!\\)\\[,;!] *", "", answer).strip()
    return text.replace(",", "") if _THOUSANDS.fullmatch(text) else text


def _spelling(answer: str) -> str:
    text = " ".join(answer.split())
    words = re.sub("[{}]", "", _TEXT.sub("", text)).strip(" .")
    return words.lower() if re.fullmatch("[A-Za-z][A-Za-z ]{2,}", words) else text


@lru_cache(maxsize=4096)
def _parse(answer: str) -> list[Any]:
    """The expression if it can be read, and then its text."""
    import math_verify

    text = _SCIENTIFIC.sub(lambda number: rf"{number[1]}\times10^{{{int(number[2])}}}", answer)
    return list(
        math_verify.parse(
            f"\\boxed{{{text}}}",
            [math_verify.LatexExtractionConfig(boxed_match_priority=0)],
            extraction_mode="first_match",  # or it would settle for any part that it can read
            parsing_timeout=_timeout_seconds(),
        )
    )


def _is_number(expression: Any) -> bool:
    import sympy

    if not isinstance(expression, sympy.Expr) or expression.is_Matrix or expression.free_symbols:
        return False
    return _value(expression) is not None


def _value(expression: Any) -> Any:
    """A finite complex number, or None. Each variable stands for an arbitrary number."""
    import sympy

    exact = {each: sympy.Rational(_decimal(each)) for each in expression.atoms(sympy.Float)}
    for symbol in expression.free_symbols:
        exact[symbol] = sympy.Rational(sum(str(symbol).lower().encode()), 97)
    try:
        value = expression.xreplace(exact).doit().evalf(_DIGITS)
        return value if all(x.is_Number and x.is_finite for x in value.as_real_imag()) else None
    except Exception:  # sympy has no one error for what it cannot work out
        return None


def _decimal(number: Any) -> str:
    return str(Decimal(str(number)).normalize())


def _same_or_in_percent(first: Any, second: Any) -> bool:
    """As in Math-Verify, 9% is 9 as well as 0.09."""
    import sympy

    percent = sympy.UnevaluatedExpr(sympy.Rational(1, 100))
    if _same_value(first, second):
        return True
    bare = [each.xreplace({percent: sympy.Integer(1)}) for each in (first, second)]
    return first.has(percent) != second.has(percent) and _same_value(*bare)


def _same_value(first: Any, second: Any) -> bool:
    import sympy

    a, b = _value(first), _value(second)
    if a is None or b is None:  # there is nothing to hold against Math-Verify's verdict
        return True
    size, gap = max(abs(a), abs(b)), abs(a - b)
    if gap <= _EXACT * size:  # two long integers may still differ in their last digits
        difference = first.doit() - second.doit()
        return not (difference.is_Rational and difference)
    decimals = [x for x, each in ((a, first), (b, second)) if each.has(sympy.Float)]
    if not decimals:
        return bool(sympy.simplify(first.doit() - second.doit()) == 0)
    if all(x.is_real and abs(x) < 1e15 and x % 1 == 0 for x in (a, b)):
        return False
    if gap <= _FLOAT_NOISE * size:
        return True
    return bool(gap <= _ROUNDED * size) and any(_is_rounded(x, gap) for x in decimals)


def _is_rounded(decimal: Any, gap: Any) -> bool:
    """Whether it has enough digits to stand for the other number, and all of them are right."""
    if not decimal.is_real:
        return True
    _, digits, exponent = Decimal(str(decimal)).normalize().as_tuple()
    if len(digits) > 17:  # the decimal is a part of a larger expression
        return True
    return len(digits) >= _LEAST_ROUNDED_DIGITS and Decimal(str(gap)).scaleb(-int(exponent)) <= 0.5


def _have_the_same_values(given: Any, wanted: Any) -> bool:
    """For answers that Math-Verify takes for equal. Unlike in shape, they are left to it."""
    import sympy

    ours, theirs = _parts(given), _parts(wanted)
    if len(ours) != len(theirs):
        return True
    unordered = (sympy.FiniteSet, sympy.Union, sympy.And, sympy.Or)
    if any(isinstance(each, unordered) for each in (given, wanted)):
        return all(any(_same_or_in_percent(a, b) for a in ours) for b in theirs)
    return all(map(_same_or_in_percent, ours, theirs))


def _parts(answer: Any) -> list[Any]:
    """The values of a tuple, set, interval, matrix or assignment."""
    import sympy

    if isinstance(answer, sympy.MatrixBase):
        return list(answer)
    if isinstance(answer, sympy.And) and all(each.is_Equality for each in answer.args):
        return []  # the steps of a calculation
    if isinstance(answer, sympy.Rel):
        values = [side for side in answer.args if not side.is_Symbol]
        return _parts(values[0]) if len(values) == 1 and not values[0].free_symbols else []
    if isinstance(answer, sympy.Expr):
        return [] if answer.is_Matrix or answer.is_Symbol else [answer]
    return [part for each in getattr(answer, "args", ()) for part in _parts(each)]


def _timeout_seconds() -> int | None:
    """Math-Verify times out by a signal, which only the main thread can have."""
    return 5 if threading.current_thread() is threading.main_thread() else None
