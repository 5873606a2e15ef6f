"""Rewards that compare words: exact, f1 and gpqa."""

import re
import string
from collections import Counter
from typing import Any

_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ALL_OR_NOTHING = (["yes"], ["no"], ["noanswer"])
_CHOICE_PHRASES = (
    r"(?:answer|option|choice)\s*(?:is|:)?\s*([a-z])",
    r"([a-z])\s*is\s*(?:the)?\s*correct",
    r"final\s*(?:answer|option)\s*(?:is|:)?\s*([a-z])",
)


def after_thinking(response: str) -> str:
    return response.rpartition("</think>")[2]


def exact(response: str, label: str) -> float:
    return float(after_thinking(response).strip() == label.strip())


def f1(response: str, label: str) -> float:
    given, wanted = _bag_words(response), _bag_words(label)
    if given != wanted and (given in _ALL_OR_NOTHING or wanted in _ALL_OR_NOTHING):
        return 0.0
    shared = (Counter(given) & Counter(wanted)).total()
    return 2 * shared / (len(given) + len(wanted)) if shared else 0.0


def gpqa(response: str, label: Any, metadata: dict[str, Any]) -> float:
    """The chosen letter decides. Without one, the reply must contain the answer's text."""
    choices = _choices(metadata)
    letters = list(choices) or _letters(metadata, 10)
    right = _right_letter(label, metadata, choices, letters)
    answer = after_thinking(response)
    chosen = _chosen_letter(answer, letters)
    if right and chosen:
        return float(chosen == right)
    texts = [choices.get(right), metadata.get("correct_answer"), metadata.get("answer_text")]
    if isinstance(label, str) and label.strip().upper() not in letters:  # any word may hold one
        texts.append(label)
    wanted = filter(None, (_plain(str(text)) for text in texts if text))
    return float(any(text in _plain(answer) for text in wanted))


def _bag_words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_WITHOUT_PUNCTUATION)).split()


def _plain(text: str) -> str:
    return " ".join(re.findall("[a-z0-9]+", text.lower()))


def _letters(metadata: dict[str, Any], count: int) -> list[str]:
    given = metadata.get("valid_letters") or string.ascii_uppercase[:count]
    return [str(letter).upper() for letter in given]


def _choices(metadata: dict[str, Any]) -> dict[str, Any]:
    """The options' texts by their letters."""
    given = metadata.get("choices") or []
    letters = _letters(metadata, len(given))
    if isinstance(given, dict):
        keyed = {str(letter).upper(): text for letter, text in given.items()}
        if keyed.keys() == set(letters):
            return {letter: keyed[letter] for letter in letters}
        given = given.values()
    return dict(zip(letters, given, strict=False))


def _right_letter(
    label: Any, metadata: dict[str, Any], choices: dict[str, Any], letters: list[str]
) -> str:
    if isinstance(label, int | float) and 0 <= label < len(letters):
        return letters[int(label)]
    if isinstance(stated := metadata.get("correct_letter"), str) and stated.strip():
        return stated.strip().upper()
    if not isinstance(label, str):
        return ""
    if label.strip().upper() in letters:
        return label.strip().upper()
    return next((k for k, text in choices.items() if _plain(str(text)) == _plain(label)), "")


def _chosen_letter(answer: str, letters: list[str]) -> str:
    phrases = (re.search(phrase, answer, re.IGNORECASE) for phrase in _CHOICE_PHRASES)
    candidates = [found[1].upper() for found in phrases if found]
    candidates += reversed(re.findall(r"\b[A-Z]\b", answer))
    return next((letter for letter in candidates if letter in letters), "")
