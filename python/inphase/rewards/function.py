"""What `--reward` names, as a function of one sample or of one group's."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from inphase._engine import InputError
from inphase.config.rl_options import is_url
from inphase.rewards import graders
from inphase.rewards.user_code import is_async, load_function, name_of, names_a_function, takes
from inphase.runtime.http_client import check_url, post_json
from inphase.runtime.messages import suggestion
from inphase.sample import Sample


@dataclass(frozen=True)
class RewardFunction:
    name: str
    call: Callable[[Any], Any]
    is_async: bool = False
    has_slime_signature: bool = False  # or it is a server, which gets what slime would send
    grader: graders.Grader | None = None


def find_reward(choice: str | Callable[..., object], args: object) -> RewardFunction:
    if isinstance(choice, str):
        if is_url(choice):
            check_url(choice, "--reward")
            ask = functools.partial(_ask_server, choice)
            return RewardFunction(name_of(choice), ask, is_async=True, has_slime_signature=True)
        if grader := graders.find_grader(choice):
            key = getattr(args, "reward_key", None)
            call = functools.partial(graders.number_from, choice, key=key)
            return RewardFunction(choice, call, grader=grader)
        if not names_a_function(choice):
            raise InputError(
                f"--reward must be {', '.join(graders.GRADERS)}, FILE.py:FUNCTION, "
                f"a reward model's folder or a URL, "
                f"got {choice}{suggestion(choice, graders.GRADERS)}"
            )
    name, function = name_of(choice), load_function(choice, "--reward")
    if takes(function, 1):
        return RewardFunction(name, function, is_async(function))
    if takes(function, 2):
        call = functools.partial(function, args)
        return RewardFunction(name, call, is_async(function), has_slime_signature=True)
    raise InputError(f"the reward {name} must take (sample), or as in slime (args, sample)")


async def _ask_server(url: str, sample: Sample) -> Any:
    payload = {"prompt": sample.prompt, "response": sample.response, "label": sample.label}
    return await post_json(url, payload)
