"""The one step that finds what a reply has committed to, for all graders.

A thought is no answer, and a reply whose thought is still open has none. Where a reply offers
several answers side by side, all are returned, and a grader pays only if each is right.
"""

import re
from dataclasses import dataclass

from inphase.sample import Sample

THINK, END_THINK = "<think>", "</think>"
MOST_REVISIONS = 2  # different answers stated in turn; more are a list

_TURN_MARKER = re.compile(r"<[|\N{FULLWIDTH VERTICAL LINE}]")
_START_OF_TURN = re.compile(r"(assistant\W*|[|\N{FULLWIDTH VERTICAL LINE}]>\s*)$", re.IGNORECASE)
_CHANNEL = "<|channel|>"  # begins each of gpt-oss's messages, of which only the final one answers
_FINAL_CHANNEL = f"{_CHANNEL}final<|message|>"
_BOX = re.compile(r"\\boxed\s*\{")
_BRACE = re.compile(r"\\[{}\\]|[{}]")
# Between two answers, nothing but these words makes them a list rather than a correction.
_LINKING_WORDS = {
    *("or", "and", "either", "else", "also", "otherwise", "alternatively"),
    *("maybe", "perhaps", "possibly", "probably", "could", "might", "may", "can", "be"),
    *("the", "final", "answer", "is", "it", "s", "text", "quad", "qquad"),
}
_OR = r"(?:or(?: else| maybe| perhaps| possibly)?|maybe|perhaps|possibly|alternatively|或者?)"
_OR_INTEGER = re.compile(rf"\W{{0,6}}{_OR}[\s,$]+(-?\d+)(?![.,/]\d|[\d%^\\])", re.IGNORECASE)
_INTEGER_OR = re.compile(rf"(?<![\w.,/^-])(-?\d+)[\s,$]+{_OR}\W{{0,6}}$", re.IGNORECASE)
_MORE_INTEGERS = re.compile(r"\$?((?:, \$?-?\d+\$?){2,})\.?\s*$")
_STARTS_WITH_OR = re.compile(rf"\W*{_OR}(?![a-z]| rather)[^\n.]{{0,30}}", re.IGNORECASE)
_HEDGE = re.compile(
    rf"\S.*?(?<![a-z]){_OR}(?![a-z])\W*\w"
    r"|\d\s*\\text\{[\s,;(]+\d+[^A-Za-z{}]*\}"  # more numbers, in the place of a unit
    r"|^\s*\d+(?:\s+\d+)*?\s+(?!\d{3}\b)\d+\s*$",  # spaces that do not group thousands
    re.IGNORECASE | re.DOTALL,
)
_DENIAL = re.compile(
    r"(?:\bnot|n't|\bnever|\banything but|\\neq?|≠|!=|answer is (?:[<>]|(?:more|less) than))"
    r"(?: be| equal to)?[\s$*(\\\[]*$",
    re.IGNORECASE,
)
_RETRACTION = re.compile(r"[\s$*)\\\]]*is (?:wrong|incorrect|not (?:right|correct|the answer))\b")
_NEARBY = 60  # characters


@dataclass(frozen=True)
class FinalAnswer:
    text: str  # what follows the last thought; empty while one is open
    follows_thought: bool = False
    is_cut_off: bool = False  # so its last words are no conclusion, and may be half a number


@dataclass(frozen=True)
class Box:
    start: int
    end: int
    content: str


def final_answer(sample: Sample) -> FinalAnswer:
    starts_in_thought = sample.starts_in_thought
    if starts_in_thought is None:
        starts_in_thought = isinstance(sample.prompt, str) and opens_thought(sample.prompt)
    _, closed, text = sample.response.rpartition(END_THINK)
    is_open = THINK in text or (starts_in_thought and not closed)
    if sample.response.startswith(_CHANNEL):
        before, final, text = sample.response.rpartition(_FINAL_CHANNEL)
        is_open, closed = not final or _CHANNEL in text, before
    is_cut_off = sample.ends_mid_turn
    if is_cut_off is None:
        is_cut_off = sample.truncated or sample.status == Sample.Status.TRUNCATED
    return FinalAnswer("" if is_open else text, bool(closed) or _has_reasoning(sample), is_cut_off)


def opens_thought(prompt: str) -> bool:
    """Of a prompt after its template. An instruction that merely names the tag opens nothing."""
    before, found, after = prompt.rpartition(THINK)
    if not found or END_THINK in after or _TURN_MARKER.search(after):
        return False
    return not after.strip() or bool(_START_OF_TURN.search(before[-_NEARBY:]))


def boxes(text: str) -> list[Box]:
    """The outermost ones. Empty if the last is never closed, as the reply had moved on to it."""
    found: list[Box] = []
    position = 0
    while opening := _BOX.search(text, position):
        depth = 1
        for brace in _BRACE.finditer(text, opening.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                found.append(Box(opening.start(), brace.end(), text[opening.end() : brace.start()]))
                position = brace.end()
                break
        else:
            later = text.rfind("\\boxed")
            if later <= opening.start():
                return []
            position = later
    return found


def last_boxes(text: str) -> list[str]:
    """The last box's content, with the answers that are offered beside it."""
    found = boxes(text)
    if not found:
        return []
    first = len(found) - 1
    while first and _only_links(text[found[first - 1].end : found[first].start]):
        first -= 1
    before = text[max(found[first].start - _NEARBY, 0) : found[first].start]
    if is_denial(before) or _RETRACTION.match(text, found[-1].end):
        return []
    others = _INTEGER_OR.search(before), _OR_INTEGER.match(text, found[-1].end)
    contents = [_innermost(box.content) for box in found[first:]]
    if listed := _MORE_INTEGERS.match(text, found[-1].end):
        contents += re.findall(r"-?\d+", listed[1])
    return list(dict.fromkeys([*contents, *(other[1] for other in others if other)]))


def is_denial(before: str) -> bool:
    """Whether the text that leads up to an answer says that it is not the one."""
    return bool(_DENIAL.search(before[-_NEARBY:]))


def is_hedge(answer: str) -> bool:
    """Whether it goes on to another value, as in `5 \\text{ or } 6`."""
    return bool(_HEDGE.search(answer[:1000]))


def _has_reasoning(sample: Sample) -> bool:
    """An episode's response is its last message's content, and the thought stands beside that."""
    match sample.metadata.get("messages"):
        case [*_, {"reasoning_content": reasoning}]:
            return bool(reasoning)
    return False


def _only_links(gap: str) -> bool:
    if _STARTS_WITH_OR.fullmatch(gap):
        return True
    gap = re.sub(r"(?m)^\s*\d+[.)]\s", "", gap)  # a numbered list
    return "=" not in gap and set(re.findall(r"[^\W_]+", gap.lower())) <= _LINKING_WORDS


def _innermost(content: str) -> str:
    inner = boxes(content) if content.strip().startswith("\\boxed") and len(content) < 1000 else []
    is_wrapper = len(inner) == 1 and not content[inner[0].end :].strip()
    return _innermost(inner[0].content) if is_wrapper else content
