"""Finds the value with which a solution concludes, whether or not it is in a box."""

import re
import unicodedata

from inphase.rewards.graders.final_answer import (
    MOST_REVISIONS,
    FinalAnswer,
    boxes,
    is_denial,
    last_boxes,
)

_TAIL = 4000  # characters of prose that are read
_REACH = 50  # characters from the word "answer" to its value
_DIGITS = r"(?:\d{1,3}(?:[, ]\d{3})+(?!\d)|\d+)"
_NUMBER = rf"(?:{_DIGITS}(?:\.\d+|,\d\d?(?![\d,]))?|\.\d+)(?:[eE][+-]?\d+)?"
_SYMBOL = r"(?:\\[dt]?frac\{[^{}]+\}\{[^{}]+\}|\\sqrt\{[^{}]+\}|\\pi\b)"
_TERM = rf"(?:{_SYMBOL}+|{_NUMBER}(?::\d+|{_SYMBOL}*))"
# Mathematics in plain text, and its LaTeX. Unread, each would leave a number with another value.
_PLAIN_MATHS = [
    (re.compile(pattern), latex)
    for pattern, latex in (
        (r"\N{EN DASH}(?=\d)|\b[Nn]egative (?=\d)", "-"),
        (r"(?:√|(?<!\\)\bsqrt)(?:\(([\d.]+)\)|(\d+))", r"\\sqrt{\1\2}"),
        (r"(?<=\d) (\d+)/(\d+)\b", r"\\frac{\1}{\2}"),
        (r"(?<=\d)\*\*(?=\d)", "^"),
        ("π(?![A-Za-z])", r"\\pi"),
    )
]
_SUPERSCRIPT = re.compile(r"(?<=\d)⁻?[⁰¹²³⁴-⁹]+")
_VULGAR_FRACTION = re.compile(" ?([¼-¾⅐-⅞])")
_OPERATOR = r" ?(?:[-+*/^\N{MULTIPLICATION SIGN}÷]|\\times|\\cdot|x(?= ?10\^)) ?"
_OPERAND = rf"(?:-?{_TERM}|[({{]-?{_TERM}(?:{_OPERATOR}{_TERM})*[)}}])"
_VALUE = re.compile(
    r"\$\$(?P<a>[^$]+)\$\$|\\\[(?P<b>.+?)\\\]|\\\((?P<c>.+?)\\\)"
    # A dollar sign before a number, with a space before the next one, is money.
    r"|(?<![\\\d])\$(?P<d>(?!\d)(?:\\.|[^\\$\n])+|\d(?:[^$\n]*[^\s$\\=(<*+/-])?)(?<!\\)\$(?!\d)"
    rf"|(?<![A-Za-z\d_.^])(?P<e>(?:-\$?|±)?{_TERM}(?:{_OPERATOR}{_OPERAND})*"
    r"(?: ?\\?%| percent\b)?)",
    re.DOTALL,
)
# Only a number at the very end counts, as "####" also starts a heading in Markdown.
_GSM8K_ENDING = re.compile(rf"####\s*\$?(-?{_NUMBER})\.?\s*$")
_ANSWER = re.compile(r"(final )?answer(?: is\b|\W{0,3}:|>)?", re.IGNORECASE)
_LINK = re.compile(
    r"[\s,;|*$(-]*(?:and|(?:\. |(?:[a-z]+ ){0,2}?)(?:or|maybe|perhaps|possibly)\b(?: [a-z]+){0,3})?"
    r"[\s,*$]*",
    re.IGNORECASE,
)
_LEADS_IN = re.compile(r"(^|answer( is)?)[\s:*-]*$", re.IGNORECASE)
_WORKING = re.compile(r"[^\n.,=]{0,20}?(?:(=|\bis\b)|[-+*/x])[\s$*]*")
_END_OF_MATHS = re.compile(r"^[\s.,]*(\$+|\\[)\]])")
_BARE = re.compile(r"[^\n]{1,200}")
_SENTENCE = re.compile(r"(?<![\\a-z])[a-z]{2,} [a-z]{2,}", re.IGNORECASE)

Match = re.Match[str]


def conclusions(answer: FinalAnswer) -> list[str]:
    """In LaTeX. Several, if it offers several side by side."""
    text = answer.text.replace("\N{MINUS SIGN}", "-")
    if answer.is_cut_off and not boxes(text):
        text = text[: text.rfind("\n") + 1]
    found = boxes(text)
    rest = (_END_OF_MATHS.sub("", text[found[-1].end :]) if found else text)[-_TAIL:]
    rest = _with_latex(rest)
    if (ending := _GSM8K_ENDING.search(rest)) and not (found and answer.is_cut_off):
        return [_as_latex(ending[1])]
    values = list(_VALUE.finditer(rest))
    statements = [(word, _value_after(word, values)) for word in _ANSWER.finditer(rest)]
    stated = [index for word, index in statements if index is not None and (word[1] or not found)]
    if found and (answer.is_cut_off or not stated):
        return last_boxes(text)
    if stated:
        is_list = len({_content(values[index]) for index in stated}) > MOST_REVISIONS
        return [] if is_list and _are_adjacent(stated) else _offered(values, stated[-1])
    if answer.is_cut_off or "\\boxed" in rest:
        return []
    words = _in_words(rest[statements[-1][0].end() :] if statements else rest)
    is_formula = words.isascii() and not re.search(r"[\s$]|\\[(\[]", words)
    if words and not _VALUE.fullmatch(words) and (statements or not values or is_formula):
        return [words]
    return _offered(values, len(values) - 1) if values else []


def _with_latex(text: str) -> str:
    def plain(characters: str) -> str:
        return unicodedata.normalize("NFKC", characters).replace("\N{MINUS SIGN}", "-")

    text = _SUPERSCRIPT.sub(lambda power: f"^{{{plain(power[0])}}}", text)
    text = _VULGAR_FRACTION.sub(lambda part: f" {plain(part[1])}", text)
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), text.replace("\N{FRACTION SLASH}", "/"))
    for pattern, latex in _PLAIN_MATHS:
        text = pattern.sub(latex, text)
    return text


def _value_after(word: Match, values: list[Match]) -> int | None:
    """In "the answer is 3 + 4 = 7", that is 7."""
    index = next((n for n, value in enumerate(values) if value.start() >= word.end()), None)
    if index is None:
        return None
    gap = word.string[word.end() : values[index].start()]
    if len(gap) > _REACH or re.search(r"\w[.!?]\s|\w\n|^ (to|for) (?!.*\bis\b)[a-z ]+$", gap):
        return None
    for later in range(index + 1, len(values)):
        if not (step := _WORKING.fullmatch(_gap(values, later - 1))):
            break
        # "The largest $n$ is 34" goes on to its value, unlike "7 which is 3 more".
        if step[1] == "=" or (step[1] and not values[later - 1]["e"]):
            index = later
    return index


def _are_adjacent(stated: list[int]) -> bool:
    """With other values between them, they answer the steps of a solution."""
    return stated[-1] - stated[-1 - MOST_REVISIONS] <= MOST_REVISIONS


def _offered(values: list[Match], index: int) -> list[str]:
    text, first, last = values[index].string, index, index
    while first and _LINK.fullmatch(_gap(values, first - 1)):
        first -= 1
    while last + 1 < len(values) and _LINK.fullmatch(_gap(values, last)):
        last += 1
    # "On day 3, 42 are left" is no list.
    if last - first == 1 and not re.search("[a-z]", _gap(values, first), re.IGNORECASE):
        ends_reply = not re.search(r"\w", text[values[last].end() :])
        gap = _gap(values, first).strip()
        are_plain = values[first]["e"] and values[last]["e"] and "(" not in gap
        is_whole_answer = are_plain and _LEADS_IN.search(text[: values[first].start()])
        if not (ends_reply and (is_whole_answer or gap == ",")):
            first = last = index
    is_question = re.match(r"[\s*]*\?", text[values[last].end() :])
    if is_question or is_denial(text[: values[first].start()]):
        return []
    return list(dict.fromkeys(map(_content, values[first : last + 1])))


def _gap(values: list[Match], index: int) -> str:
    return values[index].string[values[index].end() : values[index + 1].start()]


def _content(value: Match) -> str:
    return _as_latex(value["e"]) if value["e"] else value[value.lastgroup or 0].strip()


def _as_latex(plain: str) -> str:
    text = re.sub(r"(?<=\d)[, ](?=\d{3}(?!\d))|\$", "", plain).replace(",", ".")
    text = re.sub(r" ?(\\?%|percent)", r"\\%", re.sub("[x\N{MULTIPLICATION SIGN}]", "*", text))
    return re.sub(r"\^ ?\(?(-?[\d.]+)\)?", r"^{\1}", text.replace("÷", "/"))


def _in_words(text: str) -> str:
    """A short answer that is no sentence, such as `east` or `x+1`."""
    text = text.removesuffix("</answer>").strip(" \n\t*:").removesuffix(".").strip("*")
    return text if _BARE.fullmatch(text) and not _SENTENCE.search(text) else ""
