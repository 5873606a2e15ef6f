"""The built-in rewards, by name. Each compares a reply's text with a label."""

from collections.abc import Callable
from dataclasses import dataclass

from inphase._engine import InputError
from inphase.fields import label_text
from inphase.graders import boxed, dapo, verified, words
from inphase.messages import brief
from inphase.sample import Sample

BOXED = "boxed_"  # before a name: grade only what the reply's last box holds


def _any_label(label: str) -> None:
    """Every row needs a label, but any will do."""


@dataclass(frozen=True)
class Grader:
    grade: Callable[[str, Sample], object]
    check_label: Callable[[str], None] | None = _any_label
    key: str | None = None  # of the number, where it returns an object


def _of_texts(compare: Callable[[str, str], object]) -> Callable[[str, Sample], object]:
    return lambda response, sample: compare(response, label_text(sample.label) or "")


def _any_of_the_labels(response: str, sample: Sample) -> float:
    labels = sample.label if isinstance(sample.label, list) else [sample.label]
    return max((boxed.deepscaler(response, label_text(each) or "") for each in labels), default=0)


_OURS = {
    "math": Grader(_of_texts(verified.math), verified.check_math_label),
    "exact": Grader(_of_texts(words.exact)),
}
_SLIMES = {
    "slime-math": Grader(_of_texts(boxed.math)),
    "deepscaler": Grader(_any_of_the_labels, None),
    "dapo": Grader(_of_texts(dapo.dapo), dapo.check_label, key="score"),
    "f1": Grader(_of_texts(words.f1)),
    "gpqa": Grader(lambda text, sample: words.gpqa(text, sample.label, sample.metadata), None),
}
GRADERS = _OURS | _SLIMES


def find_grader(name: str) -> Grader | None:
    return GRADERS.get(name.removeprefix(BOXED))


def from_rm_type(rm_type: str) -> str:
    """Our name for one of slime's."""
    return rm_type.removesuffix("math") + "slime-math" if _is_math(rm_type) else rm_type


def grade(name: str, sample: Sample) -> object:
    """Among slime's graders, a row's `metadata.rm_type` comes first, as it does there."""
    if name.removeprefix(BOXED) in _SLIMES and (own := sample.metadata.get("rm_type")):
        name = from_rm_type(str(own).strip())
    grader = find_grader(name)
    if grader is None:
        raise InputError(f"the row's metadata.rm_type is {brief(name)}, which is no grader")
    is_boxed = name.startswith(BOXED)
    return grader.grade(
        (boxed.last_box(sample.response) or "") if is_boxed else sample.response, sample
    )


def _is_math(rm_type: str) -> bool:
    return rm_type.removeprefix(BOXED) == "math"
