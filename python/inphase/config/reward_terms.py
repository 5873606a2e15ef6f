"""Several rewards by name, as `--reward` lists them."""

import re
from dataclasses import dataclass
from typing import Any

from inphase._engine import InputError
from inphase.config.rl_options import RewardOptions
from inphase.config.schema import Option, options_of
from inphase.runtime.messages import brief, suggestion

_SHARED = ("reward_key", "group_reward", "reward_workers", "reward_timeout", "reward_retries")
_OWN = {
    "reward": Option("", None, kind="function"),
    "weight": Option("", 1.0, kind="number", at_least=-1e6, at_most=1e6),
}


@dataclass(frozen=True)
class Term:
    name: str
    choice: Any
    weight: float
    settings: dict[str, Any]  # options in which it differs from the run


def terms_of(rewards: dict[str, dict[str, Any]]) -> list[Term]:
    known = _OWN | {name: options_of(RewardOptions)[name] for name in _SHARED}
    terms = []
    for name, given in rewards.items():
        if not re.fullmatch(r"[\w.-]{1,64}", name):  # it is not quoted, as it may be a URL
            raise InputError(
                "in --reward, each key is a name of up to 64 letters, digits, dots and dashes, "
                'as in {"short": {"reward": "grade.py:short", "weight": 0.1}}'
            )
        label = f"--reward {brief(name)}"
        for key in given.keys() - known.keys():
            raise InputError(f"{label} has the unknown key {key}{suggestion(str(key), known)}")
        if not (callable(given.get("reward")) or isinstance(given.get("reward"), str)):
            raise InputError(f'{label} must be a reward, or an object with "reward" and "weight"')
        own = {key: known[key].parse(value, f"{label}: {key}") for key, value in given.items()}
        terms.append(Term(name, own.pop("reward"), own.pop("weight", 1.0), own))
    if not any(term.weight for term in terms):
        raise InputError("in --reward, every weight is 0")
    return terms
