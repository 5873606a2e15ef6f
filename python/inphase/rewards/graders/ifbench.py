"""Whether a reply follows its row's instructions, as IFBench's own checkers judge it."""

import importlib
from typing import Any

from inphase._engine import InputError
from inphase.rewards.graders.final_answer import FinalAnswer
from inphase.runtime.messages import brief, first_line
from inphase.sample import Sample


def follows_instructions(answer: FinalAnswer, sample: Sample) -> float:
    example = _example(sample.metadata)
    verdict = _library().test_instruction_following_strict(example, {example.prompt: answer.text})
    return float(verdict.follow_all_instructions)


def check_row(label: Any, metadata: dict[str, Any]) -> None:
    _example(metadata)


def _example(metadata: dict[str, Any]) -> Any:
    ids, arguments = metadata.get("instruction_id_list"), metadata.get("kwargs") or {}
    if not ids or not isinstance(ids, list):
        raise InputError(f"ifbench needs a list as metadata.instruction_id_list, got {brief(ids)}")
    if not isinstance(arguments, list):
        arguments = [arguments] * len(ids)
    if len(arguments) != len(ids) or not all(isinstance(x or {}, dict) for x in arguments):
        raise InputError("ifbench needs an object in metadata.kwargs for each instruction")
    return _library().InputExample(
        key=metadata.get("record_id") or 0,
        instruction_id_list=[str(id).strip() for id in ids],
        prompt=str(metadata.get("prompt_text") or ""),
        # Parquet gives every instruction the arguments of all, and fills them with nulls.
        kwargs=[{k: v for k, v in (x or {}).items() if v is not None} for x in arguments],
    )


def _library() -> Any:
    try:
        return importlib.import_module("evaluation_lib")
    except ImportError as error:
        raise InputError(
            "ifbench needs a clone of allenai/IFBench on PYTHONPATH, and that project's "
            f"requirements: {first_line(error)}"
        ) from None
