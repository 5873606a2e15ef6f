"""What tells two answers apart, but is lost when they are read as mathematics.

A parser takes a word for a product of letters, a time of day for a ratio, and drops units and a
number's base.
"""

import math
import re

# Each entry has the spellings of one unit. A word that is not here tells nothing apart.
_UNITS = [
    re.compile(f"(?:{spellings})s?")
    for spellings in (
        *("mm|millimet(er|re)", "cm|centimet(er|re)", "m|met(er|re)", "km|kilomet(er|re)"),
        *("in|inch|inches", "ft|foot|feet", "yd|yard", "mi|mile"),
        *("mg|milligram", "g|gram", "kg|kilogram", "oz|ounce", "lb|pound"),
        *("ml|millilit(er|re)", "l|lit(er|re)", "cent", "dollar", "degree", "rad|radian"),
        *("s|sec|second", "min|minute", "h|hr|hour", "day", "week", "month", "year"),
        *("am", "pm", "thousand", "million", "billion"),
    )
]
_ENDS_IN_UNIT = re.compile(r"[\d}][\s~\\,]*\\(?:text|mathrm|mbox)\{([A-Za-z. ~]+)\}[\d^{}]*$")
_ENDS_IN_BASE = re.compile(r"\d_\{?(\d+)\}?$")
_CLOCK = re.compile(r"(?<![\d:.])([01]?\d|2[0-4]):([0-5]\d)(?::([0-5]\d))?(?![\d:]|\.\d)")


def differ_in_wording(given: str, wanted: str) -> bool:
    """An answer may leave out a unit or a base, but not name another."""
    for part in (_unit, _base):
        ours, theirs = part(given.strip()), part(wanted.strip())
        if ours and theirs and ours != theirs:
            return True
    return _is_another_time(given, wanted) or _has_anagram(given, wanted)


def _unit(answer: str) -> re.Pattern[str] | None:
    found = _ENDS_IN_UNIT.search(answer)
    word = re.sub("[. ~]", "", found[1]).lower() if found else ""
    # The s of "ms" is no plural.
    return next((unit for unit in _UNITS if word != "ms" and unit.fullmatch(word)), None)


def _base(answer: str) -> str | None:
    found = _ENDS_IN_BASE.search(answer)
    return found[1] if found else None


def _is_another_time(given: str, wanted: str) -> bool:
    """A label that is a ratio is in its lowest terms, so 4:30 is a time, and no fraction."""
    ours, theirs = _times(given), _times(wanted)
    is_time = any(math.gcd(*each) > 1 for each in theirs)
    return ours != theirs and bool(is_time or (ours and theirs))


def _times(answer: str) -> set[tuple[int, ...]]:
    found = _CLOCK.findall(re.sub(r"\\[!,;]|[\s{}]", "", answer))
    return {tuple(int(part or 0) for part in each) for each in found}


def _has_anagram(given: str, wanted: str) -> bool:
    """Whether a word of the label stands there with its letters in another order."""
    ours = set(_words(given)) | {"".join(_words(given))}
    for word in set(_words(wanted)) - ours:
        # Products such as xy or abc are short, and in the alphabet's order or without a vowel.
        is_product = list(word) == sorted(word) or not re.search("[aeiou]", word)
        is_word = len(word) > 3 or not is_product or word == "no"
        if is_word and any(sorted(word) == sorted(other) for other in ours):
            return True
    return False


def _words(answer: str) -> list[str]:
    return re.findall("[a-z]+", re.sub(r"\\[a-z]+", " ", answer.lower()))
