"""Rewards: finding the function, showing it a sample, and refusing what is not a number."""

import copy
import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, SupportsFloat

from inphase import graders
from inphase._engine import InputError, Reply
from inphase.data import Example
from inphase.fields import label_text
from inphase.files import read_text
from inphase.messages import brief, first_line, suggestion
from inphase.source import ModelSource
from inphase.tokenizer import Tokenizer


@dataclass(kw_only=True)
class Sample:
    """One reply to one row: what a reward function is given."""

    prompt: str | list[dict[str, Any]] = ""  # as the row has it, before any chat template
    response: str = ""  # without the stop token; empty if the model has no tokenizer
    label: Any = None
    tokens: list[int] = field(default_factory=list)  # the prompt's, then the ones sampled
    response_length: int = 0  # how many were sampled, the stop token included
    truncated: bool = False  # the reply ran into its length limit
    metadata: dict[str, Any] = field(default_factory=dict)


# A grader, and the check that it wants made of every label.
_BUILT_IN: dict[str, tuple[Callable[[str, str], float], Callable[[str], None]]] = {
    "math": (graders.math, graders.check_math_label),
    "exact": (graders.exact, lambda label: None),
}


class Reward:
    def __init__(self, choice: str | Callable[..., object], source: ModelSource) -> None:
        self._tokenizer = source.tokenizer
        self._function: Callable[[Sample], object]
        self.name = reward_name(choice)
        self.check_label: Callable[[str], None] | None = None
        if isinstance(choice, str) and choice in _BUILT_IN:
            _check_built_in(choice, source)
            grade, self.check_label = _BUILT_IN[choice]
            self._function = lambda sample: grade(sample.response, label_text(sample.label) or "")
        else:
            self._function = _import_function(choice) if isinstance(choice, str) else choice
            _check_signature(self.name, self._function)

    def score(self, example: Example, reply: Reply) -> float:
        """A failure ends the run: counted as zero, it would train the model on a falsehood."""
        sample = Sample(
            # Copies, so that a function which alters its sample leaves the data set alone.
            prompt=copy.deepcopy(example.prompt),
            label=copy.deepcopy(example.label),
            metadata=copy.deepcopy(example.metadata),
            response=response_text(self._tokenizer, reply),
            tokens=example.row.tokens + reply.tokens,
            response_length=len(reply.tokens),
            truncated=reply.truncated,
        )
        culprit = f"{example.place}: the reward {self.name}"
        try:
            value = self._function(sample)
        except (Exception, SystemExit) as error:
            raise InputError(
                f"{culprit} raised {_located(error)} on the reply {brief(sample.response)}"
            ) from error
        try:
            number = float(value) if isinstance(value, SupportsFloat) else math.nan
        except (TypeError, ValueError, OverflowError, RuntimeError):  # an array, or a huge int
            number = math.nan
        if not math.isfinite(number):
            raise InputError(
                f"{culprit} must return a finite number, but returned {brief(value)} "
                f"for the reply {brief(sample.response)}"
            )
        return number


def reward_name(choice: str | Callable[..., object]) -> str:
    return choice if isinstance(choice, str) else getattr(choice, "__name__", type(choice).__name__)


def response_text(tokenizer: Tokenizer | None, reply: Reply) -> str:
    if tokenizer is None:
        return ""
    return tokenizer.decode(reply.tokens if reply.truncated else reply.tokens[:-1])


def _check_built_in(name: str, source: ModelSource) -> None:
    if source.tokenizer is None:
        raise InputError(f"--reward {name} reads text, but {source.name} has no tokenizer.json")
    if name == "math" and importlib.util.find_spec("math_verify") is None:
        raise InputError("--reward math needs math-verify: pip install math-verify")


def _import_function(choice: str) -> Callable[..., object]:
    file, _, name = choice.rpartition(":")
    if not file.endswith(".py") or not name:
        raise InputError(
            f"--reward must be {', '.join(_BUILT_IN)} or FILE.py:FUNCTION, "
            f"got {choice}{suggestion(choice, _BUILT_IN)}"
        )
    path = Path(file).absolute()
    source = read_text(file)
    # The prefix keeps a user's math.py or json.py from replacing the standard module.
    spec = importlib.util.spec_from_file_location(f"inphase_reward_{path.stem}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # As a script can, the file may import its neighbours.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        exec(compile(source, file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot load the reward file {file}: {_located(error)}") from error
    functions: dict[str, Callable[..., object]] = {
        key: value for key, value in vars(module).items() if callable(value)
    }
    if name not in functions:
        raise InputError(f"{file} has no function {name}{suggestion(name, functions)}")
    return functions[name]


def _check_signature(name: str, function: Callable[..., object]) -> None:
    if inspect.iscoroutinefunction(function):
        raise InputError(f"the reward {name} is async, but only plain functions are supported")
    try:
        inspect.signature(function).bind(Sample())
    except TypeError:
        raise InputError(f"the reward {name} must take one argument, the sample") from None
    except ValueError:
        return  # a compiled function, which does not tell


def _located(error: BaseException) -> str:
    """The error and the last line of the user's own file on its way, in place of a traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if frame.filename != __file__]
    if not theirs:
        return first_line(error)
    frame = [frame for frame in theirs if frame.filename == theirs[0].filename][-1]
    return f"{first_line(error)} (at {frame.filename}:{frame.lineno})"
