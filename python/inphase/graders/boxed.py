"""slime's `math` and `deepscaler` rewards, which read the last box of a reply.

Two answers match if they are spelt alike after tidying, or if their plain forms are equal as
expressions. Unlike Math-Verify, this wants fractions reduced and integers written out.
"""

import re
from contextlib import suppress

_TEXT_WRAPPER = re.compile(r"\\text\{(.+)\}")
_DECORATION = re.compile(r"\n|\\!|\\left|\\right|\^\{\\circ\}|\^\\circ|\\\$|\\%")
_UNIT = re.compile(
    r"(degree|cm|centimeter|meter|mile|second|minute|hour|day|week|month|year|foot|feet|inch|yard)"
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


def last_box(text: str) -> str | None:
    _, found, rest = text.rpartition("\\boxed")
    if not found or not rest.startswith("{"):
        return None
    depth = 0
    for brace in re.finditer("[{}]", rest):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return rest[1 : brace.start()]
    return None


def math(response: str, label: str) -> float:
    given = last_box(response)
    wanted = last_box(label) if "\\boxed" in label else label
    if given is None or not wanted:
        return 0.0
    return float(_tidy(given) == _tidy(wanted) or _equal_as_values(_plain(given), _plain(wanted)))


def deepscaler(response: str, label: str) -> float:
    if "</think>" in response:
        return math(response.rpartition("</think>")[2], label)
    _, found, rest = response.partition("###Response")
    return math(rest.partition("###Response")[0], label) if found else 0.0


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
        number = float(_THOUSANDS_COMMA.sub("", text))
        return round(number) if abs(number - round(number)) <= 1e-7 else None
    except (ValueError, OverflowError):
        return None


def _items(text: str) -> list[str]:
    text = _THOUSANDS_COMMA.sub("", text)
    listed = _LIST.fullmatch(text)
    return listed[1].split(",") if listed else [text]


def _equal_as_values(given: str, wanted: str) -> bool:
    if given == wanted or not given or not wanted:
        return given == wanted
    ours, theirs = _items(given), _items(wanted)
    same_brackets = (given[0], given[-1]) == (wanted[0], wanted[-1])
    if len(ours) != len(theirs) or (len(theirs) > 1 and not same_brackets):
        return False
    return all(map(_equal_items, ours, theirs))


def _equal_items(given: str, wanted: str) -> bool:
    if _FRACTION.fullmatch(given) and _FRACTION.fullmatch(wanted):
        return given == wanted
    integers = _as_integer(given), _as_integer(wanted)
    if integers != (None, None):
        return integers[0] == integers[1]
    return _vanishes(f"({wanted})-({given})")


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
