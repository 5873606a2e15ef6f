"""reasoning-gym's tasks, whose rows are generated, and graded by the task itself."""

import ast
import dataclasses
import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from inphase.libraries.task_name import TaskName, imported, own_entry
from inphase.runtime.messages import first_line, suggestion

NAME = "reasoning-gym"
_INSTRUCTION = "Give your final answer between <answer> and </answer>."
_EVALUATORS = {"eval", "exec", "parse_expr", "sympify"}
_MATHS = re.compile(r"a?(sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|pi|Abs|factorial")


def rows(task: TaskName, held_out: bool) -> Iterator[dict[str, Any]]:
    size, seed = task.size(held_out), task.seed(held_out)
    instruction = task.settings.get("instruction", _INSTRUCTION)
    dataset = _dataset(task.text, size, seed)
    for index in range(size):
        try:
            entry = dataset[index]
        except Exception as error:  # some settings pass its checks, and yet allow no puzzle
            raise task.error(f"cannot generate row {index + 1}: {first_line(error)}") from None
        question = entry["question"]
        yield {
            "prompt": f"{question.rstrip()}\n\n{instruction}" if instruction else question,
            "label": entry["answer"],
            # As text, it reaches the grader unchanged through any rank or checkpoint.
            "metadata": {NAME: {"task": task.text, "entry": _as_literal(entry)}},
        }


def score(text: str, metadata: dict[str, Any]) -> float:
    """Of what the text's last answer tags hold, or else of all of it."""
    own = own_entry(metadata, NAME)
    tagged = imported("reasoning_gym.utils", NAME).extract_answer(text)
    answer = text.strip() if tagged is None else tagged
    grade = _dataset(own["task"], 1, 0).score_answer
    if _EVALUATORS.intersection(grade.__code__.co_names) and not _is_inert(answer):
        return 0.0
    return float(grade(answer, ast.literal_eval(own["entry"])))


def _as_literal(entry: dict[str, Any]) -> str:
    """JSON would turn tuples into lists, which some graders tell apart."""
    try:
        ast.literal_eval(text := repr(entry))
    except (ValueError, SyntaxError):  # it holds an object, such as a date
        return repr(json.loads(json.dumps(entry, default=str), parse_constant=str))
    return text


def _is_inert(answer: str) -> bool:
    """Some graders run an answer as Python. They get only a literal, a board or a formula."""
    try:
        ast.literal_eval(answer)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        names = re.findall(r"[^\W\d]\w*", answer)
        are_plain = all(
            len(x) == 1 or re.fullmatch("[A-Z]+", x) or _MATHS.fullmatch(x) for x in names
        )
        return are_plain and answer.isascii() and not re.search(r"['\"]|\.\s*[^\W\d]", answer)
    return True


@lru_cache(maxsize=64)
def _dataset(text: str, size: int, seed: int) -> Any:
    task, factory = TaskName.parse(text), imported("reasoning_gym.factory", NAME)
    if task.name not in factory.DATASETS or task.name == "composite":
        raise task.error(f"there is no such task{suggestion(task.name, factory.DATASETS)}")
    settings = task.without("size", "seed", "instruction")
    known = [field.name for field in dataclasses.fields(factory.DATASETS[task.name][1])]
    for key in settings.keys() - known:
        raise task.error(f"it has no setting {key}, but {', '.join(known)}")
    try:
        return factory.create_dataset(task.name, size=size, seed=seed, **settings)
    except Exception as error:  # it checks its settings by `assert`
        raise task.error(first_line(error)) from None
