"""The built-in rewards, by name. Each compares a reply's text with a label."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from inphase._engine import InputError
from inphase.fields import label_text
from inphase.graders import boxed, dapo, verified, words
from inphase.messages import brief
from inphase.sample import Sample

BOXED = "boxed_"  # before a name: grade only what the reply's last box holds


# From a row's label and metadata to the check of the label's text, if the row needs such a text.
LabelRule = Callable[[Any, dict[str, Any]], Callable[[str], None] | None]


def _any_label(label: str) -> None:
    """Every row needs a label, but any will do."""


@dataclass(frozen=True)
class Grader:
    grade: Callable[[str, Sample], object]
    check_label: Callable[[str], None] = _any_label
    key: str | None = None  # of the number, where it returns an object
    has_other_answer: Callable[[Any, dict[str, Any]], bool] = lambda label, metadata: False


def _of_texts(compare: Callable[[str, str], object]) -> Callable[[str, Sample], object]:
    return lambda response, sample: compare(response, label_text(sample.label) or "")


def _any_of_the_labels(response: str, sample: Sample) -> float:
    labels = sample.label if isinstance(sample.label, list) else [sample.label]
    return max((boxed.deepscaler(response, label_text(each) or "") for each in labels), default=0)


def _is_a_list_of_labels(label: Any, metadata: dict[str, Any]) -> bool:
    return isinstance(label, list) and any((label_text(each) or "").strip() for each in label)


def _gpqa(response: str, sample: Sample) -> float:
    return words.gpqa(response, sample.label, sample.metadata)


def _has_answer_in_metadata(label: Any, metadata: dict[str, Any]) -> bool:
    return any(map(metadata.get, ("correct_letter", "correct_answer", "answer_text")))


_OURS = {
    "math": Grader(_of_texts(verified.math), verified.check_math_label),
    "exact": Grader(_of_texts(words.exact)),
}
_SLIMES = {
    "slime-math": Grader(_of_texts(boxed.math)),
    "deepscaler": Grader(_any_of_the_labels, has_other_answer=_is_a_list_of_labels),
    "dapo": Grader(_of_texts(dapo.dapo), dapo.check_label, key="score"),
    "f1": Grader(_of_texts(words.f1)),
    "gpqa": Grader(_gpqa, has_other_answer=_has_answer_in_metadata),
}
GRADERS = _OURS | _SLIMES


def find_grader(name: str) -> Grader | None:
    return GRADERS.get(name.removeprefix(BOXED))


def from_rm_type(rm_type: str) -> str:
    """Our name for one of slime's."""
    return rm_type.removesuffix("math") + "slime-math" if _is_math(rm_type) else rm_type


def grade(name: str, sample: Sample) -> object:
    name, grader = _for_row(name, sample.metadata)
    is_boxed = name.startswith(BOXED)
    return grader.grade(
        (boxed.last_box(sample.response) or "") if is_boxed else sample.response, sample
    )


def number_from(name: str, sample: Sample, key: str | None) -> object:
    """Where the run names no `key`, an object's number is the one that the row's grader names."""
    value, own_key = grade(name, sample), _for_row(name, sample.metadata)[1].key
    return value[own_key] if isinstance(value, dict) and key is None else value


def label_rule(name: str) -> LabelRule:
    def check_for(label: Any, metadata: dict[str, Any]) -> Callable[[str], None] | None:
        _, grader = _for_row(name, metadata)
        return None if grader.has_other_answer(label, metadata) else grader.check_label

    return check_for


def _for_row(name: str, metadata: dict[str, Any]) -> tuple[str, Grader]:
    """Among slime's graders, a row's `metadata.rm_type` comes first, as it does there."""
    if (own := metadata.get("rm_type")) and name.removeprefix(BOXED) in _SLIMES:
        name = from_rm_type(str(own).strip())
    grader = find_grader(name)
    if grader is None:
        raise InputError(f"the row's metadata.rm_type is {brief(name)}, which is no grader")
    return name, grader


def _is_math(rm_type: str) -> bool:
    return rm_type.removeprefix(BOXED) == "math"
