"""Sets by name, each with the options in which it differs from its run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from inphase import libraries
from inphase._engine import InputError
from inphase.config.options import EvalOptions, TrainOptions
from inphase.config.schema import Option, options_of
from inphase.runtime.messages import brief, suggestion

_EPISODES = ("environment", "agent", "generate_hook")
_OF_ALL = (
    *("data", "reward", "reward_key", "prompt_key", "label_key", "metadata_key", "tool_key"),
    *("image_key", "system_prompt", "max_new_tokens", "max_prompt_tokens", "regex"),
    *("response_format", "metadata", "max_turns", *_EPISODES),
)
_OF_HELD_OUT = ("samples", "temperature", "top_p", "top_k", "stop_token_ids", "stop", "max_length")
_OF_TRAINING = ("weight", "group_reward", "reward_workers", "reward_timeout", "reward_retries")
_WEIGHT = Option("", None, kind="number", at_least=1e-9, at_most=1e9)


@dataclass(frozen=True)
class MixedSet:
    """One of `--data-sets`. A run without them has one, with no name."""

    name: str = ""
    weight: float | None = None
    metadata: dict[str, Any] | None = None
    settings: dict[str, Any] | None = None

    def within(self, run: TrainOptions) -> TrainOptions:
        """The options of a run on this set alone."""
        if self.settings is None:
            return run
        try:
            return replace(run, data_sets=None, **self.settings)
        except InputError as error:
            raise InputError(f"--data-sets {brief(self.name)}: {error}") from None


def mixed_sets(run: TrainOptions) -> list[MixedSet]:
    sets = []
    for name, given in (run.data_sets or {}).items():
        own = _settings("--data-sets", name, given, _OF_TRAINING, run)
        sets.append(MixedSet(name, own.pop("weight", None), own.pop("metadata", None), own))
    if len({each.weight is None for each in sets}) > 1:
        raise InputError("--data-sets: give every set a weight, or none")
    rewards = [(each.settings or {}).get("reward", run.reward) for each in sets]
    if sets and run.reward and not run.is_offline and run.reward not in rewards:
        held_out = held_out_settings(run).values()
        if all(own.get("reward", run.reward) != run.reward for own in held_out):
            raise InputError(
                "no set would use --reward, since each has or brings its own; "
                'drop it, or give it as a set\'s "reward"'
            )
    return sets or [MixedSet()]


def held_out_settings(run: TrainOptions) -> dict[str, dict[str, Any]]:
    """By the sets' names. That of `--eval-data` has none."""
    sets = {} if run.eval_data is None else {"": _with_its_task({"data": run.eval_data}, run)}
    for name, given in (run.eval_sets or {}).items():
        sets[name] = _settings("--eval-sets", name, given, _OF_HELD_OUT, run)
    return sets


def _settings(
    flag: str, name: str, given: Any, more_keys: Sequence[str], run: TrainOptions
) -> dict[str, Any]:
    label, keys = f"{flag} {brief(name)}", (*_OF_ALL, *more_keys)
    given = {"data": given} if isinstance(given, str) else given
    if not name or "/" in name:
        raise InputError(f"{label}: a set needs a name without a slash")
    if not isinstance(given, dict) or "data" not in given:
        raise InputError(f'{label} must be a path, or an object with "data"')
    for key in given:
        if key not in keys:
            raise InputError(f"{label} has the unknown key {key}{suggestion(key, keys)}")
    known = options_of(EvalOptions) | {"weight": _WEIGHT}
    own = {key: known[key].parse(value, f"{label}: {key}") for key, value in given.items()}
    if own.keys() & {"regex", "response_format"}:
        own = {"regex": None, "response_format": None} | own
    for key in ("reward_timeout", "reward_retries") if "reward" in own else ():
        usual = known[key].default.compute  # which follows from whether the reward is a URL
        if getattr(run, key) == usual(vars(run)):
            own.setdefault(key, usual(own))
    return _with_its_task(own, run)


def _with_its_task(own: dict[str, Any], run: TrainOptions) -> dict[str, Any]:
    """A library's reward or agent goes with its rows, and with no others."""
    brought, of_run = (
        {"reward": libraries.reward_of(data), "agent": libraries.agent_of(data)}
        for data in (own["data"], run.data)
    )
    changes: dict[str, Any] = {}
    if brought != of_run:
        changes = {name: None for name, value in of_run.items() if value == getattr(run, name)}
        if any(brought.values()):
            changes = dict.fromkeys(_EPISODES) | brought
    if own.keys() & _EPISODES:
        changes |= dict.fromkeys(_EPISODES)
    return changes | own
