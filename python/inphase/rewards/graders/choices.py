"""slime's `gpqa` reward, for multiple choice: one letter, or else one choice's text."""

import re
import string
from dataclasses import dataclass
from typing import Any

from inphase._engine import InputError
from inphase.rewards.graders.final_answer import MOST_REVISIONS, FinalAnswer, is_denial
from inphase.runtime.messages import brief

_USUAL_COUNT = 10
_MARKUP = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\b|[*_$`{}]|\\[()\[\]]")
_IN_A_WORD = r"[^\W\u3040-\u9fff]"  # Chinese and Japanese put no space around a letter
_LETTER = re.compile(rf"(?<!{_IN_A_WORD}|['°\\^])[A-Za-z](?!{_IN_A_WORD}|['=^+-])")
_OPTION = r"(?:(?:option|choice|letter)\s*)?[(\[\"']?$"
_STATES = re.compile(
    r"(?:(?:answer|(?:correct|right|best|final) (?:option|choice))"
    rf"(?: is| would be| must be| should be)?\s*[:=>-]?|\\boxed)\s*{_OPTION}",
    re.IGNORECASE,
)
_CONCLUDES = re.compile(
    r"\b(?:so|thus|hence|therefore|rather|choose|pick|select|go with|leaves|leaving)"
    rf",?(?: it is| it's)? {_OPTION}",
    re.IGNORECASE,
)
_NAMES = re.compile(r"(?:option|choice)(?: is|:)?\s*\(?$", re.IGNORECASE)
_IS_RIGHT = re.compile(
    r"\)?\s*(?:is (?:the )?|are (?:both |all )?)(?:correct|right|answer)\b", re.IGNORECASE
)
_IS_WRONG = re.compile(r"\)?\s*(?:is|are) (?:wrong|incorrect|false|not)\b|\)? (?:isn't|cannot)")
_AS_A_WORD = re.compile(r" (?!(?:is|or|and|because|since|as|seems)\b)[a-z]")
_LINK = re.compile(
    r"[\s,;/&|.?+、或和()\[\]]*(?:(or|and|to|vs|maybe|perhaps|possibly)\b[\s,]*)*"
    r"(?:option|choice|\\boxed)?[\s(]*",
    re.IGNORECASE,
)
_OR = re.compile(
    r"\b(or|maybe|perhaps|possibly|(could|might|may) also be)\b"
    r"[\s,(]*((the )?(option|choice|answer)( is)?:? )?\(?$",
    re.IGNORECASE,
)
_NEARBY = 60  # characters


@dataclass(frozen=True)
class _Key:
    letters: list[str]
    choices: dict[str, str]  # their plain texts
    right_letter: str  # empty if only the text is known
    right_texts: list[str]


@dataclass(frozen=True)
class _Mention:
    letter: str
    before: str
    after: str
    gap: str  # from the mention before it

    @property
    def is_stated(self) -> bool:
        return bool(_STATES.search(self.before) or _IS_RIGHT.match(self.after))

    @property
    def is_rejected(self) -> bool:
        return is_denial(re.sub(_OPTION, "", self.before)) or bool(_IS_WRONG.match(self.after))

    @property
    def is_linked(self) -> bool:
        """To the mention before it, as in "A or B", and unlike "B, and A is too heavy"."""
        is_alternative = _OR.search(self.gap) and len(self.gap) < _NEARBY
        begins_clause = re.match(r"\)? [a-z]+ [a-z]", self.after) and not _IS_RIGHT.match(
            self.after
        )
        is_listed = _LINK.fullmatch(self.gap) and not re.search(r"\n\s*\n", self.gap)
        return bool(is_alternative or (is_listed and not begins_clause))


def gpqa(answer: FinalAnswer, label: Any, metadata: dict[str, Any]) -> float:
    key = _key(label, metadata)
    text = _MARKUP.sub("", answer.text.replace("\\boxed", "\\boxed "))
    if key.right_letter and (chosen := _chosen_letters(text, key, answer.is_cut_off)):
        return float(chosen == {key.right_letter})
    return float(not answer.is_cut_off and _names_the_right_text(text, key))


def check_row(label: Any, metadata: dict[str, Any]) -> None:
    key = _key(label, metadata)
    is_letter = isinstance(label, str) and re.fullmatch("[A-Za-z]", label.strip())
    if key.right_letter not in key.letters and (
        key.right_letter or key.choices or is_letter or not key.right_texts
    ):
        raise InputError(
            f"the gpqa reward needs one of the letters {', '.join(key.letters)}, its index or its "
            f"choice's text, but the row has {brief(key.right_letter or label)}"
        )


def _key(label: Any, metadata: dict[str, Any]) -> _Key:
    given = metadata.get("choices") or []
    if not isinstance(given, list | dict):
        raise InputError(f"metadata.choices must be a list or an object, got {brief(given)}")
    valid = metadata.get("valid_letters") or string.ascii_uppercase[: len(given) or _USUAL_COUNT]
    letters = [str(letter).upper() for letter in valid]
    if isinstance(given, dict):
        keyed = {str(letter).upper(): text for letter, text in given.items()}
        is_by_letter = keyed.keys() == set(letters)
        given = [keyed[letter] for letter in letters] if is_by_letter else list(given.values())
    choices = {letter: _plain(str(text)) for letter, text in zip(letters, given, strict=False)}
    texts = [metadata.get("correct_answer"), metadata.get("answer_text")]
    right = ""
    if type(label) in (int, float) and label in range(len(letters)):
        right = letters[int(label)]
    elif isinstance(stated := metadata.get("correct_letter"), str) and stated.strip():
        right = stated.strip().upper()
    if isinstance(label, str) and (letter := label.strip().strip("().").upper()) in letters:
        right = right or letter
    elif isinstance(label, str):
        texts.append(label)
    plain = [_plain(str(text)) for text in texts if text]
    right = right or next((letter for letter, text in choices.items() if text in plain), "")
    return _Key(letters, choices, right, [text for text in (choices.get(right), *plain) if text])


def _chosen_letters(text: str, key: _Key, is_cut_off: bool) -> set[str]:
    """More than one, if the reply lists or hedges."""
    mentions = _mentions(text, key)
    stated = [n for n, each in enumerate(mentions) if each.is_stated and not each.is_rejected]
    if is_cut_off and not (stated and re.match(r"[.)]|.*\n", mentions[stated[-1]].after)):
        return set()
    if len(revisions := {mentions[n].letter for n in stated}) > MOST_REVISIONS:
        return revisions
    open_ones = [n for n, each in enumerate(mentions) if not each.is_rejected]
    concluded = stated or [n for n in open_ones if _CONCLUDES.search(mentions[n].before)]
    named = [n for n in open_ones if _NAMES.search(mentions[n].before)]
    concluded = concluded or (named if len(named) == 1 else [])
    if not concluded and _opens_with_its_choice(text, mentions):
        concluded = [0]
    if not concluded:
        letters = [mentions[n].letter for n in open_ones]
        # Going through the choices is no answer, unless the reply then comes back to one.
        is_heading = all(re.match(r"[.):] +\S", mentions[n].after) for n in open_ones)
        if letters and letters[-1] not in letters[:-1] and (len(letters) > 2 or is_heading):
            return set(letters)
    if not (candidates := concluded or open_ones):
        return {""} if mentions else set()
    first = last = candidates[-1]
    while first and mentions[first].is_linked and not mentions[first - 1].is_rejected:
        first -= 1
    while last + 1 < len(mentions) and mentions[last + 1].is_linked:
        last += 1
    return {each.letter for each in mentions[first : last + 1]}


def _opens_with_its_choice(text: str, mentions: list[_Mention]) -> bool:
    """One letter heads the reply, and the others come up only within its explanation."""
    headings = re.findall(r"(?m)^[ (]*[A-Z](?:[.):]|$)", text)
    is_first = mentions and re.match(r"\s*\(?[A-Z](?:[.):][^\n,;]*)?\n", text)
    return bool(is_first) and len(headings) == 1 and "\n" in "".join(m.gap for m in mentions[1:2])


def _mentions(text: str, key: _Key) -> list[_Mention]:
    # The C of the choice "vitamin C" names no letter.
    quoted = {
        position
        for choice in key.choices.values()
        if " " in choice
        for found in re.finditer(rf"\b{re.escape(choice)}\b", text, re.IGNORECASE)
        for position in range(*found.span())
    }
    mentions: list[_Mention] = []
    end = 0
    for found in _LETTER.finditer(text):
        letter, start = found[0].upper(), found.start()
        if letter not in key.letters or start in quoted:
            continue
        before, after = text[max(start - _NEARBY, 0) : start], text[found.end() :][:_NEARBY]
        mention = _Mention(letter, before, after, text[end:start] if mentions else "the start")
        is_named = mention.is_stated or _NAMES.search(before)
        if found[0].islower() and not (is_named or (mentions and _OR.search(before))):
            continue
        is_article = found[0] == "a" or (letter == "A" and re.search(r"(^|[.!?\n])\s*$", before))
        if (is_article or letter == "I") and _AS_A_WORD.match(after):
            continue
        mentions.append(mention)
        end = found.end()
    return mentions


def _names_the_right_text(text: str, key: _Key) -> bool:
    plain = _plain(text)
    for right in key.right_texts:
        before, found, after = f" {plain} ".rpartition(f" {right} ")
        if not found or is_denial(before) or _OR.search(before) or after.startswith("or "):
            continue
        if key.choices:
            rest = f" {plain} ".replace(f" {right} ", " | ")
            others = set(key.choices.values()) - {right, ""}
            if not any(f" {o} " in (f" {plain} " if right in o else rest) for o in others):
                return True
        # With the other choices unknown, only one place in the reply can hold the answer.
        elif re.search(r"\banswer\b", plain):
            if re.search(r"\banswer( is)?$", before) and "answer" not in after:
                return True
        elif not after.strip() and not re.search(r",[^.\n]*,[^.\n]*\W*$", text[-200:]):
            return True
    return False


def _plain(text: str) -> str:
    """Its words and numbers, of which the latter keep their signs and decimal points."""
    return " ".join(re.findall(r"(?:(?<!\w)-)?\d+(?:\.\d+)?|[^\W\d_]+", text.lower()))
