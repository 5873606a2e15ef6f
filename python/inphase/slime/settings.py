"""The state that the steps of a translation share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from inphase._engine import InputError
from inphase.config.recipe import TrainCommandOptions
from inphase.config.schema import options_of
from inphase.hf.source import ModelSource
from inphase.slime.command_line import CommandLine

_SPELLINGS = {
    ("algorithm", "reinforce_plus_plus"): "reinforce++",
    ("algorithm", "reinforce_plus_plus_baseline"): "reinforce++-baseline",
    ("algorithm", "on_policy_distillation"): "distill",
    ("optimizer", "adam"): "adamw",
    ("moment_dtype", "fp32"): "float32",
    ("moment_dtype", "bf16"): "bfloat16",
    ("top_k", "-1"): "0",
}


class Settings:
    """slime's flags, and our options as far as they are known. Refusals are gathered."""

    def __init__(self, line: CommandLine) -> None:
        self.given = dict(line.given)
        self.refusals = list(line.refusals)
        self.is_script = "hf-checkpoint" in line.given
        self.values: dict[str, Any] = {}
        self.defaults: dict[str, Any] = {}  # slime's, where they hold
        self.config: dict[str, Any] = {}  # the file of --custom-config-path
        self.model: ModelSource | None = None  # the starting model, once it has been opened
        self.unneeded: list[str] = []
        self.remarks: list[str] = []
        self._known = options_of(TrainCommandOptions)
        self._set_by: dict[str, str] = {}

    def word(self, name: str, default: str = "") -> str:
        return (self.given.get(name) or [default])[0]

    def value(self, option: str) -> Any:
        return (self.defaults | self.values).get(option, self._known[option].default)

    def parsed(self, name: str, like: str) -> Any:
        """A flag's value, held to the type and range of one of our options."""
        return self._known[like].parse(self.word(name), f"--{name}")

    def set(self, option: str, value: Any, by: str) -> None:
        value = _SPELLINGS.get((option, value), value) if isinstance(value, str) else value
        value = self._known[option].parse(value, by)
        if self.values.get(option, value) != value:
            raise InputError(f"{by} contradicts {self._set_by.get(option, 'another flag')}")
        self.values[option], self._set_by[option] = value, by

    def lacks(self, flag_text: str, advice: str) -> None:
        ending = f"; {advice}" if advice else ""
        self.refusals.append(f"--{flag_text} would change the result, and inphase lacks it{ending}")

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Bad input within the block becomes one more refusal, and the translation goes on."""
        try:
            yield
        except InputError as error:
            self.refusals.append(str(error))

    def raise_refusals(self) -> None:
        refusals = list(dict.fromkeys(self.refusals))
        if len(refusals) == 1:
            raise InputError(refusals[0])
        if refusals:
            listed = " ".join(f"({n}) {text}." for n, text in enumerate(refusals, 1))
            raise InputError(f"the command line has {len(refusals)} problems. {listed}")
