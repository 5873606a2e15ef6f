"""The built-in rewards, by name. Each compares a reply's final answer with a label."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from inphase._engine import InputError
from inphase.data.fields import LabelRule, label_text
from inphase.libraries import reasoning_gym
from inphase.libraries.task_name import own_entry
from inphase.rewards.graders import boxed, choices, dapo, ifbench, verified, words
from inphase.rewards.graders.final_answer import FinalAnswer, final_answer, last_boxes
from inphase.runtime.messages import brief
from inphase.runtime.time_limits import Overdue, call_within
from inphase.sample import Sample

BOXED = "boxed_"  # before a name: grade only what the reply's last box holds
_SECONDS_FOR_MATHS = 10

Grade = Callable[[FinalAnswer, Sample], object]


@dataclass(frozen=True)
class Grader:
    grade: Grade
    label_rule: LabelRule
    key: str | None = None  # the reward's key, if it returns a dict
    # The prefix that makes it take a box's content as the answer. None if it reads boxes itself.
    lead_in: str | None = ""


def _of_texts(compare: Callable[[FinalAnswer, str], object]) -> Grade:
    return lambda answer, sample: compare(answer, label_text(sample.label) or "")


def _in_time(grade: Grade) -> Grade:
    """An answer such as 9^{9^{9^9}} is wrong. As a failure, it would escape its low reward."""

    def limited(answer: FinalAnswer, sample: Sample) -> object:
        import math_verify  # noqa: F401  (with sympy, it takes seconds that are not the reply's)

        try:
            return call_within(_SECONDS_FOR_MATHS, lambda: grade(answer, sample))
        except (Overdue, RecursionError, MemoryError, ArithmeticError):
            return 0.0

    return limited


def _always(check: Callable[[str], None]) -> LabelRule:
    return lambda label, metadata: check


def _deepscaler(answer: FinalAnswer, sample: Sample) -> float:
    labels = sample.label if isinstance(sample.label, list) else [sample.label]
    return max((boxed.deepscaler(answer, label_text(each) or "") for each in labels), default=0)


def _deepscaler_rule(label: Any, metadata: dict[str, Any]) -> Callable[[str], None] | None:
    texts = [label_text(each) or "" for each in label] if isinstance(label, list) else []
    return None if any(map(boxed.wanted, texts)) else boxed.check_label


def _gpqa(answer: FinalAnswer, sample: Sample) -> float:
    return choices.gpqa(answer, sample.label, sample.metadata)


def _gpqa_rule(label: Any, metadata: dict[str, Any]) -> Callable[[str], None] | None:
    is_in_metadata = any(map(metadata.get, ("correct_letter", "correct_answer", "answer_text")))
    if not is_in_metadata and not (label_text(label) or "").strip():
        return lambda text: None  # the row is refused for its missing label
    choices.check_row(label, metadata)
    return None


def _reasoning_gym(answer: FinalAnswer, sample: Sample) -> float:
    return reasoning_gym.score(answer.text, sample.metadata)


def _reasoning_gym_rule(label: Any, metadata: dict[str, Any]) -> None:
    own_entry(metadata, reasoning_gym.NAME)


def _coin(answer: FinalAnswer, sample: Sample) -> float:
    """0 or 1, drawn from the sample, so that a run repeats."""
    return float(random.Random(f"{sample.index} {sample.tokens}").getrandbits(1))


_OURS = {
    "math": Grader(_in_time(_of_texts(verified.math)), _always(verified.check_label), lead_in=None),
    "exact": Grader(_of_texts(words.exact), _always(words.check_exact_label)),
}
_SLIMES = {
    "slime-math": Grader(_in_time(_of_texts(boxed.math)), _always(boxed.check_label), lead_in=None),
    "deepscaler": Grader(_in_time(_deepscaler), _deepscaler_rule, lead_in=None),
    "dapo": Grader(_of_texts(dapo.dapo), _always(dapo.check_label), "score", "Answer: "),
    "f1": Grader(_of_texts(words.f1), _always(words.check_f1_label)),
    "gpqa": Grader(_gpqa, _gpqa_rule, lead_in="Answer: "),
}
GRADERS = _OURS | _SLIMES
# More of slime's, which read no label.
_WITHOUT_LABEL = {
    "ifbench": Grader(ifbench.follows_instructions, ifbench.check_row),
    "random": Grader(_coin, lambda label, metadata: None),
}
_OF_LIBRARIES = {reasoning_gym.NAME: Grader(_in_time(_reasoning_gym), _reasoning_gym_rule)}


def find_grader(name: str) -> Grader | None:
    return (GRADERS | _WITHOUT_LABEL | _OF_LIBRARIES).get(name.removeprefix(BOXED))


def from_rm_type(rm_type: str) -> str:
    """Our name for one of slime's."""
    return rm_type.removesuffix("math") + "slime-math" if _is_math(rm_type) else rm_type


def grade(name: str, sample: Sample) -> object:
    name, grader = _for_row(name, sample.metadata)
    answer = final_answer(sample)
    return grader.grade(_only_boxes(answer, grader) if name.startswith(BOXED) else answer, sample)


def number_from(name: str, sample: Sample, key: str | None) -> object:
    """Where the run names no `key`, an object's number is the one that the row's grader names."""
    value, own_key = grade(name, sample), _for_row(name, sample.metadata)[1].key
    return value[own_key] if isinstance(value, dict) and key is None else value


def label_rule(name: str) -> LabelRule:
    return lambda label, metadata: _for_row(name, metadata)[1].label_rule(label, metadata)


def _only_boxes(answer: FinalAnswer, grader: Grader) -> FinalAnswer:
    contents = last_boxes(answer.text)
    if not contents:
        return FinalAnswer("")
    if grader.lead_in is None:  # of a cut-off reply, such a grader reads only the boxes
        return replace(answer, is_cut_off=True)
    return FinalAnswer(grader.lead_in + contents[0] if len(contents) == 1 else "")


def _for_row(name: str, metadata: dict[str, Any]) -> tuple[str, Grader]:
    """Among slime's graders, a row's `metadata.rm_type` comes first, as it does there."""
    if (own := metadata.get("rm_type")) and name.removeprefix(BOXED) in _SLIMES | _WITHOUT_LABEL:
        name = from_rm_type(str(own).strip())
    grader = find_grader(name)
    if grader is None:
        raise InputError(f"the row's metadata.rm_type is {brief(name)}, which is no grader")
    return name, grader


def _is_math(rm_type: str) -> bool:
    return rm_type.removeprefix(BOXED) == "math"
