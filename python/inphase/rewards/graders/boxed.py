"""slime's `math` and `deepscaler` rewards, which read the last box of a reply.

Two answers match if they are spelt alike after tidying, or if their plain forms are equal as
expressions. Unlike Math-Verify, this wants fractions reduced and integers written out.
"""

import re
from contextlib import suppress
from decimal import Decimal

from inphase._engine import InputError
from inphase.rewards.graders.final_answer import FinalAnswer, boxes, is_hedge, last_boxes
from inphase.rewards.graders.wording import differ_in_wording
from inphase.runtime.messages import brief

_TEXT_WRAPPER = re.compile(r"\\text\{(.+)\}")
_DECORATION = re.compile(r"\n|\\!|\\left|\\right|\^\{\\circ\}|\^\\circ|\\\$|\\%")
_UNIT = re.compile(
    r"(?<![a-z])(degree|cm|centimeter|meter|mile|second|minute|hour|day|week|month|year|foot|feet|inch|yard)"
    r"(es)?s? *(\^\d+)?|\^ *\\circ"
)
_NUMBER_WORDS = {"million": "*10^6", "billion": "*10^9", "trillion": "*10^12"}
_SYMBOLS = {"√": "sqrt", "π": "pi", "∞": "inf", "\N{UNION}": "U", "·": "*"}
_SYMBOLS["\N{MULTIPLICATION SIGN}"] = "*"
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_FRACTION = re.compile(r"-?\d+.?/0*[1-9]\d*.?")
_LIST = re.compile(r"[(\[]([^()\[\]]+)[)\]]")
# sympy's parser evaluates Python, so it sees nothing but arithmetic.
_ARITHMETIC = re.compile(r"([a-z0-9+\-*/^()!]|\.(?![a-z]))+")
_COSTLY = re.compile(r"\^[{(]|\^\d+\^|\^\d\d|\*\*")
_LONGEST_INTEGER = 4000  # digits


def last_box(text: str) -> str | None:
    found = boxes(text)
    return found[-1].content if found else None


def math(answer: FinalAnswer, label: str) -> float:
    offered, right = last_boxes(answer.text), wanted(label)
    return float(bool(offered and right) and all(_matches(each, right) for each in offered))


def deepscaler(answer: FinalAnswer, label: str) -> float:
    if answer.follows_thought:
        return math(answer, label)
    response = answer.text.partition("###Response")[2].partition("###Response")[0]
    return math(FinalAnswer(response), label)


def wanted(label: str) -> str:
    """Empty if no box could match it."""
    if "\\boxed" in label:
        return (last_box(label) or "").strip()
    return "" if "####" in label else label.strip()


def check_label(label: str) -> None:
    if not wanted(label):
        advice = "; --reward math reads what follows ####" if "####" in label else ""
        raise InputError(f"holds no answer that a box could match: {brief(label)}{advice}")


def _matches(given: str, right: str) -> bool:
    if given.strip() == right:
        return True
    if differ_in_wording(given, right):
        return False
    # Tidying would take the " or 6" of `5 \text{ or } 6` for a unit.
    has_second_value = is_hedge(given) or re.search(r"\\text\{ [^{}]*\}[^^]*\d", given)
    if not (has_second_value and not is_hedge(right)) and _tidy(given) == _tidy(right) != "":
        return True
    return _equal_as_values(_plain(given), _plain(right))


def _unwrapped(answer: str) -> str:
    wrapped = _TEXT_WRAPPER.fullmatch(answer)
    return wrapped[1] if wrapped else answer


def _tidy(answer: str) -> str:
    """One spelling for what LaTeX shows alike."""
    text = _unwrapped(answer.strip()).strip().replace("\\\\", "\\")
    text = _DECORATION.sub("", re.sub("[td]frac", "frac", text))
    text = text.partition("\\text{ ")[0]  # a unit
    text = re.sub(r"(^|[ {])\.", r"\g<1>0.", text)
    if variable := re.fullmatch("[^=]{0,2}=([^=]*)", text):
        text = variable[1]
    text = re.sub(r"\\sqrt([^{])", r"\\sqrt{\1}", text).replace(" ", "")
    text = re.sub(r"\\frac([^{])([^{])", r"\\frac{\1}{\2}", text)
    text = re.sub(r"\\frac([^{])", r"\\frac{\1}", text)
    if slashed := re.fullmatch(r"(0|-?[1-9]\d*)/(0|-?[1-9]\d*)", "1/2" if text == "0.5" else text):
        return f"\\frac{{{slashed[1]}}}{{{slashed[2]}}}"
    return text


def _plain(answer: str) -> str:
    """Without LaTeX, units or capitals."""
    text = re.sub(r"\\?[$%]", "", _unwrapped(answer))
    text = re.sub(" (or|and) ", " , ", text)
    for word, factor in _NUMBER_WORDS.items():
        text = text.replace(word, factor)
    text = re.sub(r",\\! *", "", _UNIT.sub("", text))
    if text.startswith("{") and text.endswith("}"):
        text = text[1:-1]
    if "\\" in text:
        text = _without_latex(text)
    text = re.sub(r"(?<=\d) +(?=\d)", "+", re.sub("- *", "-", text))  # 7 3/4 is a sum
    text = re.sub("[ {}]", "", text).lower()
    integer = _as_integer(text)
    return text if integer is None else str(integer)


def _without_latex(text: str) -> str:
    from pylatexenc.latex2text import LatexNodes2Text

    with suppress(Exception):  # a reply need not be LaTeX, and then stays as it is
        text = LatexNodes2Text().latex_to_text(re.sub(r"\\[td]?frac", r" \\frac", text))
    return text.translate(str.maketrans(_SYMBOLS)).strip()


def _as_integer(text: str) -> int | None:
    try:
        number = Decimal(_THOUSANDS_COMMA.sub("", text))
        if number.adjusted() > _LONGEST_INTEGER:
            return None
        whole = round(number)
    except (ValueError, ArithmeticError):
        return None
    # The allowance is for rounding, and does not make a small number zero.
    return whole if number == whole or (whole and abs(number - whole) <= 1e-7) else None


def _items(text: str) -> list[str]:
    text = _THOUSANDS_COMMA.sub("", text)
    listed = _LIST.fullmatch(text)
    return listed[1].split(",") if listed else [text]


def _equal_as_values(given: str, right: str) -> bool:
    if given == right or not given or not right:
        return given == right != ""
    ours, theirs = _items(given), _items(right)
    same_brackets = (given[0], given[-1]) == (right[0], right[-1])
    if len(ours) != len(theirs) or (len(theirs) > 1 and not same_brackets):
        return False
    return all(map(_equal_items, ours, theirs))


def _equal_items(given: str, right: str) -> bool:
    if _FRACTION.fullmatch(given) and _FRACTION.fullmatch(right):
        return given == right
    integers = _as_integer(given), _as_integer(right)
    if integers != (None, None):
        return integers[0] == integers[1]
    return _vanishes(f"({right})-({given})")


def _vanishes(difference: str) -> bool:
    letters = set(re.findall("[a-z]", re.sub("sqrt|frac", "", difference)))
    if len(letters) > 2 or _COSTLY.search(difference) or not _ARITHMETIC.fullmatch(difference):
        return False
    import sympy
    from sympy.parsing import sympy_parser as parser

    names = ("Integer", "Float", "Rational", "Symbol", "Function", "factorial", "sqrt", "pi", "ln")
    known = {"__builtins__": {}, **{name: getattr(sympy, name) for name in names}}
    steps = (*parser.standard_transformations, parser.implicit_multiplication_application)
    try:
        value = parser.parse_expr(difference.replace("^", "**"), {}, steps, known)
        return bool(sympy.simplify(value) == 0)
    except Exception:  # sympy has no one error for what it cannot read
        return False
