"""An environment with one tool.

inphase train --model Qwen/Qwen3.5-0.8B --data train.jsonl --out runs/calculator \\
    --environment examples/agents/calculator_environment.py:Calculator --reward math
"""

import json
from typing import Any, ClassVar

from inphase import Sample

NUMBERS = {"a": {"type": "integer"}, "b": {"type": "integer"}}
ADD = {
    "name": "add",
    "description": "Add two integers.",
    "parameters": {"type": "object", "properties": NUMBERS, "required": ["a", "b"]},
}


class Calculator:
    tools: ClassVar = [{"type": "function", "function": ADD}]

    def __init__(self, sample: Sample) -> None:
        """One is made for each episode."""

    def step(self, message: dict[str, Any]) -> list[str] | None:
        """A message without a call is the answer, and ends the episode."""
        return [self._result(call["function"]) for call in message.get("tool_calls", [])] or None

    def _result(self, function: dict[str, str]) -> str:
        numbers = [json.loads(function["arguments"]).get(name) for name in NUMBERS]
        if function["name"] != "add" or not all(isinstance(each, int) for each in numbers):
            return "The only tool is add, which takes the integers a and b."
        return str(sum(numbers))
